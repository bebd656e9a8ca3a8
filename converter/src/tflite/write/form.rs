//! The operands and options that one op is written with.

use quantize_graph::{Activation, DType, Op, Tensor, TensorType, Window};
use quantize_schemas::tflite::BuiltinOptions;

use crate::tflite::{ACTIVATIONS, PADDINGS};

pub(in crate::tflite) struct Form {
    /// In the builtin's own order.
    pub operands: Vec<Operand>,
    pub options: Option<BuiltinOptions>,
}

impl Form {
    pub fn attribute(&self, position: usize) -> Option<&Tensor> {
        if let Operand::Attribute(tensor) = self.operands.get(position)? { Some(tensor) } else { None }
    }
}

pub(in crate::tflite) enum Operand {
    /// The node's operand at this position.
    Input(usize),
    Attribute(Tensor),
    /// An optional one that is left out.
    Absent,
}

pub(in crate::tflite) fn integers(dtype: DType, shape: &[usize], values: &[usize]) -> Operand {
    let values = values.iter().map(|&value| i64::try_from(value).unwrap_or(i64::MAX));
    Operand::Attribute(Tensor::from_i64(TensorType::new(dtype, shape), values))
}

pub(in crate::tflite) fn scalar(value: usize) -> Operand {
    integers(DType::I32, &[], &[value])
}

pub(in crate::tflite) fn vector(values: &[usize]) -> Operand {
    integers(DType::I32, &[values.len()], values)
}

pub(in crate::tflite) fn pairs(values: &[[usize; 2]]) -> Operand {
    integers(DType::I32, &[values.len(), 2], values.as_flattened())
}

pub(in crate::tflite) fn int(value: usize) -> i32 {
    i32::try_from(value).unwrap_or(i32::MAX)
}

/// A table and the union member that holds it have the same name.
macro_rules! table {
    ($name:ident $fields:tt) => {
        BuiltinOptions::$name(Box::new(quantize_schemas::tflite::$name $fields))
    };
}

pub(in crate::tflite) use table;

/// The options of an op that slides `window` over an image.
pub(in crate::tflite) fn sliding(op: &Op, window: Window, x: &TensorType, output: &TensorType) -> BuiltinOptions {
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

/// Where a strided slice ends, along each axis.
pub(in crate::tflite) fn slice_ends(begin: &[usize], size: &[usize], step: &[usize]) -> Operand {
    let end = |axis: usize| begin[axis] + size[axis].checked_sub(1).map_or(0, |last| last * step[axis] + 1);
    vector(&(0..begin.len()).map(end).collect::<Vec<_>>())
}

/// A scalar of the type of `like` that stands for `number`.
pub(in crate::tflite) fn element(like: &TensorType, number: f32) -> Operand {
    Operand::Attribute(if like.is_quantized() {
        Tensor::quantize(like.with_shape([]), &[number])
    } else {
        Tensor::from_f64(like.dtype, [], [f64::from(number)])
    })
}
