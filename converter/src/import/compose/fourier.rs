//! Fourier transforms of real signals, along the last axis.

use quantize_graph::{Binary, Build, DType, Error, Op, PadMode, Result, Tensor, ValueId};
use quantize_passes::spectrum_by_basis;

/// A minute of sound at 16 kHz fits.
const MAX_LENGTH: usize = 1 << 20;

/// The real and the imaginary part. A signal that is longer than `length` is cut short, and a shorter one goes on with zeros.
pub(crate) fn spectrum(b: &mut impl Build, signal: ValueId, length: usize) -> Result<[ValueId; 2]> {
    let shape = check(b, signal, length)?;
    let (rows, last) = (&shape[..shape.len() - 1], shape.len() - 1);
    if length < 2 || !length.is_power_of_two() {
        let signal = b.narrow(signal, last, 0, shape[last].min(length))?;
        return spectrum_by_basis(b, signal, length);
    }
    let signal = resized(b, signal, length)?;
    if rows.last() == Some(&1) {
        return b.add_multi(Op::Rfft, &[signal]).map(|parts| [parts[0], parts[1]]);
    }
    let signal = b.reshape(signal, &[rows, &[1, length]].concat())?;
    let (parts, shape) = (b.add_multi(Op::Rfft, &[signal])?, [rows, &[length / 2 + 1]].concat());
    Ok([b.reshape(parts[0], &shape)?, b.reshape(parts[1], &shape)?])
}

/// The real signal of `length` that has this spectrum. TFLite has only the forward transform, but the Hartley transform
/// follows from it, and is its own inverse.
pub(crate) fn inverse_spectrum(b: &mut impl Build, [real, imaginary]: [ValueId; 2], length: usize) -> Result<ValueId> {
    check(b, real, length)?;
    let bins = length / 2 + 1;
    // The bins that are their own mirror images have no imaginary part.
    let has_mirror = (0..bins).map(|bin| f64::from(u8::from(bin > 0 && 2 * bin < length)));
    let has_mirror = b.literal(Tensor::from_f64(DType::F32, [bins], has_mirror));
    let (real, imaginary) = (resized(b, real, bins)?, resized(b, imaginary, bins)?);
    let imaginary = b.binary(Binary::Mul, imaginary, has_mirror)?;
    let transformed = hartley(b, [real, imaginary], length)?;
    let twice = spectrum(b, transformed, length).and_then(|parts| hartley(b, parts, length))?;
    b.binary_number(Binary::Mul, twice, 1.0 / length as f64)
}

/// The Hartley transform of the signal that has this spectrum.
fn hartley(b: &mut impl Build, [real, imaginary]: [ValueId; 2], length: usize) -> Result<ValueId> {
    let (axis, mirrored) = (b.rank_of(real) - 1, (length - 1) / 2);
    let lower = b.binary(Binary::Sub, real, imaginary)?;
    if mirrored == 0 {
        return Ok(lower);
    }
    let upper = b.binary(Binary::Add, real, imaginary).and_then(|sum| b.narrow(sum, axis, 1, mirrored))?;
    let upper = b.add(Op::Reverse { axis }, &[upper])?;
    b.concat(&[lower, upper], axis)
}

fn check(b: &impl Build, x: ValueId, length: usize) -> Result<Vec<usize>> {
    if !(1..=MAX_LENGTH).contains(&length) {
        return Err(Error::unsupported(format!("its length is {length}, not between 1 and {MAX_LENGTH}")));
    }
    Some(b.shape_of(x)).filter(|shape| !shape.is_empty()).ok_or_else(|| Error::model("it transforms a scalar"))
}

/// Cut, or filled up with zeros.
fn resized(b: &mut impl Build, x: ValueId, length: usize) -> Result<ValueId> {
    let (shape, axis) = (b.shape_of(x), b.rank_of(x) - 1);
    let mut amounts = vec![[0, 0]; shape.len()];
    amounts[axis][1] = length.saturating_sub(shape[axis]);
    b.narrow(x, axis, 0, shape[axis].min(length)).and_then(|x| b.pad(x, &amounts, PadMode::Constant(0.0)))
}

pub(crate) fn magnitude(b: &mut impl Build, parts: [ValueId; 2]) -> Result<ValueId> {
    let [real, imaginary] = parts.map(|part| b.binary(Binary::Mul, part, part));
    let power = b.binary(Binary::Add, real?, imaginary?)?;
    b.unary(quantize_graph::Unary::Sqrt, power)
}
