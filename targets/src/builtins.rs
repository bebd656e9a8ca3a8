//! What each runtime has of each builtin. The table has no default arm, so the compiler asks for a new op's row.
//!
//! A kernel that a runtime gets wrong counts as missing, and so does one that accepts narrow integers but takes them to
//! be quantized.
#![deny(clippy::wildcard_enum_match_arm)]

use itertools::Itertools;
use quantize_graph::DType::{self, Bool, F16, F32, I8, I16, I32, I64, U8};
use quantize_graph::{Binary, Comparison, Op, PadMode, Pool, Reduction, Resize, TensorType, Unary};

use crate::features::*;

/// A builtin's version, and the release that brought it as `100 · major + minor`.
///
/// Some kernels gained a type with no new version. Those repeat a version, with a later release.
pub(crate) type Since = (i32, u32);

pub(crate) struct Builtin {
    /// When it came to LiteRT for float, int8 and int16 data. A type with no kernel repeats the one before.
    pub since: [Since; 3],
    /// Of `MicroMutableOpResolver`. It is empty where Micro has no kernel.
    pub micro_method: &'static str,
    pub ethos: Npus,
    pub litert: Support,
    pub micro: Support,
    /// The forms of it that came in a later version.
    pub later: fn(Usage<'_>) -> Features,
}

pub(crate) struct Support {
    /// The unquantized types that it computes on.
    pub plain: &'static [DType],
    pub quantized: Widths,
    pub most_axes: usize,
}

/// What Vela compiles for each NPU, in at least some shapes.
pub(crate) struct Npus {
    pub u55: Widths,
    pub u85: Widths,
}

/// Of quantized activations.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Widths {
    No,
    Int8,
    /// Int8 and int16.
    Both,
}

impl Widths {
    pub fn has(self, dtype: DType) -> bool {
        self == Self::Both || (self == Self::Int8 && dtype == I8)
    }
}

const NONE: &[DType] = &[];
const FLOAT: &[DType] = &[F32];
const WORD: &[DType] = &[F32, I32];
const WIDE: &[DType] = &[F32, I32, I64];
const NUMBERS: &[DType] = &[F32, I32, I64, I16, I8, U8];
const ALL: &[DType] = &[F32, I32, I64, I16, I8, U8, Bool, F16];
const ANY: usize = TensorType::MAX_RANK;

fn kernels(plain: &'static [DType], quantized: Widths, most_axes: usize) -> Support {
    Support { plain, quantized, most_axes }
}

fn npus(u55: Widths, u85: Widths) -> Npus {
    Npus { u55, u85 }
}

#[rustfmt::skip]
pub(crate) fn builtin(op: &Op) -> Builtin {
    use Widths::{Both, Int8, No};
    match op {
        Op::Conv2d { .. } => Builtin {
            since: [(1, 105), (3, 114), (4, 203)], micro_method: "AddConv2D", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: convolution,
        },
        Op::DepthwiseConv2d { .. } => Builtin {
            since: [(1, 105), (3, 114), (5, 203)], micro_method: "AddDepthwiseConv2D", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: depthwise,
        },
        // We always write its bias, which came with version 3.
        Op::TransposeConv { .. } => Builtin {
            since: [(3, 203), (3, 203), (3, 204)], micro_method: "AddTransposeConv", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: transposed_convolution,
        },
        Op::FullyConnected { .. } => Builtin {
            since: [(1, 105), (4, 114), (7, 203)], micro_method: "AddFullyConnected", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: dense,
        },
        // CMSIS-NN refuses five axes, as do releases up to 2.9.
        Op::BatchMatMul { .. } => Builtin {
            since: [(1, 203), (2, 203), (3, 204)], micro_method: "AddBatchMatMul", ethos: npus(Int8, Both),
            litert: kernels(FLOAT, Both, 4), micro: kernels(FLOAT, Both, 4), later: matrix_product,
        },
        Op::Pool { kind: Pool::Max, .. } => Builtin {
            since: [(1, 105), (2, 114), (3, 203)], micro_method: "AddMaxPool2D", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::Pool { kind: Pool::Average, .. } => Builtin {
            since: [(1, 105), (2, 114), (3, 203)], micro_method: "AddAveragePool2D", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },

        Op::Unary(Unary::Abs) => Builtin {
            since: [(1, 113), (2, 204), (3, 205)], micro_method: "AddAbs", ethos: npus(Both, Both),
            litert: kernels(WORD, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: abs,
        },
        // Its integer kernel ignores zero points and scales.
        Op::Unary(Unary::Neg) => Builtin {
            since: [(1, 114); 3], micro_method: "AddNeg", ethos: npus(No, No),
            litert: kernels(WIDE, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Sign) => Builtin {
            since: [(1, 211); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(WORD, No, ANY), micro: kernels(NONE, No, ANY), later: sign,
        },
        Op::Unary(Unary::Square) => Builtin {
            since: [(1, 114); 3], micro_method: "AddSquare", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Sqrt) => Builtin {
            since: [(1, 110), (2, 221), (2, 221)], micro_method: "AddSqrt", ethos: npus(No, No),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Rsqrt) => Builtin {
            since: [(1, 110), (2, 205), (3, 215)], micro_method: "AddRsqrt", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::Unary(Unary::Exp) => Builtin {
            since: [(1, 107), (2, 212), (2, 212)], micro_method: "AddExp", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Log) => Builtin {
            since: [(1, 114), (2, 215), (2, 215)], micro_method: "AddLog", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Sin) => Builtin {
            since: [(1, 114); 3], micro_method: "AddSin", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Cos) => Builtin {
            since: [(1, 114); 3], micro_method: "AddCos", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Floor) => Builtin {
            since: [(1, 114); 3], micro_method: "AddFloor", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Ceil) => Builtin {
            since: [(1, 114); 3], micro_method: "AddCeil", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Round) => Builtin {
            since: [(1, 114); 3], micro_method: "AddRound", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::Unary(Unary::Logistic) => Builtin {
            since: [(1, 114), (2, 114), (3, 203)], micro_method: "AddLogistic", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::Unary(Unary::Tanh) => Builtin {
            since: [(1, 114), (2, 114), (3, 203)], micro_method: "AddTanh", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::Unary(Unary::Elu) => Builtin {
            since: [(1, 114), (1, 204), (1, 204)], micro_method: "AddElu", ethos: npus(Int8, Int8),
            litert: kernels(FLOAT, Int8, ANY), micro: kernels(FLOAT, Int8, ANY), later: nothing,
        },
        Op::Unary(Unary::HardSwish) => Builtin {
            since: [(1, 115); 3], micro_method: "AddHardSwish", ethos: npus(Int8, Int8),
            litert: kernels(FLOAT, Int8, ANY), micro: kernels(FLOAT, Int8, ANY), later: nothing,
        },
        Op::Unary(Unary::LogicalNot) => Builtin {
            since: [(1, 114); 3], micro_method: "AddLogicalNot", ethos: npus(No, No),
            litert: kernels(&[Bool], No, ANY), micro: kernels(&[Bool], No, ANY), later: nothing,
        },
        Op::Unary(Unary::Gelu | Unary::GeluTanh) => Builtin {
            since: [(1, 209), (2, 209), (1, 221)], micro_method: "", ethos: npus(Int8, Int8),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::Unary(Unary::LeakyRelu(_)) => Builtin {
            since: [(1, 114), (1, 203), (2, 203)], micro_method: "AddLeakyRelu", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::Clamp { min: 0.0, max: f32::INFINITY } => Builtin {
            since: [(1, 105), (2, 201), (3, 205)], micro_method: "AddRelu", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::Clamp { min: 0.0, max: 6.0 } => Builtin {
            since: [(1, 105), (2, 114), (3, 205)], micro_method: "AddRelu6", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::Clamp { min: -1.0, max: 1.0 } => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Int8, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },

        Op::Binary { kind: Binary::Add, .. } => Builtin {
            since: [(1, 105), (2, 114), (3, 204)], micro_method: "AddAdd", ethos: npus(Both, Both),
            litert: kernels(WIDE, Both, 8), micro: kernels(WORD, Both, 8), later: add,
        },
        Op::Binary { kind: Binary::Sub, .. } => Builtin {
            since: [(1, 106), (2, 114), (5, 204)], micro_method: "AddSub", ethos: npus(Both, Both),
            litert: kernels(WIDE, Both, 8), micro: kernels(WORD, Both, 8), later: sub,
        },
        Op::Binary { kind: Binary::Mul, .. } => Builtin {
            since: [(1, 105), (2, 114), (4, 203)], micro_method: "AddMul", ethos: npus(Both, Both),
            litert: kernels(WIDE, Both, 8), micro: kernels(WORD, Both, 8), later: mul,
        },
        // In integers, a dividend just below zero can give the lowest level of the output.
        Op::Binary { kind: Binary::Div, .. } => Builtin {
            since: [(1, 106), (1, 220), (1, 220)], micro_method: "AddDiv", ethos: npus(No, Both),
            litert: kernels(WORD, No, 8), micro: kernels(WORD, No, 8), later: div,
        },
        Op::Binary { kind: Binary::Maximum, .. } => Builtin {
            since: [(1, 114), (2, 114), (4, 203)], micro_method: "AddMaximum", ethos: npus(Both, Both),
            litert: kernels(NUMBERS, Both, 8), micro: kernels(&[F32, I32, I64, I16, I8], Both, 8), later: extreme,
        },
        Op::Binary { kind: Binary::Minimum, .. } => Builtin {
            since: [(1, 114), (2, 114), (4, 203)], micro_method: "AddMinimum", ethos: npus(Both, Both),
            litert: kernels(NUMBERS, Both, 8), micro: kernels(&[F32, I32, I64, I16, I8], Both, 8), later: extreme,
        },
        Op::Binary { kind: Binary::Pow, .. } => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(WORD, No, 8), micro: kernels(NONE, No, 8), later: nothing,
        },
        Op::Binary { kind: Binary::SquaredDifference, .. } => Builtin {
            since: [(1, 114), (2, 205), (2, 205)], micro_method: "AddSquaredDifference", ethos: npus(Both, Both),
            litert: kernels(WORD, Int8, 8), micro: kernels(WORD, Both, 8), later: nothing,
        },
        Op::Binary { kind: Binary::FloorDiv, .. } => Builtin {
            since: [(1, 114); 3], micro_method: "AddFloorDiv", ethos: npus(No, No),
            litert: kernels(WORD, No, 8), micro: kernels(FLOAT, No, 8), later: floor_div,
        },
        Op::Binary { kind: Binary::FloorMod, .. } => Builtin {
            since: [(1, 114); 3], micro_method: "AddFloorMod", ethos: npus(No, No),
            litert: kernels(WIDE, No, 8), micro: kernels(FLOAT, No, 8), later: floor_mod,
        },
        Op::Binary { kind: Binary::Atan2, .. } => Builtin {
            since: [(1, 210); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(FLOAT, No, 8), micro: kernels(NONE, No, 8), later: nothing,
        },
        // LiteRT's int16 kernel is wrong for negative inputs.
        Op::Binary { kind: Binary::PRelu, .. } => Builtin {
            since: [(1, 108), (1, 203), (1, 221)], micro_method: "AddPrelu", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Int8, 8), micro: kernels(FLOAT, Int8, 4), later: nothing,
        },
        Op::Binary { kind: Binary::LogicalAnd, .. } => Builtin {
            since: [(1, 114); 3], micro_method: "AddLogicalAnd", ethos: npus(No, No),
            litert: kernels(&[Bool], No, 8), micro: kernels(&[Bool], No, 8), later: nothing,
        },
        Op::Binary { kind: Binary::LogicalOr, .. } => Builtin {
            since: [(1, 114); 3], micro_method: "AddLogicalOr", ethos: npus(No, No),
            litert: kernels(&[Bool], No, 8), micro: kernels(&[Bool], No, 8), later: nothing,
        },
        // The integer kernels of all six comparisons round their operands to steps of 1/256 first.
        Op::Compare(Comparison::Equal) => Builtin {
            since: [(1, 114), (2, 114), (5, 221)], micro_method: "AddEqual", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I64, Bool], No, 8), micro: kernels(&[F32, I32, I64, Bool], No, 8),
            later: nothing,
        },
        Op::Compare(Comparison::NotEqual) => Builtin {
            since: [(1, 114), (2, 114), (4, 221)], micro_method: "AddNotEqual", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I64, Bool], No, 8), micro: kernels(&[F32, I32, I64, Bool], No, 8),
            later: nothing,
        },
        Op::Compare(Comparison::Less) => Builtin {
            since: [(1, 114), (2, 114), (3, 213)], micro_method: "AddLess", ethos: npus(No, No),
            litert: kernels(WIDE, No, 8), micro: kernels(WIDE, No, 8), later: nothing,
        },
        Op::Compare(Comparison::LessEqual) => Builtin {
            since: [(1, 114), (2, 114), (1, 221)], micro_method: "AddLessEqual", ethos: npus(No, No),
            litert: kernels(WIDE, No, 8), micro: kernels(WIDE, No, 8), later: nothing,
        },
        Op::Compare(Comparison::Greater) => Builtin {
            since: [(1, 114), (2, 114), (1, 221)], micro_method: "AddGreater", ethos: npus(No, No),
            litert: kernels(WIDE, No, 8), micro: kernels(WIDE, No, 8), later: nothing,
        },
        Op::Compare(Comparison::GreaterEqual) => Builtin {
            since: [(1, 114), (2, 114), (3, 213)], micro_method: "AddGreaterEqual", ethos: npus(No, No),
            litert: kernels(WIDE, No, 8), micro: kernels(WIDE, No, 8), later: nothing,
        },
        Op::Select => Builtin {
            since: [(1, 202); 3], micro_method: "AddSelectV2", ethos: npus(No, Both),
            litert: kernels(ALL, Both, 8), micro: kernels(&[F32, I16, I8], Both, 8), later: nothing,
        },
        Op::Cast(_) => Builtin {
            since: [(1, 105), (3, 208), (1, 105)], micro_method: "AddCast", ethos: npus(No, No),
            litert: kernels(ALL, No, ANY), micro: kernels(&[F32, I32, I16, I8, Bool], No, ANY), later: cast,
        },

        Op::Softmax { .. } => Builtin {
            since: [(1, 105), (2, 114), (3, 203)], micro_method: "AddSoftmax", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::LogSoftmax => Builtin {
            since: [(1, 114), (2, 114), (2, 114)], micro_method: "AddLogSoftmax", ethos: npus(No, No),
            litert: kernels(FLOAT, Int8, ANY), micro: kernels(FLOAT, Int8, ANY), later: nothing,
        },
        Op::L2Normalize => Builtin {
            since: [(1, 105), (2, 114), (2, 114)], micro_method: "AddL2Normalization", ethos: npus(No, No),
            litert: kernels(FLOAT, Int8, 8), micro: kernels(FLOAT, Int8, 4), later: nothing,
        },
        Op::LocalResponseNorm { .. } => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(FLOAT, No, 4), micro: kernels(NONE, No, 4), later: nothing,
        },
        Op::Reduce { kind: Reduction::Mean, .. } => Builtin {
            since: [(1, 106), (2, 114), (3, 204)], micro_method: "AddMean", ethos: npus(Both, Both),
            litert: kernels(WIDE, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        // Before 2.21, the int16 kernel cannot rescale.
        Op::Reduce { kind: Reduction::Sum, .. } => Builtin {
            since: [(1, 110), (2, 115), (1, 221)], micro_method: "AddSum", ethos: npus(Both, Both),
            litert: kernels(WIDE, Both, ANY), micro: kernels(FLOAT, Both, ANY), later: nothing,
        },
        Op::Reduce { kind: Reduction::Max, .. } => Builtin {
            since: [(1, 111), (2, 114), (3, 205)], micro_method: "AddReduceMax", ethos: npus(Both, Both),
            litert: kernels(NUMBERS, Both, ANY), micro: kernels(&[F32, I8], Int8, ANY), later: nothing,
        },
        Op::Reduce { kind: Reduction::Min, .. } => Builtin {
            since: [(1, 111), (2, 114), (3, 205)], micro_method: "AddReduceMin", ethos: npus(Both, Both),
            litert: kernels(NUMBERS, Both, ANY), micro: kernels(&[F32, I8], Int8, ANY), later: nothing,
        },
        Op::Reduce { kind: Reduction::Product, .. } => Builtin {
            since: [(1, 111), (2, 206), (2, 206)], micro_method: "", ethos: npus(No, No),
            litert: kernels(WIDE, No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::Reduce { kind: Reduction::Any, .. } => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(&[Bool], No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::Reduce { kind: Reduction::All, .. } => Builtin {
            since: [(1, 206); 3], micro_method: "AddReduceAll", ethos: npus(No, No),
            litert: kernels(&[Bool], No, ANY), micro: kernels(&[Bool], No, ANY), later: nothing,
        },
        Op::ArgMax { .. } => Builtin {
            since: [(1, 109), (2, 114), (2, 114)], micro_method: "AddArgMax", ethos: npus(Both, Both),
            litert: kernels(&[F32, I32, I8, U8, Bool], Int8, ANY), micro: kernels(&[F32, I8], Int8, ANY),
            later: position,
        },
        Op::ArgMin { .. } => Builtin {
            since: [(1, 109), (2, 114), (2, 114)], micro_method: "AddArgMin", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I8, U8, Bool], Int8, ANY), micro: kernels(&[F32, I8], Int8, ANY),
            later: position,
        },
        Op::Cumsum { .. } => Builtin {
            since: [(1, 204); 3], micro_method: "AddCumSum", ethos: npus(No, No),
            litert: kernels(WIDE, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        Op::TopK { .. } => Builtin {
            since: [(1, 107), (2, 114), (3, 213)], micro_method: "", ethos: npus(No, No),
            litert: kernels(NUMBERS, Both, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },

        Op::Reshape { .. } => Builtin {
            since: [(1, 105); 3], micro_method: "AddReshape", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, ANY), micro: kernels(ALL, Both, ANY), later: nothing,
        },
        // CMSIS-NN leaves the output of one with five axes unwritten.
        Op::Transpose { .. } => Builtin {
            since: [(1, 106), (2, 114), (5, 204)], micro_method: "AddTranspose", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, 8), micro: kernels(&[F32, I16, I8], Both, 4), later: transpose,
        },
        Op::Slice { step, .. } if step.iter().all(|&step| step == 1) => Builtin {
            since: [(1, 114), (2, 114), (4, 204)], micro_method: "AddSlice", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, 8), micro: kernels(&[F32, I32, I16, I8, Bool], Both, 5), later: slice,
        },
        Op::Slice { .. } => Builtin {
            since: [(1, 106), (2, 114), (1, 204)], micro_method: "AddStridedSlice", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, 8), micro: kernels(&[F32, I32, I16, I8, Bool], Both, 4), later: strided_slice,
        },
        Op::Reverse { .. } => Builtin {
            since: [(1, 114), (3, 205), (1, 114)], micro_method: "AddReverseV2", ethos: npus(No, Both),
            litert: kernels(ALL, Both, 8), micro: kernels(ALL, Both, 6), later: reverse,
        },
        // It has no int8 kernel. `Widths` has no word for int16 alone, so quantized data goes through float.
        Op::ReverseSequence { .. } => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I64, I16, U8], No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::Concat { .. } => Builtin {
            since: [(1, 105), (2, 114), (3, 203)], micro_method: "AddConcatenation", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, ANY), micro: kernels(&[F32, I32, I64, I16, I8, Bool], Both, 6), later: nothing,
        },
        Op::Split { sizes, .. } if sizes.iter().all_equal() => Builtin {
            since: [(1, 105), (2, 114), (4, 203)], micro_method: "AddSplit", ethos: npus(Both, Both),
            litert: kernels(NUMBERS, Both, ANY), micro: kernels(&[F32, I32, I16, I8], Both, ANY), later: split,
        },
        Op::Split { .. } => Builtin {
            since: [(1, 114), (2, 203), (1, 114)], micro_method: "AddSplitV", ethos: npus(Both, Both),
            litert: kernels(NUMBERS, Both, ANY), micro: kernels(&[F32, I32, I16, I8], Both, ANY), later: nothing,
        },
        Op::Pad { mode: PadMode::Constant(0.0), .. } => Builtin {
            since: [(1, 105), (2, 114), (3, 204)], micro_method: "AddPad", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, 5), micro: kernels(&[F32, I32, I16, I8], Both, 5), later: pad,
        },
        Op::Pad { mode: PadMode::Constant(_), .. } => Builtin {
            since: [(1, 109), (2, 114), (3, 204)], micro_method: "AddPadV2", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, 5), micro: kernels(&[F32, I32, I16, I8], Both, 5), later: pad,
        },
        Op::Pad { mode: PadMode::Reflect | PadMode::Symmetric, .. } => Builtin {
            since: [(1, 114), (2, 203), (3, 212)], micro_method: "AddMirrorPad", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, ANY), micro: kernels(&[F32, I8], Int8, ANY), later: nothing,
        },
        Op::Tile { .. } => Builtin {
            since: [(1, 111), (3, 208), (1, 221)], micro_method: "", ethos: npus(Both, Both),
            litert: kernels(ALL, Both, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::BroadcastTo { .. } => Builtin {
            since: [(2, 205), (3, 205), (3, 205)], micro_method: "AddBroadcastTo", ethos: npus(No, No),
            litert: kernels(ALL, Both, 8), micro: kernels(ALL, Both, 5), later: nothing,
        },
        Op::Gather { .. } => Builtin {
            since: [(1, 106), (2, 114), (4, 204)], micro_method: "AddGather", ethos: npus(No, Both),
            litert: kernels(ALL, Both, ANY), micro: kernels(&[F32, I8], Int8, ANY), later: gather,
        },
        Op::GatherNd => Builtin {
            since: [(1, 114), (1, 114), (3, 205)], micro_method: "AddGatherNd", ethos: npus(No, No),
            litert: kernels(ALL, Both, ANY), micro: kernels(&[F32, I8], Int8, ANY), later: gather_nd,
        },
        Op::EmbeddingLookup => Builtin {
            since: [(1, 114); 3], micro_method: "AddEmbeddingLookup", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: embedding,
        },
        Op::ScatterNd { .. } => Builtin {
            since: [(1, 201); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I64, I8, U8, Bool], No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::OneHot { .. } => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I64, I8, U8, Bool], No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::Resize { kind: Resize::Bilinear, .. } => Builtin {
            since: [(1, 107), (2, 114), (4, 205)], micro_method: "AddResizeBilinear", ethos: npus(Both, Both),
            litert: kernels(FLOAT, Both, ANY), micro: kernels(FLOAT, Int8, ANY), later: bilinear,
        },
        Op::Resize { kind: Resize::Nearest, .. } => Builtin {
            since: [(1, 114), (2, 114), (4, 204)], micro_method: "AddResizeNearestNeighbor", ethos: npus(Both, Both),
            litert: kernels(&[F32, I32, I16, I8, U8], Both, ANY), micro: kernels(&[F32, I16, I8], Both, ANY),
            later: nearest,
        },
        Op::DepthToSpace { .. } => Builtin {
            since: [(1, 201), (2, 205), (2, 205)], micro_method: "AddDepthToSpace", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I64, I8, U8], Int8, ANY), micro: kernels(&[F32, I8], Int8, ANY),
            later: nothing,
        },
        Op::SpaceToDepth { .. } => Builtin {
            since: [(1, 105), (2, 114), (2, 114)], micro_method: "AddSpaceToDepth", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I64, I8, U8], Int8, ANY), micro: kernels(&[F32, I8], Int8, ANY),
            later: nothing,
        },
        Op::SpaceToBatch { .. } => Builtin {
            since: [(1, 106), (2, 114), (4, 212)], micro_method: "AddSpaceToBatchNd", ethos: npus(No, No),
            litert: kernels(ALL, Both, 4), micro: kernels(&[F32, I8], Int8, 4), later: blocks,
        },
        Op::BatchToSpace { .. } => Builtin {
            since: [(1, 106), (2, 114), (4, 212)], micro_method: "AddBatchToSpaceNd", ethos: npus(No, No),
            litert: kernels(ALL, Both, 4), micro: kernels(&[F32, I8], Int8, 4), later: blocks,
        },

        Op::UpdateSlice => Builtin {
            since: [(1, 209), (1, 209), (4, 220)], micro_method: "AddDynamicUpdateSlice", ethos: npus(No, No),
            litert: kernels(&[F32, I32, I64, I8, Bool], Both, ANY), micro: kernels(&[F32, I32, I16, I8], Both, 5), later: nothing,
        },
        Op::Rfft => Builtin {
            since: [(1, 205); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::Random { .. } => Builtin {
            since: [(1, 208); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(ALL, No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::Count { .. } => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(&[I32], No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::NonMaxSuppression { .. } => Builtin {
            since: [(1, 201); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(NONE, No, ANY), later: nothing,
        },
        Op::Detect(_) => Builtin {
            since: [(1, 114); 3], micro_method: "AddDetectionPostprocess", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
        // The app brings its kernel.
        Op::Custom(_) => Builtin {
            since: [(1, 105); 3], micro_method: "AddCustom", ethos: npus(No, No),
            litert: kernels(ALL, No, ANY), micro: kernels(ALL, No, ANY), later: nothing,
        },
        Op::Lstm { .. } => Builtin {
            since: [(1, 114), (1, 207), (1, 207)], micro_method: "AddUnidirectionalSequenceLSTM", ethos: npus(No, No),
            litert: kernels(FLOAT, Int8, ANY), micro: kernels(FLOAT, Int8, ANY), later: nothing,
        },
        // These only copy, whatever the type.
        Op::LoopStart | Op::LoopEnd { .. } => Builtin {
            since: [(1, 115); 3], micro_method: "AddWhile", ethos: npus(No, No),
            litert: kernels(ALL, Both, ANY), micro: kernels(ALL, Both, ANY), later: nothing,
        },
        Op::If => Builtin {
            since: [(1, 115); 3], micro_method: "AddIf", ethos: npus(No, No),
            litert: kernels(ALL, Both, ANY), micro: kernels(ALL, Both, ANY), later: nothing,
        },

        Op::Quantize => Builtin {
            since: [(1, 114); 3], micro_method: "AddQuantize", ethos: npus(Both, Both),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: quantize,
        },
        Op::Dequantize => Builtin {
            since: [(1, 114), (2, 114), (3, 115)], micro_method: "AddDequantize", ethos: npus(No, No),
            litert: kernels(&[F16], No, ANY), micro: kernels(NONE, No, ANY), later: dequantize,
        },

        // These are never written. The quantizer turns the first into a scale, and the passes replace the others.
        Op::FakeQuant(_) => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(FLOAT, Int8, ANY), micro: kernels(FLOAT, Int8, ANY), later: nothing,
        },
        Op::BatchNorm { .. } | Op::Clamp { .. }
        | Op::Unary(Unary::Erf | Unary::Erfc | Unary::Softplus | Unary::Log1p | Unary::Expm1)
        | Op::Unary(Unary::Sinh | Unary::Asinh | Unary::Acosh | Unary::Atanh) => Builtin {
            since: [(1, 114); 3], micro_method: "", ethos: npus(No, No),
            litert: kernels(FLOAT, No, ANY), micro: kernels(FLOAT, No, ANY), later: nothing,
        },
    }
}
