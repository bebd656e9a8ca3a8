//! Comparisons, booleans and choices.

use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Result, Unary, ValueId};

use super::Table;
use super::Translation::One;
use crate::import::builder::Builder;
use crate::import::compose::{compare_number, number_binary, select};
use crate::import::torch::call::{Call, Number, Operand};

pub(super) const OPS: Table = &[
    ("__and__", One(|b, call| bitwise(b, call, AND))),
    ("__or__", One(|b, call| bitwise(b, call, OR))),
    ("__xor__", One(|b, call| bitwise(b, call, XOR))),
    ("bitwise_and", One(|b, call| bitwise(b, call, AND))),
    ("bitwise_not", One(invert)),
    ("bitwise_or", One(|b, call| bitwise(b, call, OR))),
    ("bitwise_xor", One(|b, call| bitwise(b, call, XOR))),
    ("eq", One(|b, call| compare(b, call, Comparison::Equal))),
    ("ge", One(|b, call| compare(b, call, Comparison::GreaterEqual))),
    ("greater", One(|b, call| compare(b, call, Comparison::Greater))),
    ("greater_equal", One(|b, call| compare(b, call, Comparison::GreaterEqual))),
    ("gt", One(|b, call| compare(b, call, Comparison::Greater))),
    ("isfinite", One(|b, call| test_magnitude(b, call, Comparison::Less))),
    ("isinf", One(|b, call| test_magnitude(b, call, Comparison::Equal))),
    ("isnan", One(|b, call| b.add(Op::Compare(Comparison::NotEqual), &[call.x()?; 2]))),
    ("isneginf", One(|b, call| test_for(b, call, f64::NEG_INFINITY))),
    ("isposinf", One(|b, call| test_for(b, call, f64::INFINITY))),
    ("le", One(|b, call| compare(b, call, Comparison::LessEqual))),
    ("less", One(|b, call| compare(b, call, Comparison::Less))),
    ("less_equal", One(|b, call| compare(b, call, Comparison::LessEqual))),
    ("logical_and", One(|b, call| logical(b, call, AND))),
    ("logical_not", One(|b, call| b.cast(call.x()?, DType::Bool).and_then(|x| b.unary(Unary::LogicalNot, x)))),
    ("logical_or", One(|b, call| logical(b, call, OR))),
    ("logical_xor", One(|b, call| logical(b, call, XOR))),
    ("lt", One(|b, call| compare(b, call, Comparison::Less))),
    ("masked_fill", One(|b, call| choose(b, call, call.tensor("mask")?, [2, 0]))),
    ("ne", One(|b, call| compare(b, call, Comparison::NotEqual))),
    ("not_equal", One(|b, call| compare(b, call, Comparison::NotEqual))),
    ("where", One(|b, call| choose(b, call, call.x()?, [1, 2]))),
];

const AND: Op = Op::Binary { kind: Binary::LogicalAnd, activation: quantize_graph::Activation::None };
const OR: Op = Op::Binary { kind: Binary::LogicalOr, activation: quantize_graph::Activation::None };
const XOR: Op = Op::Compare(Comparison::NotEqual);

fn compare(b: &mut Builder, call: &Call<'_>, kind: Comparison) -> Result<ValueId> {
    let dtype = common_type(b, [call.at(0), call.at(1)]);
    let operands = [call.at(0).as_type(b, dtype)?, call.at(1).as_type(b, dtype)?];
    b.add(Op::Compare(kind), &operands)
}

/// A type that holds both exactly, or float32 if either is a float.
fn common_type(b: &Builder, operands: [&Operand<'_>; 2]) -> DType {
    let types = operands.map(|operand| match operand {
        Operand::Tensor(value) => b.dtype_of(*value),
        Operand::Number(Number::Bool(_)) => DType::Bool,
        Operand::Number(Number::Int(whole)) if i32::try_from(*whole).is_ok() => DType::I32,
        Operand::Number(Number::Int(_)) => DType::I64,
        _ => DType::F32,
    });
    let wider = [DType::F32, DType::I64].into_iter().find(|wide| types.contains(wide));
    wider.unwrap_or(if types[0] == types[1] { types[0] } else { DType::I32 })
}

fn logical(b: &mut Builder, call: &Call<'_>, op: Op) -> Result<ValueId> {
    let operands = [call.at(0).as_type(b, DType::Bool)?, call.at(1).as_type(b, DType::Bool)?];
    b.add(op, &operands)
}

fn bitwise(b: &mut Builder, call: &Call<'_>, op: Op) -> Result<ValueId> {
    if call.dtype()? == DType::Bool {
        return logical(b, call, op);
    }
    // A mask of booleans has only the lowest bit.
    let has_mask = [0, 1].iter().any(|&place| call.at(place).tensor().is_some_and(|x| b.dtype_of(x) == DType::Bool));
    if op != AND || !has_mask {
        return Err(Error::unsupported("it works on the bits of integers"));
    }
    let [x, y] = [0, 1].map(|place| call.promoted(b, place).and_then(|x| b.binary_number(Binary::FloorMod, x, 2.0)));
    b.binary(Binary::Mul, x?, y?)
}

fn invert(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    match b.dtype_of(call.x()?) {
        DType::Bool => b.unary(Unary::LogicalNot, call.x()?),
        DType::U8 => number_binary(b, Binary::Sub, 255.0, call.x()?),
        _ => number_binary(b, Binary::Sub, -1.0, call.x()?),
    }
}

fn test_for(b: &mut Builder, call: &Call<'_>, infinity: f64) -> Result<ValueId> {
    b.cast(call.x()?, DType::F32).and_then(|x| compare_number(b, Comparison::Equal, x, infinity))
}

fn test_magnitude(b: &mut Builder, call: &Call<'_>, kind: Comparison) -> Result<ValueId> {
    let magnitude = b.cast(call.x()?, DType::F32).and_then(|x| b.unary(Unary::Abs, x))?;
    compare_number(b, kind, magnitude, f64::INFINITY)
}

/// The arguments at these two places are what a true and a false `condition` give.
fn choose(b: &mut Builder, call: &Call<'_>, condition: ValueId, [if_true, if_false]: [usize; 2]) -> Result<ValueId> {
    if call.operands.len() < 3 {
        return Err(Error::unsupported("the shape of its result depends on its operand's values"));
    }
    let (condition, if_true, if_false) =
        (b.cast(condition, DType::Bool)?, call.promoted(b, if_true)?, call.promoted(b, if_false)?);
    select(b, condition, if_true, if_false)
}
