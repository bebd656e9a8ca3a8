//! One profile for each target.

use quantize_engine::Kernels;
use quantize_graph::{DType, Graph, Node, Op, Unary};

use crate::builtins::{Support, builtin};
use crate::ethos::Npu;
use crate::versions::RuntimeVersion;

/// Where a model is to run.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub(crate) runtime: Runtime,
    /// What Vela cannot compile for it runs on the CPU.
    pub(crate) npu: Option<Npu>,
    /// Whether every op must run on LiteRT's GPU accelerator.
    pub(crate) gpu: bool,
    /// The oldest release of the runtime that must load the model.
    pub(crate) release: Option<RuntimeVersion>,
    /// The integer kernels that a model will most likely meet.
    pub rounding: Kernels,
    pub floats: Floats,
    /// Whether an int8 HARD_SWISH is as quick as the ops that spell it. XNNPACK has only those.
    pub(crate) has_fast_hard_swish: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Runtime {
    LiteRt,
    /// With its portable kernels, or those of any common vendor.
    Micro,
}

/// What it costs to compute in float.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Floats {
    /// Less than int16, which XNNPACK lacks.
    Fast,
    /// More than int16.
    Slow,
    /// The op leaves the accelerator.
    Unaccelerated,
}

impl Default for Profile {
    fn default() -> Self {
        Self::LITERT
    }
}

impl Profile {
    pub const LITERT: Self = Self {
        runtime: Runtime::LiteRt,
        npu: None,
        gpu: false,
        release: None,
        rounding: Kernels::NearXnnpack,
        floats: Floats::Fast,
        has_fast_hard_swish: false,
    };
    pub const GPU: Self = Self { gpu: true, has_fast_hard_swish: true, ..Self::LITERT };
    pub const MICRO: Self = Self {
        runtime: Runtime::Micro,
        npu: None,
        gpu: false,
        release: None,
        rounding: Kernels::Micro,
        floats: Floats::Slow,
        has_fast_hard_swish: true,
    };
    pub const ETHOS_U55: Self = Self { npu: Some(Npu::U55), floats: Floats::Unaccelerated, ..Self::MICRO };
    pub const ETHOS_U85: Self = Self { npu: Some(Npu::U85), ..Self::ETHOS_U55 };

    /// The same target, as far back as `release`. It is none if its runtime numbers no releases.
    pub fn back_to(self, release: RuntimeVersion) -> Option<Self> {
        (self.runtime == Runtime::LiteRt).then_some(Self { release: Some(release), ..self })
    }

    pub fn runtime_name(self) -> &'static str {
        match self.runtime {
            Runtime::LiteRt if self.gpu => "LiteRT's GPU accelerator",
            Runtime::LiteRt => "LiteRT",
            Runtime::Micro => "TFLite Micro",
        }
    }

    /// A GPU takes int32 for int64, and may compute in float16 whatever the model's types.
    pub fn is_gpu(self) -> bool {
        self.gpu
    }

    /// Whether firmware must set aside an arena for the model, and register its kernels.
    pub fn needs_arena(self) -> bool {
        self.runtime == Runtime::Micro
    }

    /// Whether it lacks some of what the newest LiteRT has, which is what the passes leave.
    pub(crate) fn is_restricted(self) -> bool {
        self.runtime != Runtime::LiteRt || self.release.is_some() || self.gpu
    }

    /// Whether it can take int64 indices and cast uint8.
    pub(crate) fn has_all_index_types(self) -> bool {
        self.runtime == Runtime::LiteRt && !self.gpu
    }

    /// The most tensors that one concatenation joins.
    pub(crate) fn most_parts(self) -> usize {
        match self.runtime {
            Runtime::LiteRt => usize::MAX,
            Runtime::Micro => 10,
        }
    }

    pub(crate) fn most_axes(self, op: &Op) -> usize {
        self.kernels(op).most_axes
    }

    /// Whether the CPU can compute `op` on unquantized data of `dtype`.
    pub fn has_plain_kernel(self, op: &Op, dtype: DType) -> bool {
        self.kernels(op).plain.contains(&dtype)
    }

    /// Whether `node` could compute on quantized activations of `dtype`, which is int8 or int16.
    pub fn has_integer_kernel(self, graph: &Graph, node: &Node, dtype: DType) -> bool {
        // Vela has some ops that Micro lacks. LiteRT's kernels are what says how they round.
        let is_on_npu = self.would_accelerate(graph, node, dtype) && builtin(&node.op).litert.quantized.has(dtype);
        let is_released = self.release.is_none_or(|release| release.has_kernel(&node.op, dtype));
        let suits_gpu = !self.gpu || (dtype == DType::I8 && !matches!(node.op, Op::TopK { .. }));
        (self.kernels(&node.op).quantized.has(dtype) || is_on_npu) && is_released && suits_gpu
    }

    /// Whether an accelerator would take `node`, given quantized activations of `dtype`.
    pub fn would_accelerate(self, graph: &Graph, node: &Node, dtype: DType) -> bool {
        self.npu.is_some_and(|npu| npu.has(&node.op, dtype) && npu.broken_rule(graph, node).is_none())
    }

    /// Whether an int8 softmax of 512 classes or more may stop the program, where no class stands out.
    pub fn may_abort_on_flat_softmax(self, graph: &Graph, softmax: &Node) -> bool {
        self.runtime == Runtime::Micro && !self.would_accelerate(graph, softmax, DType::I8)
    }

    /// Whether it has the int16 kernels that a transformer's residual stream and norms need.
    pub fn has_int16_activations(self) -> bool {
        !self.gpu && self.release.is_none_or(|release| release.has_kernel(&Op::Unary(Unary::Rsqrt), DType::I16))
    }

    /// Whether an int8 BATCH_MATMUL is slow unless its right operand has a zero point of 0. XNNPACK takes no other.
    pub fn prefers_symmetric_right_factors(self) -> bool {
        self.runtime == Runtime::LiteRt && !self.gpu
    }

    /// Whether Vela would merge a PAD into a convolution of a stride above 3, find that it cannot run that, and stop.
    pub(crate) fn stumbles_on_padded_strides(self) -> bool {
        self.npu == Some(Npu::U55)
    }

    pub(crate) fn kernels(self, op: &Op) -> Support {
        match self.runtime {
            Runtime::LiteRt => builtin(op).litert,
            Runtime::Micro => builtin(op).micro,
        }
    }
}
