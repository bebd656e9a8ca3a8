//! What floats and integers have in common.

use std::borrow::Cow;

use half::f16;
use quantize_graph::{Binary, DType, Error, Reduction, Result, Tensor, TensorType, Unary};

use super::elementwise;

pub(super) trait Number: Copy + Default + PartialOrd + 'static {
    fn load(tensor: &Tensor) -> Cow<'_, [Self]>;

    fn store(ty: &TensorType, values: Vec<Self>) -> Tensor;

    fn unary(self, kind: Unary) -> Self;

    fn binary(self, kind: Binary, other: Self) -> Self;

    /// Refuses a second operand for which `kind` has no result.
    fn check_operand(kind: Binary, values: &[Self]) -> Result<()>;

    fn clamped(self, bounds: (f32, f32)) -> Self;

    /// `dtype` bounds the extreme of no values.
    fn reduce(kind: Reduction, dtype: DType, values: impl Iterator<Item = Self>) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

impl Number for f32 {
    fn load(tensor: &Tensor) -> Cow<'_, [Self]> {
        tensor.to_f32()
    }

    fn store(ty: &TensorType, values: Vec<Self>) -> Tensor {
        match ty.dtype {
            DType::F16 => Tensor::typed(ty.clone(), values.into_iter().map(f16::from_f32).collect()),
            _ => Tensor::typed(ty.clone(), values),
        }
    }

    fn unary(self, kind: Unary) -> Self {
        elementwise::unary(kind, self)
    }

    #[inline]
    fn binary(self, kind: Binary, other: Self) -> Self {
        elementwise::binary(kind, self, other)
    }

    fn check_operand(_: Binary, _: &[Self]) -> Result<()> {
        Ok(())
    }

    fn clamped(self, bounds: (f32, f32)) -> Self {
        elementwise::clamp(self, bounds)
    }

    fn reduce(kind: Reduction, _: DType, values: impl Iterator<Item = Self>) -> Self {
        match kind {
            Reduction::Sum | Reduction::Mean => {
                let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + f64::from(value), count + 1.0));
                (if kind == Reduction::Mean { sum / count } else { sum }) as f32
            }
            Reduction::Product => values.product(),
            Reduction::Max | Reduction::Any => values.fold(Self::NEG_INFINITY, |a, b| a.binary(Binary::Maximum, b)),
            Reduction::Min | Reduction::All => values.fold(Self::INFINITY, |a, b| a.binary(Binary::Minimum, b)),
        }
    }
}

impl Number for i64 {
    fn load(tensor: &Tensor) -> Cow<'_, [Self]> {
        Cow::Owned(tensor.to_i64())
    }

    /// Wraps around, as the frameworks do.
    fn store(ty: &TensorType, values: Vec<Self>) -> Tensor {
        let (least, greatest) = ty.dtype.limits();
        let wrapped = |value: i64| match ty.dtype {
            DType::I64 | DType::Bool | DType::F32 | DType::F16 => value,
            _ => (value.wrapping_sub(least) & (greatest - least)) + least,
        };
        Tensor::from_i64(ty.clone(), values.into_iter().map(wrapped))
    }

    fn unary(self, kind: Unary) -> Self {
        match kind {
            Unary::Abs => self.wrapping_abs(),
            Unary::Neg => self.wrapping_neg(),
            Unary::Sign => self.signum(),
            Unary::Square => self.wrapping_mul(self),
            _ => elementwise::unary(kind, self as f32) as Self,
        }
    }

    fn binary(self, kind: Binary, other: Self) -> Self {
        let rounds_down = || self.wrapping_rem(other) != 0 && (self < 0) != (other < 0);
        match kind {
            Binary::Add => self.wrapping_add(other),
            Binary::Sub => self.wrapping_sub(other),
            Binary::Mul => self.wrapping_mul(other),
            Binary::Div => self.wrapping_div(other),
            Binary::Maximum => self.max(other),
            Binary::Minimum => self.min(other),
            // Of a huge exponent only the parity matters: any base but 0, 1 and -1 has long overflowed.
            Binary::Pow => self.wrapping_pow(u32::try_from(other).unwrap_or(u32::MAX - 1 + (other & 1) as u32)),
            Binary::SquaredDifference => self.wrapping_sub(other).wrapping_pow(2),
            Binary::FloorDiv => self.wrapping_div(other) - Self::from(rounds_down()),
            Binary::FloorMod => self.wrapping_rem(other) + if rounds_down() { other } else { 0 },
            Binary::Atan2 | Binary::PRelu | Binary::LogicalAnd | Binary::LogicalOr => {
                elementwise::binary(kind, self as f32, other as f32) as Self
            }
        }
    }

    fn check_operand(kind: Binary, values: &[Self]) -> Result<()> {
        match kind {
            Binary::Div | Binary::FloorDiv | Binary::FloorMod if values.contains(&0) => {
                Err(Error::data("an integer is divided by zero"))
            }
            Binary::Pow if values.iter().any(|&exponent| exponent < 0) => {
                Err(Error::data("an integer is raised to a negative power"))
            }
            _ => Ok(()),
        }
    }

    fn clamped(self, (min, max): (f32, f32)) -> Self {
        self.max(min as Self).min(max as Self)
    }

    fn reduce(kind: Reduction, dtype: DType, values: impl Iterator<Item = Self>) -> Self {
        match kind {
            Reduction::Sum => values.fold(0, Self::wrapping_add),
            Reduction::Mean => {
                let (sum, count) = values.fold((0, 0), |(sum, count), value| (sum + i128::from(value), count + 1));
                (sum / i128::max(count, 1)) as Self
            }
            Reduction::Product => values.fold(1, Self::wrapping_mul),
            Reduction::Max | Reduction::Any => values.fold(dtype.limits().0, Self::max),
            Reduction::Min | Reduction::All => values.fold(dtype.limits().1, Self::min),
        }
    }
}
