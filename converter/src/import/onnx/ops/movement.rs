//! Operators that reshape, cut, join and pad.

use itertools::{Itertools, izip};
use quantize_graph::{Build, DType, Error, Op, PadMode, Result, TensorType, ValueId, shape};

use super::Translation::{Many, Moves, One};
use super::index::pick;
use super::window::with_channels_last;
use super::{Table, shape_of};
use crate::import::builder::Builder;
use crate::import::compose::{Span, check_parts, reshape_inferring, sizes, slice_spans, squeeze};
use crate::import::onnx::call::{Call, axes, required, unsupported_mode};

pub(super) const OPS: Table = &[
    ("CenterCropPad", One(center_crop_pad)),
    ("Concat", One(|b, call| concat(b, &call.inputs()?, call.axis(b, 1)?))),
    ("DepthToSpace", Moves(depth_to_space)),
    ("Expand", Moves(expand)),
    ("Flatten", Moves(flatten)),
    ("Pad", One(pad)),
    ("Reshape", Moves(reshape)),
    ("Slice", Moves(slice)),
    ("SpaceToDepth", Moves(space_to_depth)),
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

/// Leaves out empty parts, such as the cache of a first step.
pub(super) fn concat(b: &mut Builder, parts: &[ValueId], axis: usize) -> Result<ValueId> {
    let filled = parts.iter().copied().filter(|&part| b.type_of(part).elements() > 0).collect_vec();
    b.concat(if filled.is_empty() { parts } else { &filled }, axis)
}

/// The lengths of the pieces of `length`, all but the last being `chunk`.
pub(super) fn chunks(length: usize, chunk: usize) -> Result<Vec<usize>> {
    if chunk == 0 {
        return Err(Error::model("it cuts a tensor into pieces of length 0"));
    }
    check_parts(length.div_ceil(chunk).max(1))?;
    Ok((0..length).step_by(chunk).map(|first| chunk.min(length - first)).collect())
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
    let (x, amounts) = crop_negative(b, x, &amounts)?;
    let shape = b.shape_of(x);
    let widest = |limit: &dyn Fn(usize) -> usize| {
        izip!(&amounts, &shape).all(|(pads, &size)| pads[0].max(pads[1]) <= limit(size))
    };
    let source: fn(i64, i64) -> i64 = match call.text("mode", "constant")? {
        "constant" => return b.pad(x, &amounts, PadMode::Constant(filler(b, call)?)),
        "reflect" if widest(&|size| size.saturating_sub(1)) => return b.pad(x, &amounts, PadMode::Reflect),
        "edge" if widest(&|size| size.min(1)) => return b.pad(x, &amounts, PadMode::Symmetric),
        "reflect" => |at, size| size - 1 - (at.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs(),
        "edge" => |at, size| at.clamp(0, size - 1),
        "wrap" => i64::rem_euclid,
        other => return Err(unsupported_mode("mode", other)),
    };
    izip!(0.., &amounts, shape).try_fold(x, |x, (axis, &[before, after], size)| match size {
        0 => Err(Error::model("it has no elements to repeat")),
        _ => pick(b, x, axis, before + size + after, |at| source(at as i64 - before as i64, size as i64)),
    })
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

/// Negative padding crops. Returns what is left of `x`, and the padding that is left to do.
fn crop_negative(b: &mut Builder, x: ValueId, amounts: &[[i64; 2]]) -> Result<(ValueId, Vec<[usize; 2]>)> {
    let cropped = |amounts: &[i64; 2]| amounts.map(|amount| amount.min(0).unsigned_abs() as u128).iter().sum::<u128>();
    if amounts.iter().zip(b.shape_of(x)).any(|(amounts, size)| cropped(amounts) > size as u128) {
        return Err(Error::unsupported("its negative pads crop more than the whole tensor"));
    }
    let span = |&[before, after]: &[i64; 2]| Span {
        start: Some(before.saturating_neg().max(0)),
        stop: (after < 0).then_some(after),
        step: 1,
    };
    let cropped = slice_spans(b, x, &amounts.iter().map(span).collect_vec())?;
    let added = sizes(&amounts.as_flattened().iter().map(|&amount| amount.max(0)).collect_vec(), "padding")?;
    Ok((cropped, added.as_chunks().0.to_vec()))
}

fn center_crop_pad(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, wanted) = (call.input(0)?, sizes(&call.known(b, 1, "shape")?, "shape")?);
    let mut amounts = vec![[0; 2]; b.rank_of(x)];
    for (axis, size) in chosen_axes(b, call, 2, wanted.len())?.into_iter().zip(wanted) {
        let growth = size as i64 - b.shape_of(x)[axis] as i64;
        amounts[axis] = [growth / 2, growth - growth / 2];
    }
    let (x, amounts) = crop_negative(b, x, &amounts)?;
    b.pad(x, &amounts, PadMode::Constant(0.0))
}

/// Whether the pixels of a block are neighbours in the depth, as in PyTorch, rather than the channels.
fn is_channel_major(call: &Call<'_>) -> Result<bool> {
    match call.text("mode", "DCR")? {
        "DCR" => Ok(false),
        "CRD" => Ok(true),
        other => Err(unsupported_mode("mode", other)),
    }
}

/// Reads each pixel's depth as a matrix of `rows` rows, and transposes that.
fn transpose_depth(b: &mut Builder, x: ValueId, rows: usize) -> Result<ValueId> {
    let [batch, height, width, depth] = shape_of(b, x, "input")?;
    if rows <= 1 || rows == depth {
        return Ok(x);
    }
    let matrices = b.reshape(x, &[batch, height * width, rows, depth / rows])?;
    b.transpose(matrices, &[0, 1, 3, 2]).and_then(|x| b.reshape(x, &[batch, height, width, depth]))
}

fn depth_to_space(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, block) = (call.input(0)?, call.count("blocksize", None)?);
    let [_, depth, _, _] = shape_of(b, x, "input")?;
    with_channels_last(b, x, |b, x| {
        let x = if is_channel_major(call)? { transpose_depth(b, x, depth / (block * block))? } else { x };
        b.add(Op::DepthToSpace { block }, &[x])
    })
}

fn space_to_depth(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let block = call.count("blocksize", None)?;
    with_channels_last(b, call.input(0)?, |b, x| {
        let deep = b.add(Op::SpaceToDepth { block }, &[x])?;
        if is_channel_major(call)? { transpose_depth(b, deep, block * block) } else { Ok(deep) }
    })
}
