//! How a file spells an op's attributes: some as constant operands, the rest as an options table.
//!
//! Neither match has a default arm: a builtin that lacks its operands or its options may load, and compute nonsense.

use quantize_graph::{Activation, Binary, DType, Op, PadMode, Resize, Tensor, TensorType, Unary, Window};
use quantize_schemas::tflite::{self, BuiltinOptions};

use crate::flatbuffer::{ACTIVATIONS, DTYPES, PADDINGS};

pub(super) enum Operand {
    /// The node's operand at this position.
    Input(usize),
    Attribute(Tensor),
}

/// The builtin's operands, in its own order.
#[deny(clippy::wildcard_enum_match_arm)]
pub(super) fn operands(op: &Op, inputs: &[&TensorType], output: &TensorType) -> Vec<Operand> {
    use Operand::Input;
    let x = Input(0);
    match op {
        Op::TransposeConv { .. } => vec![vector(&output.shape), Input(1), x, Input(2)],
        Op::Reduce { axes, .. } => vec![x, vector(axes)],
        Op::ArgMax { axis, .. } | Op::ArgMin { axis, .. } | Op::Cumsum { axis, .. } => vec![x, scalar(*axis)],
        Op::TopK { k } => vec![x, scalar(*k)],
        // An empty constant has no buffer, so a runtime would take it for a computed shape.
        Op::Reshape { shape } if shape.is_empty() => vec![x],
        Op::Reshape { shape } | Op::BroadcastTo { shape } => vec![x, vector(shape)],
        Op::Transpose { permutation } => vec![x, vector(permutation)],
        Op::Slice { begin, size, .. } if op.name() == "SLICE" => vec![x, vector(begin), vector(size)],
        Op::Slice { begin, size, step } => {
            let end = |axis: usize| begin[axis] + size[axis].checked_sub(1).map_or(0, |last| last * step[axis] + 1);
            vec![x, vector(begin), vector(&(0..begin.len()).map(end).collect::<Vec<_>>()), vector(step)]
        }
        Op::Reverse { axis } => vec![x, vector(&[*axis])],
        Op::Split { axis, .. } if op.name() == "SPLIT" => vec![scalar(*axis), x],
        Op::Split { axis, sizes } => vec![x, vector(sizes), scalar(*axis)],
        Op::Pad { amounts, mode: PadMode::Constant(value) } if op.name() == "PADV2" => {
            let value = match inputs[0].is_quantized() {
                true => Tensor::quantize(inputs[0].with_shape([]), &[*value]),
                false => Tensor::from_f64(inputs[0].dtype, [], [f64::from(*value)]),
            };
            vec![x, pairs(amounts), Operand::Attribute(value)]
        }
        Op::Pad { amounts, .. } => vec![x, pairs(amounts)],
        Op::Tile { multiples } => vec![x, vector(multiples)],
        Op::ScatterNd { shape } => vec![x, Input(1), integers(inputs[0].dtype, &[shape.len()], shape)],
        Op::OneHot { depth, .. } => vec![x, scalar(*depth), Input(1), Input(2)],
        Op::Resize { size, .. } => vec![x, vector(size)],
        Op::SpaceToBatch { block, padding: margins } | Op::BatchToSpace { block, crops: margins } => {
            vec![x, vector(block), pairs(margins)]
        }
        Op::Conv2d { .. }
        | Op::DepthwiseConv2d { .. }
        | Op::FullyConnected { .. }
        | Op::BatchMatMul { .. }
        | Op::Pool { .. }
        | Op::BatchNorm { .. }
        | Op::Unary(_)
        | Op::Binary { .. }
        | Op::Compare(_)
        | Op::Clamp { .. }
        | Op::Select
        | Op::Cast(_)
        | Op::Softmax { .. }
        | Op::LogSoftmax
        | Op::L2Normalize
        | Op::LocalResponseNorm { .. }
        | Op::Concat { .. }
        | Op::Gather { .. }
        | Op::GatherNd
        | Op::EmbeddingLookup
        | Op::DepthToSpace { .. }
        | Op::SpaceToDepth { .. }
        | Op::Quantize
        | Op::Dequantize
        | Op::FakeQuant(_) => (0..inputs.len()).map(Input).collect(),
    }
}

fn integers(dtype: DType, shape: &[usize], values: &[usize]) -> Operand {
    let values = values.iter().map(|&value| i64::try_from(value).unwrap_or(i64::MAX));
    Operand::Attribute(Tensor::from_i64(TensorType::new(dtype, shape), values))
}

fn scalar(value: usize) -> Operand {
    integers(DType::I32, &[], &[value])
}

fn vector(values: &[usize]) -> Operand {
    integers(DType::I32, &[values.len()], values)
}

fn pairs(values: &[[usize; 2]]) -> Operand {
    integers(DType::I32, &[values.len(), 2], values.as_flattened())
}

fn int(value: usize) -> i32 {
    i32::try_from(value).unwrap_or(i32::MAX)
}

/// A table and the union member that holds it have the same name.
macro_rules! table {
    ($name:ident $fields:tt) => {
        BuiltinOptions::$name(Box::new(tflite::$name $fields))
    };
}

/// The builtin's options, if it has any.
#[deny(clippy::wildcard_enum_match_arm)]
pub(super) fn options(op: &Op, inputs: &[&TensorType], output: &TensorType) -> Option<BuiltinOptions> {
    let fused_activation_function = ACTIVATIONS.write(op.activation().unwrap_or(Activation::None));
    let is_hybrid = || inputs[0].dtype == DType::F32 && inputs[1].is_quantized();
    // The alternative is a stricter kernel for int16 scales that happen to be powers of two.
    let pot_scale_int16 = false;
    Some(match *op {
        Op::Conv2d { window, .. }
        | Op::DepthwiseConv2d { window, .. }
        | Op::TransposeConv { window, .. }
        | Op::Pool { window, .. } => sliding(op, window, inputs[0], output),
        Op::FullyConnected { .. } => table!(FullyConnectedOptions {
            fused_activation_function,
            keep_num_dims: inputs[0].rank() != 2,
            asymmetric_quantize_inputs: is_hybrid(),
            ..Default::default()
        }),
        Op::BatchMatMul { transpose_a: adj_x, transpose_b: adj_y } => {
            table!(BatchMatMulOptions { adj_x, adj_y, asymmetric_quantize_inputs: is_hybrid() })
        }
        Op::Unary(Unary::LeakyRelu(alpha)) => table!(LeakyReluOptions { alpha }),
        Op::Unary(kind @ (Unary::Gelu | Unary::GeluTanh)) => {
            table!(GeluOptions { approximate: kind == Unary::GeluTanh })
        }
        Op::Binary { kind: Binary::Add, .. } => table!(AddOptions { fused_activation_function, pot_scale_int16 }),
        Op::Binary { kind: Binary::Sub, .. } => table!(SubOptions { fused_activation_function, pot_scale_int16 }),
        Op::Binary { kind: Binary::Mul, .. } => table!(MulOptions { fused_activation_function }),
        Op::Binary { kind: Binary::Div, .. } => table!(DivOptions { fused_activation_function }),
        Op::Cast(dtype) => {
            table!(CastOptions { in_data_type: DTYPES.write(inputs[0].dtype), out_data_type: DTYPES.write(dtype) })
        }
        Op::Softmax { beta } => table!(SoftmaxOptions { beta }),
        Op::L2Normalize => table!(L2NormOptions { fused_activation_function }),
        Op::LocalResponseNorm { radius, bias, alpha, beta } => {
            table!(LocalResponseNormalizationOptions { radius: int(radius), bias, alpha, beta })
        }
        Op::Reduce { keep_dims, .. } => table!(ReducerOptions { keep_dims }),
        Op::ArgMax { dtype, .. } => table!(ArgMaxOptions { output_type: DTYPES.write(dtype) }),
        Op::ArgMin { dtype, .. } => table!(ArgMinOptions { output_type: DTYPES.write(dtype) }),
        Op::Cumsum { exclusive, reverse, .. } => table!(CumsumOptions { exclusive, reverse }),
        Op::Reshape { ref shape } if shape.is_empty() => table!(ReshapeOptions { new_shape: Some(Vec::new()) }),
        Op::Slice { .. } if op.name() == "STRIDED_SLICE" => BuiltinOptions::StridedSliceOptions(Box::default()),
        Op::Concat { axis } => table!(ConcatenationOptions { axis: int(axis), fused_activation_function }),
        Op::Split { ref sizes, .. } if op.name() == "SPLIT" => table!(SplitOptions { num_splits: int(sizes.len()) }),
        Op::Split { ref sizes, .. } => table!(SplitVOptions { num_splits: int(sizes.len()) }),
        Op::Pad { mode: PadMode::Reflect, .. } => table!(MirrorPadOptions { mode: tflite::MirrorPadMode::Reflect }),
        Op::Pad { mode: PadMode::Symmetric, .. } => table!(MirrorPadOptions { mode: tflite::MirrorPadMode::Symmetric }),
        Op::Gather { axis, batch_dims } => table!(GatherOptions { axis: int(axis), batch_dims: int(batch_dims) }),
        Op::OneHot { axis, .. } => table!(OneHotOptions { axis: int(axis) }),
        Op::Resize { kind: Resize::Bilinear, align_corners, half_pixel_centers, .. } => {
            table!(ResizeBilinearOptions { align_corners, half_pixel_centers })
        }
        Op::Resize { kind: Resize::Nearest, align_corners, half_pixel_centers, .. } => {
            table!(ResizeNearestNeighborOptions { align_corners, half_pixel_centers })
        }
        Op::DepthToSpace { block } => table!(DepthToSpaceOptions { block_size: int(block) }),
        Op::SpaceToDepth { block } => table!(SpaceToDepthOptions { block_size: int(block) }),
        Op::BatchNorm { .. }
        | Op::Unary(_)
        | Op::Binary { .. }
        | Op::Compare(_)
        | Op::Clamp { .. }
        | Op::Select
        | Op::LogSoftmax
        | Op::TopK { .. }
        | Op::Reshape { .. }
        | Op::Transpose { .. }
        | Op::Slice { .. }
        | Op::Reverse { .. }
        | Op::Pad { .. }
        | Op::Tile { .. }
        | Op::BroadcastTo { .. }
        | Op::GatherNd
        | Op::EmbeddingLookup
        | Op::ScatterNd { .. }
        | Op::SpaceToBatch { .. }
        | Op::BatchToSpace { .. }
        | Op::Quantize
        | Op::Dequantize
        | Op::FakeQuant(_) => return None,
    })
}

/// The options of an op that slides `window` over an image.
fn sliding(op: &Op, window: Window, x: &TensorType, output: &TensorType) -> BuiltinOptions {
    let fused_activation_function = ACTIVATIONS.write(op.activation().unwrap_or(Activation::None));
    let padding = PADDINGS.write(window.padding);
    let ([stride_h, stride_w], [dilation_h_factor, dilation_w_factor]) =
        (window.stride.map(int), window.dilation.map(int));
    match op {
        Op::Pool { size, .. } => {
            let [filter_height, filter_width] = size.map(int);
            table!(Pool2DOptions {
                padding,
                stride_w,
                stride_h,
                filter_width,
                filter_height,
                fused_activation_function
            })
        }
        Op::TransposeConv { .. } => {
            table!(TransposeConvOptions { padding, stride_w, stride_h, fused_activation_function })
        }
        Op::DepthwiseConv2d { .. } => table!(DepthwiseConv2DOptions {
            padding,
            stride_w,
            stride_h,
            depth_multiplier: int(output.shape[3] / x.shape[3]),
            fused_activation_function,
            dilation_w_factor,
            dilation_h_factor,
        }),
        _ => table!(Conv2DOptions {
            padding,
            stride_w,
            stride_h,
            fused_activation_function,
            dilation_w_factor,
            dilation_h_factor
        }),
    }
}
