//! What each op demands of the scales around it, once it computes on integers.

use crate::{Binary, DType, Op, Reduction, Unary};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScaleRule {
    /// The kernel rescales, so the output may have any scale.
    Free,
    /// The kernel copies or compares raw integers: all real operands and outputs share one scale.
    Shared,
    /// The kernel assumes this output scale and zero point.
    Fixed(f32, i32),
}

impl Op {
    /// The rule for activations of `dtype`, which is int8 or int16.
    pub fn scale_rule(&self, dtype: DType) -> ScaleRule {
        let fixed = |scale, zero| match dtype {
            DType::I16 => ScaleRule::Fixed(1.0 / 32768.0, 0),
            _ => ScaleRule::Fixed(scale, zero),
        };
        match self {
            Self::Softmax { .. } | Self::Unary(Unary::Logistic) => fixed(1.0 / 256.0, -128),
            Self::L2Normalize | Self::Unary(Unary::Tanh) => fixed(1.0 / 128.0, 0),
            Self::LogSoftmax => fixed(16.0 / 256.0, 127),
            // Micro's RELU6 cannot rescale, and a clamp that does not rescale adds no rounding.
            Self::Clamp { .. } | Self::Pool { .. } | Self::Resize { .. } | Self::FakeQuant(_) => ScaleRule::Shared,
            _ if self.only_picks() => ScaleRule::Shared,
            _ => ScaleRule::Free,
        }
    }

    /// Whether each real output element is a copy of an operand's element, or padding.
    pub fn only_picks(&self) -> bool {
        self.only_moves()
            || matches!(
                self,
                Self::Binary { kind: Binary::Maximum | Binary::Minimum, .. }
                    | Self::Reduce { kind: Reduction::Max | Reduction::Min, .. }
                    | Self::Pool { kind: crate::Pool::Max, .. }
                    | Self::TopK { .. }
            )
    }

    /// Whether the op copies real elements without looking at them.
    pub fn only_moves(&self) -> bool {
        matches!(
            self,
            Self::Reshape { .. }
                | Self::Transpose { .. }
                | Self::Slice { .. }
                | Self::Reverse { .. }
                | Self::Concat { .. }
                | Self::Split { .. }
                | Self::Pad { .. }
                | Self::Tile { .. }
                | Self::BroadcastTo { .. }
                | Self::Gather { .. }
                | Self::GatherNd
                | Self::Select
                | Self::Resize { kind: crate::Resize::Nearest, .. }
                | Self::DepthToSpace { .. }
                | Self::SpaceToDepth { .. }
                | Self::SpaceToBatch { .. }
                | Self::BatchToSpace { .. }
        )
    }
}
