//! Functions whose textbook formula loses a tail: `log(1 + x)` is 0 for a small `x`, and `1 − erf(x)` for a large one.
//!
//! Importers emit each as one transient op, which the engine computes exactly. A pass then takes one of two spellings,
//! and the check of the rewrites holds that against the exact op.

use std::f64::consts::LN_2;

use quantize_graph::Binary::{Add, Div, Maximum, Minimum, Mul, Sub};
use quantize_graph::{Build, Comparison, Op, Patch, Result, Unary, ValueId};

pub(crate) type Spelling = fn(&mut Patch<'_>, ValueId) -> Result<ValueId>;

pub(crate) struct Spellings {
    /// The textbook formula. It has the fewest ops to round in integers, which could not hold the tail anyway.
    pub short: Spelling,
    /// Its error shrinks with the result, over all of float32.
    pub full: Spelling,
}

/// `None` for a function that has a builtin.
pub(crate) fn spellings(kind: Unary) -> Option<Spellings> {
    Some(match kind {
        Unary::Softplus => Spellings { short: short_softplus, full: softplus },
        Unary::Log1p => Spellings { short: short_log1p, full: log1p_to_infinity },
        Unary::Expm1 => Spellings { short: short_expm1, full: expm1 },
        Unary::Erfc => Spellings { short: short_erfc, full: erfc },
        Unary::Sinh => Spellings { short: short_sinh, full: sinh },
        Unary::Asinh => Spellings { short: short_asinh, full: asinh },
        Unary::Acosh => Spellings { short: short_acosh, full: acosh },
        Unary::Atanh => Spellings { short: short_atanh, full: atanh },
        _ => return None,
    })
}

/// `relu(x) − log(sigmoid(|x|))`, which cannot overflow.
fn short_softplus(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let magnitude = b.unary(Unary::Abs, x)?;
    let sigmoid = b.unary(Unary::Logistic, magnitude)?;
    let log = b.unary(Unary::Log, sigmoid)?;
    let positive = b.clamp(x, 0.0, f32::INFINITY)?;
    b.binary(Sub, positive, log)
}

/// With `t = exp(−|x|)`, the tail is `log(1 + t)`, which lies between `t − t²/2` and `t³/3` more. Those bounds are
/// tight just where the logarithm is not, even if that is taken in integers.
fn softplus(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    /// Past this the tail is less than any float. XNNPACK's sigmoid of a huge number is NaN.
    const END_OF_TAIL: f32 = 104.0;
    let magnitude = b.unary(Unary::Abs, x)?;
    let magnitude = b.clamp(magnitude, f32::NEG_INFINITY, END_OF_TAIL)?;
    let sigmoid = b.unary(Unary::Logistic, magnitude)?;
    let log = b.unary(Unary::Log, sigmoid)?;
    let negated = b.unary(Unary::Neg, magnitude)?;
    let t = b.unary(Unary::Exp, negated)?;
    let square = b.binary(Mul, t, t)?;
    let second_term = b.binary_number(Mul, square, 0.5)?;
    let least = b.binary(Sub, t, second_term)?;
    let cube = b.binary(Mul, square, t)?;
    let third_term = b.binary_number(Mul, cube, 1.0 / 3.0)?;
    let most = b.binary(Add, least, third_term)?;
    let tail = b.unary(Unary::Neg, log)?;
    let tail = b.binary(Maximum, tail, least)?;
    let tail = b.binary(Minimum, tail, most)?;
    let positive = b.clamp(x, 0.0, f32::INFINITY)?;
    b.binary(Add, positive, tail)
}

/// `tanh(softplus(x))` is `n / (n + 2)`, with `n = eˣ · (eˣ + 2)`. That has the tail, in fewer ops than a softplus.
pub(crate) fn mish_gate(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    /// Past this the gate is 1.
    const OPEN: f32 = 20.0;
    let x = b.clamp(x, f32::NEG_INFINITY, OPEN)?;
    let exp = b.unary(Unary::Exp, x)?;
    let shifted = b.binary_number(Add, exp, 2.0)?;
    let n = b.binary(Mul, exp, shifted)?;
    let divisor = b.binary_number(Add, n, 2.0)?;
    b.binary(Div, n, divisor)
}

fn short_log1p(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let sum = b.binary_number(Add, x, 1.0)?;
    b.unary(Unary::Log, sum)
}

/// XNNPACK's logarithm of infinity, and of NaN, is about 88.
fn log1p_to_infinity(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let (result, infinity) = (log1p(b, x)?, b.number(f64::INFINITY, x));
    let has_logarithm = b.add(Op::Compare(Comparison::Less), &[x, infinity])?;
    b.add(Op::Select, &[has_logarithm, result, x])
}

/// Near 0 it is `2 · atanh(x / (2 + x))`.
fn log1p(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    /// Keeps that quotient within [`SERIES_REACH`].
    const NEAR_ZERO: f32 = 0.25;
    let series: Spelling = |b, x| {
        let divisor = b.binary_number(Add, x, 2.0)?;
        let quotient = b.binary(Div, x, divisor)?;
        let half = atanh_series(b, quotient)?;
        b.binary_number(Mul, half, 2.0)
    };
    piecewise(b, x, NEAR_ZERO, series, short_log1p)
}

fn short_expm1(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let exp = b.unary(Unary::Exp, x)?;
    b.binary_number(Sub, exp, 1.0)
}

/// `tanh(x / 2) · (eˣ + 1)`.
fn expm1(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let half = b.binary_number(Mul, x, 0.5)?;
    let tanh = b.unary(Unary::Tanh, half)?;
    let exp = b.unary(Unary::Exp, x)?;
    let sum = b.binary_number(Add, exp, 1.0)?;
    b.binary(Mul, tanh, sum)
}

fn short_erfc(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let (erf, one) = (b.unary(Unary::Erf, x)?, b.number(1.0, x));
    b.binary(Sub, one, erf)
}

/// Above zero it is `exp(−x²) · t · p(t)`, with `t = 1 / (1 + x / 2.5)`. Below, it is 2 less its mirror image.
fn erfc(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    const KNEE: f64 = 2.5;
    /// Past this it is less than any float.
    const END_OF_TAIL: f32 = 10.1;
    /// A minimax fit of `p`, whose relative error is 5e-7.
    const COEFFICIENTS: [f64; 8] =
        [0.050899399, -0.290695629, 0.492061327, -0.181789959, 0.297113937, 0.177337828, 0.229608565, 0.225464095];
    let [zero, two, knee] = [0.0, 2.0, KNEE].map(|number| b.number(number, x));
    let magnitude = b.unary(Unary::Abs, x)?;
    let magnitude = b.clamp(magnitude, f32::NEG_INFINITY, END_OF_TAIL)?;
    let divisor = b.binary(Add, magnitude, knee)?;
    let t = b.binary(Div, knee, divisor)?;
    let fit = polynomial(b, t, &COEFFICIENTS)?;
    let factor = b.binary(Mul, t, fit)?;
    let square = b.binary(Mul, magnitude, magnitude)?;
    let exponent = b.unary(Unary::Neg, square)?;
    let bell = b.unary(Unary::Exp, exponent)?;
    let above = b.binary(Mul, bell, factor)?;
    let below = b.binary(Sub, two, above)?;
    let is_below = b.add(Op::Compare(Comparison::Less), &[x, zero])?;
    b.add(Op::Select, &[is_below, below, above])
}

fn short_sinh(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let (rising, falling) = exponentials(b, x)?;
    let difference = b.binary(Sub, rising, falling)?;
    b.binary_number(Mul, difference, 0.5)
}

fn sinh(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let (tanh, cosh) = (b.unary(Unary::Tanh, x)?, cosh(b, x)?);
    b.binary(Mul, tanh, cosh)
}

/// Past this, `x² ± 1` rounds to `x²`, so asinh and acosh are `log(2x)`. Further on, the square would overflow.
const FAR_FROM_ONE: f32 = 8192.0;

fn log_of_double(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let log = b.unary(Unary::Log, x)?;
    b.binary_number(Add, log, LN_2)
}

/// `log(x + sqrt(x² + offset))`.
fn log_of_sum_with_root(b: &mut Patch<'_>, x: ValueId, offset: f64) -> Result<ValueId> {
    let square = b.binary(Mul, x, x)?;
    let radicand = b.binary_number(Add, square, offset)?;
    let root = b.unary(Unary::Sqrt, radicand)?;
    let sum = b.binary(Add, x, root)?;
    b.unary(Unary::Log, sum)
}

fn short_asinh(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    odd(b, x, |b, magnitude| log_of_sum_with_root(b, magnitude, 1.0))
}

/// `log1p(x + x² / (1 + sqrt(1 + x²)))`.
fn asinh(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    fn moderate(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
        let square = b.binary(Mul, x, x)?;
        let radicand = b.binary_number(Add, square, 1.0)?;
        let root = b.unary(Unary::Sqrt, radicand)?;
        let divisor = b.binary_number(Add, root, 1.0)?;
        let excess = b.binary(Div, square, divisor)?;
        let sum = b.binary(Add, x, excess)?;
        log1p(b, sum)
    }
    odd(b, x, |b, magnitude| piecewise(b, magnitude, FAR_FROM_ONE, moderate, log_of_double))
}

fn short_acosh(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    log_of_sum_with_root(b, x, -1.0)
}

/// `log1p(d + sqrt(d · (x + 1)))`, with `d = x − 1`.
fn acosh(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let moderate: Spelling = |b, x| {
        let (d, above) = (b.binary_number(Sub, x, 1.0)?, b.binary_number(Add, x, 1.0)?);
        let radicand = b.binary(Mul, d, above)?;
        let root = b.unary(Unary::Sqrt, radicand)?;
        let sum = b.binary(Add, d, root)?;
        log1p(b, sum)
    };
    piecewise(b, x, FAR_FROM_ONE, moderate, log_of_double)
}

fn short_atanh(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let (above, below) = around_one(b, x)?;
    let ratio = b.binary(Div, above, below)?;
    let log = b.unary(Unary::Log, ratio)?;
    b.binary_number(Mul, log, 0.5)
}

fn atanh(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    piecewise(b, x, SERIES_REACH, atanh_series, short_atanh)
}

/// Up to here, the terms that [`atanh_series`] leaves out are less than a rounding.
const SERIES_REACH: f32 = 1.0 / 7.0;

fn atanh_series(b: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let square = b.binary(Mul, x, x)?;
    let factor = polynomial(b, square, &[1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0])?;
    b.binary(Mul, x, factor)
}

/// By Horner's rule, from the highest power down.
pub fn polynomial(b: &mut Patch<'_>, x: ValueId, coefficients: &[f64]) -> Result<ValueId> {
    let mut sum = b.number(coefficients[0], x);
    for &coefficient in &coefficients[1..] {
        let product = b.binary(Mul, x, sum)?;
        sum = b.binary_number(Add, product, coefficient)?;
    }
    Ok(sum)
}

/// An odd function, from its positive side, where nothing cancels.
fn odd(b: &mut Patch<'_>, x: ValueId, positive_side: Spelling) -> Result<ValueId> {
    let magnitude = b.unary(Unary::Abs, x)?;
    let result = positive_side(b, magnitude)?;
    let sign = b.unary(Unary::Sign, x)?;
    b.binary(Mul, sign, result)
}

/// `inner` where `|x|` is less than `reach`, and `outer` elsewhere. `inner` never sees an operand beyond its reach.
fn piecewise(b: &mut Patch<'_>, x: ValueId, reach: f32, inner: Spelling, outer: Spelling) -> Result<ValueId> {
    let (magnitude, limit) = (b.unary(Unary::Abs, x)?, b.number(reach.into(), x));
    let is_inner = b.add(Op::Compare(Comparison::Less), &[magnitude, limit])?;
    let bounded = b.clamp(x, -reach, reach)?;
    let (near, far) = (inner(b, bounded)?, outer(b, x)?);
    b.add(Op::Select, &[is_inner, near, far])
}

/// `(1 + x, 1 − x)`.
pub fn around_one(b: &mut impl Build, x: ValueId) -> Result<(ValueId, ValueId)> {
    let one = b.number(1.0, x);
    Ok((b.binary(Add, x, one)?, b.binary(Sub, one, x)?))
}

pub fn cosh(b: &mut impl Build, x: ValueId) -> Result<ValueId> {
    let (rising, falling) = exponentials(b, x)?;
    let sum = b.binary(Add, rising, falling)?;
    b.binary_number(Mul, sum, 0.5)
}

/// `(eˣ, e⁻ˣ)`.
fn exponentials(b: &mut impl Build, x: ValueId) -> Result<(ValueId, ValueId)> {
    let negated = b.unary(Unary::Neg, x)?;
    Ok((b.unary(Unary::Exp, x)?, b.unary(Unary::Exp, negated)?))
}
