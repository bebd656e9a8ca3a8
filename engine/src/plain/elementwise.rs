//! Functions of one or two numbers. Every one of them passes NaN on.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use quantize_graph::{Binary, Comparison, DType, Grid, Tensor, TensorType, Unary};

use super::Number;
use crate::vector::{step_bounds, steps};
use crate::walk::Walk;

#[inline(always)]
pub(crate) fn clamp(x: f32, (min, max): (f32, f32)) -> f32 {
    let x = if x < min { min } else { x };
    if x > max { max } else { x }
}

#[inline(always)]
pub(crate) fn unary(kind: Unary, x: f32) -> f32 {
    match kind {
        Unary::Abs => x.abs(),
        Unary::Neg => -x,
        Unary::Sign if x == 0.0 => 0.0,
        Unary::Sign => x.signum(),
        Unary::Square => x * x,
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Logistic => 1.0 / (1.0 + (-x).exp()),
        Unary::Tanh => x.tanh(),
        Unary::Elu if x < 0.0 => x.exp_m1(),
        Unary::LeakyRelu(slope) if x < 0.0 => x * slope,
        Unary::Elu | Unary::LeakyRelu(_) => x,
        Unary::HardSwish => x * clamp(x + 3.0, (0.0, 6.0)) / 6.0,
        Unary::Gelu => 0.5 * x * libm::erfcf(x * -FRAC_1_SQRT_2),
        Unary::GeluTanh => 0.5 * x * (1.0 + (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)).tanh()),
        Unary::Erf => libm::erff(x),
        Unary::Erfc => libm::erfcf(x),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Log1p => x.ln_1p(),
        Unary::Expm1 => x.exp_m1(),
        Unary::Sinh => x.sinh(),
        Unary::Asinh => libm::asinhf(x),
        Unary::Acosh if x < 1.0 => f32::NAN,
        Unary::Acosh => libm::acoshf(x),
        Unary::Atanh => libm::atanhf(x),
        Unary::LogicalNot => f32::from(x == 0.0),
    }
}

#[inline(always)]
pub(crate) fn binary(kind: Binary, a: f32, b: f32) -> f32 {
    match kind {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Maximum if a > b || a.is_nan() => a,
        Binary::Minimum if a < b || a.is_nan() => a,
        Binary::Maximum | Binary::Minimum => b,
        Binary::Pow => a.powf(b),
        Binary::SquaredDifference => (a - b) * (a - b),
        Binary::FloorDiv => (f64::from(a) / f64::from(b)).floor() as f32,
        Binary::FloorMod if a % b != 0.0 && (a < 0.0) != (b < 0.0) => a % b + b,
        Binary::FloorMod => a % b,
        Binary::Atan2 => a.atan2(b),
        Binary::PRelu if a < 0.0 => a * b,
        Binary::PRelu => a,
        Binary::LogicalAnd => f32::from(a != 0.0 && b != 0.0),
        Binary::LogicalOr => f32::from(a != 0.0 || b != 0.0),
    }
}

pub(crate) fn compare<T: PartialOrd>(kind: Comparison, a: T, b: T) -> u8 {
    u8::from(match kind {
        Comparison::Equal => a == b,
        Comparison::NotEqual => a != b,
        Comparison::Less => a < b,
        Comparison::LessEqual => a <= b,
        Comparison::Greater => a > b,
        Comparison::GreaterEqual => a >= b,
    })
}

/// Combines the elements of `a` and `b`, both broadcast to `shape`.
pub(super) fn pairwise<T: Number, R>(a: &Tensor, b: &Tensor, shape: &[usize], combine: impl Fn(T, T) -> R) -> Vec<R> {
    let walk = Walk::broadcast(shape, [a.shape(), b.shape()]);
    let (a, b) = (T::load(a), T::load(b));
    let mut results = Vec::with_capacity(shape.iter().product());
    walk.elements().for_each(|[left, right]| results.push(combine(a[left], b[right])));
    results
}

/// Integers wrap around; floats saturate, where the frameworks leave the result undefined.
pub(super) fn cast(x: &Tensor, ty: &TensorType) -> Tensor {
    match x.dtype() {
        DType::F32 | DType::F16 => {
            Tensor::from_f64(ty.dtype, ty.shape.clone(), x.to_f32().iter().map(|&value| value.into()))
        }
        _ => i64::store(ty, x.to_i64()),
    }
}

/// Ties go away from zero, as in QUANTIZE.
pub(super) fn fake_quantize(x: &Tensor, grid: &Grid) -> Vec<f32> {
    let rounded = |(&value, (scale, zero))| steps(value, scale, step_bounds(zero, grid.levels)) * scale;
    x.to_f32().iter().zip(grid.quantization.by_element(x.shape())).map(rounded).collect()
}
