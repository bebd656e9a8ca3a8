//! The ops that make complex numbers or take them apart, as an audio model's spectrogram does.

use quantize_graph::{Binary, Build, Result, Unary, ValueId, shape};

use super::complex::parts;
use super::rules::Rule::Data;
use super::rules::{Made, Rules, one};
use super::{Call, Datum};
use crate::import::builder::Builder;
use crate::import::compose::{self, sizes};
use crate::import::tensorflow::ops::integer;

pub(super) const RULES: Rules = &[
    ("RFFT", Data(|b, call| complex(length(b, call).and_then(|length| compose::spectrum(b, call.tensor(0)?, length))))),
    ("IRFFT", Data(inverse_transform)),
    ("Complex", Data(join)),
    ("Real", Data(|b, call| one(operand(b, call).map(|[real, _]| real)))),
    ("Imag", Data(|b, call| one(operand(b, call).map(|[_, imaginary]| imaginary)))),
    ("ComplexAbs", Data(|b, call| one(operand(b, call).and_then(|parts| compose::magnitude(b, parts))))),
    ("Angle", Data(|b, call| one(operand(b, call).and_then(|[x, y]| b.binary(Binary::Atan2, y, x))))),
    ("Conj", Data(|b, call| complex(operand(b, call).and_then(|[x, y]| Ok([x, b.unary(Unary::Neg, y)?]))))),
];

fn complex<'m>(parts: Result<[ValueId; 2]>) -> Made<'m> {
    Ok(vec![Datum::Complex(parts?)])
}

fn operand(b: &mut Builder, call: &Call<'_, '_>) -> Result<[ValueId; 2]> {
    parts(b, call.operand(0)?)
}

fn length(b: &Builder, call: &Call<'_, '_>) -> Result<usize> {
    Ok(sizes(&[integer(b, call.tensor(1)?, "length")?], "length")?[0])
}

fn inverse_transform<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let (spectrum, length) = (operand(b, call)?, length(b, call)?);
    one(compose::inverse_spectrum(b, spectrum, length))
}

fn join<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Made<'m> {
    let (real, imaginary) = (call.tensor(0)?, call.tensor(1)?);
    let shape = shape::broadcast(&b.shape_of(real), &b.shape_of(imaginary))?;
    complex(Ok([b.broadcast_to(real, &shape)?, b.broadcast_to(imaginary, &shape)?]))
}
