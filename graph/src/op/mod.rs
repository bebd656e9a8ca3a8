//! The closed set of operations, and what is true of each. Axes, paddings and shapes are attributes, never operands.
//!
//! No table here has a default arm, so the compiler asks for a new op's rows.

mod activation;
mod detection;
mod facts;
mod infer;
mod kinds;
mod layout;
pub mod lstm;
mod sizes;
mod window;
mod work;

pub use activation::Activation;
pub use detection::{Custom, Detection};
pub use facts::ScaleRule;
use facts::{Arithmetic, Facts, Layout, Operands, Values};
pub use infer::infer;
pub use kinds::{Binary, Comparison, PadMode, Pool, Reduction, Resize, Unary};
pub use window::{Padding, Window};
pub use work::Work;

use crate::{DType, Grid};

/// Images are `[batch, height, width, channels]`. The four weighted ops take `(x, weights, bias)`,
/// and always have a bias.
///
/// Each op is one TFLite builtin, except those marked *transient*: importers emit them and the
/// passes replace them.
#[derive(Clone, Debug, PartialEq, strum::VariantNames)]
pub enum Op {
    /// Weights `[out, height, width, in / groups]`.
    Conv2d {
        window: Window,
        activation: Activation,
    },
    /// Weights `[1, height, width, in · multiplier]`.
    DepthwiseConv2d {
        window: Window,
        activation: Activation,
    },
    /// Weights `[out, height, width, in]`. The gradient of the undilated convolution that takes an
    /// image of `size` to `x`.
    TransposeConv {
        window: Window,
        size: [usize; 2],
        activation: Activation,
    },
    /// `[.., in]` by weights `[out, in]` gives `[.., out]`.
    FullyConnected {
        activation: Activation,
    },
    /// `[.., m, k]` by `[.., k, n]`; leading axes broadcast.
    BatchMatMul {
        transpose_a: bool,
        transpose_b: bool,
    },
    /// Undilated. Padding never counts towards an average.
    Pool {
        kind: Pool,
        size: [usize; 2],
        window: Window,
        activation: Activation,
    },
    /// *Transient.* `(x, scale, offset, mean, variance)`, the last four being vectors along `axis`.
    BatchNorm {
        axis: usize,
        epsilon: f32,
    },

    Unary(Unary),
    /// Broadcasts. Only kinds that [`Binary::can_fuse`] have an activation.
    Binary {
        kind: Binary,
        activation: Activation,
    },
    /// Broadcasts, and gives booleans.
    Compare(Comparison),
    /// *Transient*, unless its bounds are those of an [`Activation`]. They may be infinite.
    Clamp {
        min: f32,
        max: f32,
    },
    /// `(condition, if_true, if_false)`; all three broadcast.
    Select,
    /// Converts raw values: floats truncate, and nonzero is true.
    Cast(DType),

    /// Along the last axis, as are the next three.
    Softmax {
        beta: f32,
    },
    LogSoftmax,
    /// `x / max(‖x‖, 1e-6)`.
    L2Normalize,
    /// `x / (bias + alpha · Σ x²)^beta`, summed over `radius` neighbours on each side.
    LocalResponseNorm {
        radius: usize,
        bias: f32,
        alpha: f32,
        beta: f32,
    },

    /// `axes` are ascending and distinct.
    Reduce {
        kind: Reduction,
        axes: Vec<usize>,
        keep_dims: bool,
    },
    /// Drops `axis`. The first of equal elements wins.
    ArgMax {
        axis: usize,
        dtype: DType,
    },
    ArgMin {
        axis: usize,
        dtype: DType,
    },
    Cumsum {
        axis: usize,
        exclusive: bool,
        reverse: bool,
    },
    /// The `k` largest along the last axis, descending, and their int32 indices.
    TopK {
        k: usize,
    },

    Reshape {
        shape: Vec<usize>,
    },
    /// Output axis `i` is input axis `permutation[i]`.
    Transpose {
        permutation: Vec<usize>,
    },
    /// Along each axis, `size` elements from `begin` on, `step` apart.
    Slice {
        begin: Vec<usize>,
        size: Vec<usize>,
        step: Vec<usize>,
    },
    Reverse {
        axis: usize,
    },
    /// `(x, lengths)`: entry `i` of `batch_axis` has its first `lengths[i]` elements along `axis` reversed.
    /// A length may not be negative, nor beyond the axis. The engine checks that, where LiteRT checks only the first.
    ReverseSequence {
        axis: usize,
        batch_axis: usize,
    },
    Concat {
        axis: usize,
    },
    Split {
        axis: usize,
        sizes: Vec<usize>,
    },
    /// Elements before and after, for each axis.
    Pad {
        amounts: Vec<[usize; 2]>,
        mode: PadMode,
    },
    Tile {
        multiples: Vec<usize>,
    },
    BroadcastTo {
        shape: Vec<usize>,
    },
    /// `(table, indices)`. Indices may not be negative.
    Gather {
        axis: usize,
        batch_dims: usize,
    },
    /// `(table, indices)`; the last axis of `indices` addresses the leading axes of `table`.
    GatherNd,
    /// `(indices, table)`: real rows of a possibly quantized table, by a vector of int32.
    EmbeddingLookup,
    /// `(indices, updates)` summed into zeros of `shape`.
    ScatterNd {
        shape: Vec<usize>,
    },
    /// `(indices, on, off)`, the last two being scalars. An index out of range is all `off`.
    OneHot {
        depth: usize,
        axis: usize,
    },
    /// Samples as TensorFlow does; at most one of the two flags is set.
    Resize {
        kind: Resize,
        size: [usize; 2],
        align_corners: bool,
        half_pixel_centers: bool,
    },
    /// In TensorFlow's order: the channel is the fastest-moving part of the depth.
    DepthToSpace {
        block: usize,
    },
    SpaceToDepth {
        block: usize,
    },
    /// Over the `block.len()` axes after the batch.
    SpaceToBatch {
        block: Vec<usize>,
        padding: Vec<[usize; 2]>,
    },
    BatchToSpace {
        block: Vec<usize>,
        crops: Vec<[usize; 2]>,
    },

    /// `(starts, x, update)`: `x` with `update` written into it. The int32 `starts` are clamped so that it fits.
    UpdateSlice,
    /// The real and the imaginary part of the spectrum of `[.., 1, n]`, where `n` is a power of two.
    Rfft,
    /// Noise of `shape`: standard normal, or uniform in 0..1. A file draws it anew in each call. The engine seeds it with
    /// `stream` and with its operand, which is an input of the model, so that two forms of a model get the same.
    Random {
        is_normal: bool,
        shape: Vec<usize>,
        stream: usize,
    },
    /// In a file, the int32 from 0 up to its operand, whose length the running model decides. The engine gives `length`
    /// of them whatever the operand, so that this is one of the model's sizes.
    Count {
        length: usize,
    },
    /// `(boxes, scores, least overlap that suppresses, score to exceed)`, with boxes as two corners. It gives the int32
    /// places of up to `count` boxes, best first and then zeros, and how many they are.
    NonMaxSuppression {
        count: usize,
    },
    /// `(encoded boxes, scores, anchors)` give boxes, classes, scores and their number.
    Detect(Box<Detection>),
    /// The engine gives zeros for it.
    Custom(Box<Custom>),

    /// TFLite's fused LSTM: `(x, 4 input weights, 4 state weights, 4 biases, h, c)`, with gates in the order input, forget,
    /// candidate, output. It gives `h` for every step, and `c` too, which a file does not hold.
    Lstm {
        time_major: bool,
        /// Zero for none.
        cell_clip: f32,
        /// Whether `h` and `c` are [state](crate::State) that the op itself keeps.
        keeps_state: bool,
    },
    /// Opens a [loop](crate::Loop): `(goes_on, carried..)` before the first step. In each step it gives the int32 number of
    /// that step, and the carried values.
    LoopStart,
    /// Closes one: `(step, goes_on, carried.., rows..)` after each step. It gives the last carried values, and the rows of
    /// all steps stacked. It ends after `steps` in any case, and one with rows ends no sooner.
    LoopEnd {
        carried: usize,
        steps: Option<usize>,
    },
    /// `(condition, if_true.., if_false..)`. What only one side needs is computed only if that side is taken.
    If,

    /// To the output's type, from floats or from another quantized type.
    Quantize,
    /// From a quantized type or float16, to float32.
    Dequantize,
    /// *Transient.* Rounds floats to a grid that the source model learned.
    FakeQuant(Grid),
}

#[deny(clippy::wildcard_enum_match_arm)]
impl Op {
    /// Its operands, where its values come from, its demand on scales, its arithmetic, and its layout.
    #[rustfmt::skip]
    fn facts(&self) -> Facts {
        use Arithmetic::{Layer, MatrixProduct, Nothing, PerOperand, PerResult, ScaleAndShift, TransposedLayer};
        use Layout::{Any, Axes, Own};
        use Operands::{Data, DataThenIndices, IndicesThenData, OneOrMore, Weighted};
        use ScaleRule::{Fixed, Free, Shared};
        use Values::{Computed, Moved, Picked, Rounded};
        /// An exponential or a square, a sum and a division.
        const NORMALIZING: Arithmetic = PerResult(3);
        const PROBABILITY: ScaleRule = Fixed(1.0 / 256.0, -128);
        const UNIT: ScaleRule = Fixed(1.0 / 128.0, 0);
        let (operands, values, scale, arithmetic, layout) = match self {
            Self::Conv2d { .. } | Self::FullyConnected { .. } => (Weighted(0), Computed, Free, Layer, Own),
            Self::DepthwiseConv2d { .. } => (Weighted(3), Computed, Free, Layer, Own),
            Self::TransposeConv { .. } => (Weighted(0), Computed, Free, TransposedLayer, Own),
            &Self::BatchMatMul { transpose_a, .. } => (Data(2), Computed, Free, MatrixProduct { transpose_a }, Own),
            &Self::Pool { kind: Pool::Max, size, .. } => (Data(1), Picked, Shared, Arithmetic::window(size), Own),
            &Self::Pool { kind: Pool::Average, size, .. } => (Data(1), Computed, Shared, Arithmetic::window(size), Own),
            Self::BatchNorm { .. } => (Data(5), Computed, Free, ScaleAndShift, Own),

            Self::Unary(Unary::Logistic) => (Data(1), Computed, PROBABILITY, PerResult(1), Any),
            Self::Unary(Unary::Tanh) => (Data(1), Computed, UNIT, PerResult(1), Any),
            Self::Unary(Unary::Floor | Unary::Ceil | Unary::Round) => (Data(1), Rounded, Free, PerResult(1), Any),
            Self::Unary(_) => (Data(1), Computed, Free, PerResult(1), Any),
            Self::Binary { kind: Binary::Maximum | Binary::Minimum, .. } => (Data(2), Picked, Shared, PerResult(1), Any),
            Self::Binary { kind: Binary::FloorDiv | Binary::FloorMod, .. } => (Data(2), Rounded, Free, PerResult(1), Any),
            Self::Binary { .. } | Self::Compare(_) => (Data(2), Computed, Free, PerResult(1), Any),
            // Micro's RELU6 cannot rescale, and a clamp that does not rescale adds no rounding.
            Self::Clamp { .. } => (Data(1), Computed, Shared, PerResult(1), Any),
            Self::Select => (IndicesThenData(2), Moved, Shared, Nothing, Any),
            Self::Cast(dtype) if dtype.is_float() => (Data(1), Computed, Free, Nothing, Any),
            Self::Cast(_) => (Data(1), Rounded, Free, Nothing, Any),

            Self::Softmax { .. } => (Data(1), Computed, PROBABILITY, NORMALIZING, Own),
            Self::LogSoftmax => (Data(1), Computed, Fixed(16.0 / 256.0, 127), NORMALIZING, Own),
            Self::L2Normalize => (Data(1), Computed, UNIT, NORMALIZING, Own),
            Self::LocalResponseNorm { .. } => (Data(1), Computed, Free, NORMALIZING, Own),

            Self::Reduce { kind: Reduction::Max | Reduction::Min, .. } => (Data(1), Picked, Shared, PerOperand, Axes),
            Self::Reduce { .. } => (Data(1), Computed, Free, PerOperand, Axes),
            Self::ArgMax { .. } | Self::ArgMin { .. } => (Data(1), Computed, Free, PerOperand, Own),
            Self::Cumsum { .. } => (Data(1), Computed, Free, PerResult(1), Axes),
            Self::TopK { .. } => (Data(1), Picked, Shared, PerOperand, Own),

            Self::Reshape { .. } | Self::Transpose { .. } => (Data(1), Moved, Shared, Nothing, Own),
            Self::Slice { .. } | Self::Reverse { .. } | Self::Split { .. } => (Data(1), Moved, Shared, Nothing, Axes),
            Self::Pad { .. } | Self::Tile { .. } | Self::BroadcastTo { .. } => (Data(1), Moved, Shared, Nothing, Axes),
            Self::Concat { .. } => (OneOrMore, Moved, Shared, Nothing, Axes),
            Self::Gather { .. } | Self::ReverseSequence { .. } => (DataThenIndices, Moved, Shared, Nothing, Axes),
            Self::GatherNd => (DataThenIndices, Moved, Shared, Nothing, Own),
            Self::EmbeddingLookup | Self::ScatterNd { .. } => (IndicesThenData(1), Computed, Free, Nothing, Own),
            Self::OneHot { .. } => (IndicesThenData(2), Computed, Free, Nothing, Own),
            Self::Resize { kind: Resize::Nearest, .. } => (Data(1), Moved, Shared, Nothing, Own),
            Self::Resize { kind: Resize::Bilinear, .. } => (Data(1), Computed, Shared, Nothing, Own),
            Self::DepthToSpace { .. } | Self::SpaceToDepth { .. } => (Data(1), Moved, Shared, Nothing, Own),
            Self::SpaceToBatch { .. } | Self::BatchToSpace { .. } => (Data(1), Moved, Shared, Nothing, Own),

            Self::UpdateSlice => (IndicesThenData(2), Moved, Shared, Nothing, Own),
            Self::Rfft => (Data(1), Computed, Free, Arithmetic::Fourier, Own),
            Self::Random { .. } | Self::Count { .. } => (Data(1), Computed, Free, Nothing, Own),
            Self::NonMaxSuppression { .. } => (Data(4), Computed, Free, PerOperand, Own),
            Self::Detect(_) => (Data(3), Computed, Free, PerOperand, Own),
            Self::Custom(_) => (OneOrMore, Computed, Free, Nothing, Own),

            Self::Lstm { .. } => (Data(lstm::OPERANDS), Computed, Free, Arithmetic::Gates, Own),
            Self::LoopStart | Self::LoopEnd { .. } | Self::If => (OneOrMore, Computed, Free, Nothing, Own),

            Self::Quantize | Self::Dequantize => (Data(1), Computed, Free, Nothing, Own),
            Self::FakeQuant(_) => (Data(1), Computed, Shared, Nothing, Axes),
        };
        Facts { operands, values, scale, arithmetic, layout }
    }

    /// The TFLite builtin's name, which is how users know the op from Netron and from runtimes.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Conv2d { .. } => "CONV_2D",
            Self::DepthwiseConv2d { .. } => "DEPTHWISE_CONV_2D",
            Self::TransposeConv { .. } => "TRANSPOSE_CONV",
            Self::FullyConnected { .. } => "FULLY_CONNECTED",
            Self::BatchMatMul { .. } => "BATCH_MATMUL",
            Self::Pool { kind: Pool::Max, .. } => "MAX_POOL_2D",
            Self::Pool { kind: Pool::Average, .. } => "AVERAGE_POOL_2D",
            Self::BatchNorm { .. } => "BATCH_NORM",
            Self::Unary(kind) => kind.name(),
            Self::Binary { kind, .. } => kind.name(),
            Self::Compare(kind) => kind.name(),
            Self::Clamp { min, max } => match Activation::with_bounds(*min, *max) {
                Some(Activation::Relu) => "RELU",
                Some(Activation::Relu6) => "RELU6",
                Some(Activation::ReluN1To1) => "RELU_N1_TO_1",
                Some(Activation::None) | None => "CLAMP",
            },
            Self::Select => "SELECT_V2",
            Self::Cast(_) => "CAST",
            Self::Softmax { .. } => "SOFTMAX",
            Self::LogSoftmax => "LOG_SOFTMAX",
            Self::L2Normalize => "L2_NORMALIZATION",
            Self::LocalResponseNorm { .. } => "LOCAL_RESPONSE_NORMALIZATION",
            Self::Reduce { kind, .. } => kind.name(),
            Self::ArgMax { .. } => "ARG_MAX",
            Self::ArgMin { .. } => "ARG_MIN",
            Self::Cumsum { .. } => "CUMSUM",
            Self::TopK { .. } => "TOPK_V2",
            Self::Reshape { .. } => "RESHAPE",
            Self::Transpose { .. } => "TRANSPOSE",
            Self::Slice { step, .. } if step.iter().all(|&step| step == 1) => "SLICE",
            Self::Slice { .. } => "STRIDED_SLICE",
            Self::Reverse { .. } => "REVERSE_V2",
            Self::ReverseSequence { .. } => "REVERSE_SEQUENCE",
            Self::Concat { .. } => "CONCATENATION",
            Self::Split { sizes, .. } if sizes.iter().all(|size| *size == sizes[0]) => "SPLIT",
            Self::Split { .. } => "SPLIT_V",
            Self::Pad { mode: PadMode::Constant(0.0), .. } => "PAD",
            Self::Pad { mode: PadMode::Constant(_), .. } => "PADV2",
            Self::Pad { .. } => "MIRROR_PAD",
            Self::Tile { .. } => "TILE",
            Self::BroadcastTo { .. } => "BROADCAST_TO",
            Self::Gather { .. } => "GATHER",
            Self::GatherNd => "GATHER_ND",
            Self::EmbeddingLookup => "EMBEDDING_LOOKUP",
            Self::ScatterNd { .. } => "SCATTER_ND",
            Self::OneHot { .. } => "ONE_HOT",
            Self::Resize { kind: Resize::Bilinear, .. } => "RESIZE_BILINEAR",
            Self::Resize { kind: Resize::Nearest, .. } => "RESIZE_NEAREST_NEIGHBOR",
            Self::DepthToSpace { .. } => "DEPTH_TO_SPACE",
            Self::SpaceToDepth { .. } => "SPACE_TO_DEPTH",
            Self::SpaceToBatch { .. } => "SPACE_TO_BATCH_ND",
            Self::BatchToSpace { .. } => "BATCH_TO_SPACE_ND",
            Self::UpdateSlice => "DYNAMIC_UPDATE_SLICE",
            Self::Rfft => "RFFT2D",
            Self::Random { is_normal: true, .. } => "RANDOM_STANDARD_NORMAL",
            Self::Random { is_normal: false, .. } => "RANDOM_UNIFORM",
            Self::Count { .. } => "RANGE",
            Self::NonMaxSuppression { .. } => "NON_MAX_SUPPRESSION_V4",
            Self::Detect(_) => Detection::NAME,
            Self::Custom(_) => "CUSTOM",
            Self::Lstm { .. } => "UNIDIRECTIONAL_SEQUENCE_LSTM",
            Self::LoopStart | Self::LoopEnd { .. } => "WHILE",
            Self::If => "IF",
            Self::Quantize => "QUANTIZE",
            Self::Dequantize => "DEQUANTIZE",
            Self::FakeQuant(_) => "FAKE_QUANT",
        }
    }
}
