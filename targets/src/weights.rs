//! The forms in which each target takes a layer's weights.

use quantize_graph::{DType, Graph, Node, Op};

use crate::boards::breaks_four_bit_depthwise;
use crate::profile::{Profile, Runtime};
use crate::versions::{self, RuntimeVersion};

impl Profile {
    /// Whether it has any use for 4-bit weights, beside `activations` of int8, int16 or float32.
    pub fn has_four_bit_weights(self, activations: DType) -> bool {
        self.npu.is_none() && (self.runtime == Runtime::LiteRt || activations == DType::I8)
    }

    /// Whether `layer`, which has weights or is an embedding, can have 4-bit ones.
    pub fn takes_four_bits(self, graph: &Graph, layer: &Node, activations: DType) -> bool {
        let weights = graph.shape(layer.input(1));
        let has_whole_rows = weights[weights.len() - 1].is_multiple_of(2);
        let has_kernel = match layer.op {
            Op::TransposeConv { .. } => false,
            // LiteRT loads this, and computes garbage.
            Op::DepthwiseConv2d { .. } if activations == DType::I16 => false,
            Op::DepthwiseConv2d { .. } => self.runtime == Runtime::LiteRt || !breaks_four_bit_depthwise(graph, layer),
            // With one output, many releases of XNNPACK fail to prepare it.
            Op::FullyConnected { .. } => has_whole_rows && weights[0] > 1,
            Op::EmbeddingLookup => has_whole_rows,
            _ => true,
        };
        has_kernel
            && self.has(versions::with_four_bits(&layer.op, activations))
            && (self.runtime == Runtime::LiteRt || activations != DType::I16)
    }

    /// Whether the weights of `layer` may have a scale for each channel, if they are of `dtype`.
    ///
    /// A dense layer has them on a board too, as a convolution, unless it is too deep for one.
    pub fn takes_channel_scales(self, graph: &Graph, layer: &Node, dtype: DType, activations: DType) -> bool {
        /// Vendors' convolutions count channels in 16 bits.
        const MOST_DEPTH: usize = u16::MAX as usize;
        let is_matrix = matches!(layer.op, Op::FullyConnected { .. } | Op::EmbeddingLookup);
        match self.runtime {
            Runtime::Micro => !is_matrix || (dtype != DType::I4 && graph.shape(layer.input(1))[1] <= MOST_DEPTH),
            Runtime::LiteRt => self.has(versions::with_channel_scales(&layer.op, dtype, activations)),
        }
    }

    /// Whether a scale for each channel would make `layer` a convolution between two reshapes.
    pub fn pays_for_channel_scales(self, layer: &Node) -> bool {
        self.runtime == Runtime::Micro && self.npu.is_none() && matches!(layer.op, Op::FullyConnected { .. })
    }

    /// Whether DEQUANTIZE widens weights that have a scale for each channel. Micro's would use only the first.
    pub fn widens_channel_scales(self) -> bool {
        self.runtime == Runtime::LiteRt
    }

    pub fn has_float16_weights(self) -> bool {
        self.runtime == Runtime::LiteRt && self.has(versions::FLOAT16_WEIGHTS)
    }

    /// Whether any float op takes integer weights as they are, and quantizes its input on the fly.
    pub fn has_hybrid_kernels(self) -> bool {
        self.runtime == Runtime::LiteRt
    }

    /// Whether the hybrid kernel of `op` came after the oldest release that must load the model.
    pub fn is_too_old_for_hybrid(self, op: &Op) -> bool {
        matches!(op, Op::TransposeConv { .. }) && !self.has(versions::HYBRID_TRANSPOSED_CONVOLUTION)
    }

    fn has(self, since: RuntimeVersion) -> bool {
        self.release.is_none_or(|release| release >= since)
    }
}
