//! Functions of one quantized operand.

use quantize_graph::{Activation, Op, Unary};

use super::fixed::{self, Multiplier, shift_left, shift_right};
use super::tables::{Interpolated, Precision, Sigmoid};
use super::{Affine, Output, is_wide};
use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::vector::Level;
use crate::{Kernels, plain};

const LOGISTIC_OUTPUT: Affine = Affine { scale: 1.0 / 256.0, zero: -128 };
const TANH_OUTPUT: Affine = Affine { scale: 1.0 / 128.0, zero: 0 };

/// Applies `function`, from steps of the input to steps of the output. Bytes look their result up.
fn each<T: Level, U: Level>(
    task: &Task,
    x: Affine,
    output: Output,
    function: impl Fn(i32) -> i32 + Send + Sync + 'static,
) -> Routine {
    let processor = task.processor;
    if is_wide::<T>() {
        return routine(move |inputs, outputs| {
            let (input, function) = (cast::<T>(inputs[0]), &function);
            processor.map(input, cast_mut(outputs[0]), move |level| output.level::<U>(function(x.steps(level))));
            Ok(())
        });
    }
    let table: [U; 256] = std::array::from_fn(|byte| output.level(function(x.steps(T::narrow(byte as i32)))));
    routine(move |inputs, outputs| {
        crate::simd::map(inputs[0], cast_mut(outputs[0]), |byte| table[usize::from(byte)]);
        Ok(())
    })
}

pub(super) fn requantize<T: Level, U: Level>(task: &Task) -> Option<Routine> {
    let (x, to) = (Affine::of(task.input(0))?, Affine::of(task.output())?);
    let (rescale, output) = (Multiplier::new(x.wide_scale() / to.wide_scale()), Output::unclamped::<U>(to));
    let ratio = x.scale / to.scale;
    let ratio = xnnpack_ratio::<T>(task, ratio).unwrap_or(ratio);
    (*task.op == Op::Quantize).then(|| match super::rounds_once::<T>(task) && !is_wide::<U>() {
        true => each::<T, U>(task, x, output, move |steps| (steps as f32 * ratio + 0.5).floor() as i32),
        false => each::<T, U>(task, x, output, move |steps| rescale.apply(steps)),
    })
}

/// XNNPACK rescales a single operand by a ratio with eight fraction bits, and leaves to others those that do not fit.
fn xnnpack_ratio<T>(task: &Task, ratio: f32) -> Option<f32> {
    const UNIT: f32 = 256.0;
    let applies = task.kernels == Kernels::NearerXnnpack && !is_wide::<T>();
    (applies && (UNIT.recip()..=128.0).contains(&ratio.abs())).then(|| (ratio * UNIT).round() / UNIT)
}

pub(super) fn clamp<T: Level>(task: &Task, x: Affine, to: Affine, bounds: (f32, f32)) -> Option<Routine> {
    // Micro's RELU6 takes the output to have the input's parameters.
    let is_raw = task.kernels == Kernels::Micro && bounds == Activation::Relu6.bounds();
    let rescale = Multiplier::new(x.wide_scale() / to.wide_scale());
    (!is_raw || x == to).then(|| each::<T, T>(task, x, Output::new::<T>(to, bounds), move |steps| rescale.apply(steps)))
}

pub(super) fn plan<T: Level>(task: &Task, kind: Unary, x: Affine, to: Affine) -> Option<Routine> {
    let (output, is_micro) = (Output::unclamped::<T>(to), task.kernels == Kernels::Micro);
    macro_rules! each {
        ($function:expr) => {
            each::<T, T>(task, x, output, $function)
        };
    }
    Some(match kind {
        Unary::Abs => {
            let rescale = Multiplier::new(x.wide_scale() / to.wide_scale());
            each!(move |steps| rescale.apply(steps.abs()))
        }
        Unary::LeakyRelu(slope) => {
            let ratios = [1.0, slope].map(|slope| xnnpack_ratio::<T>(task, slope * x.scale / to.scale));
            if let [Some(positive), Some(negative)] = ratios {
                let ratio = move |steps: i32| if steps >= 0 { positive } else { negative };
                return Some(each!(move |steps| (steps as f32 * ratio(steps) + 0.5).floor() as i32));
            }
            let [positive, negative] =
                [1.0, slope].map(|slope| Multiplier::new(x.wide_scale() * f64::from(slope) / to.wide_scale()));
            each!(move |steps| if steps >= 0 { positive.apply(steps) } else { negative.apply(steps) })
        }
        // LiteRT truncates this one.
        Unary::Sqrt => each!(move |steps| ((x.scale * steps as f32).sqrt() / to.scale) as i32),
        Unary::HardSwish if !is_wide::<T>() => each!(hard_swish(x, to)?),
        Unary::Rsqrt if is_micro || !is_wide::<T>() => each!(rsqrt(x, to)),
        Unary::Logistic if is_wide::<T>() => each!(Sigmoid::new(x, to)?.logistic()),
        Unary::Tanh if is_wide::<T>() => each!(Sigmoid::new(x, to)?.tanh()),
        Unary::Logistic if is_micro => (to == LOGISTIC_OUTPUT).then(|| each!(fixed_logistic(x)))?,
        Unary::Tanh if is_micro => (to == TANH_OUTPUT).then(|| each!(fixed_tanh(x)))?,
        Unary::Logistic
        | Unary::Tanh
        | Unary::Elu
        | Unary::Exp
        | Unary::Log
        | Unary::Gelu
        | Unary::GeluTanh
        | Unary::Rsqrt => {
            let function = move |real: f32| match kind {
                Unary::Log if real <= 0.0 => output.bounds.0 as f32 * to.scale,
                Unary::Rsqrt if real <= 0.0 => output.bounds.1 as f32 * to.scale,
                _ => plain::unary(kind, real),
            };
            if is_wide::<T>() {
                let function = |real: f64| function(real as f32).into();
                let table = Interpolated::new(Precision::Single, (x.wide_scale(), 0), to.wide_scale(), function);
                each!(move |steps| table.at(steps))
            } else {
                each!(move |steps| (function(x.scale * steps as f32) * (1.0 / to.scale)).round() as i32)
            }
        }
        _ => return None,
    })
}

/// `x · relu6(x + 3) / 6` in 16-bit fixed point.
fn hard_swish(x: Affine, to: Affine) -> Option<impl Fn(i32) -> i32 + use<>> {
    let fine_scale = x.scale / 128.0;
    let (rescale, to_gate) = (Multiplier::new(fine_scale / to.scale), Multiplier::new(fine_scale / (3.0 / 32768.0)));
    let multiply = |value: i32, by: Multiplier| (value * by.short_mantissa() + (1 << 14)) >> 15;
    let double = |value: i32, times: i32| shift_left(value, times).clamp(i16::MIN.into(), i16::MAX.into());
    (rescale.exponent <= 0).then_some(move |steps: i32| {
        // The gate runs from -1 to 1 as the input runs from -3 to 3.
        let gate = match to_gate.exponent {
            exponent @ 1.. => double(multiply(double(steps << 7, exponent - 1), to_gate), 1),
            exponent => shift_right(multiply(steps << 7, to_gate), -exponent),
        };
        shift_right(((gate + (1 << 15)) >> 1) * multiply(steps << 7, rescale) / (1 << 15), -rescale.exponent)
    })
}

/// Saturates below zero, where a runtime stops.
fn rsqrt(x: Affine, to: Affine) -> impl Fn(i32) -> i32 + use<> {
    const FRACTION_BITS: i32 = 20;
    let divisor = x.wide_scale().sqrt() * to.wide_scale();
    let rescale = Multiplier::new(1.0 / divisor / f64::from(1 << FRACTION_BITS));
    move |steps| match fixed::inverse_sqrt(steps) {
        _ if steps <= 0 => i32::MAX,
        root => rescale.apply(Multiplier { exponent: root.exponent + FRACTION_BITS, ..root }.apply(1)),
    }
}

/// Minus the magnitude of the input in Q4, unless it is so large that Micro saturates.
fn negative_q4(x: Affine) -> impl Fn(i32) -> Option<i32> + use<> {
    let rescale = Multiplier::new(x.wide_scale() * f64::from(1 << 27));
    let radius = libm::ldexp(15.0, 27 - rescale.exponent) as i32;
    move |steps| (steps.abs() < radius).then(|| -rescale.apply(steps).abs())
}

fn fixed_logistic(x: Affine) -> impl Fn(i32) -> i32 + use<> {
    let negative = negative_q4(x);
    move |steps| {
        let upper = match negative(steps) {
            None => i32::MAX,
            Some(0) => return 128,
            Some(negative) => shift_left(fixed::two_over_one_plus(fixed::exp(negative, 4)), 1),
        };
        shift_right(if steps > 0 { upper } else { i32::MAX - upper }, 23)
    }
}

fn fixed_tanh(x: Affine) -> impl Fn(i32) -> i32 + use<> {
    let negative = negative_q4(x);
    move |steps| {
        // Reading a Q4 as a Q5 doubles it.
        let tanh = |negative| shift_left(fixed::two_over_one_plus(fixed::exp(negative, 5)) - (1 << 29), 2);
        shift_right(negative(steps).map_or(i32::MAX, tanh), 24) * if steps > 0 { 1 } else { -1 }
    }
}
