//! Fast kernels for the float ops on which models spend their time.

mod elementwise;
mod image;
mod rounding;

use std::convert::identity;

use quantize_graph::{Binary, DType, Op, Reduction, Resize, Result};

use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::linear::{Matrices, Weighted, Winograd};
use crate::loops::Folding;
use crate::plain::binary;

pub(crate) use rounding::plan as plan_rounding;

/// A routine, if the op has a fast kernel and its operands are all float32.
pub(crate) fn plan(task: &Task) -> Result<Option<Routine>> {
    if task.inputs.iter().any(|input| input.ty().dtype != DType::F32) {
        return Ok(None);
    }
    Ok(match *task.op {
        _ if task.op.weight_axis().is_some() => weighted(task)?,
        Op::BatchMatMul { transpose_a, transpose_b } => {
            let matrices = Matrices::new::<f32>(task, transpose_a, transpose_b);
            Some(routine(move |inputs, outputs| {
                matrices.run::<f32, _, _>(
                    (cast(inputs[0]), identity),
                    (cast(inputs[1]), identity),
                    cast_mut(outputs[0]),
                )
            }))
        }
        Op::Pool { kind, size, window, activation } => image::pool(task, kind, size, &window, activation),
        Op::Resize { kind: Resize::Bilinear, size, align_corners, half_pixel_centers } => {
            Some(image::resize(task, size, align_corners, half_pixel_centers))
        }
        Op::Reduce { kind, ref axes, .. } => reduce(task, kind, axes),
        _ => elementwise::plan(task),
    })
}

/// A routine of the first operand's floats alone.
fn on_floats(run: impl Fn(&[f32], &mut [f32]) + Send + Sync + 'static) -> Routine {
    routine(move |inputs, outputs| {
        run(cast(inputs[0]), cast_mut(outputs[0]));
        Ok(())
    })
}

fn weighted(task: &Task) -> Result<Option<Routine>> {
    let (Some(weights), Some(bias)) = (task.inputs[1].constant(), task.inputs[2].constant()) else {
        return Ok(None);
    };
    let (weights, bias) = (weights.to_f32(), bias.to_f32());
    if let Some(layer) = Winograd::new(task, &weights, &bias)? {
        return Ok(Some(routine(move |inputs, outputs| layer.run(cast(inputs[0]), cast_mut(outputs[0])))));
    }
    let packed = Weighted::<f32>::new(task, &weights, &bias)?;
    Ok(packed.map(|packed| routine(move |inputs, outputs| packed.run_floats(cast(inputs[0]), cast_mut(outputs[0])))))
}

fn reduce(task: &Task, kind: Reduction, axes: &[usize]) -> Option<Routine> {
    let folding = Folding::new(task.processor, &task.input(0).shape, axes)?;
    Some(match kind {
        Reduction::Sum | Reduction::Mean => {
            let divisor = if kind == Reduction::Mean { folding.count as f32 } else { 1.0 };
            on_floats(move |x, sums| {
                folding.run(x, sums, 0.0, |a, b| a + b);
                sums.iter_mut().for_each(|sum| *sum /= divisor);
            })
        }
        Reduction::Max => {
            on_floats(move |x, output| folding.run(x, output, f32::NEG_INFINITY, |a, b| binary(Binary::Maximum, a, b)))
        }
        Reduction::Min => {
            on_floats(move |x, output| folding.run(x, output, f32::INFINITY, |a, b| binary(Binary::Minimum, a, b)))
        }
        Reduction::Product | Reduction::Any | Reduction::All => return None,
    })
}
