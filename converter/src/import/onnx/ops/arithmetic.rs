//! Elementwise arithmetic, comparisons, logic and casts, on every element type.

use quantize_graph::{Binary, Build, Comparison, DType, Op, Result, Unary, ValueId};

use super::Translation::{Arithmetic, One};
use super::{Table, builtin, number_binary, scaled};
use crate::import::builder::Builder;
use crate::import::compose::add_n;
use crate::import::onnx::call::{Call, required};
use crate::import::onnx::tensor::{data_type, run_time_type};
use crate::import::onnx::walk::Walker;

pub(super) const OPS: Table = &[
    ("Abs", One(|b, call| abs(b, call.input(0)?))),
    ("Add", Arithmetic(Binary::Add)),
    ("And", Arithmetic(Binary::LogicalAnd)),
    ("Cast", One(|b, call| b.cast(call.input(0)?, run_time_type(data_type(required(call.int("to")?, "type")?)?)?))),
    ("CastLike", One(|b, call| b.cast(call.input(0)?, b.dtype_of(call.input(1)?)))),
    ("Div", Arithmetic(Binary::Div)),
    ("Equal", One(|b, call| compare_inputs(b, call, Comparison::Equal))),
    ("Greater", One(|b, call| compare_inputs(b, call, Comparison::Greater))),
    ("GreaterOrEqual", One(|b, call| compare_inputs(b, call, Comparison::GreaterEqual))),
    ("IsInf", One(is_inf)),
    ("IsNaN", One(|b, call| compare(b, Comparison::NotEqual, call.input(0)?, call.input(0)?))),
    ("Less", One(|b, call| compare_inputs(b, call, Comparison::Less))),
    ("LessOrEqual", One(|b, call| compare_inputs(b, call, Comparison::LessEqual))),
    ("Max", One(|b, call| fold_inputs(b, call, Binary::Maximum))),
    ("Mean", One(|b, call| add_n(b, &call.inputs()?).and_then(|sum| scaled(b, sum, 1.0 / call.items.len() as f32)))),
    ("Min", One(|b, call| fold_inputs(b, call, Binary::Minimum))),
    ("Mod", One(modulo)),
    ("Mul", Arithmetic(Binary::Mul)),
    ("Neg", One(|b, call| negate(b, call.input(0)?))),
    ("Not", builtin(Unary::LogicalNot)),
    ("Or", Arithmetic(Binary::LogicalOr)),
    ("Pow", Arithmetic(Binary::Pow)),
    ("Sign", One(|b, call| sign(b, call.input(0)?))),
    ("Sub", Arithmetic(Binary::Sub)),
    ("Sum", One(|b, call| add_n(b, &call.inputs()?))),
    ("Where", One(|b, call| select(b, call.input(0)?, call.input(1)?, call.input(2)?))),
    ("Xor", One(|b, call| compare_inputs(b, call, Comparison::NotEqual))),
];

/// TFLite's kernels take 8- and 16-bit integers for quantized numbers, so plain ones compute as int32.
pub(super) fn widened(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if matches!(b.dtype_of(x), DType::I8 | DType::U8 | DType::I16) { b.cast(x, DType::I32) } else { Ok(x) }
}

pub(super) fn binary(b: &mut Builder, kind: Binary, left: ValueId, right: ValueId) -> Result<ValueId> {
    let operands = [widened(b, left)?, widened(b, right)?];
    b.add(Op::binary(kind), &operands).and_then(|result| b.cast(result, b.dtype_of(left)))
}

pub(super) fn compare(b: &mut Builder, kind: Comparison, left: ValueId, right: ValueId) -> Result<ValueId> {
    let operands = [widened(b, left)?, widened(b, right)?];
    b.add(Op::Compare(kind), &operands)
}

pub(super) fn compare_number(b: &mut Builder, kind: Comparison, x: ValueId, number: f64) -> Result<ValueId> {
    let number = b.number(number, x);
    compare(b, kind, x, number)
}

pub(super) fn select(b: &mut Builder, condition: ValueId, if_true: ValueId, if_false: ValueId) -> Result<ValueId> {
    b.add(Op::Select, &[condition, if_true, if_false])
}

pub(super) fn arithmetic(walker: &mut Walker<'_>, call: &Call<'_>, kind: Binary) -> Result<ValueId> {
    let (b, operands) = (&mut walker.builder, [call.input(0)?, call.input(1)?]);
    let types = operands.map(|operand| b.dtype_of(operand));
    let is_constant = operands.iter().all(|&operand| b.constant_of(operand).is_some());
    let computed_as = match (kind, types[0]) {
        (Binary::Pow, _) if types.contains(&DType::F32) => DType::F32,
        (Binary::Pow | Binary::Div, DType::I64) if !is_constant => {
            walker.narrowed.push(call.trace.clone());
            DType::I32
        }
        (Binary::Pow, base) => base,
        _ => return binary(b, kind, operands[0], operands[1]),
    };
    let (left, right) = (b.cast(operands[0], computed_as)?, b.cast(operands[1], computed_as)?);
    binary(b, kind, left, right).and_then(|result| b.cast(result, types[0]))
}

fn compare_inputs(b: &mut Builder, call: &Call<'_>, kind: Comparison) -> Result<ValueId> {
    compare(b, kind, call.input(0)?, call.input(1)?)
}

fn fold_inputs(b: &mut Builder, call: &Call<'_>, kind: Binary) -> Result<ValueId> {
    call.inputs()?[1..].iter().try_fold(call.input(0)?, |result, &next| binary(b, kind, result, next))
}

pub(super) fn negate(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let negated = widened(b, x).and_then(|x| b.unary(Unary::Neg, x))?;
    b.cast(negated, b.dtype_of(x))
}

/// ABS and SIGN have no int64 kernels, so integers are spelled out.
pub(super) fn abs(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    match b.dtype_of(x) {
        DType::F32 => b.unary(Unary::Abs, x),
        DType::U8 => Ok(x),
        _ => negate(b, x).and_then(|negated| binary(b, Binary::Maximum, x, negated)),
    }
}

fn sign(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if b.dtype_of(x) == DType::F32 {
        return b.unary(Unary::Sign, x);
    }
    let at_most_one = widened(b, x).and_then(|x| b.binary_number(Binary::Minimum, x, 1.0))?;
    number_binary(b, Binary::Maximum, -1.0, at_most_one).and_then(|sign| b.cast(sign, b.dtype_of(x)))
}

fn modulo(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (dividend, divisor) = (call.input(0)?, call.input(1)?);
    if !call.flag("fmod", false)? {
        return binary(b, Binary::FloorMod, dividend, divisor);
    }
    let operands = [widened(b, dividend)?, widened(b, divisor)?];
    let magnitudes = [abs(b, operands[0])?, abs(b, operands[1])?];
    let (sign, magnitude) = (sign(b, operands[0])?, b.add(Op::binary(Binary::FloorMod), &magnitudes)?);
    b.binary(Binary::Mul, sign, magnitude).and_then(|remainder| b.cast(remainder, b.dtype_of(dividend)))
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
