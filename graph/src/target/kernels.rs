//! Which ops have integer kernels that can be trusted.

use super::Target;
use crate::{Activation, Binary, DType, Op, PadMode, Reduction, Resize, Unary};

#[derive(Clone, Copy, PartialEq)]
enum Widths {
    None,
    Int8,
    Both,
}

impl Target {
    /// Whether `op` can compute on quantized activations of `dtype`, which is int8 or int16.
    pub fn has_integer_kernel(self, op: &Op, dtype: DType) -> bool {
        // Vela has some ops that Micro lacks. LiteRT's kernels are what says how they round.
        self.has_cpu_integer_kernel(op, dtype)
            || (self.npu_has(op, dtype) && Self::LiteRt.has_cpu_integer_kernel(op, dtype))
    }

    pub fn has_cpu_integer_kernel(self, op: &Op, dtype: DType) -> bool {
        let (litert, micro) = integer_kernels(op);
        let widths = if self.is_microcontroller() { micro } else { litert };
        widths == Widths::Both || (widths == Widths::Int8 && dtype == DType::I8)
    }
}

/// In LiteRT, and in TFLite Micro.
fn integer_kernels(op: &Op) -> (Widths, Widths) {
    use Widths::{Both, Int8, None};
    match op {
        Op::Conv2d { .. } | Op::DepthwiseConv2d { .. } | Op::TransposeConv { .. } | Op::FullyConnected { .. } => {
            (Both, Both)
        }
        Op::BatchMatMul { .. } | Op::Pool { .. } | Op::Softmax { .. } => (Both, Both),
        Op::Unary(kind) => match kind {
            Unary::Abs | Unary::Rsqrt | Unary::Logistic | Unary::Tanh | Unary::LeakyRelu(_) => (Both, Both),
            Unary::HardSwish | Unary::Elu => (Int8, Int8),
            Unary::Exp | Unary::Log | Unary::Sqrt | Unary::Gelu | Unary::GeluTanh => (Both, None),
            // NEG has a kernel, but it ignores zero points and scales.
            _ => (None, None),
        },
        Op::Binary { kind, .. } => match kind {
            Binary::Add | Binary::Sub | Binary::Mul | Binary::Maximum | Binary::Minimum => (Both, Both),
            Binary::SquaredDifference => (Int8, Both),
            // LiteRT has an int16 kernel, but its results for negative inputs are wrong.
            Binary::PRelu => (Int8, Int8),
            // DIV has a kernel, but a dividend just below zero can give the lowest level of the output.
            _ => (None, None),
        },
        Op::Clamp { min, max } => match Activation::with_bounds(*min, *max) {
            Some(Activation::Relu | Activation::Relu6) => (Both, Both),
            Some(Activation::ReluN1To1) => (Int8, None),
            _ => (None, None),
        },
        Op::Reduce { kind: Reduction::Mean | Reduction::Sum, .. } => (Both, Both),
        Op::Reduce { kind: Reduction::Max | Reduction::Min, .. } => (Both, Int8),
        Op::LogSoftmax | Op::L2Normalize | Op::ArgMax { .. } | Op::ArgMin { .. } => (Int8, Int8),
        Op::DepthToSpace { .. } | Op::SpaceToDepth { .. } | Op::FakeQuant(_) => (Int8, Int8),
        Op::Tile { .. } | Op::TopK { .. } => (Both, None),
        Op::Gather { .. } | Op::GatherNd | Op::SpaceToBatch { .. } | Op::BatchToSpace { .. } => (Both, Int8),
        Op::Resize { kind: Resize::Bilinear, .. } | Op::Pad { mode: PadMode::Reflect | PadMode::Symmetric, .. } => {
            (Both, Int8)
        }
        _ if op.only_moves() => (Both, Both),
        // Comparisons have kernels, but those round their operands to steps of 1/256 first.
        _ => (None, None),
    }
}
