//! Which unquantized types, and how many axes, each builtin's kernels take.
//!
//! A kernel that accepts narrow integers but takes them to be quantized is listed as not having them.

use super::Target;
use crate::DType::{self, Bool, F16, F32, I8, I16, I32, I64, U8};
use crate::{Op, TensorType};

type Types = &'static [DType];

const NONE: Types = &[];
const FLOAT: Types = &[F32];
const WORD: Types = &[F32, I32];
const WIDE: Types = &[F32, I32, I64];
const NUMBERS: Types = &[F32, I32, I64, I16, I8, U8];
const ALL: Types = &[F32, I32, I64, I16, I8, U8, Bool, F16];

/// In LiteRT, and in TFLite Micro.
fn plain_types(builtin: &str) -> (Types, Types) {
    match builtin {
        "ADD" | "SUB" | "MUL" => (WIDE, WORD),
        "DIV" | "SQUARED_DIFFERENCE" => (WORD, WORD),
        "ABS" | "FLOOR_DIV" => (WORD, FLOAT),
        "NEG" | "FLOOR_MOD" | "CUMSUM" | "MEAN" | "SUM" => (WIDE, FLOAT),
        "POW" | "SIGN" => (WORD, NONE),
        "REDUCE_PROD" => (WIDE, NONE),
        "ATAN2" | "GELU" | "LOCAL_RESPONSE_NORMALIZATION" | "RELU_N1_TO_1" => (FLOAT, NONE),
        "MAXIMUM" | "MINIMUM" => (NUMBERS, &[F32, I32, I64, I16, I8]),
        "REDUCE_MAX" | "REDUCE_MIN" => (NUMBERS, &[F32, I8]),
        "ARG_MAX" | "ARG_MIN" => (&[F32, I32, I8, U8, Bool], &[F32, I8]),
        "TOPK_V2" => (NUMBERS, NONE),

        "EQUAL" | "NOT_EQUAL" => (&[F32, I32, I64, Bool], &[F32, I32, I64, Bool]),
        "LESS" | "LESS_EQUAL" | "GREATER" | "GREATER_EQUAL" => (WIDE, WIDE),
        "LOGICAL_AND" | "LOGICAL_OR" | "LOGICAL_NOT" | "REDUCE_ALL" => (&[Bool], &[Bool]),
        "REDUCE_ANY" => (&[Bool], NONE),
        "SELECT_V2" => (ALL, &[F32, I16, I8]),
        "CAST" => (ALL, &[F32, I32, I16, I8, Bool]),
        "DEQUANTIZE" => (&[F16], NONE),

        "RESHAPE" | "BROADCAST_TO" | "REVERSE_V2" => (ALL, ALL),
        "CONCATENATION" => (ALL, &[F32, I32, I64, I16, I8, Bool]),
        "SLICE" | "STRIDED_SLICE" => (ALL, &[F32, I32, I16, I8, Bool]),
        "SPLIT" | "SPLIT_V" => (NUMBERS, &[F32, I32, I16, I8]),
        "PAD" | "PADV2" => (ALL, &[F32, I32, I16, I8]),
        "TRANSPOSE" => (ALL, &[F32, I16, I8]),
        "GATHER" | "GATHER_ND" | "MIRROR_PAD" | "SPACE_TO_BATCH_ND" | "BATCH_TO_SPACE_ND" => (ALL, &[F32, I8]),
        "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH" => (&[F32, I32, I64, I8, U8], &[F32, I8]),
        "RESIZE_NEAREST_NEIGHBOR" => (&[F32, I32, I16, I8, U8], &[F32, I16, I8]),
        "TILE" => (ALL, NONE),
        "ONE_HOT" | "SCATTER_ND" => (&[F32, I32, I64, I8, U8, Bool], NONE),
        _ => (FLOAT, FLOAT),
    }
}

/// In LiteRT, and in TFLite Micro.
fn most_axes(op: &Op) -> (usize, usize) {
    match op.name() {
        "SPACE_TO_BATCH_ND" | "BATCH_TO_SPACE_ND" | "LOCAL_RESPONSE_NORMALIZATION" => (4, 4),
        "BATCH_MATMUL" | "PAD" | "PADV2" => (5, 5),
        "STRIDED_SLICE" | "L2_NORMALIZATION" | "PRELU" => (8, 4),
        "SLICE" | "TRANSPOSE" | "BROADCAST_TO" => (8, 5),
        "REVERSE_V2" => (8, 6),
        "CONCATENATION" => (TensorType::MAX_RANK, 6),
        _ if matches!(op, Op::Binary { .. } | Op::Compare(_) | Op::Select) => (8, 8),
        _ => (TensorType::MAX_RANK, TensorType::MAX_RANK),
    }
}

impl Target {
    /// TFLite Micro's limit on the operands of a concatenation.
    pub const MICRO_CONCAT_PARTS: usize = 10;

    /// Whether `op` can compute on unquantized data of `dtype`.
    pub fn has_plain_kernel(self, op: &Op, dtype: DType) -> bool {
        let (litert, micro) = plain_types(op.name());
        if self.is_microcontroller() { micro } else { litert }.contains(&dtype)
    }

    pub fn most_axes(self, op: &Op) -> usize {
        let (litert, micro) = most_axes(op);
        if self.is_microcontroller() { micro } else { litert }
    }
}
