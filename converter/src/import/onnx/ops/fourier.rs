//! Fourier transforms, as products with a constant matrix. The last axis holds real and imaginary parts.

use std::f64::consts::TAU;

use itertools::iproduct;
use quantize_graph::{Build, DType, Error, PadMode, Result, Tensor, ValueId, shape};

use super::Translation::One;
use super::{Table, shape_of, table_size};
use crate::import::builder::Builder;
use crate::import::compose::{Margins, Sliding, convolution, dense, sizes};
use crate::import::onnx::call::{Call, known_scalar, required};

pub(super) const OPS: Table = &[("DFT", One(transform)), ("STFT", One(short_time_transform))];

/// `[2 · bins, 1, samples, parts]`, for a signal that is first multiplied by `window`.
fn basis(window: &[f32], parts: usize, is_one_sided: bool, direction: f64) -> Result<Tensor> {
    let length = window.len();
    if length == 0 || !(1..=2).contains(&parts) {
        return Err(Error::model(format!("it cannot transform {length} samples of {parts} parts")));
    }
    let bins = if is_one_sided { length / 2 + 1 } else { length };
    let shape = [2 * bins, 1, length, parts];
    table_size(&shape)?;
    let entries = iproduct!(0..bins, 0..2, 0..length, 0..parts).map(|(bin, to, sample, from)| {
        let (sine, cosine) = (direction * TAU * (bin * sample % length) as f64 / length as f64).sin_cos();
        f64::from(window[sample]) * [[cosine, -sine], [sine, cosine]][to][from]
    });
    Ok(Tensor::from_f64(DType::F32, shape, entries))
}

fn known_length(b: &Builder, call: &Call<'_>, index: usize) -> Result<Option<usize>> {
    call.known_scalar(b, index, "length")?.map(|length| table_size(&sizes(&[length], "length")?)).transpose()
}

fn transform(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, rank) = (call.input(0)?, b.rank_of(call.input(0)?));
    let stated = call.known_scalar(b, 2, "axis")?.or(call.int("axis")?);
    let axis = shape::axis(stated.unwrap_or(if call.opset < 20 { 1 } else { -2 }), rank)?;
    let (is_inverse, is_one_sided) = (call.flag("inverse", false)?, call.flag("onesided", false)?);
    if (is_inverse && is_one_sided) || axis + 1 == rank {
        return Err(Error::unsupported("a one-sided inverse, or a transform of the last axis, is not supported"));
    }
    let (given, parts) = (b.shape_of(x)[axis], b.shape_of(x)[rank - 1]);
    let length = table_size(&[known_length(b, call, 1)?.unwrap_or(given)])?;
    let (gain, direction) = if is_inverse { (1.0 / length as f32, 1.0) } else { (1.0, -1.0) };
    let basis = basis(&vec![gain; length], parts, is_one_sided, direction)?;
    let (outputs, basis) = (basis.shape()[0], b.literal(basis));

    let mut padding = vec![[0, 0]; rank];
    padding[axis][1] = length.saturating_sub(given);
    let x = b.pad(x, &padding, PadMode::Constant(0.0)).and_then(|x| b.narrow(x, axis, 0, length))?;
    let order: Vec<_> = (0..rank - 1).filter(|&other| other != axis).chain([axis, rank - 1]).collect();
    let signals = b.transpose(x, &order)?;
    let batch = b.shape_of(signals)[..rank - 2].to_vec();
    let rows = b.reshape(signals, &[batch.iter().product(), length * parts])?;
    let spectra = b.reshape(basis, &[outputs, length * parts]).and_then(|basis| dense(b, rows, basis, None))?;
    let spectra = b.reshape(spectra, &[batch, vec![outputs / 2, 2]].concat())?;
    b.transpose(spectra, &shape::inverse(&order))
}

fn short_time_transform(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let [batch, length, parts] = shape_of(b, call.input(0)?, "signal")?;
    let step = sizes(&[known_scalar(b, call.input(1)?, "frame step")?], "frame step")?[0];
    let window = match call.optional(2)? {
        Some(window) => b.known(window, "window")?.to_f32().into_owned(),
        None => vec![1.0; required(known_length(b, call, 3)?, "frame length")?],
    };
    let basis = b.literal(basis(&window, parts, call.flag("onesided", true)?, -1.0)?);
    let signal = b.reshape(call.input(0)?, &[batch, 1, length, parts])?;
    let sliding = Sliding { stride: [1, step], dilation: [1, 1], margins: Margins::VALID };
    let spectra = convolution(b, signal, basis, None, sliding)?;
    let [_, _, frames, outputs] = shape_of(b, spectra, "result")?;
    b.reshape(spectra, &[batch, frames, outputs / 2, 2])
}
