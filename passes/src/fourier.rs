//! The Fourier transform as dense layers, which every runtime has, and in integers too.

use std::f64::consts::TAU;

use itertools::iproduct;
use quantize_graph::{Activation, Build, DType, Error, Op, Result, Tensor, ValueId};

/// The weights grow with the square of the length.
const MAX_LENGTH: usize = 8192;

/// The real and the imaginary part of the spectrum of each row of `signal`, which goes on with zeros up to `length`.
pub fn spectrum_by_basis(b: &mut impl Build, signal: ValueId, length: usize) -> Result<[ValueId; 2]> {
    if !(1..=MAX_LENGTH).contains(&length) {
        return Err(Error::unsupported(format!("its length is {length}, not between 1 and {MAX_LENGTH}")));
    }
    let (bins, samples) = (length / 2 + 1, b.shape_of(signal).last().copied().unwrap_or(0));
    let mut part = |wave: fn(f64) -> f64| {
        let phases = iproduct!(0..bins, 0..samples).map(|(bin, time)| (bin * time % length) as f64 / length as f64);
        let weights = b.literal(Tensor::from_f64(DType::F32, [bins, samples], phases.map(|phase| wave(-TAU * phase))));
        let bias = b.zero_bias(bins);
        b.add(Op::FullyConnected { activation: Activation::None }, &[signal, weights, bias])
    };
    Ok([part(f64::cos)?, part(f64::sin)?])
}
