//! Arithmetic and comparisons of two quantized operands.

use quantize_graph::{Binary, Op};

use super::fixed::{Multiplier, multiply, reciprocal, shift_far_right};
use super::{Affine, Output, is_wide};
use crate::kernel::{Routine, Task};
use crate::loops::pairwise;
use crate::vector::Level;
use crate::{Kernels, plain};

pub(super) fn plan<T: Level>(task: &Task, kind: Binary, output: Output) -> Option<Routine> {
    let (a, b, to) = (Affine::of(task.input(0))?, Affine::of(task.input(1))?, output.affine);
    // Takes a formula of the steps of both operands.
    macro_rules! each {
        (|$x:ident, $y:ident| $steps:expr) => {
            pairwise(
                task,
                #[inline(always)]
                move |$x: T, $y: T| {
                    let ($x, $y) = (a.steps($x), b.steps($y));
                    output.level::<T>($steps)
                },
            )
        };
    }
    // Sums are taken in a common scale, shifted left so that no precision is lost.
    let common = 2.0 * a.wide_scale().max(b.wide_scale());
    let [from_a, from_b] = [a, b].map(|operand| Multiplier::new(operand.wide_scale() / common));
    Some(match kind {
        Binary::Add | Binary::Sub => {
            let (shift, sign) = (if is_wide::<T>() { 15 } else { 20 }, if kind == Binary::Add { 0 } else { -1 });
            let rescale = Multiplier::new(common / (f64::from(1 << shift) * to.wide_scale()));
            each!(|x, y| rescale.apply(from_a.apply(x << shift) + (from_b.apply(y << shift) ^ sign) - sign))
        }
        Binary::SquaredDifference => {
            let shift = if is_wide::<T>() { 0 } else { 7 };
            let rescale = Multiplier::new(common * common / (f64::from(1 << (2 * shift)) * to.wide_scale()));
            each!(|x, y| {
                let difference = from_a.apply(x << shift) - from_b.apply(y << shift);
                rescale.apply(difference * difference)
            })
        }
        Binary::Mul => {
            let rescale = ratio(task.kernels, [a.scale, b.scale], to.scale);
            each!(|x, y| rescale.apply(x * y))
        }
        Binary::PRelu => {
            let [positive, negative] = [1.0, b.scale].map(|slope| ratio(task.kernels, [a.scale, slope], to.scale));
            each!(|x, slope| if x >= 0 { positive.apply(x) } else { negative.apply(x * slope) })
        }
        Binary::Div => {
            let rescale = Multiplier::new(a.scale / (b.scale * to.scale));
            each!(|x, y| divide(x, y, rescale))
        }
        _ => return None,
    })
}

/// The product of `factors` over `divisor`, which LiteRT forms in float32.
fn ratio(kernels: Kernels, [a, b]: [f32; 2], divisor: f32) -> Multiplier {
    match kernels {
        Kernels::Reference => Multiplier::new(a * b / divisor),
        Kernels::Micro => Multiplier::new(f64::from(a) * f64::from(b) / f64::from(divisor)),
    }
}

/// Saturates on a divisor of zero, where a runtime stops.
fn divide(x: i32, y: i32, rescale: Multiplier) -> i32 {
    if x == 0 || y == 0 {
        return x.saturating_mul(i32::MAX);
    }
    let (x, (inverse, exponent)) = (x * y.signum(), reciprocal(y.unsigned_abs()));
    let headroom = (x ^ (x >> 31)).leading_zeros() as i32 - 1;
    let quotient = multiply(multiply(x << headroom, inverse), rescale.mantissa);
    shift_far_right(quotient, headroom + exponent - rescale.exponent)
}

/// Operands are compared as real numbers in steps of 1/256.
pub(super) fn compare<T: Level>(task: &Task) -> Option<Routine> {
    let Op::Compare(kind) = *task.op else { return None };
    let (a, b) = (Affine::of(task.input(0))?, Affine::of(task.input(1))?);
    let [from_a, from_b] = [a, b].map(|operand| Multiplier::new(operand.scale));
    Some(pairwise(task, move |x: T, y: T| {
        plain::compare(kind, from_a.apply(a.steps(x) << 8), from_b.apply(b.steps(y) << 8))
    }))
}
