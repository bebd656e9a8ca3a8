//! The types and data of stored tensors.

use std::sync::Arc;

use bytes::Bytes;
use itertools::Itertools;
use quantize_graph::{DType, Error, Granularity, Quantization, Tensor, TensorType};
use quantize_schemas::tflite::{self, QuantizationDetailsRef};

use super::file::{File, Read, StoredTensor, damaged, items, tensor_index};
use super::sparse;
use crate::tflite::DTYPES;

pub(super) fn type_of(file: &File<'_>, stored: &StoredTensor<'_>) -> Read<TensorType> {
    let mut ty = plain_type(stored)?;
    if let Some(parameters) = stored.table.quantization()?.filter(|_| ty.dtype.is_integer()) {
        ty.quantization = quantization(file, parameters, &ty.shape)?.map(Arc::new);
    }
    ty.check()?;
    Ok(ty)
}

/// The shape, with `None` for each size that the model leaves open.
pub(super) fn declared_sizes(stored: &StoredTensor<'_>) -> Read<Vec<Option<usize>>> {
    let shape = plain_type(stored)?.shape;
    let mut is_open = items(stored.table.shape_signature())?.map(|size| size < 0);
    Ok(shape.into_iter().map(|size| (is_open.next() != Some(true)).then_some(size)).collect())
}

/// The tensor's data, unless it is computed.
pub(super) fn constant(file: &File<'_>, stored: &StoredTensor<'_>) -> Read<Option<Tensor>> {
    if stored.table.external_buffer()? != 0 {
        return Err(Error::unsupported(format!("the data of {} is in another file", stored.name)).into());
    }
    let ty = type_of(file, stored)?;
    let data = match stored.table.sparsity()? {
        Some(sparsity) => sparse::densify(sparsity, &ty, &stored.data, file.size)?,
        None if stored.data.is_empty() && ty.elements() > 0 => return Ok(None),
        None if ty.dtype == DType::I4 => unpack_nibbles(&leading(stored, ty.elements().div_ceil(2))?, ty.elements()),
        None if ty.dtype == DType::Bool => {
            leading(stored, ty.bytes())?.iter().map(|&byte| u8::from(byte != 0)).collect()
        }
        None => leading(stored, ty.bytes())?,
    };
    Ok(Some(Tensor::from_bytes(ty, data)?))
}

/// A buffer may be longer than its tensor.
fn leading(stored: &StoredTensor<'_>, size: usize) -> Read<Bytes> {
    if stored.data.len() < size {
        return Err(damaged(format!("tensor {} needs {size} bytes, but has {}", stored.name, stored.data.len())));
    }
    Ok(stored.data.slice(..size))
}

fn unpack_nibbles(packed: &[u8], count: usize) -> Bytes {
    let signed = |high_half: u8| (high_half.cast_signed() >> 4).cast_unsigned();
    packed.iter().flat_map(|&byte| [signed(byte << 4), signed(byte)]).take(count).collect()
}

fn plain_type(stored: &StoredTensor<'_>) -> Read<TensorType> {
    let unsupported = |what: &str| Error::unsupported(format!("tensors of {what} are not supported"));
    let dtype = stored.table.type_().map_err(|_| unsupported("an unknown type"))?;
    let dtype = DTYPES.read(dtype).ok_or_else(|| unsupported(&format!("type {dtype:?}").to_lowercase()))?;
    let size =
        |size: i32| usize::try_from(size).map_err(|_| damaged(format!("tensor {} has a size of {size}", stored.name)));
    let shape: Vec<_> = items(stored.table.shape())?.take(TensorType::MAX_RANK + 1).map(size).try_collect()?;
    let ty = TensorType::new(dtype, shape);
    ty.check()?;
    Ok(ty)
}

fn quantization(
    file: &File<'_>,
    parameters: tflite::QuantizationParametersRef<'_>,
    shape: &[usize],
) -> Read<Option<Quantization>> {
    match parameters.details() {
        Ok(None) => {}
        Ok(Some(QuantizationDetailsRef::BlockwiseQuantization(blocks))) => return blockwise(file, blocks).map(Some),
        _ => return Err(Error::unsupported("custom and multi-axis quantization are not supported").into()),
    }
    // Converters leave a scale of 0 on plain integers, and on channels that are all zeros.
    if items(parameters.scale())?.all(|scale| scale == 0.0) {
        return Ok(None);
    }
    let scales =
        items(parameters.scale())?.map(|scale| if scale == 0.0 { f32::MIN_POSITIVE } else { scale }).collect_vec();
    let narrow = |zero: i64| i32::try_from(zero).map_err(|_| damaged(format!("a zero point is {zero}")));
    let mut zero_points: Vec<_> = items(parameters.zero_point())?.take(scales.len() + 1).map(narrow).try_collect()?;
    if let [shared] = zero_points[..] {
        zero_points.resize(scales.len(), shared);
    }
    let granularity = match (scales.len(), shape.len()) {
        (1, _) => Granularity::Tensor,
        // Old converters gave a depthwise bias the axis of its weights.
        (_, 1) => Granularity::Channel(0),
        _ => Granularity::Channel(usize::try_from(parameters.quantized_dimension()?).unwrap_or(usize::MAX)),
    };
    Ok(Some(Quantization { scales, zero_points, granularity }))
}

fn blockwise(file: &File<'_>, blocks: tflite::BlockwiseQuantizationRef<'_>) -> Read<Quantization> {
    if blocks.zero_points()? >= 0 || items(blocks.block_shape())?.next().is_some() {
        return Err(Error::unsupported("blocks with zero points, or of several axes, are not supported").into());
    }
    let stored = &file.tensors[tensor_index(blocks.scales()?, file.tensors.len())?];
    let ty = plain_type(stored)?;
    let scales = Tensor::from_bytes(ty.clone(), leading(stored, ty.bytes())?)?.to_f32().into_owned();
    Ok(Quantization::symmetric(scales, Granularity::Block(usize::try_from(blocks.block_size()?).unwrap_or(0))))
}
