//! Where each op of a graph runs, given its types.

use quantize_graph::{Activation, Binary, DType, Graph, Node, Op, TensorType};

use crate::boards::has_many_scales;
use crate::ethos::Npu;
use crate::profile::{Profile, Runtime};
use crate::{Requirement, gpu};

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Accelerator,
    /// With the rule that keeps it off the accelerator, if there is one.
    Cpu {
        broken_rule: Option<&'static str>,
    },
    /// It would not load, or would compute something else.
    Missing(String),
}

impl Profile {
    /// Of a node whose types are final.
    pub fn place(self, graph: &Graph, node: &Node) -> Place {
        if self.gpu {
            let fault = gpu::fault(graph, node).or_else(|| kernel_fault(graph, node, self));
            return fault.map_or(Place::Accelerator, Place::Missing);
        }
        if node.op.steers() {
            let reason = "the NPU runs no loops or branches";
            return Place::Cpu { broken_rule: self.npu.filter(|_| node.op != Op::LoopStart).map(|_| reason) };
        }
        let broken_rule = self.npu.and_then(|npu| npu_fault(graph, node, npu));
        if self.npu.is_some() && broken_rule.is_none() {
            return Place::Accelerator;
        }
        kernel_fault(graph, node, self).map_or(Place::Cpu { broken_rule }, Place::Missing)
    }

    /// Whether a node of a float graph must be spelled with other ops, since it could not run as it is.
    pub(crate) fn lacks(self, graph: &Graph, node: &Node, is_for_npu: bool) -> bool {
        let dtype = graph.ty(node.output()).dtype;
        let is_too_new = self.release.is_some_and(|release| Requirement::of_node(graph, node).runtime > release);
        let may_reach_npu =
            is_for_npu && dtype == DType::F32 && self.npu.is_some_and(|npu| npu.has(&node.op, DType::I8));
        // The NPU has its own transposed convolutions, but Vela takes no groups.
        let meets_board = !may_reach_npu || matches!(node.op, Op::Conv2d { .. });
        is_too_new
            || (self.gpu && gpu::form_fault(graph, node).is_some())
            || !(may_reach_npu || self.has_plain_kernel(&node.op, dtype))
            || (meets_board && self.board_fault(graph, node).is_some())
    }

    /// Whether a node of a float graph would leave the accelerator, once it is int8.
    pub(crate) fn would_leave_accelerator(self, graph: &Graph, node: &Node) -> bool {
        self.npu.is_some()
            && graph.ty(node.output()).dtype == DType::F32
            && !self.would_accelerate(graph, node, DType::I8)
    }
}

/// The operand whose type picks the kernel.
fn data<'g>(graph: &'g Graph, node: &Node) -> &'g TensorType {
    graph.ty(node.input(node.op.data_operands(node.inputs.len()).start))
}

fn kernel_fault(graph: &Graph, node: &Node, target: Profile) -> Option<String> {
    let (op, data) = (&node.op, data(graph, node));
    let has_kernel = match op {
        _ if !data.is_quantized() => target.has_plain_kernel(op, data.dtype),
        Op::Quantize | Op::Dequantize | Op::EmbeddingLookup => true,
        _ => target.kernels(op).quantized.has(data.dtype),
    };
    if !has_kernel {
        return Some(format!("it has no kernel for {}", data.dtype));
    }
    let rank = graph.shape(node.output()).len();
    if rank > target.most_axes(op) {
        return Some(format!("it takes at most {} axes, not {rank}", target.most_axes(op)));
    }
    let of_micro = || micro_fault(graph, node, target).or_else(|| target.board_fault(graph, node));
    window_fault(graph, node).or_else(|| (target.runtime == Runtime::Micro).then(of_micro)?.map(str::to_owned))
}

fn window_fault(graph: &Graph, node: &Node) -> Option<String> {
    /// XNNPACK fails to prepare a pool that reaches many thousand pixels past its image.
    const MAX_OVERHANG: usize = 4096;
    let plane = |operand| [1, 2].map(|axis| graph.shape(node.input(operand))[axis]);
    match node.op {
        Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } | Op::TransposeConv { window, .. } => {
            let margins = window.amounts(plane(0), plane(1)).map(|[before, _]| before);
            let largest = [window.stride, window.dilation, margins].into_iter().flatten().max()?;
            (largest > i16::MAX as usize)
                .then(|| format!("its strides, dilations and implicit padding must be at most 32767, not {largest}"))
        }
        Op::Pool { size, .. } => {
            let overhang = size.iter().zip(plane(0)).map(|(size, image)| size.saturating_sub(image)).max()?;
            (overhang > MAX_OVERHANG).then(|| {
                format!("its window is far larger than its image, by {overhang} pixels; the limit is {MAX_OVERHANG}")
            })
        }
        _ => None,
    }
}

fn micro_fault(graph: &Graph, node: &Node, target: Profile) -> Option<&'static str> {
    let (inputs, output) = (graph.types(&node.inputs), graph.ty(node.output()));
    let data = data(graph, node);
    Some(match node.op {
        Op::Dequantize | Op::EmbeddingLookup if data.dtype == DType::I4 || has_many_scales(data) => {
            "it takes only 8-bit weights with one scale"
        }
        _ if node.op.weight_axis().is_some() && inputs[0].is_quantized() != inputs[1].is_quantized() => {
            "it takes no integer weights with float activations"
        }
        Op::FullyConnected { .. } if inputs[1].dtype == DType::I4 && has_many_scales(inputs[1]) => {
            "its 4-bit weights must have one scale"
        }
        _ if node.op.weight_axis().is_some() && inputs[1].dtype == DType::I4 && data.dtype != DType::I8 => {
            "its 4-bit weights need 8-bit activations"
        }
        Op::Binary { kind: Binary::Add, activation } if data.dtype == DType::I32 && activation != Activation::None => {
            "in int32 it ignores its activation"
        }
        Op::Quantize if output.dtype == DType::U8 && data.dtype != DType::I8 => "it makes uint8 only of int8",
        Op::Concat { .. } if inputs.len() > target.most_parts() => "it joins at most 10 tensors",
        Op::Gather { .. } | Op::GatherNd if inputs[1].dtype == DType::I64 => "its indices must be int32",
        Op::ArgMax { .. } | Op::ArgMin { .. } | Op::Cast(_)
            if matches!(output.dtype, DType::I64 | DType::U8 | DType::F16) =>
        {
            "it cannot give int64, uint8 or float16"
        }
        _ => return None,
    })
}

/// Why Vela would leave `node` to the CPU.
fn npu_fault(graph: &Graph, node: &Node, npu: Npu) -> Option<&'static str> {
    let (output, data) = (graph.ty(node.output()), data(graph, node));
    let is_of_ids = npu == Npu::U85 && data.dtype == DType::I32;
    let clamps = |node: &Node| matches!(node.op, Op::Binary { kind: Binary::Maximum | Binary::Minimum, .. });
    let reads_ids = |user: &Node| matches!(user.op, Op::Cast(_) | Op::Gather { .. }) || clamps(user);
    match node.op {
        Op::Cast(DType::I8 | DType::Bool) if is_of_ids => None,
        Op::Binary { .. } if is_of_ids && clamps(node) => None,
        Op::Reshape { .. } if is_of_ids && graph.sole_user(node.output()).is_some_and(reads_ids) => None,
        _ if !data.is_quantized() || output.dtype.is_float() => Some("the NPU computes only on quantized tensors"),
        Op::Reshape { .. } if output.rank() == 0 => Some("the NPU cannot reshape to a scalar"),
        _ if !npu.has(&node.op, if data.dtype == DType::U8 { DType::I8 } else { data.dtype }) => {
            Some("the NPU has no such op for its type")
        }
        _ => npu.broken_rule(graph, node).or_else(|| npu.weight_rule(graph, node)),
    }
}
