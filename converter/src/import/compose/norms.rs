//! Normalizations.

use quantize_graph::{Binary, Build, Reduction, Result, Unary, ValueId};

/// `(x − mean) / sqrt(variance + epsilon)` over `axes`: the core of layer, group and instance norm.
pub(crate) fn standardize(b: &mut impl Build, x: ValueId, axes: &[usize], epsilon: f32) -> Result<ValueId> {
    let mean = b.reduce(Reduction::Mean, x, axes, true)?;
    let centred = b.binary(Binary::Sub, x, mean)?;
    let squares = b.binary(Binary::Mul, centred, centred)?;
    let variance = b.reduce(Reduction::Mean, squares, axes, true)?;
    let variance = b.binary_number(Binary::Add, variance, epsilon.into())?;
    let factor = b.unary(Unary::Rsqrt, variance)?;
    b.binary(Binary::Mul, centred, factor)
}

/// `x / max(‖x‖, least_norm)` over `axes`. The builtin has a floor of its own, so a pass decides where it may serve.
pub(crate) fn l2_normalize(b: &mut impl Build, x: ValueId, axes: &[usize], least_norm: f32) -> Result<ValueId> {
    let squares = b.unary(Unary::Square, x)?;
    let sum = b.reduce(Reduction::Sum, squares, axes, true)?;
    // Whatever the floor, a vector of zeros stays zero.
    let sum = b.clamp(sum, least_norm.powi(2).max(f32::MIN_POSITIVE), f32::INFINITY)?;
    let factor = b.unary(Unary::Rsqrt, sum)?;
    b.binary(Binary::Mul, x, factor)
}

pub(crate) fn mean_square(b: &mut impl Build, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    b.binary(Binary::Mul, x, x).and_then(|squares| b.reduce(Reduction::Mean, squares, axes, true))
}

pub(crate) fn inverse_root_mean_square(
    b: &mut impl Build,
    x: ValueId,
    axes: &[usize],
    epsilon: f32,
) -> Result<ValueId> {
    let mean = mean_square(b, x, axes)?;
    b.binary_number(Binary::Add, mean, epsilon.into()).and_then(|sum| b.unary(Unary::Rsqrt, sum))
}
