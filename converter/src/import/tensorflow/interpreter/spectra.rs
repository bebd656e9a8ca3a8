//! The spectrogram of an audio model. Its Fourier transform becomes two dense layers, which have
//! integer kernels where TFLite's own transform has none.

use std::f64::consts::TAU;

use itertools::iproduct;
use quantize_graph::{Binary, Build, DType, Error, Result, Tensor, Unary, ValueId};

use super::rules::Rule::Data;
use super::rules::Rules;
use super::{Call, Datum};
use crate::import::builder::Builder;
use crate::import::compose::dense;
use crate::import::tensorflow::ops::integer;

/// The weights grow with the square of the length.
const MAX_LENGTH: i64 = 8192;

pub(super) const RULES: Rules = &[
    ("RFFT", Data(transform)),
    ("Real", Data(|_, call| Ok(vec![Datum::Tensor(parts(call)?[0])]))),
    ("Imag", Data(|_, call| Ok(vec![Datum::Tensor(parts(call)?[1])]))),
    ("ComplexAbs", Data(magnitude)),
];

fn transform<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let (signal, length) = (call.tensor(0)?, integer(b, call.tensor(1)?, "length")?);
    if !(1..=MAX_LENGTH).contains(&length) {
        return Err(Error::unsupported(format!("its length is {length}, not between 1 and {MAX_LENGTH}")));
    }
    let (length, shape) = (length as usize, b.shape_of(signal));
    // A longer signal is cut short, and a shorter one is taken to go on with zeros.
    let samples = shape.last().map_or(0, |&size| size.min(length));
    let signal = b.narrow(signal, shape.len().saturating_sub(1), 0, samples)?;
    let bins = length / 2 + 1;
    let mut part = |wave: fn(f64) -> f64| {
        let phases = iproduct!(0..bins, 0..samples).map(|(bin, time)| (bin * time % length) as f64 / length as f64);
        let weights = b.literal(Tensor::from_f64(DType::F32, [bins, samples], phases.map(|phase| wave(-TAU * phase))));
        dense(b, signal, weights, None)
    };
    Ok(vec![Datum::Complex([part(f64::cos)?, part(f64::sin)?])])
}

fn parts(call: &Call<'_, '_>) -> Result<[ValueId; 2]> {
    match call.operand(0)? {
        Datum::Complex(parts) => Ok(*parts),
        _ => Err(Error::unsupported("it takes complex numbers that no RFFT made")),
    }
}

fn magnitude<'m>(b: &mut Builder, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
    let [real, imaginary] = parts(call)?.map(|part| b.binary(Binary::Mul, part, part));
    let power = b.binary(Binary::Add, real?, imaginary?)?;
    Ok(vec![Datum::Tensor(b.unary(Unary::Sqrt, power)?)])
}
