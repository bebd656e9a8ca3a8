//! Operators with weights, and pools.

use quantize_graph::{
    Activation, Build, DType, Error, Op, Padding, Pool, Result, Tensor, TensorType, Unary, ValueId, Window,
};
use quantize_schemas::tflite;

use super::operator::{Operator, activation, options, size};
use super::tensors;
use crate::import::compose;
use crate::tflite::PADDINGS;

fn window(padding: tflite::Padding, stride: [i32; 2], dilation: [i32; 2]) -> Result<Window> {
    let padding = PADDINGS.read(padding).unwrap_or(Padding::Same);
    Ok(Window { stride: pair(stride, "stride")?, dilation: pair(dilation, "dilation")?, padding })
}

fn pair([height, width]: [i32; 2], what: &str) -> Result<[usize; 2]> {
    Ok([size(height, what)?, size(width, what)?])
}

impl Operator<'_, '_> {
    pub fn convolution(&mut self) -> Result<Vec<ValueId>> {
        let it = options!(self, Conv2DOptions);
        let window = window(it.padding, [it.stride_h, it.stride_w], [it.dilation_h_factor, it.dilation_w_factor])?;
        let x = self.input(0)?;
        self.weighted(Op::Conv2d { window, activation: activation(it.fused_activation_function)? }, x, 2)
    }

    pub fn depthwise(&mut self) -> Result<Vec<ValueId>> {
        let it = options!(self, DepthwiseConv2DOptions);
        let window = window(it.padding, [it.stride_h, it.stride_w], [it.dilation_h_factor, it.dilation_w_factor])?;
        let x = self.input(0)?;
        self.weighted(Op::DepthwiseConv2d { window, activation: activation(it.fused_activation_function)? }, x, 2)
    }

    pub fn transposed_convolution(&mut self) -> Result<Vec<ValueId>> {
        let it = options!(self, TransposeConvOptions);
        let window = window(it.padding, [it.stride_h, it.stride_w], [1, 1])?;
        let size = image_size(&self.sizes(0, "output shape")?)?;
        let x = self.input(2)?;
        self.weighted(Op::TransposeConv { window, size, activation: activation(it.fused_activation_function)? }, x, 3)
    }

    /// MediaPipe's custom op, whose options are three integers: padding, and the strides across and down.
    pub fn mediapipe_transposed_convolution(&mut self) -> Result<Vec<ValueId>> {
        let words: Vec<_> =
            self.stored.custom_options.as_chunks().0.iter().map(|word| i32::from_le_bytes(*word)).collect();
        let window = match words[..] {
            [1, across, down] => window(tflite::Padding::Same, [down, across], [1, 1])?,
            [2, across, down] => window(tflite::Padding::Valid, [down, across], [1, 1])?,
            _ => return Err(Error::unsupported("its options are not a padding and two strides")),
        };
        let (x, weights) = (self.input(0)?, self.weights(1)?);
        let (image, kernel) = (image_size(&self.builder.shape_of(x))?, image_size(&self.builder.shape_of(weights))?);
        let stored_input = self.stored.inputs[0].map(|tensor| &self.values.file.tensors[tensor]);
        let stored_shape = stored_input.map(|tensor| tensors::type_of(self.values.file, tensor)).transpose()?;
        // The op has no operand for its size. The file's holds, unless `--input` resized the image.
        let size = if stored_shape.is_some_and(|ty| image_size(&ty.shape) == Ok(image)) {
            image_size(&self.output_type(0)?.shape)?
        } else {
            [0, 1].map(|axis| match window.padding {
                Padding::Same => image[axis] * window.stride[axis],
                Padding::Valid => image[axis].saturating_sub(1) * window.stride[axis] + kernel[axis],
            })
        };
        self.weighted(Op::TransposeConv { window, size, activation: Activation::None }, x, 2)
    }

    pub fn fully_connected(&mut self) -> Result<Vec<ValueId>> {
        let it = options!(self, FullyConnectedOptions);
        if it.weights_format != 0 || it.quant_spec.is_some_and(|spec| !spec.is_empty()) {
            return Err(Error::unsupported("its weights are shuffled, or have a quantization of their own"));
        }
        let (mut x, weights) = (self.input(0)?, self.weights(1)?);
        if !it.keep_num_dims {
            let depth = self.builder.shape_of(weights).pop().unwrap_or(0);
            x = compose::reshape_inferring(self.builder, x, &[-1, depth as i64])?;
        }
        self.weighted(Op::FullyConnected { activation: activation(it.fused_activation_function)? }, x, 2)
    }

    /// Adds `op` with the weights at position 1, and the bias at `bias` or else zeros.
    fn weighted(&mut self, op: Op, x: ValueId, bias: usize) -> Result<Vec<ValueId>> {
        let weights = self.weights(1)?;
        let channels = op.weight_axis().and_then(|axis| self.builder.shape_of(weights).get(axis).copied()).unwrap_or(0);
        let bias = match self.parameter(bias)? {
            Some(bias) if self.builder.type_of(bias).is_quantized() => bias,
            Some(bias) => self.builder.reshape(bias, &[channels])?,
            None => {
                let dtype = match self.builder.dtype_of(x) {
                    DType::F32 => DType::F32,
                    DType::I16 => DType::I64,
                    _ => DType::I32,
                };
                self.builder.literal(Tensor::zeros(TensorType::new(dtype, [channels])))
            }
        };
        self.emit(op, &[x, weights, bias])
    }

    pub fn pool(&self, kind: Pool) -> Result<Op> {
        let it = options!(self, Pool2DOptions);
        let window = window(it.padding, [it.stride_h, it.stride_w], [1, 1])?;
        let size = pair([it.filter_height, it.filter_width], "window")?;
        Ok(Op::Pool { kind, size, window, activation: activation(it.fused_activation_function)? })
    }

    pub fn l2_pool(&mut self) -> Result<ValueId> {
        let (average, x) = (self.pool(Pool::Average)?, self.input(0)?);
        let (min, max) = average.activation().unwrap_or_default().bounds();
        let squares = self.builder.unary(Unary::Square, x)?;
        let mean = self.builder.add(average.with_activation(Activation::None).unwrap_or(average), &[squares])?;
        let root = self.builder.unary(Unary::Sqrt, mean)?;
        self.builder.clamp(root, min, max)
    }
}

fn image_size(shape: &[usize]) -> Result<[usize; 2]> {
    match *shape {
        [_, height, width, _] => Ok([height, width]),
        _ => Err(Error::model(format!("shape {shape:?} is not that of an image"))),
    }
}
