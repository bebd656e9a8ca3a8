//! Elementwise arithmetic, comparisons, logic and casts, on every element type.

use quantize_graph::{Binary, Build, Comparison, DType, Op, Result, Unary, ValueId};

use super::Translation::{Arithmetic, One};
use super::{Table, builtin, scaled};
use crate::import::builder::Builder;
use crate::import::compose::add_n;
use crate::import::onnx::call::{Call, required};
use crate::import::onnx::tensor::{data_type, run_time_type};

pub(super) const OPS: Table = &[
    ("Abs", builtin(Unary::Abs)),
    ("Add", Arithmetic(Binary::Add)),
    ("And", Arithmetic(Binary::LogicalAnd)),
    ("Cast", One(|b, call| b.cast(call.input(0)?, run_time_type(data_type(required(call.int("to")?, "type")?)?)?))),
    ("CastLike", One(|b, call| b.cast(call.input(0)?, b.dtype_of(call.input(1)?)))),
    ("Div", Arithmetic(Binary::Div)),
    ("Equal", One(|b, call| compare_inputs(b, call, Comparison::Equal))),
    ("Greater", One(|b, call| compare_inputs(b, call, Comparison::Greater))),
    ("GreaterOrEqual", One(|b, call| compare_inputs(b, call, Comparison::GreaterEqual))),
    ("IsInf", One(is_inf)),
    ("IsNaN", One(|b, call| b.add(Op::Compare(Comparison::NotEqual), &[call.input(0)?; 2]))),
    ("Less", One(|b, call| compare_inputs(b, call, Comparison::Less))),
    ("LessOrEqual", One(|b, call| compare_inputs(b, call, Comparison::LessEqual))),
    ("Max", One(|b, call| fold_inputs(b, call, Binary::Maximum))),
    ("Mean", One(|b, call| add_n(b, &call.inputs()?).and_then(|sum| scaled(b, sum, 1.0 / call.items.len() as f32)))),
    ("Min", One(|b, call| fold_inputs(b, call, Binary::Minimum))),
    ("Mod", One(modulo)),
    ("Mul", Arithmetic(Binary::Mul)),
    ("Neg", builtin(Unary::Neg)),
    ("Not", builtin(Unary::LogicalNot)),
    ("Or", Arithmetic(Binary::LogicalOr)),
    ("Pow", One(power)),
    ("Sign", builtin(Unary::Sign)),
    ("Sub", Arithmetic(Binary::Sub)),
    ("Sum", One(|b, call| add_n(b, &call.inputs()?))),
    ("Where", One(|b, call| select(b, call.input(0)?, call.input(1)?, call.input(2)?))),
    ("Xor", One(|b, call| compare_inputs(b, call, Comparison::NotEqual))),
];

pub(super) fn compare_number(b: &mut Builder, kind: Comparison, x: ValueId, number: f64) -> Result<ValueId> {
    let number = b.number(number, x);
    b.add(Op::Compare(kind), &[x, number])
}

pub(super) fn select(b: &mut Builder, condition: ValueId, if_true: ValueId, if_false: ValueId) -> Result<ValueId> {
    b.add(Op::Select, &[condition, if_true, if_false])
}

/// The exponent may have a type of its own; the result has the base's.
fn power(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (base, exponent) = (call.input(0)?, call.input(1)?);
    let own = b.dtype_of(base);
    let common = if b.dtype_of(exponent) == DType::F32 { DType::F32 } else { own };
    let (base, exponent) = (b.cast(base, common)?, b.cast(exponent, common)?);
    b.binary(Binary::Pow, base, exponent).and_then(|result| b.cast(result, own))
}

fn compare_inputs(b: &mut Builder, call: &Call<'_>, kind: Comparison) -> Result<ValueId> {
    b.add(Op::Compare(kind), &[call.input(0)?, call.input(1)?])
}

fn fold_inputs(b: &mut Builder, call: &Call<'_>, kind: Binary) -> Result<ValueId> {
    call.inputs()?[1..].iter().try_fold(call.input(0)?, |result, &next| b.binary(kind, result, next))
}

fn modulo(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (dividend, divisor) = (call.input(0)?, call.input(1)?);
    if !call.flag("fmod", false)? {
        return b.binary(Binary::FloorMod, dividend, divisor);
    }
    // As int64, the magnitude of a narrower type's least value does not overflow.
    let own = b.dtype_of(dividend);
    let wide = if own == DType::F32 { own } else { DType::I64 };
    let (dividend, divisor) = (b.cast(dividend, wide)?, b.cast(divisor, wide)?);
    let magnitudes = [b.unary(Unary::Abs, dividend)?, b.unary(Unary::Abs, divisor)?];
    let (sign, magnitude) = (b.unary(Unary::Sign, dividend)?, b.add(Op::binary(Binary::FloorMod), &magnitudes)?);
    b.binary(Binary::Mul, sign, magnitude).and_then(|remainder| b.cast(remainder, own))
}

fn is_inf(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let (x, wanted) = match (call.flag("detect_negative", true)?, call.flag("detect_positive", true)?) {
        (true, true) => (b.unary(Unary::Abs, x)?, f64::INFINITY),
        (true, false) => (x, f64::NEG_INFINITY),
        (false, true) => (x, f64::INFINITY),
        (false, false) => return compare_number(b, Comparison::Greater, x, f64::INFINITY),
    };
    compare_number(b, Comparison::Equal, x, wanted)
}
