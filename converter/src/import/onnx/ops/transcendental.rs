//! Functions of one real number. Those that TFLite lacks are spelled with those that it has.

use quantize_graph::Binary::{Add, Atan2, Div, LogicalAnd, Mul, Sub};
use quantize_graph::{Build, Comparison, Result, Unary, ValueId};

use super::Translation::One;
use super::arithmetic::{compare_number, select};
use super::{Table, builtin, number_binary, scaled};
use crate::import::builder::Builder;

pub(super) const OPS: Table = &[
    ("Acos", One(|b, call| cosine_of_sine(b, call.input(0)?).and_then(|y| b.binary(Atan2, y, call.input(0)?)))),
    ("Acosh", One(|b, call| log_of_sum_with_root(b, call.input(0)?, -1.0))),
    ("Asin", One(|b, call| cosine_of_sine(b, call.input(0)?).and_then(|x| b.binary(Atan2, call.input(0)?, x)))),
    ("Asinh", One(|b, call| asinh(b, call.input(0)?))),
    ("Atan", One(|b, call| atan(b, call.input(0)?))),
    ("Atanh", One(|b, call| atanh(b, call.input(0)?))),
    ("Ceil", builtin(Unary::Ceil)),
    ("Cos", builtin(Unary::Cos)),
    ("Cosh", One(|b, call| cosh(b, call.input(0)?))),
    ("Erf", builtin(Unary::Erf)),
    ("Exp", builtin(Unary::Exp)),
    ("Expm1", One(|b, call| expm1(b, call.input(0)?))),
    ("Floor", builtin(Unary::Floor)),
    ("Log", builtin(Unary::Log)),
    ("Log1p", One(|b, call| log1p(b, call.input(0)?))),
    ("Reciprocal", One(|b, call| number_binary(b, Div, 1.0, call.input(0)?))),
    ("Round", builtin(Unary::Round)),
    ("Sin", builtin(Unary::Sin)),
    ("Sinh", One(|b, call| sinh(b, call.input(0)?))),
    ("Sqrt", builtin(Unary::Sqrt)),
    ("Tan", One(|b, call| tan(b, call.input(0)?))),
];

fn tan(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (sine, cosine) = (b.unary(Unary::Sin, x)?, b.unary(Unary::Cos, x)?);
    b.binary(Div, sine, cosine)
}

/// ATAN2 does not broadcast.
fn atan(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let one = b.number(1.0, x);
    let ones = b.broadcast_to(one, &b.shape_of(x))?;
    b.binary(Atan2, x, ones)
}

/// `(1 + x, 1 − x)`.
fn around_one(b: &mut Builder, x: ValueId) -> Result<(ValueId, ValueId)> {
    Ok((b.binary_number(Add, x, 1.0)?, number_binary(b, Sub, 1.0, x)?))
}

/// `sqrt(1 − x²)`, factored so that it stays accurate near ±1.
fn cosine_of_sine(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (above, below) = around_one(b, x)?;
    b.binary(Mul, above, below).and_then(|product| b.unary(Unary::Sqrt, product))
}

fn atanh(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (above, below) = around_one(b, x)?;
    let log = b.binary(Div, above, below).and_then(|ratio| b.unary(Unary::Log, ratio))?;
    scaled(b, log, 0.5)
}

/// `log(x + sqrt(x² + offset))`.
fn log_of_sum_with_root(b: &mut Builder, x: ValueId, offset: f64) -> Result<ValueId> {
    let square = b.binary(Mul, x, x)?;
    let root = b.binary_number(Add, square, offset).and_then(|sum| b.unary(Unary::Sqrt, sum))?;
    b.binary(Add, x, root).and_then(|sum| b.unary(Unary::Log, sum))
}

/// Computed on the positive side, where nothing cancels.
fn asinh(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let magnitude = b.unary(Unary::Abs, x).and_then(|x| log_of_sum_with_root(b, x, 1.0))?;
    b.unary(Unary::Sign, x).and_then(|sign| b.binary(Mul, sign, magnitude))
}

fn cosh(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let rising = b.unary(Unary::Exp, x)?;
    let falling = scaled(b, x, -1.0).and_then(|x| b.unary(Unary::Exp, x))?;
    b.binary(Add, rising, falling).and_then(|sum| scaled(b, sum, 0.5))
}

/// `tanh(x) · cosh(x)`, since a difference of exponentials cancels near 0.
fn sinh(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (tanh, cosh) = (b.unary(Unary::Tanh, x)?, cosh(b, x)?);
    b.binary(Mul, tanh, cosh)
}

/// Near 0, where the sum would round `x` away, `x` is the result. So it is for infinity and NaN.
fn log1p(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let log = b.binary_number(Add, x, 1.0).and_then(|sum| b.unary(Unary::Log, sum))?;
    let magnitude = b.unary(Unary::Abs, x)?;
    let is_large = compare_number(b, Comparison::Greater, magnitude, f32::EPSILON.sqrt().into())?;
    let is_finite = compare_number(b, Comparison::Less, x, f64::INFINITY)?;
    b.binary(LogicalAnd, is_large, is_finite).and_then(|needs_log| select(b, needs_log, log, x))
}

/// `tanh(x / 2) · (eˣ + 1)`, which does not cancel near 0.
fn expm1(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let tanh = scaled(b, x, 0.5).and_then(|half| b.unary(Unary::Tanh, half))?;
    let sum = b.unary(Unary::Exp, x).and_then(|exp| b.binary_number(Add, exp, 1.0))?;
    b.binary(Mul, tanh, sum)
}
