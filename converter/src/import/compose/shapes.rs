//! Ops that make or change shapes.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Result, Tensor, TensorType, ValueId, shape};

/// Longer ranges and unstackings than any real model has.
const MAX_RANGE: usize = 1 << 26;
const MAX_PARTS: usize = 1 << 16;

/// Sizes from a file, which must not be negative; `what` names them in the error.
pub(crate) fn sizes(values: &[i64], what: &str) -> Result<Vec<usize>> {
    let size = |&value: &i64| usize::try_from(value).ok().filter(|&size| size <= TensorType::MAX_ELEMENTS);
    values
        .iter()
        .map(size)
        .collect::<Option<_>>()
        .ok_or_else(|| Error::model(format!("its {what} {values:?} is out of range")))
}

/// The shape of `x`, as a constant.
pub(crate) fn shape_tensor(b: &mut impl Build, x: ValueId, dtype: DType) -> ValueId {
    let shape = b.shape_of(x);
    b.literal(Tensor::from_i64(TensorType::new(dtype, [shape.len()]), shape.iter().map(|&size| size as i64)))
}

/// Reshapes to `wanted`, where one size may be −1.
pub(crate) fn reshape_inferring(b: &mut impl Build, x: ValueId, wanted: &[i64]) -> Result<ValueId> {
    b.reshape(x, &inferred_shape(b, x, wanted)?)
}

/// `wanted`, with what the elements of `x` leave for a size of −1.
pub(crate) fn inferred_shape(b: &impl Build, x: ValueId, wanted: &[i64]) -> Result<Vec<usize>> {
    let mut wanted = wanted.to_vec();
    let unknown = wanted.iter().position(|&size| size == -1).inspect(|&axis| wanted[axis] = 1);
    let mut shape = sizes(&wanted, "shape")?;
    if let Some(axis) = unknown {
        let rest = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        shape[axis] = b.type_of(x).elements().checked_div(rest).unwrap_or(0);
    }
    Ok(shape)
}

/// Drops `axes`, or every axis of size 1 if there are none.
pub(crate) fn squeeze(b: &mut impl Build, x: ValueId, axes: &[i64]) -> Result<ValueId> {
    let from = b.shape_of(x);
    let axes = axes.iter().map(|&axis| shape::axis(axis, from.len())).collect::<Result<Vec<_>>>()?;
    if let Some(axis) = axes.iter().find(|&&axis| from[axis] != 1) {
        return Err(Error::model(format!("axis {axis} of shape {from:?} cannot be squeezed")));
    }
    let stays = |axis: &usize| if axes.is_empty() { from[*axis] != 1 } else { !axes.contains(axis) };
    b.reshape(x, &(0..from.len()).filter(stays).map(|axis| from[axis]).collect::<Vec<_>>())
}

/// Adds an axis of size 1, at `axis` of the result.
pub(crate) fn expand_dims(b: &mut impl Build, x: ValueId, axis: i64) -> Result<ValueId> {
    let mut shape = b.shape_of(x);
    shape.insert(shape::axis(axis, shape.len() + 1)?, 1);
    b.reshape(x, &shape)
}

/// Joins equal shapes along a new axis.
pub(crate) fn stack(b: &mut impl Build, parts: &[ValueId], axis: i64) -> Result<ValueId> {
    let mut shape = b.shape_of(*parts.first().ok_or_else(|| Error::model("it has nothing to stack"))?);
    let axis = shape::axis(axis, shape.len() + 1)?;
    if parts.iter().any(|&part| b.type_of(part).shape != shape) {
        return Err(Error::model("the tensors that it stacks differ in shape"));
    }
    // Joining along the next axis gives the same order, with one reshape in place of one a part.
    let joined = if axis < shape.len() {
        b.concat(parts, axis)?
    } else {
        let columns = parts.iter().map(|&part| expand_dims(b, part, -1)).collect::<Result<Vec<_>>>()?;
        b.concat(&columns, axis)?
    };
    shape.insert(axis, parts.len());
    b.reshape(joined, &shape)
}

/// The shape of `x`, which must have `N` axes.
pub(crate) fn dimensions<const N: usize>(b: &impl Build, x: ValueId) -> Result<[usize; N]> {
    let shape = b.shape_of(x);
    shape[..].try_into().map_err(|_| Error::model(format!("it needs {N} axes, but has a tensor of shape {shape:?}")))
}

/// Refuses to cut a tensor into no parts, or into too many.
pub(crate) fn check_parts(count: usize) -> Result<()> {
    if !(1..=MAX_PARTS).contains(&count) {
        return Err(Error::unsupported(format!("it makes {count} tensors, not between 1 and {MAX_PARTS}")));
    }
    Ok(())
}

/// Takes `x` apart along `axis`, which the parts lack.
pub(crate) fn unstack(b: &mut impl Build, x: ValueId, axis: i64) -> Result<Vec<ValueId>> {
    let mut shape = b.shape_of(x);
    let axis = shape::axis(axis, shape.len())?;
    let count = shape.remove(axis);
    check_parts(count)?;
    b.split(x, axis, &vec![1; count])?.into_iter().map(|part| b.reshape(part, &shape)).collect()
}

/// `start, start + step, …` up to but not including `limit`; all three are scalars of one type.
pub(crate) fn range(b: &mut impl Build, start: &Tensor, limit: &Tensor, step: &Tensor) -> Result<ValueId> {
    if [start, limit, step].iter().any(|bound| bound.elements() != 1) {
        return Err(Error::model("the bounds of a range must be scalars"));
    }
    let dtype = start.dtype();
    if dtype.is_float() {
        let [first, limit, step] = [start, limit, step].map(|bound| f64::from(bound.to_f32()[0]));
        let count = range_length(f64::from(((limit - first) / step) as f32))?;
        return Ok(b.literal(Tensor::from_f64(dtype, [count], (0..count).map(|index| first + index as f64 * step))));
    }
    // A float64 would lose the last digits of a time in nanoseconds.
    let [first, limit, step] = [start, limit, step].map(|bound| i128::from(bound.to_i64()[0]));
    let count = range_length((limit - first) as f64 / step as f64)?;
    let values = (0..count).map(|index| (first + index as i128 * step) as i64);
    Ok(b.literal(Tensor::from_i64(TensorType::new(dtype, [count]), values)))
}

fn range_length(steps: f64) -> Result<usize> {
    let count = steps.ceil();
    if !count.is_finite() || count > MAX_RANGE as f64 {
        return Err(Error::unsupported(format!("its range has {count} elements; the limit is {MAX_RANGE}")));
    }
    Ok(count as usize)
}

/// Leaves out empty parts, such as the cache of a first step.
pub(crate) fn concat(b: &mut impl Build, parts: &[ValueId], axis: usize) -> Result<ValueId> {
    let filled = parts.iter().copied().filter(|&part| b.type_of(part).elements() > 0).collect_vec();
    b.concat(if filled.is_empty() { parts } else { &filled }, axis)
}

/// The lengths of the pieces of `length`, all but the last being `chunk`.
pub(crate) fn chunks(length: usize, chunk: usize) -> Result<Vec<usize>> {
    if chunk == 0 {
        return Err(Error::model("it cuts a tensor into pieces of length 0"));
    }
    check_parts(length.div_ceil(chunk).max(1))?;
    Ok((0..length).step_by(chunk).map(|first| chunk.min(length - first)).collect())
}
