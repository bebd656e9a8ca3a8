//! Elementwise arithmetic, comparisons, logic and casts, on every element type.

use quantize_graph::{Binary, Build, Comparison, DType, Op, Result, Tensor, Unary, ValueId};

use super::Translation::{Any, Arithmetic, One};
use super::{Table, builtin, one, scaled};
use crate::import::builder::Builder;
use crate::import::compose::{add_n, compare_number, remainder, select};
use crate::import::onnx::call::{Call, required};
use crate::import::onnx::tensor::{data_type, is_other_float, run_time_type, type_name};
use crate::import::onnx::walk::Walker;

pub(super) const OPS: Table = &[
    ("Abs", builtin(Unary::Abs)),
    ("Add", Arithmetic(Binary::Add)),
    ("And", Arithmetic(Binary::LogicalAnd)),
    ("Cast", Any(|walker, call, _| one(cast(walker, call)))),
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

fn cast(walker: &mut Walker<'_>, call: &Call<'_>) -> Result<ValueId> {
    let (x, stored) = (call.input(0)?, data_type(required(call.int("to")?, "type")?)?);
    if is_other_float(stored) && walker.builder.constant_of(x).is_none() {
        walker.other_float_casts.push(format!("{} casts to {}", call.trace.label(), type_name(stored)));
    }
    walker.builder.cast(x, run_time_type(stored)?)
}

/// The exponent may have a type of its own; the result has the base's.
fn power(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (base, exponent) = (call.input(0)?, call.input(1)?);
    let own = b.dtype_of(base);
    // A float32 would lose the last digits of an integer's power.
    let is_natural = |known: &Tensor| known.to_f32().iter().all(|&power| power >= 0.0 && power.fract() == 0.0);
    let needs_floats = b.dtype_of(exponent) == DType::F32 && !b.constant_of(exponent).is_some_and(is_natural);
    let common = if needs_floats { DType::F32 } else { own };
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
    if call.flag("fmod", false)? {
        remainder(b, dividend, divisor)
    } else {
        b.binary(Binary::FloorMod, dividend, divisor)
    }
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
