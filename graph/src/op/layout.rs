//! How each op follows a transpose of its tensors.
#![deny(clippy::wildcard_enum_match_arm)]

use crate::shape::{inverse, permuted};
use crate::{Granularity, Op};

impl Op {
    /// What does its work on tensors that were transposed by `permutation`, unless it needs its own layout.
    ///
    /// For a gather that is its table alone, and holds only for a vector of indices.
    pub fn permuted(&self, permutation: &[usize]) -> Option<Op> {
        let (mut op, new_place) = (self.clone(), inverse(permutation));
        match &mut op {
            Op::Unary(_) | Op::Binary { .. } | Op::Compare(_) | Op::Clamp { .. } | Op::Select | Op::Cast(_) => {}
            Op::Concat { axis }
            | Op::Split { axis, .. }
            | Op::Reverse { axis }
            | Op::Cumsum { axis, .. }
            | Op::Gather { axis, batch_dims: 0 } => *axis = new_place[*axis],
            Op::Reduce { axes, keep_dims: true, .. } => {
                *axes = (0..permutation.len()).filter(|&axis| axes.contains(&permutation[axis])).collect();
            }
            Op::Slice { begin, size, step } => {
                [*begin, *size, *step] = [&*begin, &*size, &*step].map(|list| permuted(list, permutation));
            }
            Op::Tile { multiples: list } | Op::BroadcastTo { shape: list } => *list = permuted(list, permutation),
            Op::Pad { amounts, .. } => *amounts = permuted(amounts, permutation),
            Op::FakeQuant(grid) => match &mut grid.quantization.granularity {
                Granularity::Tensor => {}
                Granularity::Channel(axis) => *axis = new_place[*axis],
                Granularity::Block(_) => return None,
            },
            Op::Conv2d { .. }
            | Op::DepthwiseConv2d { .. }
            | Op::TransposeConv { .. }
            | Op::FullyConnected { .. }
            | Op::BatchMatMul { .. }
            | Op::Pool { .. }
            | Op::BatchNorm { .. }
            | Op::Softmax { .. }
            | Op::LogSoftmax
            | Op::L2Normalize
            | Op::LocalResponseNorm { .. }
            | Op::Reduce { .. }
            | Op::ArgMax { .. }
            | Op::ArgMin { .. }
            | Op::TopK { .. }
            | Op::Reshape { .. }
            | Op::Transpose { .. }
            | Op::Gather { .. }
            | Op::GatherNd
            | Op::EmbeddingLookup
            | Op::ScatterNd { .. }
            | Op::OneHot { .. }
            | Op::Resize { .. }
            | Op::DepthToSpace { .. }
            | Op::SpaceToDepth { .. }
            | Op::SpaceToBatch { .. }
            | Op::BatchToSpace { .. }
            | Op::Quantize
            | Op::Dequantize => return None,
        }
        Some(op)
    }
}
