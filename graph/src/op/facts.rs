//! What is true of each op, whatever runs it. The table has no default arm, so the compiler asks for a new op's row.
#![deny(clippy::wildcard_enum_match_arm)]

use crate::{Binary, DType, Op, Pool, Reduction, Resize, Unary};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScaleRule {
    /// The kernel rescales, so the output may have any scale.
    Free,
    /// The kernel copies or compares raw integers: all real operands and outputs share one scale.
    Shared,
    /// The kernel assumes this output scale and zero point.
    Fixed(f32, i32),
}

pub(crate) struct Facts {
    pub operands: Operands,
    values: Values,
    /// For int8. What is fixed there is fixed in int16 too, to span −1..1.
    scale: ScaleRule,
}

#[derive(Clone, Copy)]
pub(crate) enum Operands {
    Exactly(usize),
    OneOrMore,
    /// `(x, weights, bias)`, with the axis of the weights that counts output channels.
    Weighted(usize),
}

/// Where the real elements of a result come from.
#[derive(Clone, Copy, PartialEq)]
enum Values {
    /// They are copies, or padding, whatever their values.
    Moved,
    /// They are copies, chosen by their values.
    Picked,
    /// They are real numbers cut into whole ones, so the result jumps.
    Rounded,
    Computed,
}

impl Op {
    pub(crate) fn facts(&self) -> Facts {
        use Operands::{Exactly, OneOrMore, Weighted};
        use ScaleRule::{Fixed, Free, Shared};
        use Values::{Computed, Moved, Picked, Rounded};
        let (operands, values, scale) = match self {
            Self::Conv2d { .. } | Self::TransposeConv { .. } | Self::FullyConnected { .. } => {
                (Weighted(0), Computed, Free)
            }
            Self::DepthwiseConv2d { .. } => (Weighted(3), Computed, Free),
            Self::BatchMatMul { .. } => (Exactly(2), Computed, Free),
            Self::Pool { kind: Pool::Max, .. } => (Exactly(1), Picked, Shared),
            Self::Pool { kind: Pool::Average, .. } => (Exactly(1), Computed, Shared),
            Self::BatchNorm { .. } => (Exactly(5), Computed, Free),

            Self::Unary(Unary::Logistic) | Self::Softmax { .. } => (Exactly(1), Computed, Fixed(1.0 / 256.0, -128)),
            Self::Unary(Unary::Tanh) | Self::L2Normalize => (Exactly(1), Computed, Fixed(1.0 / 128.0, 0)),
            Self::LogSoftmax => (Exactly(1), Computed, Fixed(16.0 / 256.0, 127)),
            Self::Unary(Unary::Floor | Unary::Ceil | Unary::Round) => (Exactly(1), Rounded, Free),
            Self::Unary(_) | Self::LocalResponseNorm { .. } => (Exactly(1), Computed, Free),
            Self::Binary { kind: Binary::Maximum | Binary::Minimum, .. } => (Exactly(2), Picked, Shared),
            Self::Binary { kind: Binary::FloorDiv | Binary::FloorMod, .. } => (Exactly(2), Rounded, Free),
            Self::Binary { .. } | Self::Compare(_) => (Exactly(2), Computed, Free),
            // Micro's RELU6 cannot rescale, and a clamp that does not rescale adds no rounding.
            Self::Clamp { .. } => (Exactly(1), Computed, Shared),
            Self::Select => (Exactly(3), Moved, Shared),
            Self::Cast(dtype) => (Exactly(1), if dtype.is_float() { Computed } else { Rounded }, Free),

            Self::Reduce { kind: Reduction::Max | Reduction::Min, .. } | Self::TopK { .. } => {
                (Exactly(1), Picked, Shared)
            }
            Self::Reduce { .. } | Self::ArgMax { .. } | Self::ArgMin { .. } | Self::Cumsum { .. } => {
                (Exactly(1), Computed, Free)
            }

            Self::Reshape { .. }
            | Self::Transpose { .. }
            | Self::Slice { .. }
            | Self::Reverse { .. }
            | Self::Split { .. }
            | Self::Pad { .. }
            | Self::Tile { .. }
            | Self::BroadcastTo { .. }
            | Self::Resize { kind: Resize::Nearest, .. }
            | Self::DepthToSpace { .. }
            | Self::SpaceToDepth { .. }
            | Self::SpaceToBatch { .. }
            | Self::BatchToSpace { .. } => (Exactly(1), Moved, Shared),
            Self::Concat { .. } => (OneOrMore, Moved, Shared),
            Self::Gather { .. } | Self::GatherNd => (Exactly(2), Moved, Shared),
            Self::EmbeddingLookup | Self::ScatterNd { .. } => (Exactly(2), Computed, Free),
            Self::OneHot { .. } => (Exactly(3), Computed, Free),
            Self::Resize { kind: Resize::Bilinear, .. } | Self::FakeQuant(_) => (Exactly(1), Computed, Shared),
            Self::Quantize | Self::Dequantize => (Exactly(1), Computed, Free),
        };
        Facts { operands, values, scale }
    }

    /// What it demands of the scales around it, for activations of `dtype`, which is int8 or int16.
    pub fn scale_rule(&self, dtype: DType) -> ScaleRule {
        match self.facts().scale {
            ScaleRule::Fixed(..) if dtype == DType::I16 => ScaleRule::Fixed(1.0 / 32768.0, 0),
            rule @ (ScaleRule::Free | ScaleRule::Shared | ScaleRule::Fixed(..)) => rule,
        }
    }

    /// For an op that takes `(x, weights, bias)`, the axis of the weights that counts output channels.
    pub fn weight_axis(&self) -> Option<usize> {
        match self.facts().operands {
            Operands::Weighted(axis) => Some(axis),
            Operands::Exactly(_) | Operands::OneOrMore => None,
        }
    }

    /// Whether the op copies real elements without looking at them.
    pub fn only_moves(&self) -> bool {
        self.facts().values == Values::Moved
    }

    /// Whether each real output element is a copy of an operand's element, or padding.
    pub fn only_picks(&self) -> bool {
        matches!(self.facts().values, Values::Moved | Values::Picked)
    }

    /// Whether it cuts real numbers into whole ones, so that its result jumps.
    pub fn rounds_to_whole(&self) -> bool {
        self.facts().values == Values::Rounded
    }
}
