//! Ordinary ops on complex numbers, which are held as their real and their imaginary parts.

use quantize_graph::{Binary, Build, DType, Error, Result, Tensor, TensorType, Unary, ValueId};
use quantize_schemas::tensorflow::{DataType, NodeDef};

use super::Datum;
use crate::import::builder::Builder;
use crate::import::tensorflow::attributes::{Attributes, TypeCode};
use crate::import::tensorflow::ops::{Node, Translate};

/// These do the same to both parts.
const PART_BY_PART: [&str; 21] = [
    "Add",
    "AddV2",
    "AddN",
    "Sub",
    "Neg",
    "Sum",
    "Mean",
    "Reshape",
    "Squeeze",
    "ExpandDims",
    "Transpose",
    "Slice",
    "StridedSlice",
    "ConcatV2",
    "Pack",
    "Pad",
    "Tile",
    "ReverseV2",
    "GatherV2",
    "BroadcastTo",
    "ZerosLike",
];

/// The result of the node, if it takes or gives complex numbers. `translate` is what it does to real ones.
pub(super) fn apply<'m>(
    b: &mut Builder,
    def: &NodeDef,
    operands: &[Datum<'m>],
    translate: Translate,
) -> Result<Option<Datum<'m>>> {
    let is_complex =
        |TypeCode(code)| code == i32::from(DataType::DtComplex64) || code == i32::from(DataType::DtComplex128);
    let casts_to_complex = def.op == "Cast" && def.optional("DstT")?.is_some_and(is_complex);
    if !casts_to_complex && !operands.iter().any(|operand| matches!(operand, Datum::Complex(_))) {
        return Ok(None);
    }
    let on_part = |b: &mut Builder, part: usize| {
        let pick =
            |operand: &Datum<'m>| if let Datum::Complex(parts) = operand { Ok(parts[part]) } else { operand.tensor() };
        match translate {
            Translate::One(translate) => {
                translate(b, &Node::new(def, operands.iter().map(pick).collect::<Result<_>>()?))
            }
            Translate::Many(_) => Err(refusal()),
        }
    };
    Ok(Some(match (def.op.as_str(), operands) {
        ("Cast", [x]) if casts_to_complex => Datum::Complex(parts(b, x)?),
        ("Cast" | "Shape" | "Size" | "Rank", _) => Datum::Tensor(on_part(b, 0)?),
        ("Mul", [x, y]) => {
            let (x, y) = (parts(b, x)?, parts(b, y)?);
            Datum::Complex(product(b, x, y)?)
        }
        ("RealDiv" | "Div", [x, y]) => {
            let (x, y) = (parts(b, x)?, parts(b, y)?);
            Datum::Complex(quotient(b, x, y)?)
        }
        ("Exp", [x]) => Datum::Complex(parts(b, x).and_then(|x| exponential(b, x))?),
        (op, _) if PART_BY_PART.contains(&op) => Datum::Complex([on_part(b, 0)?, on_part(b, 1)?]),
        _ => return Err(refusal()),
    }))
}

fn refusal() -> Error {
    Error::unsupported("it takes complex numbers")
}

/// Of a real tensor too.
pub(super) fn parts(b: &mut Builder, datum: &Datum<'_>) -> Result<[ValueId; 2]> {
    if let Datum::Complex(parts) = datum {
        return Ok(*parts);
    }
    let real = b.cast(datum.tensor()?, DType::F32)?;
    Ok([real, b.literal(Tensor::zeros(TensorType::f32(b.shape_of(real))))])
}

fn is_zero(b: &Builder, part: ValueId) -> bool {
    b.constant_of(part).and_then(Tensor::splat) == Some(0.0)
}

fn product(b: &mut Builder, x: [ValueId; 2], y: [ValueId; 2]) -> Result<[ValueId; 2]> {
    let ([p, q], [r, s]) = if is_zero(b, x[1]) { (y, x) } else { (x, y) };
    let (pr, qr) = (b.binary(Binary::Mul, p, r)?, b.binary(Binary::Mul, q, r)?);
    if is_zero(b, s) {
        return Ok([pr, qr]);
    }
    let (qs, ps) = (b.binary(Binary::Mul, q, s)?, b.binary(Binary::Mul, p, s)?);
    Ok([b.binary(Binary::Sub, pr, qs)?, b.binary(Binary::Add, qr, ps)?])
}

fn quotient(b: &mut Builder, x: [ValueId; 2], [r, s]: [ValueId; 2]) -> Result<[ValueId; 2]> {
    let ([p, q], divisor) = if is_zero(b, s) {
        (x, r)
    } else {
        let conjugate = [r, b.unary(Unary::Neg, s)?];
        (product(b, x, conjugate)?, product(b, [r, s], conjugate)?[0])
    };
    Ok([b.binary(Binary::Div, p, divisor)?, b.binary(Binary::Div, q, divisor)?])
}

fn exponential(b: &mut Builder, [real, angle]: [ValueId; 2]) -> Result<[ValueId; 2]> {
    let length = b.unary(Unary::Exp, real)?;
    let [cosine, sine] = [Unary::Cos, Unary::Sin].map(|wave| b.unary(wave, angle));
    Ok([b.binary(Binary::Mul, length, cosine?)?, b.binary(Binary::Mul, length, sine?)?])
}
