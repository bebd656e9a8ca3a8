//! Operators that read or write elements by index.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{
    Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Tensor, TensorType, ValueId, shape,
};

use super::Translation::{Moves, One};
use super::arithmetic::{compare_number, select};
use super::{Table, table_size, tabulate};
use crate::import::builder::Builder;
use crate::import::compose::{sizes, unstack};
use crate::import::onnx::call::{Call, known_scalar, unsupported_mode};

pub(super) const OPS: Table = &[
    ("Compress", Moves(compress)),
    ("Gather", Moves(gather)),
    ("GatherElements", Moves(gather_elements)),
    ("GatherND", Moves(gather_nd)),
    ("OneHot", One(one_hot)),
    ("ReverseSequence", Moves(reverse_sequence)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", One(scatter_nd)),
    ("Trilu", One(triangle)),
];

/// The `count` elements along `axis` that `source` names: a slice if they are evenly spaced.
pub(super) fn pick(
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
fn from_start(b: &mut Builder, indices: ValueId, limits: &[usize]) -> Result<ValueId> {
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

fn wrap_negative(b: &mut Builder, indices: ValueId, limits: Vec<i64>) -> Result<ValueId> {
    let shape = if limits.len() == 1 { vec![] } else { vec![limits.len()] };
    let limits = b.literal(Tensor::from_i64(TensorType::new(b.dtype_of(indices), shape), limits));
    let (is_negative, shifted) =
        (compare_number(b, Comparison::Less, indices, 0.0)?, b.binary(Binary::Add, indices, limits)?);
    select(b, is_negative, shifted, indices)
}

/// Along `axis` of `x`, the elements at `indices`, which are not negative.
fn take(b: &mut Builder, x: ValueId, axis: usize, indices: ValueId) -> Result<ValueId> {
    let Some(known) = b.constant_of(indices).map(Tensor::to_i64) else {
        return b.add(Op::Gather { axis, batch_dims: 0 }, &[x, indices]);
    };
    let (shape, picked) = (b.shape_of(x), pick(b, x, axis, known.len(), |at| known[at])?);
    b.reshape(picked, &[&shape[..axis], &b.shape_of(indices), &shape[axis + 1..]].concat())
}

fn gather(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, indices, axis) = (call.input(0)?, call.input(1)?, call.axis(b, 0)?);
    // Token ids are never negative, and LiteRT stops with an error on one that is.
    let is_embedding = b.constant_of(x).is_some() && (axis, b.rank_of(x)) == (0, 2) && b.constant_of(indices).is_none();
    let indices = if is_embedding { indices } else { from_start(b, indices, &[b.shape_of(x)[axis]])? };
    take(b, x, axis, indices)
}

fn compress(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let kept = call.known(b, 1, "condition")?.iter().positions(|&keep| keep != 0).collect_vec();
    let (x, axis) = match call.int("axis")? {
        Some(_) => (x, call.axis(b, 0)?),
        None => (flattened(b, x)?, 0),
    };
    if kept.last().is_some_and(|&last| last >= b.shape_of(x)[axis]) {
        return Err(Error::model("its condition is longer than its input"));
    }
    pick(b, x, axis, kept.len(), |at| kept[at] as i64)
}

fn flattened(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    b.reshape(x, &[b.type_of(x).elements()])
}

/// The row-major positions in `x` that the elementwise `indices` along `axis` stand for.
fn positions(b: &mut Builder, x: ValueId, indices: ValueId, axis: usize) -> Result<ValueId> {
    let (shape, within) = (b.shape_of(x), b.shape_of(indices));
    let others = (0..shape.len()).filter(|&other| other != axis).collect_vec();
    if within.len() != shape.len() || others.iter().any(|&other| within[other] > shape[other]) {
        return Err(Error::model(format!("indices of shape {within:?} do not fit a tensor of shape {shape:?}")));
    }
    let mut rows = within;
    rows[axis] = 1;
    let (strides, row_strides) = (shape::strides(&shape), shape::strides(&rows));
    let row_start =
        |at| others.iter().map(|&other| at / row_strides[other] % rows[other] * strides[other]).sum::<usize>();
    let starts = tabulate(b, TensorType::new(DType::I32, rows.clone()), |at| row_start(at) as i64)?;
    let indices = from_start(b, indices, &[shape[axis]]).and_then(|indices| b.cast(indices, DType::I32))?;
    b.binary_number(Binary::Mul, indices, strides[axis] as f64).and_then(|steps| b.binary(Binary::Add, steps, starts))
}

fn gather_elements(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    take_elements(b, call.input(0)?, call.input(1)?, call.axis(b, 0)?)
}

fn take_elements(b: &mut Builder, x: ValueId, indices: ValueId, axis: usize) -> Result<ValueId> {
    let (positions, flat) = (positions(b, x, indices, axis)?, flattened(b, x)?);
    take(b, flat, 0, positions)
}

fn reverse_sequence(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, lengths) = (call.input(0)?, call.input(1)?);
    let (shape, strides) = (b.shape_of(x), shape::strides(&b.shape_of(x)));
    let axis = |name, default| shape::axis(call.int(name)?.unwrap_or(default), shape.len());
    let (batch, time) = (axis("batch_axis", 1)?, axis("time_axis", 0)?);
    if b.constant_of(lengths).is_none() {
        return b.add(Op::ReverseSequence { axis: time, batch_axis: batch }, &[x, lengths]);
    }
    // TFLite Micro has no REVERSE_SEQUENCE, but it has a gather.
    let lengths = call.known(b, 1, "sequence lengths")?;
    if lengths.len() != shape[batch] || sizes(&lengths, "sequence lengths")?.iter().any(|&length| length > shape[time])
    {
        return Err(Error::model(format!("its sequence lengths do not fit a tensor of shape {shape:?}")));
    }
    let indices = tabulate(b, TensorType::new(DType::I32, shape.clone()), |at| {
        let (step, length) = ((at / strides[time] % shape[time]) as i64, lengths[at / strides[batch] % shape[batch]]);
        if step < length { length - 1 - step } else { step }
    })?;
    take_elements(b, x, indices, time)
}

/// The slices of `x` that tuples of `indices` address, after `batch_dims` shared axes: `x` with one
/// such slice a row, and the row of each tuple.
fn addressed_rows(b: &mut Builder, x: ValueId, indices: ValueId, batch_dims: usize) -> Result<(ValueId, ValueId)> {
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
    let starts = tabulate(b, TensorType::new(DType::I32, tuples), |at| (at * batch_size) as i64)?;
    let table = b.reshape(x, &[&[shape[..end].iter().product()], &shape[end..]].concat())?;
    Ok((table, b.binary(Binary::Add, rows, starts)?))
}

fn gather_nd(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let batch_dims = sizes(&[call.int("batch_dims")?.unwrap_or(0)], "batch_dims")?[0];
    let (table, rows) = addressed_rows(b, call.input(0)?, call.input(1)?, batch_dims)?;
    take(b, table, 0, rows)
}

fn scatter_nd(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (table, rows) = addressed_rows(b, call.input(0)?, call.input(1)?, 0)?;
    scatter(b, call, table, rows)
}

fn scatter_elements(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, axis) = (call.input(0)?, call.axis(b, 0)?);
    let (positions, flat) = (positions(b, x, call.input(1)?, axis)?, flattened(b, x)?);
    scatter(b, call, flat, positions)
}

/// Writes the third operand to `rows` of `table`, which is the first operand reshaped.
fn scatter(b: &mut Builder, call: &Call<'_>, table: ValueId, rows: ValueId) -> Result<ValueId> {
    let (shape, count) = (b.shape_of(table), b.type_of(rows).elements());
    let updates = b.reshape(call.input(2)?, &[&[count], &shape[1..]].concat())?;
    let rows = b.reshape(rows, &[count, 1])?;
    let result = match call.text("reduction", "none")? {
        _ if count == 0 => table,
        "none" => overwrite(b, table, rows, updates)?,
        "add" => {
            b.add(Op::ScatterNd { shape }, &[rows, updates]).and_then(|sums| b.binary(Binary::Add, table, sums))?
        }
        other => return Err(unsupported_mode("reduction", other)),
    };
    b.reshape(result, &b.shape_of(call.input(0)?))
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

fn one_hot(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let depth = sizes(&[known_scalar(b, call.input(1)?, "depth")?], "depth")?[0];
    let dtype = if b.dtype_of(call.input(0)?) == DType::I64 { DType::I64 } else { DType::I32 };
    let indices = b.cast(call.input(0)?, dtype)?;
    let axis = shape::axis(call.int("axis")?.unwrap_or(-1), b.rank_of(indices) + 1)?;
    let [off, on] = unstack(b, call.input(2)?, 0)?[..] else {
        return Err(Error::model("it needs one value for off and one for on"));
    };
    let indices = wrap_negative(b, indices, vec![depth as i64])?;
    b.add(Op::OneHot { depth, axis }, &[indices, on, off])
}

fn triangle(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, diagonal, upper) = (call.input(0)?, call.known_scalar(b, 1, "k")?.unwrap_or(0), call.flag("upper", true)?);
    let [.., rows, columns] = b.shape_of(x)[..] else {
        return Err(Error::model("it needs at least two axes"));
    };
    let kept = tabulate(b, TensorType::new(DType::Bool, [rows, columns]), |at| {
        let offset = (at % columns) as i64 - (at / columns) as i64;
        i64::from(if upper { offset >= diagonal } else { offset <= diagonal })
    })?;
    let zero = b.number(0.0, x);
    select(b, kept, x, zero)
}
