//! Sums and activation functions.

use quantize_graph::{Binary, Build, Error, PadMode, Result, Unary, ValueId};

/// A sum as a balanced tree, so that each term is rounded as few times as possible.
pub(crate) fn add_n(b: &mut impl Build, terms: &[ValueId]) -> Result<ValueId> {
    match terms {
        [] => Err(Error::model("it has nothing to add")),
        [only] => Ok(*only),
        _ => {
            let (left, right) = terms.split_at(terms.len().div_ceil(2));
            let (left, right) = (add_n(b, left)?, add_n(b, right)?);
            b.binary(Binary::Add, left, right)
        }
    }
}

/// Each step doubles how far back the products reach.
pub(crate) fn cumulative_product(
    b: &mut impl Build,
    x: ValueId,
    axis: usize,
    exclusive: bool,
    reverse: bool,
) -> Result<ValueId> {
    let length = b.shape_of(x)[axis];
    let shifted = |b: &mut _, x, by: usize| {
        let mut amounts = vec![[0; 2]; Build::rank_of(b, x)];
        amounts[axis][usize::from(reverse)] = by;
        let kept = Build::narrow(b, x, axis, if reverse { by } else { 0 }, length - by)?;
        Build::pad(b, kept, &amounts, PadMode::Constant(1.0))
    };
    let mut products = if exclusive && length > 0 { shifted(b, x, 1)? } else { x };
    for reach in std::iter::successors(Some(1), |reach| Some(2 * reach)).take_while(|&reach| reach < length) {
        let earlier = shifted(b, products, reach)?;
        products = b.binary(Binary::Mul, products, earlier)?;
    }
    Ok(products)
}

/// An activation function as frameworks name it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Nonlinearity {
    Linear,
    Builtin(Unary),
    Clamp {
        min: f32,
        max: f32,
    },
    /// `clamp(alpha · x + beta, 0, 1)`.
    HardSigmoid {
        alpha: f32,
        beta: f32,
    },
    /// `gamma · (x > 0 ? x : alpha · (eˣ − 1))`: ELU and SELU.
    ScaledElu {
        alpha: f32,
        gamma: f32,
    },
    /// `alpha · elu(x / alpha)`, for a positive `alpha`.
    Celu {
        alpha: f32,
    },
    Swish,
    LogSigmoid,
    Softsign,
    Mish,
}

impl Nonlinearity {
    pub const RELU: Self = Self::Clamp { min: 0.0, max: f32::INFINITY };
    pub const SIGMOID: Self = Self::Builtin(Unary::Logistic);
    pub const TANH: Self = Self::Builtin(Unary::Tanh);
    pub const SOFTPLUS: Self = Self::Builtin(Unary::Softplus);
    pub const SELU: Self = Self::ScaledElu { alpha: 1.673_263_2, gamma: 1.050_701 };

    pub fn apply(self, b: &mut impl Build, x: ValueId) -> Result<ValueId> {
        match self {
            Self::Linear => Ok(x),
            Self::Builtin(kind) => b.unary(kind, x),
            Self::Clamp { min, max } => b.clamp(x, min, max),
            // Spelled with RELU6, which fuses into the op before it.
            Self::HardSigmoid { alpha, beta } => {
                let scaled = b.binary_number(Binary::Mul, x, f64::from(alpha) * 6.0)?;
                let shifted = b.binary_number(Binary::Add, scaled, f64::from(beta) * 6.0)?;
                let clamped = b.clamp(shifted, 0.0, 6.0)?;
                b.binary_number(Binary::Mul, clamped, 1.0 / 6.0)
            }
            Self::ScaledElu { alpha, gamma } => {
                let elu = b.unary(Unary::Elu, x)?;
                let bent = if alpha == 1.0 { elu } else { b.unary(Unary::LeakyRelu(alpha), elu)? };
                b.binary_number(Binary::Mul, bent, gamma.into())
            }
            Self::Celu { alpha } => {
                let scaled = b.binary_number(Binary::Mul, x, alpha.recip().into())?;
                let elu = b.unary(Unary::Elu, scaled)?;
                b.binary_number(Binary::Mul, elu, alpha.into())
            }
            Self::Swish => {
                let gate = b.unary(Unary::Logistic, x)?;
                b.binary(Binary::Mul, x, gate)
            }
            Self::LogSigmoid => {
                let negated = b.unary(Unary::Neg, x)?;
                let softplus = b.unary(Unary::Softplus, negated)?;
                b.unary(Unary::Neg, softplus)
            }
            Self::Softsign => {
                let magnitude = b.unary(Unary::Abs, x)?;
                let divisor = b.binary_number(Binary::Add, magnitude, 1.0)?;
                b.binary(Binary::Div, x, divisor)
            }
            Self::Mish => {
                let softplus = b.unary(Unary::Softplus, x)?;
                let gate = b.unary(Unary::Tanh, softplus)?;
                b.binary(Binary::Mul, x, gate)
            }
        }
    }
}
