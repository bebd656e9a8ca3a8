//! Ops that only copy elements, whatever their type.

mod indexed;
mod picked;
mod strided;

use bytemuck::Pod;
use quantize_graph::{DType, Op, Tensor, TensorType};

use crate::kernel::{Routine, Task};

/// Whether the output is the input's data under another shape.
pub(crate) fn is_alias(task: &Task) -> bool {
    let keeps_order = match task.op {
        Op::Reshape { .. } => true,
        Op::Transpose { permutation } => permutation.iter().filter(|&&axis| task.input(0).shape[axis] != 1).is_sorted(),
        _ => false,
    };
    keeps_order && keeps_meaning(task)
}

/// A routine, if the op only copies and raw elements mean the same on both sides.
pub(crate) fn plan(task: &Task) -> Option<Routine> {
    if !keeps_meaning(task) {
        return None;
    }
    match task.output().dtype.size() {
        1 => plan_for::<u8>(task),
        2 => plan_for::<u16>(task),
        4 => plan_for::<u32>(task),
        _ => plan_for::<u64>(task),
    }
}

fn plan_for<T: Pod + Send + Sync>(task: &Task) -> Option<Routine> {
    picked::plan::<T>(task).or_else(|| indexed::plan::<T>(task)).or_else(|| strided::plan::<T>(task))
}

fn keeps_meaning(task: &Task) -> bool {
    let data = &task.inputs[task.op.data_operands(task.inputs.len())];
    let output = task.output();
    let mut types = data.iter().map(|operand| operand.ty()).chain(task.outputs.iter().copied());
    (!output.is_quantized() || output.scale_and_zero().is_some())
        && types.all(|ty| ty.dtype == output.dtype && ty.quantization == output.quantization)
}

/// The raw element of `ty` that stands for `number`.
fn element<T: Pod>(ty: &TensorType, number: f32) -> T {
    let tensor = match ty.dtype {
        _ if ty.is_quantized() => Tensor::quantize(ty.with_shape([]), &[number]),
        DType::F32 => Tensor::scalar(number),
        dtype => Tensor::from_f64(dtype, [], [number.into()]),
    };
    bytemuck::pod_read_unaligned(tensor.bytes())
}

pub(crate) use indexed::{Indices, slice_offset};
pub use strided::transposed;
