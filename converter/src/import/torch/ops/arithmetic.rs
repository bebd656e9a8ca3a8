//! Elementwise arithmetic. Operands are brought to the type that PyTorch recorded for the result.

use std::f64::consts::{LN_2, LN_10, PI};

use quantize_graph::{Binary, Build, Comparison, DType, Op, Result, Unary, ValueId};

use super::Translation::{Arithmetic, One};
use super::{Table, builtin, times};
use crate::import::builder::Builder;
use crate::import::compose::{acos, asin, compare_number, cosh, log_add_exp, number_binary, remainder, select, tan};
use crate::import::torch::call::{Call, unsupported_mode};

pub(super) const OPS: Table = &[
    ("abs", builtin(Unary::Abs)),
    ("absolute", builtin(Unary::Abs)),
    ("acos", One(|b, call| call.promoted(b, 0).and_then(|x| acos(b, x)))),
    ("acosh", builtin(Unary::Acosh)),
    ("add", One(|b, call| sum(b, call, Binary::Add, [0, 1]))),
    ("addcdiv", One(|b, call| add_scaled(b, call, Binary::Div))),
    ("addcmul", One(|b, call| add_scaled(b, call, Binary::Mul))),
    ("asin", One(|b, call| call.promoted(b, 0).and_then(|x| asin(b, x)))),
    ("asinh", builtin(Unary::Asinh)),
    ("atan", One(|b, call| call.promoted(b, 0).and_then(|x| b.binary_number(Binary::Atan2, x, 1.0)))),
    ("atan2", Arithmetic(Binary::Atan2)),
    ("atanh", builtin(Unary::Atanh)),
    ("ceil", One(|b, call| to_whole(b, call.x()?, Unary::Ceil))),
    ("cos", builtin(Unary::Cos)),
    ("cosh", One(|b, call| call.promoted(b, 0).and_then(|x| cosh(b, x)))),
    ("deg2rad", One(|b, call| call.promoted(b, 0).and_then(|x| times(b, x, PI / 180.0)))),
    ("div", One(divide)),
    ("divide", One(divide)),
    ("erf", builtin(Unary::Erf)),
    ("erfc", builtin(Unary::Erfc)),
    ("exp", builtin(Unary::Exp)),
    ("exp2", One(|b, call| call.promoted(b, 0).and_then(|x| number_binary(b, Binary::Pow, 2.0, x)))),
    ("expm1", builtin(Unary::Expm1)),
    ("floor", One(|b, call| to_whole(b, call.x()?, Unary::Floor))),
    ("floor_divide", Arithmetic(Binary::FloorDiv)),
    ("fmod", One(|b, call| both(b, call).and_then(|[x, y]| remainder(b, x, y)))),
    ("frac", One(|b, call| truncate(b, call.x()?).and_then(|whole| b.binary(Binary::Sub, call.x()?, whole)))),
    ("hypot", One(|b, call| both(b, call).and_then(|parts| crate::import::compose::magnitude(b, parts)))),
    ("lerp", One(interpolate)),
    ("log", builtin(Unary::Log)),
    ("log10", One(|b, call| logarithm(b, call, LN_10))),
    ("log1p", builtin(Unary::Log1p)),
    ("log2", One(|b, call| logarithm(b, call, LN_2))),
    ("logaddexp", One(|b, call| both(b, call).and_then(|[x, y]| log_add_exp(b, x, y)))),
    ("logit", One(logit)),
    ("maximum", Arithmetic(Binary::Maximum)),
    ("minimum", Arithmetic(Binary::Minimum)),
    ("mul", Arithmetic(Binary::Mul)),
    ("multiply", Arithmetic(Binary::Mul)),
    ("nan_to_num", One(nan_to_num)),
    ("neg", builtin(Unary::Neg)),
    ("negative", builtin(Unary::Neg)),
    ("pow", Arithmetic(Binary::Pow)),
    ("rad2deg", One(|b, call| call.promoted(b, 0).and_then(|x| times(b, x, 180.0 / PI)))),
    ("reciprocal", One(|b, call| call.promoted(b, 0).and_then(|x| number_binary(b, Binary::Div, 1.0, x)))),
    ("remainder", Arithmetic(Binary::FloorMod)),
    ("round", One(round)),
    ("rsqrt", builtin(Unary::Rsqrt)),
    ("rsub", One(|b, call| sum(b, call, Binary::Sub, [1, 0]))),
    ("sgn", builtin(Unary::Sign)),
    ("sign", builtin(Unary::Sign)),
    ("sin", builtin(Unary::Sin)),
    ("sinh", builtin(Unary::Sinh)),
    ("special_erf", builtin(Unary::Erf)),
    ("sqrt", builtin(Unary::Sqrt)),
    ("square", builtin(Unary::Square)),
    ("sub", One(|b, call| sum(b, call, Binary::Sub, [0, 1]))),
    ("subtract", One(|b, call| sum(b, call, Binary::Sub, [0, 1]))),
    ("tan", One(|b, call| call.promoted(b, 0).and_then(|x| tan(b, x)))),
    ("true_divide", Arithmetic(Binary::Div)),
    ("trunc", One(|b, call| truncate(b, call.x()?))),
];

fn both(b: &mut Builder, call: &Call<'_>) -> Result<[ValueId; 2]> {
    Ok([call.promoted(b, 0)?, call.promoted(b, 1)?])
}

pub(super) fn binary(b: &mut Builder, call: &Call<'_>, kind: Binary) -> Result<ValueId> {
    both(b, call).and_then(|[x, y]| combine(b, kind, x, y))
}

/// Booleans stay booleans.
fn combine(b: &mut Builder, kind: Binary, x: ValueId, y: ValueId) -> Result<ValueId> {
    let kind = match (kind, b.dtype_of(x)) {
        (Binary::Add | Binary::Maximum, DType::Bool) => Binary::LogicalOr,
        (Binary::Mul | Binary::Minimum, DType::Bool) => Binary::LogicalAnd,
        _ => kind,
    };
    b.binary(kind, x, y)
}

/// `first ± alpha · second`, of the arguments at these places.
fn sum(b: &mut Builder, call: &Call<'_>, kind: Binary, [first, second]: [usize; 2]) -> Result<ValueId> {
    let (first, second) = (call.promoted(b, first)?, call.promoted(b, second)?);
    let second = times(b, second, call.float_or("alpha", 1.0)?)?;
    combine(b, kind, first, second)
}

fn add_scaled(b: &mut Builder, call: &Call<'_>, kind: Binary) -> Result<ValueId> {
    let (x, first, second) = (call.promoted(b, 0)?, call.promoted(b, 1)?, call.promoted(b, 2)?);
    let term = b.binary(kind, first, second).and_then(|term| times(b, term, call.float_or("value", 1.0)?))?;
    b.binary(Binary::Add, x, term)
}

fn divide(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    match call.text("rounding_mode")? {
        None => binary(b, call, Binary::Div),
        Some("floor") => binary(b, call, Binary::FloorDiv),
        Some("trunc") => binary(b, call, Binary::Div).and_then(|quotient| truncate(b, quotient)),
        Some(other) => Err(unsupported_mode("rounding_mode", other)),
    }
}

fn to_whole(b: &mut Builder, x: ValueId, kind: Unary) -> Result<ValueId> {
    if b.dtype_of(x).is_float() { b.unary(kind, x) } else { Ok(x) }
}

fn truncate(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if !b.dtype_of(x).is_float() {
        return Ok(x);
    }
    let (sign, magnitude) = (b.unary(Unary::Sign, x)?, b.unary(Unary::Abs, x)?);
    b.unary(Unary::Floor, magnitude).and_then(|whole| b.binary(Binary::Mul, whole, sign))
}

fn round(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, decimals) = (call.x()?, call.float_or("decimals", 0.0)?);
    if decimals == 0.0 {
        return to_whole(b, x, Unary::Round);
    }
    let (factor, [there, back]) = (
        10f64.powf(decimals.abs()),
        if decimals > 0.0 { [Binary::Mul, Binary::Div] } else { [Binary::Div, Binary::Mul] },
    );
    let whole = b.binary_number(there, x, factor).and_then(|scaled| b.unary(Unary::Round, scaled))?;
    b.binary_number(back, whole, factor)
}

fn logarithm(b: &mut Builder, call: &Call<'_>, of_base: f64) -> Result<ValueId> {
    let natural = call.promoted(b, 0).and_then(|x| b.unary(Unary::Log, x))?;
    b.binary_number(Binary::Div, natural, of_base)
}

fn logit(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let mut x = call.promoted(b, 0)?;
    if let Some(margin) = call.float("eps")? {
        x = b.clamp(x, margin as f32, 1.0 - margin as f32)?;
    }
    let odds = number_binary(b, Binary::Sub, 1.0, x).and_then(|rest| b.binary(Binary::Div, x, rest))?;
    b.unary(Unary::Log, odds)
}

fn interpolate(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let ([start, end], weight) = (both(b, call)?, call.promoted(b, 2)?);
    let step = b.binary(Binary::Sub, end, start).and_then(|way| b.binary(Binary::Mul, way, weight))?;
    b.binary(Binary::Add, start, step)
}

fn nan_to_num(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, greatest) = (call.x()?, f64::from(f32::MAX));
    let fillers = [call.float_or("nan", 0.0)?, call.float_or("posinf", greatest)?, call.float_or("neginf", -greatest)?];
    if !b.dtype_of(x).is_float() {
        return Ok(x);
    }
    let tests = [
        b.add(Op::Compare(Comparison::NotEqual), &[x, x])?,
        compare_number(b, Comparison::Equal, x, f64::INFINITY)?,
        compare_number(b, Comparison::Equal, x, f64::NEG_INFINITY)?,
    ];
    tests.into_iter().zip(fillers).try_fold(x, |result, (is_special, filler)| {
        let filler = b.number(filler, x);
        select(b, is_special, filler, result)
    })
}
