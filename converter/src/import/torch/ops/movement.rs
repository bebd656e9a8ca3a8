//! Operators that join, repeat, pad and rearrange into a new tensor.

use itertools::Itertools;
use quantize_graph::{Binary, Build, Error, Op, Result, ValueId, shape};

use super::Translation::{Many, One};
use super::views::{as_strided, diagonal, select, sliced};
use super::{Table, batched};
use crate::import::builder::Builder;
use crate::import::compose::{
    self, Border, concat, depth_to_space, expand_dims, flattened, pad_or_crop, pick, reshape_inferring, sizes,
    space_to_depth, table_size, triangle_of,
};
use crate::import::torch::call::{Call, axes, unsupported_mode};
use crate::import::torch::view::{Step, put_back};

pub(super) const OPS: Table = &[
    ("as_strided_scatter", One(|b, call| scatter_into(b, call, &as_strided(b, call)?))),
    ("broadcast_tensors", Many(broadcast_tensors)),
    ("cat", One(|b, call| join(b, call, call.int("dim")?.unwrap_or(0)))),
    ("channel_shuffle", One(channel_shuffle)),
    ("concat", One(|b, call| join(b, call, call.int("dim")?.unwrap_or(0)))),
    ("concatenate", One(|b, call| join(b, call, call.int("dim")?.unwrap_or(0)))),
    ("constant_pad_nd", One(|b, call| pad(b, call, "constant"))),
    ("copy", One(|b, call| call.promoted(b, 1).and_then(|source| b.broadcast_to(source, &b.shape_of(call.x()?))))),
    ("diagonal_scatter", One(|b, call| scatter_into(b, call, &diagonal(b, call)?))),
    ("diff", One(difference)),
    ("flip", One(flip)),
    ("hstack", One(|b, call| join(b, call, i64::from(call.result_meta()?.sizes.len() > 1)))),
    ("meshgrid", Many(meshgrid)),
    ("pad", One(|b, call| pad(b, call, call.text("mode")?.unwrap_or("constant")))),
    ("pixel_shuffle", One(|b, call| on_images(b, call, call.count("upscale_factor", None)?, depth_to_space))),
    ("pixel_unshuffle", One(|b, call| on_images(b, call, call.count("downscale_factor", None)?, space_to_depth))),
    ("reflection_pad1d", One(|b, call| pad(b, call, "reflect"))),
    ("reflection_pad2d", One(|b, call| pad(b, call, "reflect"))),
    ("reflection_pad3d", One(|b, call| pad(b, call, "reflect"))),
    ("repeat", One(tile)),
    ("repeat_interleave", One(repeat_interleave)),
    ("replication_pad1d", One(|b, call| pad(b, call, "replicate"))),
    ("replication_pad2d", One(|b, call| pad(b, call, "replicate"))),
    ("replication_pad3d", One(|b, call| pad(b, call, "replicate"))),
    ("roll", One(roll)),
    ("select_scatter", One(|b, call| scatter_into(b, call, &select(b, call)?))),
    ("slice_scatter", One(|b, call| scatter_into(b, call, &[Step::Slice(sliced(b, call)?)]))),
    ("stack", One(|b, call| parts(b, call).and_then(|parts| compose::stack(b, &parts, call.int("dim")?.unwrap_or(0))))),
    ("tile", One(tile)),
    ("tril", One(|b, call| triangle_of(b, call.x()?, call.int("diagonal")?.unwrap_or(0), false))),
    ("triu", One(|b, call| triangle_of(b, call.x()?, call.int("diagonal")?.unwrap_or(0), true))),
];

fn parts(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    call.tensors("tensors")?.into_iter().map(|part| b.cast(part, call.dtype()?)).collect()
}

fn join(b: &mut Builder, call: &Call<'_>, axis: i64) -> Result<ValueId> {
    let parts = parts(b, call)?;
    concat(b, &parts, shape::axis(axis, call.result_meta()?.sizes.len())?)
}

fn scatter_into(b: &mut Builder, call: &Call<'_>, steps: &[Step]) -> Result<ValueId> {
    let part = call.promoted(b, 1)?;
    put_back(b, call.x()?, steps, part)
}

fn broadcast_tensors(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    broadcast_together(b, &call.tensors("tensors")?)
}

pub(super) fn broadcast_together(b: &mut Builder, tensors: &[ValueId]) -> Result<Vec<ValueId>> {
    let shape = tensors.iter().try_fold(Vec::new(), |shape, &x| shape::broadcast(&shape, &b.shape_of(x)))?;
    tensors.iter().map(|&x| b.broadcast_to(x, &shape)).collect()
}

fn meshgrid(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let vectors = call.tensors("tensors")?;
    let is_swapped = call.text("indexing")? == Some("xy") && vectors.len() > 1;
    let along_own_axis = |(place, &vector): (usize, &ValueId)| {
        let mut shape = vec![1; vectors.len()];
        shape[if is_swapped && place < 2 { 1 - place } else { place }] = b.type_of(vector).elements();
        b.reshape(vector, &shape)
    };
    let lines: Vec<_> = vectors.iter().enumerate().map(along_own_axis).try_collect()?;
    broadcast_together(b, &lines)
}

fn tile(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, multiples) = (call.x()?, sizes(&call.required_ints("repeats|dims")?, "repeats")?);
    let x = b.reshape(x, &shape::with_rank(&b.shape_of(x), multiples.len()))?;
    b.add(Op::Tile { multiples: shape::with_rank(&multiples, b.rank_of(x)) }, &[x])
}

/// The first argument and the axis that `dim` names, or without one, all its elements in a row.
pub(super) fn along_dim_or_flat(b: &mut Builder, call: &Call<'_>) -> Result<(ValueId, usize)> {
    if call.has("dim") { Ok((call.x()?, call.axis(b, 0)?)) } else { Ok((flattened(b, call.x()?)?, 0)) }
}

fn repeat_interleave(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    call.named("output_size");
    let (x, axis) = along_dim_or_flat(b, call)?;
    let mut shape = b.shape_of(x);
    if let Some(counts) = call.named("repeats").tensor() {
        let counts =
            b.broadcast_to(counts, &shape[axis..=axis]).and_then(|counts| b.known_integers(counts, "repeats"))?;
        let counts = sizes(&counts, "repeats")?;
        table_size(&[counts.iter().sum()])?;
        let sources = (0..).zip(counts).flat_map(|(source, count)| std::iter::repeat_n(source, count)).collect_vec();
        return pick(b, x, axis, sources.len(), |at| sources[at]);
    }
    let (count, mut multiples) = (call.count("repeats", None)?, vec![1; shape.len() + 1]);
    (multiples[axis + 1], shape[axis]) = (count, shape[axis] * count);
    let repeated = expand_dims(b, x, axis as i64 + 1).and_then(|x| b.add(Op::Tile { multiples }, &[x]))?;
    b.reshape(repeated, &shape)
}

fn flip(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let flipped = axes(&call.required_ints("dims")?, b.rank_of(call.x()?))?;
    flipped.into_iter().try_fold(call.x()?, |x, axis| b.add(Op::Reverse { axis }, &[x]))
}

fn roll(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, named) = (call.x()?, call.ints("dims")?.unwrap_or_default());
    let (mut rolled, along) =
        if named.is_empty() { (flattened(b, x)?, vec![0]) } else { (x, axes(&named, b.rank_of(x))?) };
    for (axis, shift) in along.into_iter().zip(call.required_ints("shifts")?) {
        let length = b.shape_of(rolled)[axis];
        let moved = shift.checked_rem_euclid(length as i64).unwrap_or(0) as usize;
        let parts = [b.narrow(rolled, axis, length - moved, moved)?, b.narrow(rolled, axis, 0, length - moved)?];
        rolled = concat(b, &parts, axis)?;
    }
    b.reshape(rolled, &b.shape_of(x))
}

fn difference(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let axis = call.axis(b, -1)?;
    let parts = [call.optional_tensor("prepend")?, Some(call.x()?), call.optional_tensor("append")?];
    let parts: Vec<_> = parts.into_iter().flatten().map(|part| b.cast(part, call.dtype()?)).try_collect()?;
    let mut x = concat(b, &parts, axis)?;
    for _ in 0..call.count("n", Some(1))?.min(b.shape_of(x)[axis]) {
        let length = b.shape_of(x)[axis] - 1;
        let (later, earlier) = (b.narrow(x, axis, 1, length)?, b.narrow(x, axis, 0, length)?);
        x = b.binary(Binary::Sub, later, earlier)?;
    }
    Ok(x)
}

/// The amounts come in pairs, from the last axis backwards.
fn pad(b: &mut Builder, call: &Call<'_>, mode: &str) -> Result<ValueId> {
    let (x, stated, filler) = (call.x()?, call.required_ints("pad|padding")?, call.float_or("value", 0.0)?);
    let mut amounts = vec![[0; 2]; b.rank_of(x)];
    if stated.len() > 2 * amounts.len() || stated.len() % 2 == 1 {
        return Err(Error::model(format!("it has {} pads for {} axes", stated.len(), amounts.len())));
    }
    if !b.dtype_of(x).is_float() && f64::from(filler as f32) != filler {
        return Err(Error::unsupported("its padding value is too large an integer"));
    }
    amounts.iter_mut().rev().zip(stated.as_chunks().0).for_each(|(amount, stated)| *amount = *stated);
    let border = match mode {
        "constant" => Border::Constant(filler as f32),
        "reflect" => Border::Reflect,
        "replicate" => Border::Edge,
        "circular" => Border::Wrap,
        other => return Err(unsupported_mode("mode", other)),
    };
    let crops = amounts.as_flattened().iter().any(|&amount| amount < 0);
    if crops && mode != "constant" && amounts.as_flattened().iter().any(|&amount| amount > 0) {
        return Err(Error::unsupported("it both crops and repeats its operand"));
    }
    pad_or_crop(b, x, &amounts, border)
}

type BlockMove = fn(&mut Builder, ValueId, usize, bool) -> Result<ValueId>;

fn on_images(b: &mut Builder, call: &Call<'_>, block: usize, apply: BlockMove) -> Result<ValueId> {
    batched(b, call.x()?, 4, |b, x| apply(b, x, block, true))
}

fn channel_shuffle(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, groups) = (call.x()?, call.count("groups", None)? as i64);
    let shape = b.shape_of(x);
    let [batch, channels, ..] = shape[..] else { return Err(Error::model("it needs a batch and channels")) };
    let grouped = reshape_inferring(b, x, &[batch as i64, groups, channels as i64 / groups, -1])?;
    b.transpose(grouped, &[0, 2, 1, 3]).and_then(|shuffled| b.reshape(shuffled, &shape))
}
