//! Arithmetic on shapes and axes.

use crate::{Error, Result};

/// The shape that NumPy broadcasting gives `a` and `b`.
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let rank = a.len().max(b.len());
    let sizes = with_rank(a, rank).into_iter().zip(with_rank(b, rank));
    sizes
        .map(|sizes| match sizes {
            (size, 1) | (1, size) => Ok(size),
            (size, other) if size == other => Ok(size),
            _ => Err(Error::model(format!("shapes {a:?} and {b:?} do not broadcast"))),
        })
        .collect()
}

/// `shape` with leading ones, up to `rank` axes.
pub fn with_rank(shape: &[usize], rank: usize) -> Vec<usize> {
    std::iter::repeat_n(1, rank.saturating_sub(shape.len())).chain(shape.iter().copied()).collect()
}

/// How many elements one step along each axis skips, in row-major order.
pub fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// Resolves an axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    usize::try_from(if axis < 0 { axis + rank as i64 } else { axis })
        .ok()
        .filter(|&resolved| resolved < rank)
        .ok_or_else(|| Error::model(format!("axis {axis} is out of range for a tensor with {rank} axes")))
}

/// Reorders one item an axis, as a transpose by `permutation` does.
pub fn permuted<T: Clone>(items: &[T], permutation: &[usize]) -> Vec<T> {
    permutation.iter().map(|&axis| items[axis].clone()).collect()
}

/// The permutation that undoes `permutation`.
pub fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    for (to, &from) in permutation.iter().enumerate() {
        inverse[from] = to;
    }
    inverse
}

pub fn is_permutation(permutation: &[usize]) -> bool {
    (0..permutation.len()).all(|axis| permutation.contains(&axis))
}

/// Whether transposing a tensor of `shape` changes the order of its elements.
pub fn moves_data(shape: &[usize], permutation: &[usize]) -> bool {
    !permutation.iter().filter(|&&axis| shape[axis] != 1).is_sorted()
}
