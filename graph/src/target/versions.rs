//! Operator versions, and the LiteRT release that brought each.

use std::fmt;
use std::str::FromStr;

use crate::{Activation, DType, Error, Granularity, Op, Result, TensorType};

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
}

/// A builtin's version, and the release that brought it as `100 · major + minor`.
///
/// Some kernels gained a type with no new version. Those repeat a version, with a later release.
type Since = (i32, u32);

/// When each builtin came for float, int8 and int16 data. A type with no kernel repeats the one before.
#[rustfmt::skip]
const BY_TYPE: &[(&str, [Since; 3])] = &[
    ("ABS",                     [(1, 113), (2, 204), (3, 205)]),
    ("ADD",                     [(1, 105), (2, 114), (3, 204)]),
    ("ARG_MAX",                 [(1, 109), (2, 114), (2, 114)]),
    ("ARG_MIN",                 [(1, 109), (2, 114), (2, 114)]),
    ("ATAN2",                   [(1, 210); 3]),
    ("AVERAGE_POOL_2D",         [(1, 105), (2, 114), (3, 203)]),
    ("BATCH_MATMUL",            [(1, 203), (2, 203), (3, 204)]),
    ("BATCH_TO_SPACE_ND",       [(1, 106), (2, 114), (4, 212)]),
    ("BROADCAST_TO",            [(2, 205), (3, 205), (3, 205)]),
    ("CAST",                    [(1, 105), (3, 208), (1, 105)]),
    ("CONCATENATION",           [(1, 105), (2, 114), (3, 203)]),
    ("CONV_2D",                 [(1, 105), (3, 114), (4, 203)]),
    ("CUMSUM",                  [(1, 204); 3]),
    ("DEPTH_TO_SPACE",          [(1, 201), (2, 205), (2, 205)]),
    ("DEPTHWISE_CONV_2D",       [(1, 105), (3, 114), (5, 203)]),
    ("DEQUANTIZE",              [(1, 114), (2, 114), (3, 115)]),
    ("DIV",                     [(1, 106), (1, 220), (1, 220)]),
    ("ELU",                     [(1, 114), (1, 204), (1, 204)]),
    ("EQUAL",                   [(1, 114), (2, 114), (5, 221)]),
    ("EXP",                     [(1, 107), (2, 212), (2, 212)]),
    ("FULLY_CONNECTED",         [(1, 105), (4, 114), (7, 203)]),
    ("GATHER",                  [(1, 106), (2, 114), (4, 204)]),
    ("GATHER_ND",               [(1, 114), (1, 114), (3, 205)]),
    ("GELU",                    [(1, 209), (2, 209), (1, 221)]),
    ("GREATER",                 [(1, 114), (2, 114), (1, 221)]),
    ("GREATER_EQUAL",           [(1, 114), (2, 114), (3, 213)]),
    ("HARD_SWISH",              [(1, 115); 3]),
    ("L2_NORMALIZATION",        [(1, 105), (2, 114), (2, 114)]),
    ("LEAKY_RELU",              [(1, 114), (1, 203), (2, 203)]),
    ("LESS",                    [(1, 114), (2, 114), (3, 213)]),
    ("LESS_EQUAL",              [(1, 114), (2, 114), (1, 221)]),
    ("LOG",                     [(1, 114), (2, 215), (2, 215)]),
    ("LOG_SOFTMAX",             [(1, 114), (2, 114), (2, 114)]),
    ("LOGISTIC",                [(1, 114), (2, 114), (3, 203)]),
    ("MAX_POOL_2D",             [(1, 105), (2, 114), (3, 203)]),
    ("MAXIMUM",                 [(1, 114), (2, 114), (4, 203)]),
    ("MEAN",                    [(1, 106), (2, 114), (3, 204)]),
    ("MINIMUM",                 [(1, 114), (2, 114), (4, 203)]),
    ("MIRROR_PAD",              [(1, 114), (2, 203), (3, 212)]),
    ("MUL",                     [(1, 105), (2, 114), (4, 203)]),
    ("NOT_EQUAL",               [(1, 114), (2, 114), (4, 221)]),
    ("PAD",                     [(1, 105), (2, 114), (3, 204)]),
    ("PADV2",                   [(1, 109), (2, 114), (3, 204)]),
    ("PRELU",                   [(1, 108), (1, 203), (1, 221)]),
    ("REDUCE_ALL",              [(1, 206); 3]),
    ("REDUCE_MAX",              [(1, 111), (2, 114), (3, 205)]),
    ("REDUCE_MIN",              [(1, 111), (2, 114), (3, 205)]),
    ("REDUCE_PROD",             [(1, 111), (2, 206), (2, 206)]),
    ("RELU",                    [(1, 105), (2, 201), (3, 205)]),
    ("RELU6",                   [(1, 105), (2, 114), (3, 205)]),
    ("RESHAPE",                 [(1, 105); 3]),
    ("RESIZE_BILINEAR",         [(1, 107), (2, 114), (4, 205)]),
    ("RESIZE_NEAREST_NEIGHBOR", [(1, 114), (2, 114), (4, 204)]),
    ("REVERSE_V2",              [(1, 114), (3, 205), (1, 114)]),
    ("RSQRT",                   [(1, 110), (2, 205), (3, 215)]),
    ("SCATTER_ND",              [(1, 201); 3]),
    ("SELECT_V2",               [(1, 202); 3]),
    ("SIGN",                    [(1, 211); 3]),
    ("SLICE",                   [(1, 114), (2, 114), (4, 204)]),
    ("SOFTMAX",                 [(1, 105), (2, 114), (3, 203)]),
    ("SPACE_TO_BATCH_ND",       [(1, 106), (2, 114), (4, 212)]),
    ("SPACE_TO_DEPTH",          [(1, 105), (2, 114), (2, 114)]),
    ("SPLIT",                   [(1, 105), (2, 114), (4, 203)]),
    ("SPLIT_V",                 [(1, 114), (2, 203), (1, 114)]),
    ("SQRT",                    [(1, 110), (2, 221), (2, 221)]),
    ("SQUARED_DIFFERENCE",      [(1, 114), (2, 205), (2, 205)]),
    ("STRIDED_SLICE",           [(1, 106), (2, 114), (1, 204)]),
    ("SUB",                     [(1, 106), (2, 114), (5, 204)]),
    ("SUM",                     [(1, 110), (2, 115), (1, 215)]),
    ("TANH",                    [(1, 114), (2, 114), (3, 203)]),
    ("TILE",                    [(1, 111), (3, 208), (1, 221)]),
    ("TOPK_V2",                 [(1, 107), (2, 114), (3, 213)]),
    ("TRANSPOSE",               [(1, 106), (2, 114), (5, 204)]),
    // We always write its bias, which came with version 3.
    ("TRANSPOSE_CONV",          [(3, 203), (3, 203), (3, 204)]),
];

/// Every other builtin that we write had come by then.
const FIRST: Since = (1, 114);

fn by_type(op: &Op, dtype: DType) -> Since {
    let column = match dtype {
        DType::I8 => 1,
        DType::I16 => 2,
        _ => 0,
    };
    BY_TYPE.iter().find(|(name, _)| *name == op.name()).map_or(FIRST, |(_, row)| row[column])
}

impl RuntimeVersion {
    fn of_release(release: u32) -> Self {
        Self(release / 100, release % 100)
    }

    /// Whether a kernel of `op` for data of `dtype`, if there is one today, had come by this release.
    pub fn has_kernel(self, op: &Op, dtype: DType) -> bool {
        Self::of_release(by_type(op, dtype).1) <= self
    }

    /// Whether the weights of `op` may have a scale for each channel, given activations of `dtype`.
    pub fn has_channel_scales(self, op: &Op, dtype: DType) -> bool {
        self >= match op {
            Op::EmbeddingLookup => Self(2, 18),
            Op::FullyConnected { .. } => Self(2, 17),
            // Through DEQUANTIZE.
            _ if dtype == DType::F32 => Self(2, 7),
            _ => Self(1, 14),
        }
    }
}

impl Requirement {
    pub fn of(op: &Op, inputs: &[&TensorType], output: &TensorType) -> Self {
        let by_type = by_type(op, inputs[usize::from(*op == Op::Select)].dtype);
        let used = features(op, inputs, output).into_iter().filter_map(|(is_used, since)| is_used.then_some(since));
        let (version, release) = used.fold(by_type, |a, b| (a.0.max(b.0), a.1.max(b.1)));
        Self { version, runtime: RuntimeVersion::of_release(release) }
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
            (int4, (7, 211)),
        ],
        (_, Op::DepthwiseConv2d { window, .. }) => vec![
            (window.dilation != [1, 1], (2, 112)),
            (hybrid, (4, 202)),
            (hybrid && per_channel, (6, 203)),
            (int4, (7, 211)),
        ],
        ("FULLY_CONNECTED", _) => vec![
            (x.rank() != 2, (5, 200)),
            (hybrid, (9, 203)),
            (int4, (10, 211)),
            (per_channel, (1, 217)),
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
