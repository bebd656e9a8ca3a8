//! Ops in which an operand says where each output comes from.

use bytemuck::Pod;
use ndarray::{ArrayView, ArrayViewMut, AxisDescription, IxDyn, Slice};
use quantize_graph::{DType, Error, Op, Result};

use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::walk::{Walk, around};

/// The data of an int32 or int64 tensor.
#[derive(Clone, Copy)]
pub(crate) struct Indices<'a>(pub &'a [u8], pub DType);

impl Indices<'_> {
    fn get(self, position: usize) -> i64 {
        if self.1 == DType::I32 { cast::<i32>(self.0)[position].into() } else { cast::<i64>(self.0)[position] }
    }

    pub fn checked(self, position: usize, size: usize) -> Result<usize> {
        let index = self.get(position);
        usize::try_from(index).ok().filter(|&index| index < size).ok_or_else(|| {
            Error::data(format!("the index {index} is out of range for an axis of {size} elements"))
                .help("check that the samples hold valid indices for this model")
        })
    }

    /// Unlike an index, a length may equal the `size` of its axis.
    fn length(self, position: usize, size: usize) -> Result<usize> {
        let length = self.get(position);
        usize::try_from(length).ok().filter(|&length| length <= size).ok_or_else(|| {
            Error::data(format!("the sequence length {length} is out of range for an axis of {size} elements"))
                .help("check that the samples hold valid lengths for this model")
        })
    }
}

/// Which slice of a tensor the `position`th n-dimensional index picks. `axes` are those that it addresses.
pub(crate) fn slice_offset(indices: Indices, position: usize, axes: &[usize]) -> Result<usize> {
    let mut sizes = axes.iter().enumerate();
    sizes.try_fold(0, |slice, (axis, &size)| Ok(slice * size + indices.checked(position * axes.len() + axis, size)?))
}

pub(super) fn plan<T: Pod + Send + Sync>(task: &Task) -> Option<Routine> {
    let (first, second) = (task.input(0), task.inputs.get(1)?.ty());
    Some(match *task.op {
        Op::Gather { axis, batch_dims } => {
            let ([_, size, length], dtype) = (around(&first.shape, axis), second.dtype);
            let tables: usize = first.shape[batch_dims..axis].iter().product();
            let picks: usize = second.shape[batch_dims..].iter().product();
            gather::<T>(0, length, move |indices, run| {
                let table = run / picks;
                Ok(table * size + Indices(indices, dtype).checked(table / tables * picks + run % picks, size)?)
            })
        }
        Op::GatherNd => {
            let (axes, rest) = first.shape.split_at(*second.shape.last()?);
            let (axes, dtype) = (axes.to_vec(), second.dtype);
            gather::<T>(0, rest.iter().product(), move |indices, run| slice_offset(Indices(indices, dtype), run, &axes))
        }
        Op::ReverseSequence { axis, batch_axis } => {
            // What follows both axes stays together, so the strides are counted in such runs.
            let (outer, rest) = first.shape.split_at(axis.max(batch_axis) + 1);
            let [[_, steps, stride], [_, batch, batch_stride]] = [axis, batch_axis].map(|axis| around(outer, axis));
            let dtype = second.dtype;
            gather::<T>(0, rest.iter().product(), move |lengths, run| {
                let length = Indices(lengths, dtype).length(run / batch_stride % batch, steps)?;
                let step = run / stride % steps;
                Ok(if step < length { run - step * stride + (length - 1 - step) * stride } else { run })
            })
        }
        Op::EmbeddingLookup => {
            let [_, rows, length] = around(&second.shape, 0);
            gather::<T>(1, length, move |indices, run| Indices(indices, DType::I32).checked(run, rows))
        }
        Op::OneHot { depth, axis } => {
            let (inner, dtype) = (first.shape[axis..].iter().product::<usize>(), first.dtype);
            routine(move |inputs, outputs| {
                let (output, indices) = (cast_mut::<T>(outputs[0]), Indices(inputs[0], dtype));
                output.fill(cast(inputs[2])[0]);
                for position in 0..inputs[0].len() / dtype.size() {
                    if let Some(hot) = usize::try_from(indices.get(position)).ok().filter(|&hot| hot < depth) {
                        output[(position / inner * depth + hot) * inner + position % inner] = cast(inputs[1])[0];
                    }
                }
                Ok(())
            })
        }
        Op::UpdateSlice => {
            let (whole, part) = (IxDyn(&second.shape), IxDyn(&task.input(2).shape));
            routine(move |inputs, outputs| {
                outputs[0].copy_from_slice(inputs[1]);
                let misfit = |_| Error::internal("an update does not fill its shape");
                let mut output = ArrayViewMut::from_shape(whole.clone(), cast_mut::<T>(outputs[0])).map_err(misfit)?;
                let update = ArrayView::from_shape(part.clone(), cast::<T>(inputs[2])).map_err(misfit)?;
                let span = |axis: AxisDescription| {
                    let (start, size) = (cast::<i32>(inputs[0])[axis.axis.index()], part[axis.axis.index()]);
                    let start = usize::try_from(start).unwrap_or(0).min(axis.len - size);
                    Slice::from(start..start + size)
                };
                output.slice_each_axis_mut(span).assign(&update);
                Ok(())
            })
        }
        Op::Select => {
            let walk = Walk::broadcast(&task.output().shape, [&first.shape, &second.shape, &task.input(2).shape]);
            routine(move |inputs, outputs| {
                let (if_true, if_false) = (cast::<T>(inputs[1]), cast::<T>(inputs[2]));
                for (output, [condition, yes, no]) in cast_mut(outputs[0]).iter_mut().zip(walk.elements()) {
                    *output = if inputs[0][condition] != 0 { if_true[yes] } else { if_false[no] };
                }
                Ok(())
            })
        }
        _ => return None,
    })
}

/// Copies runs of `length` from operand `table`. `source` says which, given the other operand.
fn gather<T: Pod>(
    table: usize,
    length: usize,
    source: impl Fn(&[u8], usize) -> Result<usize> + Send + Sync + 'static,
) -> Routine {
    routine(move |inputs, outputs| {
        for (position, run) in cast_mut::<T>(outputs[0]).chunks_exact_mut(length.max(1)).enumerate() {
            run.copy_from_slice(&cast(inputs[table])[source(inputs[1 - table], position)? * length..][..length]);
        }
        Ok(())
    })
}
