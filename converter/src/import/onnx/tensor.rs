//! ONNX's element types and stored tensors.

use bytes::Bytes;
use half::{bf16, f16};
use quantize_graph::{DType, Error, Result, Tensor, TensorType, shape};
use quantize_schemas::onnx::tensor_proto::{DataLocation, DataType};
use quantize_schemas::onnx::{SparseTensorProto, TensorProto};

use super::external::ExternalData;
use crate::import::compose::sizes;

/// A sparse tensor is stored dense, so a tiny file could otherwise ask for gigabytes.
const MAX_SPARSE_ELEMENTS: usize = 1 << 28;

pub(super) fn data_type(code: i64) -> Result<DataType> {
    let known = i32::try_from(code).ok().and_then(|code| DataType::try_from(code).ok());
    known.ok_or_else(|| Error::unsupported(format!("element type {code} is unknown")))
}

/// The type that computes `stored`. Floats of every width become float32.
pub(super) fn run_time_type(stored: DataType) -> Result<DType> {
    Ok(match stored {
        DataType::Float | DataType::Double | DataType::Float16 | DataType::Bfloat16 => DType::F32,
        DataType::Int64 => DType::I64,
        DataType::Int32 => DType::I32,
        DataType::Int16 => DType::I16,
        DataType::Int8 => DType::I8,
        DataType::Uint8 => DType::U8,
        DataType::Bool => DType::Bool,
        other => return Err(Error::unsupported(format!("{} tensors are not supported", type_name(other)))),
    })
}

/// Like [`run_time_type`], but widens the integer types that only constants and quantization use.
pub(super) fn holding_type(stored: DataType) -> Result<DType> {
    match stored {
        DataType::Uint2 | DataType::Uint4 => Ok(DType::U8),
        DataType::Int2 | DataType::Int4 => Ok(DType::I8),
        DataType::Uint16 => Ok(DType::I32),
        DataType::Uint32 | DataType::Uint64 => Ok(DType::I64),
        other => run_time_type(other),
    }
}

pub(super) fn is_other_float(stored: DataType) -> bool {
    matches!(stored, DataType::Double | DataType::Float16 | DataType::Bfloat16)
}

pub(super) fn type_name(stored: DataType) -> String {
    stored.as_str_name().to_lowercase()
}

pub(super) fn read(proto: &TensorProto, external: &mut ExternalData<'_>) -> Result<Tensor> {
    let mut read = || {
        let stored = data_type(proto.data_type().into())?;
        let ty = TensorType::new(holding_type(stored)?, sizes(&proto.dims, "shape")?);
        ty.check()?;
        let size = (ty.elements() * bits(stored, ty.dtype)).div_ceil(8);
        let data = match &proto.raw_data {
            _ if proto.data_location() == DataLocation::External => external.read(proto, size)?,
            Some(raw) if !raw.is_empty() => raw.clone(),
            _ => listed_bytes(proto, stored, ty.dtype),
        };
        if data.len() != size {
            return Err(Error::model(format!(
                "its shape {:?} needs {size} bytes, but it has {}",
                ty.shape,
                data.len()
            )));
        }
        decode(stored, ty, data)
    };
    read().map_err(|error| error.context(format!("tensor {}", proto.name()).trim_end().to_owned()))
}

fn bits(stored: DataType, held: DType) -> usize {
    match stored {
        DataType::Double => 64,
        DataType::Uint32 => 32,
        DataType::Float16 | DataType::Bfloat16 | DataType::Uint16 => 16,
        DataType::Int4 | DataType::Uint4 => 4,
        DataType::Int2 | DataType::Uint2 => 2,
        _ => 8 * held.size(),
    }
}

/// The typed list of values, as the bytes that `raw_data` would hold.
fn listed_bytes(proto: &TensorProto, stored: DataType, held: DType) -> Bytes {
    let width = bits(stored, held).div_ceil(8);
    match stored {
        DataType::Float => Bytes::copy_from_slice(bytemuck::cast_slice(&proto.float_data)),
        DataType::Double => Bytes::copy_from_slice(bytemuck::cast_slice(&proto.double_data)),
        DataType::Int64 => Bytes::copy_from_slice(bytemuck::cast_slice(&proto.int64_data)),
        DataType::Uint32 | DataType::Uint64 => {
            proto.uint64_data.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect()
        }
        _ => proto.int32_data.iter().flat_map(|value| value.to_le_bytes().into_iter().take(width)).collect(),
    }
}

fn decode(stored: DataType, ty: TensorType, data: Bytes) -> Result<Tensor> {
    Ok(match stored {
        DataType::Double => Tensor::converted(ty, &data, |bytes| f64::from_le_bytes(bytes) as f32)?,
        DataType::Float16 => Tensor::converted(ty, &data, |bytes| f16::from_le_bytes(bytes).to_f32())?,
        DataType::Bfloat16 => Tensor::converted(ty, &data, |bytes| bf16::from_le_bytes(bytes).to_f32())?,
        DataType::Uint16 => Tensor::converted(ty, &data, |bytes| i32::from(u16::from_le_bytes(bytes)))?,
        DataType::Uint32 => Tensor::converted(ty, &data, |bytes| i64::from(u32::from_le_bytes(bytes)))?,
        DataType::Uint64 if data.as_chunks().0.iter().any(|&bytes| i64::from_le_bytes(bytes) < 0) => {
            return Err(Error::unsupported("its values do not fit int64"));
        }
        DataType::Bool => Tensor::converted(ty, &data, |[byte]| u8::from(byte != 0))?,
        DataType::Int4 | DataType::Uint4 | DataType::Int2 | DataType::Uint2 => {
            let (width, signed) = (bits(stored, ty.dtype), ty.dtype == DType::I8);
            let element = |index: usize| {
                let top = data[index * width / 8] << (8 - width - index * width % 8);
                if signed { i64::from(top.cast_signed() >> (8 - width)) } else { i64::from(top >> (8 - width)) }
            };
            Tensor::from_i64(ty.clone(), (0..ty.elements()).map(element))
        }
        _ => Tensor::from_bytes(ty, data)?,
    })
}

pub(super) fn read_sparse(proto: &SparseTensorProto, external: &mut ExternalData<'_>) -> Result<Tensor> {
    let damaged = || Error::model("a sparse tensor's indices do not fit its values and its shape");
    let values = read(proto.values.as_ref().ok_or_else(damaged)?, external)?;
    let indices = read(proto.indices.as_ref().ok_or_else(damaged)?, external)?;
    let ty = TensorType::new(values.dtype(), sizes(&proto.dims, "shape")?);
    ty.check()?;
    if ty.elements() > MAX_SPARSE_ELEMENTS {
        let message = format!("a sparse tensor has {} elements; the limit is {MAX_SPARSE_ELEMENTS}", ty.elements());
        return Err(Error::unsupported(message).help("store it as a dense tensor"));
    }
    let strides = if indices.shape().len() == 1 { vec![1] } else { shape::strides(&ty.shape) };
    if strides.is_empty() || indices.elements() != values.elements() * strides.len() {
        return Err(damaged());
    }
    let (mut dense, width) = (vec![0u8; ty.bytes()], ty.dtype.size());
    for (index, value) in indices.to_i64().chunks(strides.len()).zip(values.bytes().chunks(width)) {
        let steps = index.iter().zip(&strides).map(|(&index, stride)| (index as usize).saturating_mul(*stride));
        let slot = dense.chunks_mut(width).nth(steps.fold(0, usize::saturating_add)).ok_or_else(damaged)?;
        slot.copy_from_slice(value);
    }
    Tensor::from_bytes(ty, dense.into())
}
