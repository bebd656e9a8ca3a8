//! Reading and writing elements by index.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{
    Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Tensor, TensorType, ValueId, shape,
};

use super::{compare_number, count_along, select, table_size, tabulate};
use crate::import::builder::Builder;

/// Beyond any matrix, and within int32.
const FARTHEST_DIAGONAL: i64 = 1 << 30;

/// The `count` elements along `axis` that `source` names: a slice if they are evenly spaced.
pub(crate) fn pick(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    count: usize,
    source: impl Fn(usize) -> i64,
) -> Result<ValueId> {
    let indices = (0..table_size(&[count])?).map(source).collect_vec();
    let first = indices.first().map_or(0, |&first| first as usize);
    match indices.iter().tuple_windows().map(|(this, next)| next - this).all_equal_value() {
        Err(None) | Ok(1) => b.narrow(x, axis, first, count),
        Ok(stride @ 2..) => {
            let mut size = b.shape_of(x);
            let (mut begin, mut step) = (vec![0; size.len()], vec![1; size.len()]);
            (begin[axis], size[axis], step[axis]) = (first, count, stride as usize);
            b.add(Op::Slice { begin, size, step }, &[x])
        }
        _ => {
            let indices = b.literal(Tensor::from_i64(TensorType::new(DType::I32, [count]), indices));
            b.add(Op::Gather { axis, batch_dims: 0 }, &[x, indices])
        }
    }
}

/// Makes indices that count from the end count from the start, as TFLite needs. `limits` are the
/// sizes that they index: one, or one for each position along their last axis.
pub(crate) fn from_start(b: &mut Builder, indices: ValueId, limits: &[usize]) -> Result<ValueId> {
    let limits = limits.iter().map(|&limit| limit as i64).collect_vec();
    if !matches!(b.dtype_of(indices), DType::I32 | DType::I64) {
        return Err(Error::model("its indices must be int32 or int64"));
    }
    if let Some(known) = b.constant_of(indices) {
        let mut pairs = known.to_i64().into_iter().zip(limits.iter().cycle());
        if let Some((index, limit)) = pairs.find(|&(index, &limit)| !(-limit..limit).contains(&index)) {
            return Err(Error::model(format!("its index {index} is outside an axis of size {limit}")));
        }
    }
    wrap_negative(b, indices, limits)
}

pub(crate) fn wrap_negative(b: &mut Builder, indices: ValueId, limits: Vec<i64>) -> Result<ValueId> {
    let shape = if limits.len() == 1 { vec![] } else { vec![limits.len()] };
    let limits = b.literal(Tensor::from_i64(TensorType::new(b.dtype_of(indices), shape), limits));
    let (is_negative, shifted) =
        (compare_number(b, Comparison::Less, indices, 0.0)?, b.binary(Binary::Add, indices, limits)?);
    select(b, is_negative, shifted, indices)
}

/// Along `axis` of `x`, the elements at `indices`, which are not negative.
pub(crate) fn take(b: &mut Builder, x: ValueId, axis: usize, indices: ValueId) -> Result<ValueId> {
    let Some(known) = b.constant_of(indices).filter(|_| !b.has_open_sizes()).map(Tensor::to_i64) else {
        return b.add(Op::Gather { axis, batch_dims: 0 }, &[x, indices]);
    };
    let (shape, picked) = (b.shape_of(x), pick(b, x, axis, known.len(), |at| known[at])?);
    b.reshape(picked, &[&shape[..axis], &b.shape_of(indices), &shape[axis + 1..]].concat())
}

pub(crate) fn flattened(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    b.reshape(x, &[b.type_of(x).elements()])
}

/// The row-major positions in `x` that the elementwise `indices` along `axis` stand for.
pub(crate) fn positions(b: &mut Builder, x: ValueId, indices: ValueId, axis: usize) -> Result<ValueId> {
    let (shape, within) = (b.shape_of(x), b.shape_of(indices));
    let others = (0..shape.len()).filter(|&other| other != axis).collect_vec();
    if within.len() != shape.len() || others.iter().any(|&other| within[other] > shape[other]) {
        return Err(Error::model(format!("indices of shape {within:?} do not fit a tensor of shape {shape:?}")));
    }
    let (strides, mut starts) = (shape::strides(&shape), b.literal(Tensor::scalar(0i32)));
    for other in others {
        let places = count_along(b, within[other], other, shape.len())?;
        let steps = b.binary_number(Binary::Mul, places, strides[other] as f64)?;
        starts = b.binary(Binary::Add, starts, steps)?;
    }
    let indices = from_start(b, indices, &[shape[axis]]).and_then(|indices| b.cast(indices, DType::I32))?;
    b.binary_number(Binary::Mul, indices, strides[axis] as f64).and_then(|steps| b.binary(Binary::Add, steps, starts))
}

pub(crate) fn take_elements(b: &mut Builder, x: ValueId, indices: ValueId, axis: usize) -> Result<ValueId> {
    let (positions, flat) = (positions(b, x, indices, axis)?, flattened(b, x)?);
    take(b, flat, 0, positions)
}

/// The slices of `x` that tuples of `indices` address, after `batch_dims` shared axes: `x` with one
/// such slice a row, and the row of each tuple.
pub(crate) fn addressed_rows(
    b: &mut Builder,
    x: ValueId,
    indices: ValueId,
    batch_dims: usize,
) -> Result<(ValueId, ValueId)> {
    let (shape, mut tuples) = (b.shape_of(x), b.shape_of(indices));
    let depth = tuples.pop().unwrap_or(0);
    let end = batch_dims.saturating_add(depth);
    if depth == 0 || end > shape.len() || !tuples.starts_with(&shape[..batch_dims]) {
        return Err(Error::unsupported(format!("its indices do not address a tensor of shape {shape:?}")));
    }
    let strides = shape::strides(&shape[..end]);
    let indices = from_start(b, indices, &shape[batch_dims..end]).and_then(|indices| b.cast(indices, DType::I32))?;
    let steps = tabulate(b, TensorType::new(DType::I32, [depth]), |at| strides[batch_dims + at] as i64)?;
    let rows = b
        .binary(Binary::Mul, indices, steps)
        .and_then(|steps| b.reduce(Reduction::Sum, steps, &[tuples.len()], false))?;
    tuples[batch_dims..].fill(1);
    let batch_size: usize = shape[batch_dims..end].iter().product();
    let batches = count_along(b, tuples.iter().product(), 0, 1).and_then(|numbers| b.reshape(numbers, &tuples))?;
    let starts = b.binary_number(Binary::Mul, batches, batch_size as f64)?;
    let table = b.reshape(x, &[&[shape[..end].iter().product()], &shape[end..]].concat())?;
    Ok((table, b.binary(Binary::Add, rows, starts)?))
}

/// `table` with `updates` written to its `rows`, or added to them.
pub(crate) fn scatter_rows(
    b: &mut Builder,
    table: ValueId,
    rows: ValueId,
    updates: ValueId,
    adds: bool,
) -> Result<ValueId> {
    let (shape, count) = (b.shape_of(table), b.type_of(rows).elements());
    let updates = b.reshape(updates, &[&[count], &shape[1..]].concat())?;
    let rows = b.reshape(rows, &[count, 1])?;
    if count == 0 {
        return Ok(table);
    }
    if !adds {
        return overwrite(b, table, rows, updates);
    }
    b.add(Op::ScatterNd { shape }, &[rows, updates]).and_then(|sums| b.binary(Binary::Add, table, sums))
}

/// `table`, with each of its `rows` combined by `kind` with the updates for it. That is a maximum, a minimum or a product.
pub(crate) fn scatter_combining(
    b: &mut Builder,
    table: ValueId,
    rows: ValueId,
    updates: ValueId,
    kind: Reduction,
) -> Result<ValueId> {
    let (shape, count) = (b.shape_of(table), b.type_of(rows).elements());
    let (length, rest) = (shape[0], shape[1..].iter().product());
    table_size(&[count, length, rest])?;
    let (rows, updates) = (b.reshape(rows, &[count, 1, 1])?, b.reshape(updates, &[count, 1, rest])?);
    let (own, flat) = (count_along(b, length, 1, 3)?, b.reshape(table, &[1, length, rest])?);
    let idle = if kind == Reduction::Product { b.number(1.0, table) } else { flat };
    let terms = b.add(Op::Compare(Comparison::Equal), &[rows, own]).and_then(|hits| select(b, hits, updates, idle))?;
    let combined = b.concat(&[flat, terms], 0).and_then(|all| b.reduce(kind, all, &[0], false))?;
    b.reshape(combined, &shape)
}

/// SCATTER_ND can only sum into zeros, and has no quantized form. So the updates are put after the
/// table, and each row is gathered from one or the other.
fn overwrite(b: &mut Builder, table: ValueId, rows: ValueId, updates: ValueId) -> Result<ValueId> {
    let (length, count) = (b.shape_of(table)[0], b.shape_of(updates)[0]);
    let both = b.concat(&[table, updates], 0)?;
    if let Some(rows) = b.constant_of(rows) {
        let written: HashMap<_, _> = rows.to_i64().into_iter().zip(length as i64..).collect();
        return pick(b, both, 0, length, |row| written.get(&(row as i64)).copied().unwrap_or(row as i64));
    }
    // Comparing each row with each index lets the last of several updates win, as in ONNX Runtime.
    table_size(&[count, length])?;
    let own = tabulate(b, TensorType::new(DType::I32, [length]), |row| row as i64)?;
    let new = tabulate(b, TensorType::new(DType::I32, [count, 1]), |update| (length + update) as i64)?;
    let sources = b.add(Op::Compare(Comparison::Equal), &[rows, own]).and_then(|hits| select(b, hits, new, own))?;
    b.reduce(Reduction::Max, sources, &[0], false).and_then(|sources| take(b, both, 0, sources))
}

/// For each row and column of a matrix, whether `column − row` lies within `band`.
pub(crate) fn band_mask(b: &mut Builder, [rows, columns]: [usize; 2], band: [Option<i64>; 2]) -> Result<ValueId> {
    table_size(&[rows, columns])?;
    let (row, column) = (count_along(b, rows, 0, 2)?, count_along(b, columns, 1, 2)?);
    let mut mask = b.literal(Tensor::from_f64(DType::Bool, [1, 1], [1.0]));
    for (bound, comparison) in band.into_iter().zip([Comparison::GreaterEqual, Comparison::LessEqual]) {
        let Some(bound) = bound else { continue };
        let limit = b.binary_number(Binary::Add, row, bound.clamp(-FARTHEST_DIAGONAL, FARTHEST_DIAGONAL) as f64)?;
        let is_inside = b.add(Op::Compare(comparison), &[column, limit])?;
        mask = b.binary(Binary::LogicalAnd, mask, is_inside)?;
    }
    Ok(mask)
}

/// `x` with zeros below a `diagonal` of its last two axes, or above it.
pub(crate) fn triangle_of(b: &mut Builder, x: ValueId, diagonal: i64, is_upper: bool) -> Result<ValueId> {
    let [.., rows, columns] = b.shape_of(x)[..] else {
        return Err(Error::model("it needs at least two axes"));
    };
    let kept = band_mask(b, [rows, columns], if is_upper { [Some(diagonal), None] } else { [None, Some(diagonal)] })?;
    let zero = b.number(0.0, x);
    select(b, kept, x, zero)
}
