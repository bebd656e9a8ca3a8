//! The attributes that may follow from the sizes of a model's inputs. A file holds them as operands, which it can compute.

use crate::Op;

impl Op {
    /// What stays the same at every size, unless that is all of it.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn without_sizes(&self) -> Option<Op> {
        let mut op = self.clone();
        match &mut op {
            Self::Reshape { shape: sizes }
            | Self::BroadcastTo { shape: sizes }
            | Self::ScatterNd { shape: sizes }
            | Self::Random { shape: sizes, .. }
            | Self::Tile { multiples: sizes }
            | Self::Split { sizes, .. } => sizes.fill(0),
            Self::Slice { begin, size, .. } => [begin, size].into_iter().for_each(|sizes| sizes.fill(0)),
            Self::Pad { amounts, .. }
            | Self::SpaceToBatch { padding: amounts, .. }
            | Self::BatchToSpace { crops: amounts, .. } => amounts.fill([0; 2]),
            Self::TransposeConv { size, .. } | Self::Resize { size, .. } => size.fill(0),
            Self::TopK { k: count }
            | Self::Count { length: count }
            | Self::NonMaxSuppression { count }
            | Self::OneHot { depth: count, .. }
            | Self::LoopEnd { steps: Some(count), .. } => *count = 0,
            Self::Conv2d { .. }
            | Self::DepthwiseConv2d { .. }
            | Self::FullyConnected { .. }
            | Self::BatchMatMul { .. }
            | Self::Pool { .. }
            | Self::BatchNorm { .. }
            | Self::Unary(_)
            | Self::Binary { .. }
            | Self::Compare(_)
            | Self::Clamp { .. }
            | Self::Select
            | Self::Cast(_)
            | Self::Softmax { .. }
            | Self::LogSoftmax
            | Self::L2Normalize
            | Self::LocalResponseNorm { .. }
            | Self::Reduce { .. }
            | Self::ArgMax { .. }
            | Self::ArgMin { .. }
            | Self::Cumsum { .. }
            | Self::Transpose { .. }
            | Self::Reverse { .. }
            | Self::ReverseSequence { .. }
            | Self::Concat { .. }
            | Self::Gather { .. }
            | Self::GatherNd
            | Self::EmbeddingLookup
            | Self::DepthToSpace { .. }
            | Self::SpaceToDepth { .. }
            | Self::UpdateSlice
            | Self::Rfft
            | Self::Detect(_)
            | Self::Custom(_)
            | Self::Lstm { .. }
            | Self::LoopStart
            | Self::LoopEnd { steps: None, .. }
            | Self::If
            | Self::Quantize
            | Self::Dequantize
            | Self::FakeQuant(_) => return None,
        }
        Some(op)
    }
}
