//! Operators that read or write elements by index.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Op, Reduction, Result, TensorType, ValueId, shape};

use super::Translation::{Any, Moves, One};
use super::{Table, one, tabulate};
use crate::import::builder::Builder;
use crate::import::compose::{
    addressed_rows, flattened, from_start, pick, positions, scatter_combining, scatter_rows, sizes, take,
    take_elements, triangle_of, unstack, wrap_negative,
};
use crate::import::onnx::call::{Call, known_scalar, unsupported_mode};
use crate::import::onnx::walk::Walker;

pub(super) const OPS: Table = &[
    ("Compress", Moves(compress)),
    ("Gather", Moves(gather)),
    ("GatherElements", Moves(gather_elements)),
    ("GatherND", Moves(gather_nd)),
    ("OneHot", One(one_hot)),
    ("ReverseSequence", Moves(reverse_sequence)),
    ("Scatter", One(scatter_elements)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterND", Any(|walker, call, _| one(scatter_nd(walker, call)))),
    ("Trilu", One(triangle)),
];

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

fn gather_elements(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    take_elements(b, call.input(0)?, call.input(1)?, call.axis(b, 0)?)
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

fn gather_nd(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let batch_dims = sizes(&[call.int("batch_dims")?.unwrap_or(0)], "batch_dims")?[0];
    let (table, rows) = addressed_rows(b, call.input(0)?, call.input(1)?, batch_dims)?;
    take(b, table, 0, rows)
}

fn scatter_nd(Walker { builder: b, masked_assignments, .. }: &mut Walker<'_>, call: &Call<'_>) -> Result<ValueId> {
    let (x, indices) = (call.input(0)?, call.input(1)?);
    let result = addressed_rows(b, x, indices, 0).and_then(|(table, rows)| scatter(b, call, table, rows))?;
    masked_assignments.as_mut().map_or(Ok(result), |assignments| assignments.guard(b, indices, [result, x]))
}

fn scatter_elements(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, axis) = (call.input(0)?, call.axis(b, 0)?);
    let (positions, flat) = (positions(b, x, call.input(1)?, axis)?, flattened(b, x)?);
    scatter(b, call, flat, positions)
}

/// Writes the third operand to `rows` of `table`, which is the first operand reshaped.
fn scatter(b: &mut Builder, call: &Call<'_>, table: ValueId, rows: ValueId) -> Result<ValueId> {
    let updates = call.input(2)?;
    let result = match call.text("reduction", "none")? {
        "none" => scatter_rows(b, table, rows, updates, false),
        "add" => scatter_rows(b, table, rows, updates, true),
        "mul" => scatter_combining(b, table, rows, updates, Reduction::Product),
        "max" => scatter_combining(b, table, rows, updates, Reduction::Max),
        "min" => scatter_combining(b, table, rows, updates, Reduction::Min),
        other => Err(unsupported_mode("reduction", other)),
    }?;
    b.reshape(result, &b.shape_of(call.input(0)?))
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
    triangle_of(b, x, diagonal, upper)
}
