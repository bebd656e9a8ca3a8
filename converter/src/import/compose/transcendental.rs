//! Functions of real numbers that TFLite lacks, and that one spelling serves in every precision.

use quantize_graph::Binary::{Add, Atan2, Div, Maximum, Minimum, Mul, Sub};
use quantize_graph::{Build, Reduction, Result, Unary, ValueId};
use quantize_passes::around_one;

pub(crate) fn tan(b: &mut impl Build, x: ValueId) -> Result<ValueId> {
    let (sine, cosine) = (b.unary(Unary::Sin, x)?, b.unary(Unary::Cos, x)?);
    b.binary(Div, sine, cosine)
}

pub(crate) fn asin(b: &mut impl Build, x: ValueId) -> Result<ValueId> {
    let cosine = cosine_of_sine(b, x)?;
    b.binary(Atan2, x, cosine)
}

pub(crate) fn acos(b: &mut impl Build, x: ValueId) -> Result<ValueId> {
    let sine = cosine_of_sine(b, x)?;
    b.binary(Atan2, sine, x)
}

/// `sqrt(1 − x²)`, factored so that it stays accurate near ±1.
fn cosine_of_sine(b: &mut impl Build, x: ValueId) -> Result<ValueId> {
    let (above, below) = around_one(b, x)?;
    let product = b.binary(Mul, above, below)?;
    b.unary(Unary::Sqrt, product)
}

/// `log(eˣ + eʸ)`, as the greater operand and a softplus of the other's distance.
pub(crate) fn log_add_exp(b: &mut impl Build, x: ValueId, y: ValueId) -> Result<ValueId> {
    let (greater, lesser) = (b.binary(Maximum, x, y)?, b.binary(Minimum, x, y)?);
    let peak = finite(b, greater)?;
    let distance = b.binary(Sub, lesser, peak)?;
    let rest = b.unary(Unary::Softplus, distance)?;
    b.binary(Add, greater, rest)
}

/// The greatest element is taken out first, so that nothing overflows.
pub(crate) fn log_sum_exp(b: &mut impl Build, x: ValueId, axes: &[usize], keep_dims: bool) -> Result<ValueId> {
    let peak = b.reduce(Reduction::Max, x, axes, true)?;
    let peak = finite(b, peak)?;
    let distances = b.binary(Sub, x, peak)?;
    let powers = b.unary(Unary::Exp, distances)?;
    let sum = b.reduce(Reduction::Sum, powers, axes, keep_dims)?;
    let log = b.unary(Unary::Log, sum)?;
    let peak = b.reshape(peak, &b.shape_of(log))?;
    b.binary(Add, log, peak)
}

/// An infinite peak would be subtracted from itself.
fn finite(b: &mut impl Build, peak: ValueId) -> Result<ValueId> {
    b.clamp(peak, f32::MIN, f32::MAX)
}
