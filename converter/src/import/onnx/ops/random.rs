//! Operators that draw random numbers. No seed would make LiteRT draw the source's own.

use quantize_graph::{Binary, Build, Comparison, Op, Result, ValueId};

use super::Translation::One;
use super::constant::chosen_type;
use super::{Table, scaled};
use crate::import::builder::Builder;
use crate::import::compose::sizes;
use crate::import::onnx::call::{Call, required};

pub(super) const OPS: Table = &[
    ("Bernoulli", One(bernoulli)),
    ("RandomNormal", One(normal)),
    ("RandomNormalLike", One(normal)),
    ("RandomUniform", One(uniform)),
    ("RandomUniformLike", One(uniform)),
];

fn draw(b: &mut Builder, call: &Call<'_>, is_normal: bool, [scale, offset]: [f32; 2]) -> Result<ValueId> {
    // Every float type is float32 here.
    call.int("dtype")?;
    let shape = match call.optional(0)? {
        Some(like) => b.shape_of(like),
        None => sizes(required(call.ints("shape")?, "shape")?, "shape")?,
    };
    let noise = b.noise(is_normal, shape).and_then(|noise| scaled(b, noise, scale))?;
    b.binary_number(Binary::Add, noise, offset.into())
}

fn normal(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    draw(b, call, true, [call.float("scale", 1.0)?, call.float("mean", 0.0)?])
}

fn uniform(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let low = call.float("low", 0.0)?;
    draw(b, call, false, [call.float("high", 1.0)? - low, low])
}

fn bernoulli(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let chances = call.input(0)?;
    let draws = b.noise(false, b.shape_of(chances))?;
    let hits = b.add(Op::Compare(Comparison::Less), &[draws, chances])?;
    b.cast(hits, chosen_type(call, "dtype", b.dtype_of(chances))?)
}
