//! Operators that reshape, cut, join and pad.

use itertools::{Itertools, izip};
use quantize_graph::{Build, DType, Error, Op, Result, TensorType, ValueId, shape};

use super::Table;
use super::Translation::{Many, Moves, One};
use crate::import::builder::Builder;
use crate::import::compose::{
    Border, Span, chunks, concat, depth_to_space, pad_or_crop, reshape_inferring, sizes, slice_spans, space_to_depth,
    squeeze,
};
use crate::import::onnx::call::{Call, axes, required, unsupported_mode};

pub(super) const OPS: Table = &[
    ("CenterCropPad", One(center_crop_pad)),
    ("Concat", One(|b, call| concat(b, &call.inputs()?, call.axis(b, 1)?))),
    ("DepthToSpace", Moves(|b, call| depth_to_space(b, call.input(0)?, block(call)?, is_channel_major(call)?))),
    ("Expand", Moves(expand)),
    ("Flatten", Moves(flatten)),
    ("Pad", One(pad)),
    ("Reshape", Moves(reshape)),
    ("Slice", Moves(slice)),
    ("SpaceToDepth", Moves(|b, call| space_to_depth(b, call.input(0)?, block(call)?, is_channel_major(call)?))),
    ("Split", Many(split)),
    ("Squeeze", Moves(|b, call| squeeze(b, call.input(0)?, &call.ints_or_input(b, "axes", 1)?.unwrap_or_default()))),
    ("Tile", Moves(tile)),
    ("Transpose", Moves(transpose)),
    ("Unsqueeze", Moves(unsqueeze)),
];

fn reshape(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, mut wanted) = (call.input(0)?, call.known(b, 1, "shape")?);
    if !call.flag("allowzero", false)? {
        for (wanted, size) in wanted.iter_mut().zip(b.shape_of(x)).filter(|(wanted, _)| **wanted == 0) {
            *wanted = size as i64;
        }
    }
    reshape_inferring(b, x, &wanted)
}

fn flatten(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let shape = b.shape_of(call.input(0)?);
    let axis = if call.int("axis")?.unwrap_or(1) == shape.len() as i64 { shape.len() } else { call.axis(b, 1)? };
    b.reshape(call.input(0)?, &[shape[..axis].iter().product(), shape[axis..].iter().product()])
}

fn unsqueeze(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, added) = (call.input(0)?, required(call.ints_or_input(b, "axes", 1)?, "axes")?);
    let mut shape = b.shape_of(x);
    for axis in axes(&added, (shape.len() + added.len()).min(TensorType::MAX_RANK))?.into_iter().sorted() {
        shape.insert(axis.min(shape.len()), 1);
    }
    b.reshape(x, &shape)
}

fn transpose(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, rank) = (call.input(0)?, b.rank_of(call.input(0)?));
    let order = call.ints("perm")?.map_or(Ok((0..rank).rev().collect()), |order| axes(order, rank))?;
    b.transpose(x, &order)
}

fn expand(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, wanted) = (call.input(0)?, sizes(&call.known(b, 1, "shape")?, "shape")?);
    b.broadcast_to(x, &shape::broadcast(&b.shape_of(x), &wanted)?)
}

fn tile(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    b.add(Op::Tile { multiples: sizes(&call.known(b, 1, "repeats")?, "repeats")? }, &[call.input(0)?])
}

fn split(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let (x, axis) = (call.input(0)?, call.axis(b, 0)?);
    let (length, parts) = (b.shape_of(x)[axis], call.count("num_outputs", Some(call.node.output.len().max(1)))?);
    let lengths = match call.ints_or_input(b, "split", 1)?.filter(|lengths| !lengths.is_empty()) {
        Some(lengths) => sizes(&lengths, "split")?,
        None => chunks(length, length.div_ceil(parts).max(1))?,
    };
    b.split(x, axis, &lengths.into_iter().pad_using(call.node.output.len(), |_| 0).collect_vec())
}

/// The axes that the attribute or operand `axes` names; by default the first `count`.
pub(super) fn chosen_axes(b: &Builder, call: &Call<'_>, operand: usize, count: usize) -> Result<Vec<usize>> {
    let stated = call.ints_or_input(b, "axes", operand)?.unwrap_or_else(|| (0..count as i64).collect());
    if stated.len() != count {
        return Err(Error::model(format!("it names {} axes, but has values for {count}", stated.len())));
    }
    axes(&stated, b.rank_of(call.input(0)?))
}

fn slice(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let starts = required(call.ints_or_input(b, "starts", 1)?, "starts")?;
    let ends = required(call.ints_or_input(b, "ends", 2)?, "ends")?;
    let steps = call.ints_or_input(b, "steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    if [ends.len(), steps.len()] != [starts.len(); 2] {
        return Err(Error::model("its starts, ends and steps differ in number"));
    }
    let shape = b.shape_of(x);
    let mut spans = vec![Span::ALL; shape.len()];
    for (axis, start, end, step) in izip!(chosen_axes(b, call, 3, starts.len())?, starts, ends, steps) {
        // Unlike in Python, going backwards from before the first element still takes that element.
        // And in ONNX Runtime the greatest integer means "to the end" in either direction.
        let (start, is_open) = (start.max(-(shape[axis] as i64)), [i32::MAX.into(), i64::MAX].contains(&end));
        spans[axis] = Span { start: Some(start), stop: (!is_open).then_some(end), step };
    }
    slice_spans(b, x, &spans)
}

fn pad(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, stated) = (call.input(0)?, required(call.ints_or_input(b, "pads", 1)?, "pads")?);
    let count = if call.optional(3)?.is_some() { stated.len() / 2 } else { b.rank_of(x) };
    if stated.len() != 2 * count {
        return Err(Error::model(format!("it has {} pads for {count} axes", stated.len())));
    }
    let mut amounts = vec![[0; 2]; b.rank_of(x)];
    for (index, axis) in chosen_axes(b, call, 3, count)?.into_iter().enumerate() {
        amounts[axis] = [stated[index], stated[count + index]];
    }
    let border = match call.text("mode", "constant")? {
        "constant" => Border::Constant(filler(b, call)?),
        "reflect" => Border::Reflect,
        "edge" => Border::Edge,
        "wrap" => Border::Wrap,
        other => return Err(unsupported_mode("mode", other)),
    };
    pad_or_crop(b, x, &amounts, border)
}

fn filler(b: &Builder, call: &Call<'_>) -> Result<f32> {
    let Some(value) = call.optional(2)?.filter(|&value| b.type_of(value).elements() > 0) else {
        return call.float("value", 0.0);
    };
    let value = b.known(value, "padding value")?;
    let number = value.to_f32()[0];
    if value.dtype() != DType::F32 && number as i64 != value.to_i64()[0] {
        return Err(Error::unsupported("its padding value is too large an integer"));
    }
    Ok(number)
}

fn center_crop_pad(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, wanted) = (call.input(0)?, sizes(&call.known(b, 1, "shape")?, "shape")?);
    let mut amounts = vec![[0; 2]; b.rank_of(x)];
    for (axis, size) in chosen_axes(b, call, 2, wanted.len())?.into_iter().zip(wanted) {
        let growth = size as i64 - b.shape_of(x)[axis] as i64;
        amounts[axis] = [growth / 2, growth - growth / 2];
    }
    pad_or_crop(b, x, &amounts, Border::Constant(0.0))
}

/// Whether the pixels of a block are neighbours in the depth, as in PyTorch, rather than the channels.
fn is_channel_major(call: &Call<'_>) -> Result<bool> {
    match call.text("mode", "DCR")? {
        "DCR" => Ok(false),
        "CRD" => Ok(true),
        other => Err(unsupported_mode("mode", other)),
    }
}

fn block(call: &Call<'_>) -> Result<usize> {
    call.count("blocksize", None)
}
