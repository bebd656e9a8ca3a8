//! Arithmetic and comparisons of two quantized operands.

use quantize_graph::{Binary, Op};

use super::fixed::{Multiplier, multiply, reciprocal, shift_right};
use super::rescale::{Rescale, Rounding};
use super::{Affine, Output, is_wide};
use crate::buffer::{cast_mut, with_scratch};
use crate::kernel::{Kernels, Routine, Task, routine};
use crate::loops::pairwise;
use crate::plain;
use crate::vector::Level;

pub(super) fn plan<T: Level>(task: &Task, kind: Binary, output: Output) -> Option<Routine> {
    let (a, b) = (Affine::of(task.input(0))?, Affine::of(task.input(1))?);
    let (a_scale, b_scale, to) = (a.wide_scale(), b.wide_scale(), output.affine.wide_scale());
    // A routine from a formula of the steps of both operands.
    macro_rules! each {
        (|$x:ident, $y:ident| $result:expr) => {
            pairwise(
                task,
                #[inline(always)]
                move |$x: T, $y: T| {
                    let ($x, $y) = (a.steps($x), b.steps($y));
                    $result
                },
            )
        };
    }
    let rounding =
        if task.kernels == Kernels::NearerXnnpack && !is_wide::<T>() { Rounding::Float } else { Rounding::Double };
    let rescaled = |sums: Routine, scale: f64| {
        let rescale = Rescale::new(task.processor, rounding, &[scale / to], output);
        routine(move |inputs, outputs| {
            let levels = cast_mut::<T>(outputs[0]);
            with_scratch(levels.len(), |scratch: &mut [i32]| {
                sums(inputs, &mut [bytemuck::cast_slice_mut(scratch)]).map(|()| rescale.run(scratch, levels))
            })
        })
    };
    // Sums are taken in a common scale, shifted left so that no precision is lost.
    let common = 2.0 * a_scale.max(b_scale);
    let [from_a, from_b] = [a_scale, b_scale].map(|scale| Multiplier::new(scale / common));
    Some(match kind {
        Binary::Add | Binary::Sub => {
            let sign = if kind == Binary::Add { 1 } else { -1 };
            let sums = each!(
                |x, y| from_a.apply_shifted(x, headroom::<T>()) + from_b.apply_shifted(y, headroom::<T>()) * sign
            );
            rescaled(sums, common / f64::from(1 << headroom::<T>()))
        }
        Binary::SquaredDifference => {
            let shift = if is_wide::<T>() { 0 } else { 7 };
            let squares = each!(|x, y| (from_a.apply(x << shift) - from_b.apply(y << shift)).pow(2));
            rescaled(squares, common * common / f64::from(1 << (2 * shift)))
        }
        Binary::Mul => rescaled(each!(|x, y| x * y), a_scale * b_scale),
        // LiteRT's int16 kernel misreads its slopes.
        Binary::PRelu if !is_wide::<T>() => {
            let [positive, negative] = [1.0, b_scale].map(|slope| Multiplier::new(a_scale * slope / to));
            each!(|x, slope| output.level::<T>(if x >= 0 { positive.apply(x) } else { negative.apply(x * slope) }))
        }
        Binary::Div => {
            let rescale = Multiplier::new(a_scale / (b_scale * to));
            each!(|x, y| output.level::<T>(divide(x, y, rescale)))
        }
        _ => return None,
    })
}

/// The bits by which the operands of a sum are shifted left.
fn headroom<T>() -> i32 {
    if is_wide::<T>() { 15 } else { 20 }
}

/// Saturates on a divisor of zero, where a runtime stops. A quotient under half a step overflows the shift.
fn divide(x: i32, y: i32, rescale: Multiplier) -> i32 {
    if y == 0 {
        return x.saturating_mul(i32::MAX);
    }
    let (x, (inverse, exponent)) = (x * y.signum(), reciprocal(y.unsigned_abs()));
    let headroom = (x ^ (x >> 31)).leading_zeros() as i32 - 1;
    let quotient = multiply(multiply(x << headroom, inverse), rescale.mantissa);
    shift_right(quotient, (headroom + exponent - rescale.exponent).max(0))
}

/// Int8 operands are compared as real numbers in steps of 1/256.
pub(super) fn compare(task: &Task) -> Option<Routine> {
    let Op::Compare(kind) = *task.op else { return None };
    let (a, b) = (Affine::of(task.input(0))?, Affine::of(task.input(1))?);
    let [from_a, from_b] = [a, b].map(|operand| Multiplier::new(operand.scale));
    Some(pairwise(task, move |x: i8, y: i8| {
        plain::compare(kind, from_a.apply(a.steps(x) << 8), from_b.apply(b.steps(y) << 8))
    }))
}
