//! Softmax and L2 normalization.

use quantize_graph::Op;

use super::fixed::{self, Multiplier, multiply, shift_right};
use super::tables::{Interpolated, Precision};
use super::{Affine, Output};
use crate::Kernels;
use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::simd::map;
use crate::vector::Level;

fn each_row<T: Level, U: Level>(
    task: &Task,
    compute: impl Fn(&[T], &mut [U]) + Send + Sync + 'static,
) -> Option<Routine> {
    let length = *task.output().shape.last()?;
    Some(routine(move |inputs, outputs| {
        let rows = cast(inputs[0]).chunks_exact(length).zip(cast_mut(outputs[0]).chunks_exact_mut(length));
        rows.for_each(|(row, output)| compute(row, output));
        Ok(())
    }))
}

/// Whether the output has `2^bits` steps from 0 to 1, within the runtimes' tolerance.
fn spans_unit(output: Affine, bits: i32, zero: i32) -> bool {
    output.zero == zero && (output.scale * (1 << bits) as f32 - 1.0).abs() <= 0.001
}

/// Of int8, to int8 or int16.
pub(super) fn softmax<U: Level>(task: &Task) -> Option<Routine> {
    /// The integer bits of a difference from the greatest input, and those of the sum.
    const DIFFERENCE_BITS: i32 = 5;
    const SUM_BITS: i32 = 12;
    let (x, to, bits) = (Affine::of(task.input(0))?, Affine::of(task.output())?, 8 * size_of::<U>() as i32);
    let beta = match *task.op {
        Op::Softmax { beta } if beta > 0.0 && spans_unit(to, bits, U::LIMITS.0) => f64::from(beta),
        _ => return None,
    };
    let rescale = Multiplier::new(libm::ldexp(beta * x.wide_scale(), 31 - DIFFERENCE_BITS).min(i32::MAX.into()));
    let radius = libm::ldexp(31.0, 31 - DIFFERENCE_BITS - rescale.exponent) as usize;
    let exp = |below| if below <= radius { fixed::exp(rescale.apply(-(below as i32)), DIFFERENCE_BITS) } else { 0 };
    let (table, output): ([i32; 256], _) = (std::array::from_fn(exp), Output::unclamped::<U>(to));
    each_row(task, move |row: &[i8], levels: &mut [U]| {
        let greatest = row.iter().fold(i8::MIN, |greatest, &level| greatest.max(level));
        let exp = |level: i8| table[usize::from(greatest.abs_diff(level))];
        let sum = row.iter().fold(0_u32, |sum, &level| sum.saturating_add(shift_right(exp(level), SUM_BITS) as u32));
        let (inverse, exponent) = fixed::reciprocal(sum);
        // A runtime aborts on so flat a row that every result rounds to zero.
        let (inverse, shift) =
            Some((inverse, exponent + SUM_BITS - bits)).filter(|(_, shift)| *shift < 32).unwrap_or_default();
        map(row, levels, |level| output.level(shift_right(multiply(exp(level), inverse), shift)));
    })
}

/// Of int16.
pub(super) fn wide_softmax(task: &Task) -> Option<Routine> {
    let (x, to) = (Affine::of(task.input(0))?, Affine::of(task.output())?);
    let scale = match *task.op {
        Op::Softmax { beta } if beta > 0.0 && spans_unit(to, 15, 0) => x.wide_scale() * f64::from(beta),
        _ => return None,
    };
    let precision = if task.kernels == Kernels::Micro { Precision::Single } else { Precision::Double };
    let table = |span: f64, zero: i16, function: &dyn Fn(f64) -> f64| {
        Interpolated::new(precision, (span / 65535.0, zero.into()), 2.0 / 65535.0, function)
    };
    let (exps, inverses) = match precision {
        Precision::Double => (table(10.0, i16::MAX, &f64::exp), table(1.0, i16::MIN, &|x| 1.0 / (1.0 + x))),
        Precision::Single => (
            table(10.0, i16::MAX, &|x| (x as f32).exp().into()),
            table(1.0, i16::MIN, &|x| (1.0 / (1.0 + x as f32)).into()),
        ),
    };
    let rescale = Multiplier::new(scale / (10.0 / 65535.0));
    let saturated = |value: i64| value.clamp(i16::MIN.into(), i16::MAX.into()) as i32;
    each_row(task, move |row: &[i16], levels: &mut [i16]| {
        let greatest = i32::from(row.iter().fold(i16::MIN, |greatest, &level| greatest.max(level)));
        map(row, levels, |level| {
            exps.at(saturated(i64::from(rescale.apply(i32::from(level) - greatest)) + 32767)) as i16
        });
        let sum = levels.iter().map(|&exp| i64::from(exp)).sum::<i64>().clamp(1, i32::MAX.into());
        let headroom = (sum as u32).leading_zeros();
        let inverse = i64::from(inverses.at(saturated((((sum << (headroom - 1)) + (1 << 13)) >> 14) - (3 << 15))));
        let shift = 31 - headroom;
        for level in levels {
            *level = ((i64::from(*level) * inverse + (1 << shift >> 1)) >> shift).clamp(0, 32767) as i16;
        }
    })
}

pub(super) fn l2_normalize(task: &Task, x: Affine, to: Affine) -> Option<Routine> {
    let output = Output::unclamped::<i8>(Some(to).filter(|&to| spans_unit(to, 7, 0))?);
    each_row(task, move |row: &[i8], levels: &mut [i8]| {
        let root = fixed::inverse_sqrt(row.iter().fold(0, |sum, &level| sum.wrapping_add(x.steps(level).pow(2))));
        let rescale = Multiplier { exponent: root.exponent + 7, ..root };
        map(row, levels, |level| output.level(rescale.apply(x.steps(level))));
    })
}
