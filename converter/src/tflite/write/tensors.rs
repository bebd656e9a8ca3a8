//! The tensor list: types, quantization parameters and packed data.

use std::collections::HashMap;

use bytes::Bytes;
use half::f16;
use planus::{Builder, Offset};
use quantize_graph::{DType, Error, Granularity, Quantization, Result, Tensor, TensorType, storage};
use quantize_schemas::tflite;

use super::buffers::Buffers;
use super::names::Names;
use crate::tflite::DTYPES;

type Parameters = Offset<tflite::QuantizationParameters>;

#[derive(Default)]
pub(super) struct Tensors {
    tables: Vec<Offset<tflite::Tensor>>,
    lists: Lists,
}

/// Each list of scales or of zero points is stored once for all subgraphs. A zero point takes eight bytes, and most are the
/// same zeros.
#[derive(Default)]
struct Lists {
    /// By their bits.
    scales: HashMap<Vec<u32>, Offset<[f32]>>,
    zero_points: HashMap<Vec<i32>, Offset<[i64]>>,
}

/// A tensor's table, but for its name and shape.
struct Stored {
    dtype: tflite::TensorType,
    buffer: u32,
    parameters: Option<Parameters>,
    is_variable: bool,
    shape_signature: Option<Vec<i32>>,
}

impl Stored {
    fn of(dtype: tflite::TensorType) -> Self {
        Self { dtype, buffer: 0, parameters: None, is_variable: false, shape_signature: None }
    }
}

impl Tensors {
    pub fn computed(
        &mut self,
        builder: &mut Builder,
        name: &str,
        ty: &TensorType,
        shape_signature: Option<Vec<i32>>,
    ) -> i32 {
        let stored = Stored { shape_signature, ..self.stored(builder, ty) };
        self.push(builder, name, &ty.shape, stored)
    }

    /// One that keeps its value from call to call.
    pub fn lasting(&mut self, builder: &mut Builder, name: &str, ty: &TensorType) -> i32 {
        let stored = Stored { is_variable: true, ..self.stored(builder, ty) };
        self.push(builder, name, &ty.shape, stored)
    }

    /// Of a type that no graph has.
    pub fn opaque(&mut self, builder: &mut Builder, name: &str, shape: &[usize], dtype: tflite::TensorType) -> i32 {
        self.push(builder, name, shape, Stored::of(dtype))
    }

    fn stored(&mut self, builder: &mut Builder, ty: &TensorType) -> Stored {
        let parameters = ty.quantization.as_ref().map(|quantization| self.parameters(builder, quantization));
        Stored { parameters, ..Stored::of(DTYPES.write(ty.dtype)) }
    }

    pub fn constant(
        &mut self,
        builder: &mut Builder,
        buffers: &mut Buffers,
        names: &mut Names,
        name: &str,
        tensor: &Tensor,
    ) -> Result<i32> {
        let parameters = match tensor.ty().quantization.as_deref() {
            Some(quantization @ Quantization { granularity: Granularity::Block(size), .. }) => {
                let scales = block_scales(quantization, tensor.shape(), *size)?;
                let scales_name = names.of_extra(&format!("{name}/scales"));
                let scales = self.constant(builder, buffers, names, &scales_name, &scales)?;
                let blocks = tflite::BlockwiseQuantization::create(builder, scales, -1, *size as i32, ());
                let details = tflite::QuantizationDetails::create_blockwise_quantization(builder, blocks);
                Some(tflite::QuantizationParameters::create(builder, (), (), details, 0))
            }
            other => other.map(|quantization| self.parameters(builder, quantization)),
        };
        let data = if tensor.dtype() == DType::I4 { pack_nibbles(tensor.bytes()) } else { tensor.bytes().clone() };
        let stored = Stored { buffer: buffers.add(data), parameters, ..Stored::of(DTYPES.write(tensor.dtype())) };
        Ok(self.push(builder, name, tensor.shape(), stored))
    }

    /// Gives the lists that it has stored to the tensors of the `next` subgraph.
    pub fn hand_lists_to(&mut self, next: &mut Self) {
        next.lists = std::mem::take(&mut self.lists);
    }

    pub fn finish(self) -> Vec<Offset<tflite::Tensor>> {
        self.tables
    }

    fn parameters(&mut self, builder: &mut Builder, quantization: &Quantization) -> Parameters {
        let Quantization { scales, zero_points, granularity } = quantization;
        let widened = || builder.create_vector(zero_points.iter().map(|&zero| i64::from(zero)).collect::<Vec<_>>());
        let zero_points = *self.lists.zero_points.entry(zero_points.clone()).or_insert_with(widened);
        let bits = scales.iter().map(|scale| scale.to_bits()).collect();
        let scales = *self.lists.scales.entry(bits).or_insert_with(|| builder.create_vector(scales));
        let axis = if let Granularity::Channel(axis) = granularity { *axis as i32 } else { 0 };
        tflite::QuantizationParameters::create(builder, scales, zero_points, (), axis)
    }

    fn push(&mut self, builder: &mut Builder, name: &str, shape: &[usize], stored: Stored) -> i32 {
        let shape: Vec<i32> = shape.iter().map(|&size| size as i32).collect();
        let Stored { dtype, buffer, parameters, is_variable, shape_signature } = stored;
        self.tables.push(tflite::Tensor::create(
            builder,
            shape,
            dtype,
            buffer,
            name,
            parameters,
            is_variable,
            (),
            shape_signature,
            true,
            0,
        ));
        self.tables.len() as i32 - 1
    }
}

/// Runtimes read the scales of blocks from a float16 tensor, and take the zero points as 0.
fn block_scales(quantization: &Quantization, shape: &[usize], size: usize) -> Result<Tensor> {
    let scales: Vec<f16> = quantization.scales.iter().map(|&scale| f16::from_f32(scale)).collect();
    let fit = scales.iter().all(|scale| scale.is_finite() && scale.to_f32() > 0.0);
    if !fit || quantization.zero_points.iter().any(|&zero| zero != 0) {
        return Err(Error::unsupported("blockwise weights need zero points of 0, and scales that float16 can hold")
            .help("convert without --block-size"));
    }
    let mut shape = shape.to_vec();
    shape.last_mut().into_iter().for_each(|last| *last /= size);
    Ok(Tensor::new(shape, scales))
}

/// Two elements a byte, the first in the low half.
fn pack_nibbles(elements: &[u8]) -> Bytes {
    let pack = |pair: &[u8]| pair[0] & 0x0f | pair.get(1).map_or(0, |high| high << 4);
    let packed: Vec<_> = elements.chunks(2).map(pack).collect();
    storage::release(elements);
    packed.into()
}
