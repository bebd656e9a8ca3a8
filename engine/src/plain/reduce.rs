//! Ops that combine or rank the elements along some axes.

use std::cmp::Ordering;

use ndarray::{ArrayView1, ArrayView3, ArrayViewMut3, Axis};
use quantize_graph::shape::permuted;
use quantize_graph::{Binary, Reduction, Result, Tensor, TensorType};

use super::Number;
use crate::movement::{Indices, slice_offset};
use crate::walk::{Walk, around, dense_steps};

/// Where each reduced group starts, and where its members are from there.
pub(crate) fn groups(shape: &[usize], axes: &[usize]) -> [Walk<1>; 2] {
    let kept: Vec<_> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    [&kept[..], axes].map(|axes| Walk::new(&permuted(shape, axes), [0], [&permuted(&dense_steps(shape), axes)]))
}

pub(super) fn reduce<T: Number>(kind: Reduction, x: &Tensor, axes: &[usize]) -> Vec<T> {
    let (values, [starts, members]) = (T::load(x), groups(x.shape(), axes));
    let reduced = |[start]: [usize; 1]| T::reduce(kind, x.dtype(), members.elements().map(|[at]| values[start + at]));
    starts.elements().map(reduced).collect()
}

/// Where along `axis` the first element is that none `beats`.
pub(super) fn position<T: Number>(x: &Tensor, axis: usize, ty: &TensorType, beats: impl Fn(&T, &T) -> bool) -> Tensor {
    let values = T::load(x);
    let values = ArrayView3::from_shape(around(x.shape(), axis), &values).expect("a tensor fills its shape");
    let best_of = |lane: ArrayView1<'_, T>| {
        (1..lane.len()).fold(0, |best, at| if beats(&lane[at], &lane[best]) { at } else { best })
    };
    Tensor::from_i64(ty.clone(), values.lanes(Axis(1)).into_iter().map(|lane| best_of(lane) as i64))
}

pub(super) fn cumsum<T: Number>(x: &Tensor, axis: usize, exclusive: bool, reverse: bool) -> Vec<T> {
    let mut values = T::load(x).into_owned();
    let mut view = ArrayViewMut3::from_shape(around(x.shape(), axis), &mut values).expect("a tensor fills its shape");
    if reverse {
        view.invert_axis(Axis(1));
    }
    for lane in view.lanes_mut(Axis(1)) {
        let mut sum = T::default();
        for value in lane {
            let next = sum.binary(Binary::Add, *value);
            (*value, sum) = (if exclusive { sum } else { next }, next);
        }
    }
    values
}

/// The first of equal elements comes first, and NaN before all others.
pub(super) fn top_k<T: Number>(x: &Tensor, k: usize, outputs: &[&TensorType]) -> Vec<Tensor> {
    let (mut values, mut positions) = (Vec::new(), Vec::new());
    for row in T::load(x).chunks_exact(x.shape()[x.shape().len() - 1]) {
        let mut order: Vec<usize> = (0..row.len()).collect();
        let descending = |a: T, b: T| b.is_nan().cmp(&a.is_nan()).then(b.partial_cmp(&a).unwrap_or(Ordering::Equal));
        order.sort_by(|&a, &b| descending(row[a], row[b]));
        values.extend(order[..k].iter().map(|&at| row[at]));
        positions.extend(order[..k].iter().map(|&at| at as i64));
    }
    vec![T::store(outputs[0], values), Tensor::from_i64(outputs[1].clone(), positions)]
}

pub(super) fn scatter<T: Number>(indices: &Tensor, updates: &Tensor, shape: &[usize]) -> Result<Vec<T>> {
    let (axes, rest) = shape.split_at(indices.shape()[indices.shape().len() - 1]);
    let mut values = vec![T::default(); shape.iter().product()];
    for (position, update) in T::load(updates).chunks_exact(rest.iter().product()).enumerate() {
        let slice = slice_offset(Indices(indices.bytes(), indices.dtype()), position, axes)?;
        for (value, &addend) in values[slice * update.len()..].iter_mut().zip(update) {
            *value = value.binary(Binary::Add, addend);
        }
    }
    Ok(values)
}
