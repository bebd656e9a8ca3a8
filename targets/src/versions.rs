//! Operator versions, and the LiteRT release that brought each.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use quantize_graph::{DType, Error, Graph, Node, Op, Result, TensorType};

use crate::builtins::{Since, builtin};
use crate::features::Usage;
use crate::stored_form;

/// A release of LiteRT, which numbers them as TensorFlow does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuntimeVersion(pub u32, pub u32);

impl fmt::Display for RuntimeVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl FromStr for RuntimeVersion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split('.').map(str::parse).collect::<Vec<_>>()[..] {
            [Ok(major), Ok(minor)] | [Ok(major), Ok(minor), Ok(_)] => Ok(Self(major, minor)),
            _ => Err(Error::options(format!("{text} is not a runtime version"))
                .help("give the TensorFlow Lite release, as in --runtime-version 2.13")),
        }
    }
}

/// What an op asks of the runtime that loads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Requirement {
    /// The lowest version of the builtin that covers it.
    pub version: i32,
    pub runtime: RuntimeVersion,
    /// Another builtin and its version, to list among the model's. Older releases would run the op wrongly, and no
    /// version of its own stops them, but they load no model that lists what they do not know.
    pub guard: Option<(&'static str, i32)>,
}

pub(crate) const FLOAT16_WEIGHTS: RuntimeVersion = RuntimeVersion(1, 15);
pub(crate) const HYBRID_TRANSPOSED_CONVOLUTION: RuntimeVersion = RuntimeVersion(2, 17);
/// When `GUARD` came. It guards a convolution of int16 by 4-bit weights, and the int16 kernels of that release.
const GUARDED: RuntimeVersion = RuntimeVersion(2, 21);
const GUARD: (&str, i32) = ("FULLY_CONNECTED", 14);

/// From when the weights of `op` may have four bits.
pub(crate) fn with_four_bits(op: &Op, activations: DType) -> RuntimeVersion {
    match (op, activations) {
        (Op::Conv2d { .. }, DType::I16) => GUARDED,
        (_, DType::I8) => RuntimeVersion(2, 14),
        _ => RuntimeVersion(2, 18),
    }
}

/// From when weights of `dtype` may have a scale for each channel of `op`.
pub(crate) fn with_channel_scales(op: &Op, dtype: DType, activations: DType) -> RuntimeVersion {
    match (op, dtype, activations) {
        (Op::EmbeddingLookup, ..) => RuntimeVersion(2, 18),
        (Op::FullyConnected { .. }, DType::I4, DType::I8) => RuntimeVersion(2, 20),
        (Op::FullyConnected { .. }, _, DType::F32) => RuntimeVersion(2, 17),
        (Op::FullyConnected { .. }, ..) => RuntimeVersion(2, 14),
        // Through DEQUANTIZE.
        (_, _, DType::F32) => RuntimeVersion(2, 7),
        // The convolutions, whose int8 kernels came with them.
        _ => RuntimeVersion(1, 14),
    }
}

fn by_type(op: &Op, dtype: DType) -> Since {
    let column = match dtype {
        DType::I8 => 1,
        DType::I16 => 2,
        _ => 0,
    };
    builtin(op).since[column]
}

impl RuntimeVersion {
    pub const OLDEST: Self = Self(1, 5);
    /// From when a model's variables have their first values, and may be quantized.
    pub const VARIABLES: Self = Self(2, 8);

    fn of_release(release: u32) -> Self {
        Self(release / 100, release % 100)
    }

    /// Whether a kernel of `op` for data of `dtype`, if there is one today, had come by this release.
    pub(crate) fn has_kernel(self, op: &Op, dtype: DType) -> bool {
        Self::of_release(by_type(op, dtype).1) <= self
    }

    /// The oldest release that runs all of `graph`.
    pub fn needed_for(graph: &Graph) -> Self {
        let stored = stored_form(graph).unwrap_or(Cow::Borrowed(graph));
        let of_ops = stored.nodes().map(|node| Requirement::of_node(&stored, node).runtime);
        of_ops.chain(stored.kept_states().map(|_| Self::VARIABLES)).max().unwrap_or(Self::OLDEST)
    }
}

impl Requirement {
    pub fn of(op: &Op, inputs: &[&TensorType], output: &TensorType) -> Self {
        let by_type = by_type(op, inputs[usize::from(matches!(op, Op::Select | Op::UpdateSlice))].dtype);
        let features = (builtin(op).later)(Usage::new(op, inputs, output));
        let used = features.into_iter().filter_map(|(is_used, since)| is_used.then_some(since));
        let (version, release) = used.fold(by_type, |a, b| (a.0.max(b.0), a.1.max(b.1)));
        let runtime = RuntimeVersion::of_release(release);
        let is_int16 = inputs[0].dtype == DType::I16;
        let is_four_bit_convolution = matches!(op, Op::Conv2d { .. }) && inputs[1].dtype == DType::I4;
        let needs_guard = is_int16 && (is_four_bit_convolution || runtime == GUARDED);
        if needs_guard {
            Self { version, runtime: GUARDED, guard: Some(GUARD) }
        } else {
            Self { version, runtime, guard: None }
        }
    }

    pub fn of_node(graph: &Graph, node: &Node) -> Self {
        Self::of(&node.op, &graph.types(&node.inputs), graph.ty(node.output()))
    }
}
