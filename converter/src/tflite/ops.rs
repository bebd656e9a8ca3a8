//! How a file spells each op, in both directions. Some attributes are constant operands, and the rest an options table.

use quantize_graph::{
    Activation, Binary, Comparison, DType, Error, Op, PadMode, Pool, Resize, Result, TensorType, Unary, lstm, shape,
};
use quantize_schemas::tflite::{ActivationFunctionType, BuiltinOptions, MirrorPadMode};

use super::read::operator::{Operator, activation, options, size};
use super::write::form::Operand::{Absent, Input};
use super::write::form::{Form, element, int, integers, pairs, scalar, slice_ends, sliding, table, vector};
use super::{ACTIVATIONS, DTYPES};
use crate::import::compose;

/// It has no default arm: a builtin that lacks its operands or its options may load, and compute nonsense.
#[deny(clippy::wildcard_enum_match_arm)]
pub(super) fn written(op: &Op, inputs: &[&TensorType], output: &TensorType) -> Form {
    let (x, all) = (Input(0), (0..inputs.len()).map(Input).collect());
    let with = |operands, options| Form { operands, options: Some(options) };
    let without = |operands| Form { operands, options: None };
    let fused_activation_function = ACTIVATIONS.write(op.activation().unwrap_or(Activation::None));
    let asymmetric_quantize_inputs = inputs[0].dtype == DType::F32 && inputs.get(1).is_some_and(|ty| ty.is_quantized());
    // The alternative is a stricter kernel for int16 scales that happen to be powers of two.
    let pot_scale_int16 = false;
    match *op {
        Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } | Op::Pool { window, .. } => {
            with(all, sliding(op, window, inputs[0], output))
        }
        Op::TransposeConv { window, .. } => {
            with(vec![vector(&output.shape), Input(1), x, Input(2)], sliding(op, window, inputs[0], output))
        }
        Op::FullyConnected { .. } => {
            let options = table!(FullyConnectedOptions {
                fused_activation_function,
                keep_num_dims: inputs[0].rank() != 2,
                asymmetric_quantize_inputs,
                ..Default::default()
            });
            with(all, options)
        }
        Op::BatchMatMul { transpose_a: adj_x, transpose_b: adj_y } => {
            with(all, table!(BatchMatMulOptions { adj_x, adj_y, asymmetric_quantize_inputs }))
        }

        Op::Unary(Unary::LeakyRelu(alpha)) => with(all, table!(LeakyReluOptions { alpha })),
        Op::Unary(Unary::Gelu) => with(all, table!(GeluOptions { approximate: false })),
        Op::Unary(Unary::GeluTanh) => with(all, table!(GeluOptions { approximate: true })),
        Op::Binary { kind: Binary::Add, .. } => {
            with(all, table!(AddOptions { fused_activation_function, pot_scale_int16 }))
        }
        Op::Binary { kind: Binary::Sub, .. } => {
            with(all, table!(SubOptions { fused_activation_function, pot_scale_int16 }))
        }
        Op::Binary { kind: Binary::Mul, .. } => with(all, table!(MulOptions { fused_activation_function })),
        Op::Binary { kind: Binary::Div, .. } => with(all, table!(DivOptions { fused_activation_function })),
        Op::Unary(_) | Op::Binary { .. } | Op::Compare(_) | Op::Clamp { .. } | Op::Select => without(all),
        Op::Cast(dtype) => {
            let [in_data_type, out_data_type] = [inputs[0].dtype, dtype].map(|dtype| DTYPES.write(dtype));
            with(all, table!(CastOptions { in_data_type, out_data_type }))
        }

        Op::Softmax { beta } => with(all, table!(SoftmaxOptions { beta })),
        Op::LogSoftmax => without(all),
        Op::L2Normalize => with(all, table!(L2NormOptions { fused_activation_function })),
        Op::LocalResponseNorm { radius, bias, alpha, beta } => {
            with(all, table!(LocalResponseNormalizationOptions { radius: int(radius), bias, alpha, beta }))
        }

        Op::Reduce { ref axes, keep_dims, .. } => with(vec![x, vector(axes)], table!(ReducerOptions { keep_dims })),
        Op::ArgMax { axis, dtype } => {
            with(vec![x, scalar(axis)], table!(ArgMaxOptions { output_type: DTYPES.write(dtype) }))
        }
        Op::ArgMin { axis, dtype } => {
            with(vec![x, scalar(axis)], table!(ArgMinOptions { output_type: DTYPES.write(dtype) }))
        }
        Op::Cumsum { axis, exclusive, reverse } => {
            with(vec![x, scalar(axis)], table!(CumsumOptions { exclusive, reverse }))
        }
        Op::TopK { k } => without(vec![x, scalar(k)]),

        // An empty constant has no buffer, so a runtime would take it for a computed shape.
        Op::Reshape { ref shape } if shape.is_empty() => {
            with(all, table!(ReshapeOptions { new_shape: Some(Vec::new()) }))
        }
        Op::Reshape { ref shape } | Op::BroadcastTo { ref shape } => without(vec![x, vector(shape)]),
        Op::Transpose { ref permutation } => without(vec![x, vector(permutation)]),
        Op::Slice { ref begin, ref size, .. } if op.name() == "SLICE" => without(vec![x, vector(begin), vector(size)]),
        Op::Slice { ref begin, ref size, ref step } => {
            let operands = vec![x, vector(begin), slice_ends(begin, size, step), vector(step)];
            with(operands, BuiltinOptions::StridedSliceOptions(Box::default()))
        }
        Op::Reverse { axis } => without(vec![x, vector(&[axis])]),
        Op::ReverseSequence { axis, batch_axis } => {
            with(all, table!(ReverseSequenceOptions { seq_dim: int(axis), batch_dim: int(batch_axis) }))
        }
        Op::Concat { axis } => with(all, table!(ConcatenationOptions { axis: int(axis), fused_activation_function })),
        Op::Split { axis, ref sizes } if op.name() == "SPLIT" => {
            with(vec![scalar(axis), x], table!(SplitOptions { num_splits: int(sizes.len()) }))
        }
        Op::Split { axis, ref sizes } => {
            with(vec![x, vector(sizes), scalar(axis)], table!(SplitVOptions { num_splits: int(sizes.len()) }))
        }
        Op::Pad { ref amounts, mode } => match mode {
            PadMode::Constant(0.0) => without(vec![x, pairs(amounts)]),
            PadMode::Constant(filler) => without(vec![x, pairs(amounts), element(inputs[0], filler)]),
            PadMode::Reflect => {
                with(vec![x, pairs(amounts)], table!(MirrorPadOptions { mode: MirrorPadMode::Reflect }))
            }
            PadMode::Symmetric => {
                with(vec![x, pairs(amounts)], table!(MirrorPadOptions { mode: MirrorPadMode::Symmetric }))
            }
        },
        Op::Tile { ref multiples } => without(vec![x, vector(multiples)]),
        Op::Gather { axis, batch_dims } => {
            with(all, table!(GatherOptions { axis: int(axis), batch_dims: int(batch_dims) }))
        }
        Op::GatherNd | Op::EmbeddingLookup => without(all),
        Op::ScatterNd { ref shape } => without(vec![x, Input(1), integers(inputs[0].dtype, &[shape.len()], shape)]),
        Op::OneHot { depth, axis } => {
            with(vec![x, scalar(depth), Input(1), Input(2)], table!(OneHotOptions { axis: int(axis) }))
        }
        Op::Resize { kind, size, align_corners, half_pixel_centers } => {
            let options = match kind {
                Resize::Bilinear => table!(ResizeBilinearOptions { align_corners, half_pixel_centers }),
                Resize::Nearest => table!(ResizeNearestNeighborOptions { align_corners, half_pixel_centers }),
            };
            with(vec![x, vector(&size)], options)
        }
        Op::DepthToSpace { block } => with(all, table!(DepthToSpaceOptions { block_size: int(block) })),
        Op::SpaceToDepth { block } => with(all, table!(SpaceToDepthOptions { block_size: int(block) })),
        Op::SpaceToBatch { ref block, padding: ref margins } | Op::BatchToSpace { ref block, crops: ref margins } => {
            without(vec![x, vector(block), pairs(margins)])
        }

        Op::UpdateSlice => without(vec![Input(1), Input(2), x]),
        Op::Rfft => without(vec![x, vector(&inputs[0].shape[inputs[0].rank() - 2..])]),
        Op::Random { ref shape, .. } => without(vec![vector(shape)]),
        Op::Count { .. } => without(vec![scalar(0), x, scalar(1)]),
        Op::NonMaxSuppression { count } => without(vec![x, Input(1), scalar(count), Input(2), Input(3)]),
        // The writer adds their own options.
        Op::Detect(_) | Op::Custom(_) => without(all),
        // It has no peepholes, projection or layer norm. The writer fills in its state.
        Op::Lstm { time_major, cell_clip, .. } => {
            let (weights, biases) = ((0..lstm::BIASES.start).map(Input), lstm::BIASES.map(Input));
            let absent = |count| std::iter::repeat_with(|| Absent).take(count);
            let fused_activation_function = ActivationFunctionType::Tanh;
            let options = table!(UnidirectionalSequenceLstmOptions {
                fused_activation_function,
                cell_clip,
                time_major,
                ..Default::default()
            });
            with(weights.chain(absent(3)).chain(biases).chain(absent(8)).collect(), options)
        }
        // Their operands and options follow from their bodies.
        Op::LoopStart | Op::LoopEnd { .. } | Op::If => without(all),

        Op::Quantize | Op::Dequantize | Op::FakeQuant(_) | Op::BatchNorm { .. } => without(all),
    }
}

impl Operator<'_, '_> {
    /// Reads a builtin that is one op of ours, on this many of its first operands.
    pub fn direct(&mut self, name: &str) -> Result<Option<(Op, usize)>> {
        let fused = |kind, stored| activation(stored).map(|activation| (Op::Binary { kind, activation }, 2));
        let unfused = |stored| match activation(stored)? {
            Activation::None => Ok(()),
            _ => Err(Error::unsupported("it has a fused activation")),
        };
        Ok(Some(match name {
            "ADD" => fused(Binary::Add, options!(self, AddOptions).fused_activation_function)?,
            "SUB" => fused(Binary::Sub, options!(self, SubOptions).fused_activation_function)?,
            "MUL" => fused(Binary::Mul, options!(self, MulOptions).fused_activation_function)?,
            "DIV" => fused(Binary::Div, options!(self, DivOptions).fused_activation_function)?,
            "RELU_0_TO_1" => (Op::Clamp { min: 0.0, max: 1.0 }, 1),
            "LEAKY_RELU" => (Op::Unary(Unary::LeakyRelu(options!(self, LeakyReluOptions).alpha)), 1),
            "GELU" => {
                (Op::Unary(if options!(self, GeluOptions).approximate { Unary::GeluTanh } else { Unary::Gelu }), 1)
            }
            "CAST" => (Op::Cast(self.output_dtype()?), 1),
            "MAX_POOL_2D" => (self.pool(Pool::Max)?, 1),
            "AVERAGE_POOL_2D" => (self.pool(Pool::Average)?, 1),
            "SOFTMAX" => (Op::Softmax { beta: options!(self, SoftmaxOptions).beta }, 1),
            "L2_NORMALIZATION" => {
                unfused(options!(self, L2NormOptions).fused_activation_function)?;
                (Op::L2Normalize, 1)
            }
            "LOCAL_RESPONSE_NORMALIZATION" => {
                let it = options!(self, LocalResponseNormalizationOptions);
                let radius = size(it.radius, "radius")?;
                (Op::LocalResponseNorm { radius, bias: it.bias, alpha: it.alpha, beta: it.beta }, 1)
            }
            "ARG_MAX" => (Op::ArgMax { axis: self.axis(1, 0)?, dtype: self.output_dtype()? }, 1),
            "ARG_MIN" => (Op::ArgMin { axis: self.axis(1, 0)?, dtype: self.output_dtype()? }, 1),
            "CUMSUM" => {
                let it = options!(self, CumsumOptions);
                (Op::Cumsum { axis: self.axis(1, 0)?, exclusive: it.exclusive, reverse: it.reverse }, 1)
            }
            "TOPK_V2" => (Op::TopK { k: compose::sizes(&[self.integer(1, "k")?], "k")?[0] }, 1),
            "TRANSPOSE" => {
                let rank = self.rank(0)?;
                let axes = self.integers(1, "permutation")?.into_iter().map(|axis| shape::axis(axis, rank));
                (Op::Transpose { permutation: axes.collect::<Result<_>>()? }, 1)
            }
            "SLICE" => (self.slice()?, 1),
            "REVERSE_SEQUENCE" => {
                let it = options!(self, ReverseSequenceOptions);
                let (axis, batch_axis) = (size(it.seq_dim, "seq_dim")?, size(it.batch_dim, "batch_dim")?);
                (Op::ReverseSequence { axis, batch_axis }, 2)
            }
            "CONCATENATION" => {
                let it = options!(self, ConcatenationOptions);
                unfused(it.fused_activation_function)?;
                (Op::Concat { axis: shape::axis(it.axis.into(), self.rank(0)?)? }, self.stored.inputs.len())
            }
            "SPLIT_V" => (self.uneven_split()?, 1),
            "PAD" | "PADV2" => (Op::Pad { amounts: self.pairs(1, "padding")?, mode: self.pad_value()? }, 1),
            "MIRROR_PAD" => {
                let reflects = options!(self, MirrorPadOptions).mode == MirrorPadMode::Reflect;
                let mode = if reflects { PadMode::Reflect } else { PadMode::Symmetric };
                (Op::Pad { amounts: self.pairs(1, "padding")?, mode }, 1)
            }
            "TILE" => (Op::Tile { multiples: self.sizes(1, "multiples")? }, 1),
            "BROADCAST_TO" => (Op::BroadcastTo { shape: self.sizes(1, "shape")? }, 1),
            "GATHER" => {
                let it = options!(self, GatherOptions);
                let batch_dims = if it.batch_dims < 0 { it.batch_dims + self.rank(1)? as i32 } else { it.batch_dims };
                let axis = shape::axis(it.axis.into(), self.rank(0)?)?;
                (Op::Gather { axis, batch_dims: size(batch_dims, "batch_dims")? }, 2)
            }
            "SCATTER_ND" => (Op::ScatterNd { shape: self.sizes(2, "shape")? }, 2),
            "RESIZE_BILINEAR" => {
                let it = options!(self, ResizeBilinearOptions);
                (self.resize(Resize::Bilinear, it.align_corners, it.half_pixel_centers)?, 1)
            }
            "RESIZE_NEAREST_NEIGHBOR" => {
                let it = options!(self, ResizeNearestNeighborOptions);
                (self.resize(Resize::Nearest, it.align_corners, it.half_pixel_centers)?, 1)
            }
            "DEPTH_TO_SPACE" => {
                (Op::DepthToSpace { block: size(options!(self, DepthToSpaceOptions).block_size, "block")? }, 1)
            }
            "SPACE_TO_DEPTH" => {
                (Op::SpaceToDepth { block: size(options!(self, SpaceToDepthOptions).block_size, "block")? }, 1)
            }
            "SPACE_TO_BATCH_ND" => {
                (Op::SpaceToBatch { block: self.sizes(1, "block")?, padding: self.pairs(2, "padding")? }, 1)
            }
            "BATCH_TO_SPACE_ND" => {
                (Op::BatchToSpace { block: self.sizes(1, "block")?, crops: self.pairs(2, "crops")? }, 1)
            }
            _ => return Ok(without_options().find(|(op, _)| op.name() == name)),
        }))
    }
}

/// The ops that a builtin's name is enough to tell, each with its number of operands.
fn without_options() -> impl Iterator<Item = (Op, usize)> {
    use {Binary::*, Comparison::*, Unary::*};
    let unary = [Abs, Neg, Sign, Square, Sqrt, Rsqrt, Exp, Log, Sin, Cos, Floor, Ceil, Round];
    let unary = unary.into_iter().chain([Logistic, Tanh, Elu, HardSwish, LogicalNot]).map(Op::Unary);
    let clamps = [Activation::Relu, Activation::Relu6, Activation::ReluN1To1].map(Activation::bounds);
    let unary = unary.chain(clamps.map(|(min, max)| Op::Clamp { min, max })).chain([Op::LogSoftmax, Op::Quantize]);
    let binary = [Maximum, Minimum, Pow, SquaredDifference, FloorDiv, FloorMod, Atan2, PRelu, LogicalAnd, LogicalOr];
    let comparisons = [Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual].map(Op::Compare);
    let binary = binary.map(Op::binary).into_iter().chain(comparisons).chain([Op::GatherNd]);
    unary.map(|op| (op, 1)).chain(binary.map(|op| (op, 2))).chain([(Op::Select, 3)])
}
