//! Forms that TFLite Micro's portable kernels compute rightly, and the kernels that boards really use do not:
//! Arm's CMSIS-NN, Espressif's ESP-NN, Cadence's for Xtensa, and those of Arduino's library.

use quantize_graph::{Activation, DType, Graph, Node, Op, TensorType};

use crate::profile::{Profile, Runtime};

impl Profile {
    /// Why some board's CPU would get `node` wrong, if one would.
    pub fn board_fault(self, graph: &Graph, node: &Node) -> Option<&'static str> {
        let weights = || graph.ty(node.input(1));
        match node.op {
            _ if self.runtime != Runtime::Micro => None,
            Op::Conv2d { .. } if graph.shape(node.input(0))[3] != weights().shape[3] => {
                Some("not all vendors' kernels have groups")
            }
            Op::FullyConnected { .. } if has_many_scales(weights()) => {
                Some("ESP-NN and Arduino's library would use one channel's scale for all")
            }
            Op::DepthwiseConv2d { .. } if weights().dtype == DType::I4 && breaks_four_bit_depthwise(graph, node) => {
                Some("CMSIS-NN gets 4-bit weights wrong where it multiplies an odd number of channels")
            }
            Op::TransposeConv { .. } if self.breaks_transposed_window(graph, node) => {
                Some("CMSIS-NN gets a kernel wrong that is shorter than its stride, or far higher than its image")
            }
            Op::TransposeConv { activation, .. } if activation != Activation::None => {
                Some("CMSIS-NN and Xtensa's kernels ignore its activation")
            }
            Op::SpaceToBatch { ref padding, .. } if padding.as_flattened().iter().any(|&amount| amount > 0) => {
                Some("in int8 it pads with the level 0, not with the zero point")
            }
            _ => None,
        }
    }

    /// CMSIS-NN adds up the rows of a transposed convolution in a rolling buffer, which is too small for these.
    pub fn breaks_transposed_window(self, graph: &Graph, node: &Node) -> bool {
        let Op::TransposeConv { window, size, .. } = node.op else { return false };
        let kernel = [1, 2].map(|axis| graph.shape(node.input(1))[axis]);
        let [[top, _], _] = window.amounts(size, kernel);
        let leaves_gaps = kernel.iter().zip(window.stride).any(|(&side, stride)| side < stride);
        self.runtime == Runtime::Micro && (leaves_gaps || top > graph.shape(node.input(0))[1])
    }
}

pub(crate) fn breaks_four_bit_depthwise(graph: &Graph, depthwise: &Node) -> bool {
    let [channels, made] = [0, 1].map(|operand| graph.shape(depthwise.input(operand))[3]);
    channels % 2 == 1 && made > channels
}

pub(crate) fn has_many_scales(ty: &TensorType) -> bool {
    ty.quantization.as_ref().is_some_and(|quantization| quantization.scales.len() > 1)
}
