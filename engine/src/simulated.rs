//! Quantized ops that have no exact kernel: dequantize, run the float kernel, quantize.

use quantize_graph::{Op, Result, Tensor, TensorType};

use crate::buffer::{cast, cast_mut, with_scratch};
use crate::kernel::{Kernel, Operand, Routine, Task, routine};
use crate::plain::{real_constant, real_type};
use crate::vector::{channel_min_max, fake_quantize};

/// A routine, if the op computes on quantized operands, gives one output, and has at most two that vary.
pub(crate) fn plan(task: &Task) -> Result<Option<Routine>> {
    let types: Vec<_> = task.inputs.iter().map(|input| input.ty()).collect();
    let variables: Vec<_> = (0..types.len()).filter(|&index| task.inputs[index].constant().is_none()).collect();
    let converts = matches!(task.op, Op::Quantize | Op::Dequantize | Op::Cast(_) | Op::EmbeddingLookup);
    let fits = task.outputs.len() == 1 && matches!(variables[..], [0] | [1] | [0, 1]);
    if converts || !fits || !types.iter().any(|ty| ty.is_quantized()) {
        return Ok(None);
    }

    let real_types: Vec<_> = types.iter().map(|ty| real_type(ty)).collect();
    let constants = task.inputs.iter().enumerate();
    let constants = constants.map(|(index, input)| Some(real_constant(task.op, index, input.constant()?, &types)));
    let constants: Vec<Option<Tensor>> = constants.collect();
    let operands = constants.iter().zip(&real_types);
    let operands = operands.map(|(constant, ty)| constant.as_ref().map_or(Operand::Variable(ty), Operand::Constant));
    let output = real_type(task.output());
    let kernel = Kernel::planned(&Task { inputs: &operands.collect::<Vec<_>>(), outputs: &[&output], ..*task })?;

    let mut readers = Vec::new();
    for index in variables {
        let reader = match dynamic_range_row(task).filter(|_| index == 0) {
            Some(length) => Some(round_rows(length)),
            None => conversion(task, &Op::Dequantize, types[index], &real_types[index])?,
        };
        readers.push((index, reader, real_types[index].bytes()));
    }
    let (writer, output_bytes) = (conversion(task, &Op::Quantize, &output, task.output())?, output.bytes());
    Ok(Some(routine(move |inputs, outputs| {
        let padded = |bytes: usize| bytes.next_multiple_of(64);
        let total = readers.iter().map(|&(_, _, bytes)| padded(bytes)).sum::<usize>() + output_bytes;
        with_scratch(total, |mut scratch: &mut [u8]| {
            let mut real = [&[][..]; 2];
            for (real, (index, reader, bytes)) in real.iter_mut().zip(&readers) {
                let (space, rest) = std::mem::take(&mut scratch).split_at_mut(padded(*bytes));
                scratch = rest;
                *real = match reader {
                    Some(reader) => {
                        reader(&[inputs[*index]], &mut [&mut space[..*bytes]]).map(|()| &space[..*bytes])?
                    }
                    None => inputs[*index],
                };
            }
            let Some(writer) = &writer else { return kernel.run(&real[..readers.len()], outputs) };
            kernel.run(&real[..readers.len()], &mut [&mut *scratch])?;
            writer(&[scratch], outputs)
        })
    })))
}

fn conversion(task: &Task, op: &Op, from: &TensorType, to: &TensorType) -> Result<Option<Routine>> {
    (from != to).then(|| Task { op, inputs: &[Operand::Variable(from)], outputs: &[to], ..*task }.plan()).transpose()
}

/// For floats times integer weights, how many inputs the runtime quantizes together: a row, or an image.
fn dynamic_range_row(task: &Task) -> Option<usize> {
    let x = task.input(0);
    match task.op {
        _ if x.is_quantized() => None,
        Op::FullyConnected { .. } | Op::BatchMatMul { transpose_a: false, .. } => x.shape.last().copied(),
        _ => task.op.weight_axis().map(|_| x.elements() / x.shape[0]),
    }
}

/// Rounds each row to 256 levels between its own extremes, as a dynamic-range kernel does.
fn round_rows(length: usize) -> Routine {
    routine(move |inputs, outputs| {
        let rows = cast_mut::<f32>(outputs[0]);
        rows.copy_from_slice(cast(inputs[0]));
        for row in rows.chunks_exact_mut(length) {
            let (mut min, mut max) = ([0.0], [0.0]);
            let is_finite = channel_min_max(row, &mut min, &mut max);
            let scale = (max[0] - min[0]) / 255.0;
            if is_finite && scale.is_normal() {
                fake_quantize(row, scale, (-min[0] / scale).round() as i32, (0, 255));
            }
        }
        Ok(())
    })
}
