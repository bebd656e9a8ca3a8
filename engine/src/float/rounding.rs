//! Between floats and integers with one scale.

use quantize_graph::{DType, Granularity, Op};

use super::on_floats;
use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::vector::{Level, dequantize, quantize, step_bounds, steps};

pub(crate) fn plan(task: &Task) -> Option<Routine> {
    match (task.op, task.input(0).dtype, task.output().dtype) {
        (Op::Quantize, DType::F32, DType::I8) | (Op::Dequantize, DType::I8, _) => convert::<i8>(task),
        (Op::Quantize, DType::F32, DType::U8) | (Op::Dequantize, DType::U8, _) => convert::<u8>(task),
        (Op::Quantize, DType::F32, DType::I16) | (Op::Dequantize, DType::I16, _) => convert::<i16>(task),
        (Op::FakeQuant(grid), ..) if grid.quantization.granularity == Granularity::Tensor => {
            let (processor, scale) = (task.processor, grid.quantization.scales[0]);
            let bounds = step_bounds(grid.quantization.zero_points[0], grid.levels);
            Some(on_floats(move |x, output| {
                processor.map(
                    x,
                    output,
                    #[inline(always)]
                    move |x| steps(x, scale, bounds) * scale,
                )
            }))
        }
        _ => None,
    }
}

fn convert<T: Level>(task: &Task) -> Option<Routine> {
    let (processor, is_quantize) = (task.processor, *task.op == Op::Quantize);
    let parameters = if is_quantize { task.output() } else { task.input(0) }.scale_and_zero()?;
    (T::LIMITS.0..=T::LIMITS.1).contains(&parameters.1).then(|| {
        routine(move |inputs, outputs| {
            match is_quantize {
                true => quantize::<T>(processor, cast(inputs[0]), parameters, cast_mut(outputs[0])),
                false => dequantize::<T>(processor, cast(inputs[0]), parameters, cast_mut(outputs[0])),
            }
            Ok(())
        })
    })
}
