//! Ops that move data.

use itertools::Itertools;
use quantize_graph::{Binary, Build, Error, Op, PadMode, Result, ValueId, shape};

use crate::import::compose::{self, StridedSlice, reshape_inferring, shape_tensor, strided_slice};
use crate::import::keras::argument::Argument;
use crate::import::keras::call::{Call, INPUT, Signal};
use crate::import::keras::kind::{Kind, Masking};
use crate::import::keras::layers::merging::of_one_type;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["ops.Copy", "ops.StopGradient", "tf.identity", "tf.stop_gradient"], |call| call.elements())
        .mask(Masking::Uncertain),
    Kind::new(&["tf.compat.v1.shape", "tf.shape"], shape_of),
    Kind::new(&["ops.Reshape", "tf.reshape"], reshape),
    Kind::new(&["ops.ExpandDims", "tf.expand_dims"], expand_dims),
    Kind::new(&["ops.Squeeze", "tf.compat.v1.squeeze", "tf.squeeze"], squeeze),
    Kind::new(&["ops.Transpose", "tf.compat.v1.transpose", "tf.transpose"], transpose),
    Kind::new(&["ops.Swapaxes"], swap_axes),
    Kind::new(&["ops.Concatenate", "tf.concat"], concatenate),
    Kind::new(&["ops.Stack", "tf.stack"], stack),
    Kind::many(&["ops.Unstack", "tf.unstack"], unstack),
    Kind::many(&["ops.Split", "tf.split"], split),
    Kind::new(&["ops.GetItem", "tf.__operators__.getitem"], get_item),
    Kind::new(&["ops.Take", "tf.compat.v1.gather", "tf.gather"], take),
    Kind::new(&["ops.Pad", "tf.compat.v1.pad", "tf.pad"], pad),
    Kind::new(&["ops.Tile", "tf.tile"], tile),
    Kind::new(&["ops.BroadcastTo", "tf.broadcast_to"], broadcast_to),
    Kind::new(&["ops.Flip", "tf.reverse"], flip),
];

fn shape_of(call: &mut Call) -> Result<ValueId> {
    let (x, dtype) = (call.tensor(INPUT)?, call.dtype_or("out_type", "int32")?);
    Ok(shape_tensor(call, x, dtype))
}

fn reshape(call: &mut Call) -> Result<ValueId> {
    let (x, shape) = (call.elements()?, call.integers("newshape|shape")?);
    reshape_inferring(call, x, &shape)
}

fn expand_dims(call: &mut Call) -> Result<ValueId> {
    let (x, axis) = (call.elements()?, call.integer_or("axis", 0)?);
    compose::expand_dims(call, x, axis)
}

fn squeeze(call: &mut Call) -> Result<ValueId> {
    let (x, axes) = (call.elements()?, if call.has("axis") { call.integers("axis")? } else { Vec::new() });
    compose::squeeze(call, x, &axes)
}

fn transpose(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    let order = if call.has("axes|perm") { call.axes("axes|perm", x)? } else { (0..call.rank_of(x)).rev().collect() };
    call.transpose(x, &order)
}

fn swap_axes(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    let mut order = (0..call.rank_of(x)).collect_vec();
    order.swap(call.axis_or("axis1", 0, x)?, call.axis_or("axis2", 0, x)?);
    call.transpose(x, &order)
}

fn parts(call: &mut Call) -> Result<Vec<ValueId>> {
    let parts = call.signals(INPUT)?.iter().map(|part| part.value).collect_vec();
    of_one_type(call, &parts)
}

fn concatenate(call: &mut Call) -> Result<ValueId> {
    let parts = parts(call)?;
    call.concat(&parts, call.axis_or("axis", 0, parts[0])?)
}

fn stack(call: &mut Call) -> Result<ValueId> {
    let (parts, axis) = (parts(call)?, call.integer_or("axis", 0)?);
    compose::stack(call, &parts, axis)
}

fn unstack(call: &mut Call) -> Result<Vec<Signal>> {
    call.ignore("num");
    let (x, axis) = (call.tensor(INPUT)?, call.integer_or("axis", 0)?);
    Ok(compose::unstack(call, x, axis)?.into_iter().map(Signal::unmasked).collect())
}

/// Keras 3 lists the indices to split at, and TensorFlow the sizes of the parts.
fn split(call: &mut Call) -> Result<Vec<Signal>> {
    const PARTS: &str = "indices_or_sections|num_or_size_splits";
    let x = call.tensor(INPUT)?;
    let axis = call.axis_or("axis", 0, x)?;
    let length = call.shape_of(x)[axis];
    let sizes = match call.option(PARTS) {
        Argument::List(_) if call.is_tensorflow_function() => {
            let sizes = call.integers(PARTS)?;
            let rest = sizes.iter().fold(length as i64, |rest, &size| rest.saturating_sub(size.max(0)));
            compose::sizes(&sizes.iter().map(|&size| if size == -1 { rest } else { size }).collect_vec(), "sizes")?
        }
        Argument::List(_) => {
            let bounds = [vec![0], call.sizes(PARTS)?, vec![length]].concat();
            bounds.iter().tuple_windows().map(|(from, to)| to.saturating_sub(*from)).collect()
        }
        _ => {
            let count = call.size(PARTS)?;
            compose::check_parts(count)?;
            vec![length / count; count]
        }
    };
    Ok(call.split(x, axis, &sizes)?.into_iter().map(Signal::unmasked).collect())
}

fn get_item(call: &mut Call) -> Result<ValueId> {
    const KEY: &str = "1|key|slice_spec";
    let x = call.elements()?;
    let integer = |value: &Argument| match value {
        Argument::None => Ok(None),
        Argument::Tensor(edge) if call.rank_of(call.context.results.get(*edge)?.value) > 0 => Err(call.refusal(KEY)),
        Argument::List(_) | Argument::Dict(_) => Err(call.refusal(KEY)),
        _ => Ok(call.integers_in(value, KEY)?.pop()),
    };
    let entries = if call.has(KEY) { call.option(KEY).items() } else { &[Argument::None] };
    let mut slice = StridedSlice::default();
    for (position, entry) in entries.iter().enumerate() {
        let bit = 1i64.checked_shl(position as u32).ok_or_else(|| call.refusal(KEY))?;
        let (start, stop, step) =
            (integer(entry.get("start"))?, integer(entry.get("stop"))?, integer(entry.get("step"))?);
        let mut begin = start;
        match entry {
            Argument::None => slice.new_axis_mask |= bit,
            Argument::Ellipsis => slice.ellipsis_mask |= bit,
            Argument::Dict(fields) if fields.contains_key("start") => {
                slice.begin_mask |= if start.is_none() { bit } else { 0 };
                slice.end_mask |= if stop.is_none() { bit } else { 0 };
            }
            index => {
                slice.shrink_axis_mask |= bit;
                begin = integer(index)?;
            }
        }
        slice.begin.push(begin.unwrap_or(0));
        slice.end.push(stop.unwrap_or(0));
        slice.strides.push(step.unwrap_or(1));
    }
    strided_slice(call, x, &slice)
}

fn take(call: &mut Call) -> Result<ValueId> {
    if call.integer_or("batch_dims", 0)? != 0 || !(call.has("axis") || call.is_tensorflow_function()) {
        return Err(call.refusal(if call.has("batch_dims") { "batch_dims" } else { "axis" }));
    }
    let (x, indices) = (call.tensor(INPUT)?, call.tensor("1|indices")?);
    let axis = call.axis_or("axis", 0, x)?;
    // Keras 3 counts negative indices from the end, and GATHER does not.
    let length = call.number(call.shape_of(x)[axis] as f64, indices);
    let indices = match call.constant_of(indices) {
        Some(known) if known.to_i64().iter().any(|&index| shape::axis(index, call.shape_of(x)[axis]).is_err()) => {
            return Err(Error::model("an index is out of range"));
        }
        None if call.is_tensorflow_function() => indices,
        _ => call.binary(Binary::FloorMod, indices, length)?,
    };
    call.add(Op::Gather { axis, batch_dims: 0 }, &[x, indices])
}

fn pad(call: &mut Call) -> Result<ValueId> {
    let x = call.tensor(INPUT)?;
    let filler = call.number_or("1|constant_values", 0.0)? as f32;
    let mode = match &call.text("mode", "constant")?.to_lowercase()[..] {
        "constant" => PadMode::Constant(filler),
        "reflect" => PadMode::Reflect,
        "symmetric" => PadMode::Symmetric,
        _ => return Err(call.refusal("mode")),
    };
    let amounts = match &call.sizes("pad_width|paddings")?[..] {
        &[before, after] | &[before @ after] => vec![[before, after]; call.rank_of(x)],
        sizes => sizes.as_chunks().0.to_vec(),
    };
    call.pad(x, &amounts, mode)
}

fn tile(call: &mut Call) -> Result<ValueId> {
    let (x, multiples) = (call.elements()?, call.sizes("repeats|multiples")?);
    let x = call.reshape(x, &shape::with_rank(&call.shape_of(x), multiples.len()))?;
    call.add(Op::Tile { multiples: shape::with_rank(&multiples, call.rank_of(x)) }, &[x])
}

fn broadcast_to(call: &mut Call) -> Result<ValueId> {
    let x = call.tensor(INPUT)?;
    let (wanted, own) = (call.option("shape").items(), call.shape_of(x));
    // Keras 3 writes `None` for a size that was unknown, and that stays as it is.
    let size = |(size, own): (&Argument, usize)| {
        if size.is_none() { Ok(vec![own as i64]) } else { call.integers_in(size, "shape") }
    };
    let own = shape::with_rank(&own, wanted.len());
    let shape: Vec<_> = wanted.iter().zip(own).map(size).flatten_ok().try_collect()?;
    call.broadcast_to(x, &compose::sizes(&shape, "shape")?)
}

fn flip(call: &mut Call) -> Result<ValueId> {
    let x = call.elements()?;
    let axes = if call.has("axis") { call.axes("axis", x)? } else { (0..call.rank_of(x)).collect() };
    axes.into_iter().try_fold(x, |x, axis| call.add(Op::Reverse { axis }, &[x]))
}
