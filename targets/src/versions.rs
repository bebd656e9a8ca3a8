//! Operator versions, and the LiteRT release that brought each.

use std::fmt;
use std::str::FromStr;

use quantize_graph::{Activation, DType, Error, Granularity, Graph, Node, Op, Result, TensorType};

use crate::builtins::builtin;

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

/// A builtin's version, and the release that brought it as `100 · major + minor`.
///
/// Some kernels gained a type with no new version. Those repeat a version, with a later release.
pub(crate) type Since = (i32, u32);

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

    fn of_release(release: u32) -> Self {
        Self(release / 100, release % 100)
    }

    /// Whether a kernel of `op` for data of `dtype`, if there is one today, had come by this release.
    pub(crate) fn has_kernel(self, op: &Op, dtype: DType) -> bool {
        Self::of_release(by_type(op, dtype).1) <= self
    }

    /// The oldest release that runs all of `graph`.
    pub fn needed_for(graph: &Graph) -> Self {
        graph.nodes().map(|node| Requirement::of_node(graph, node).runtime).max().unwrap_or(Self::OLDEST)
    }
}

impl Requirement {
    pub fn of(op: &Op, inputs: &[&TensorType], output: &TensorType) -> Self {
        let by_type = by_type(op, inputs[usize::from(*op == Op::Select)].dtype);
        let used = features(op, inputs, output).into_iter().filter_map(|(is_used, since)| is_used.then_some(since));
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

/// Whether `op` uses each feature that came later than its builtin.
fn features(op: &Op, inputs: &[&TensorType], output: &TensorType) -> Vec<(bool, Since)> {
    let (x, weights) = (inputs[0], inputs[inputs.len().min(2) - 1]);
    let is = |dtype| x.dtype == dtype;
    let is_raw = |dtype| is(dtype) && !x.is_quantized();
    let granularity = weights.quantization.as_ref().filter(|it| it.scales.len() > 1).map(|it| it.granularity);
    let (per_channel, blockwise) = (granularity.is_some(), matches!(granularity, Some(Granularity::Block(_))));
    let hybrid = is(DType::F32) && weights.is_quantized();
    let int4 = weights.dtype == DType::I4;
    let wide_broadcast = x.shape != weights.shape && output.rank() > 4;
    let scale = |ty: &TensorType| ty.scale_and_zero().map_or(f32::NAN, |(scale, _)| scale);
    match (op.name(), op) {
        ("CONV_2D", _) => vec![
            (hybrid, (2, 114)),
            (hybrid && per_channel, (5, 204)),
            (x.shape[3] != weights.shape[3], (6, 209)),
            (int4, (7, 214)),
        ],
        (_, Op::DepthwiseConv2d { window, .. }) => vec![
            (window.dilation != [1, 1], (2, 112)),
            (hybrid, (4, 202)),
            (hybrid && per_channel, (6, 203)),
            (int4, (7, 214)),
        ],
        ("FULLY_CONNECTED", _) => vec![
            (x.rank() != 2, (5, 200)),
            (hybrid, (9, 203)),
            // Up to 2.9 a scale for each channel gives garbage, and no earlier version keeps those releases out.
            (int4 || per_channel, (10, 214)),
            (int4 && per_channel && is(DType::I8), (10, 220)),
            (hybrid && per_channel, (12, 217)),
            (int4 && is(DType::I16), (13, 218)),
            (blockwise, (12, 220)),
        ],
        (_, Op::TransposeConv { activation, .. }) => {
            vec![(*activation != Activation::None, (4, 213)), (hybrid, (3, 217))]
        }
        ("BATCH_MATMUL", _) => vec![(hybrid, (4, 205)), (per_channel, (4, 217))],
        ("EMBEDDING_LOOKUP", _) => vec![(int4 || per_channel, (4, 218)), (blockwise, (4, 220))],
        ("QUANTIZE", _) => vec![(output.dtype == DType::I16, (2, 115)), (output.scale_and_zero().is_none(), (3, 207))],
        ("DEQUANTIZE", _) => vec![(is(DType::F16), (3, 115)), (per_channel, (5, 207)), (int4, (6, 218))],
        ("CAST", _) => {
            vec![(output.dtype == DType::I8, (3, 208)), (is(DType::F16) || output.dtype == DType::F16, (5, 212))]
        }
        ("ADD", _) => vec![(is(DType::I64), (4, 206)), (is_raw(DType::I16), (5, 213))],
        ("SUB", _) => vec![(wide_broadcast, (3, 203)), (is(DType::I64), (4, 204))],
        ("MUL", _) => vec![
            (scale(x) * scale(weights) >= scale(output), (3, 115)),
            (is(DType::I64), (5, 206)),
            (is_raw(DType::I16), (7, 213)),
        ],
        ("DIV", _) => vec![(wide_broadcast, (2, 203))],
        ("MAXIMUM" | "MINIMUM", _) => vec![(wide_broadcast, (3, 203))],
        ("FLOOR_DIV", _) => vec![(is(DType::F32), (2, 114)), (is(DType::I8) || is(DType::I16), (3, 213))],
        ("FLOOR_MOD", _) => vec![(is(DType::I8) || is(DType::I16), (2, 213))],
        ("ABS", _) => vec![(is_raw(DType::I16), (4, 206)), (is(DType::I32), (5, 212))],
        ("SIGN", _) => vec![(is(DType::I32), (2, 212))],
        ("ARG_MAX" | "ARG_MIN", _) => vec![(is(DType::Bool), (3, 209))],
        ("PAD" | "PADV2", _) => vec![(x.rank() > 4, (4, 206)), (is(DType::Bool), (5, 220))],
        ("SLICE", _) => vec![(x.rank() > 4, (5, 205))],
        ("STRIDED_SLICE", _) => vec![(is(DType::Bool), (3, 201)), (x.rank() > 4, (4, 202))],
        ("SPLIT", _) => vec![(is(DType::I32), (3, 114))],
        ("REVERSE_V2", _) => vec![(is(DType::Bool), (2, 202))],
        ("TRANSPOSE", _) => vec![
            (is(DType::Bool), (3, 115)),
            (x.rank() > 4, (4, 203)),
            (x.rank() > 5, (6, 212)),
            (x.rank() > 6, (8, 222)),
        ],
        (_, Op::Gather { batch_dims, .. }) => {
            vec![(is(DType::Bool), (3, 115)), (*batch_dims > 0, (5, 205)), (is(DType::I4), (7, 215))]
        }
        ("GATHER_ND", _) => vec![(is(DType::Bool), (5, 216))],
        ("RESIZE_BILINEAR", Op::Resize { half_pixel_centers, .. }) => vec![(*half_pixel_centers, (3, 202))],
        (_, Op::Resize { half_pixel_centers, align_corners, .. }) => {
            vec![(*half_pixel_centers || *align_corners, (3, 203))]
        }
        ("SPACE_TO_BATCH_ND" | "BATCH_TO_SPACE_ND", _) => vec![(x.rank() != 4, (3, 203))],
        _ => Vec::new(),
    }
}
