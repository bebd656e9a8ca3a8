//! TensorFlow's element types, shapes and tensors, in our terms.

use bytes::Bytes;
use half::{bf16, f16};
use quantize_graph::{DType, Error, Result, Tensor, TensorType};
use quantize_schemas::tensorflow::{DataType, TensorProto, TensorShapeProto};

/// A shape whose sizes may be unknown.
pub(super) type Declared = Vec<Option<usize>>;

/// The type that we compute in: every float becomes float32.
pub(super) fn dtype(code: i32) -> Result<DType> {
    Ok(match DataType::try_from(code) {
        Ok(DataType::DtFloat | DataType::DtHalf | DataType::DtBfloat16 | DataType::DtDouble) => DType::F32,
        Ok(DataType::DtInt64) => DType::I64,
        Ok(DataType::DtInt32) => DType::I32,
        Ok(DataType::DtInt16) => DType::I16,
        Ok(DataType::DtInt8) => DType::I8,
        Ok(DataType::DtUint8) => DType::U8,
        Ok(DataType::DtBool) => DType::Bool,
        _ => return Err(Error::unsupported(format!("it uses tensors of type {}", type_name(code)))),
    })
}

pub(super) fn is_other_float(code: i32) -> bool {
    matches!(DataType::try_from(code), Ok(DataType::DtHalf | DataType::DtBfloat16 | DataType::DtDouble))
}

pub(super) fn type_name(code: i32) -> String {
    DataType::try_from(code).map_or("unknown".into(), |known| known.as_str_name()["DT_".len()..].to_lowercase())
}

/// `None` when even the rank is unknown.
pub(super) fn declared(shape: &TensorShapeProto) -> Option<Declared> {
    (!shape.unknown_rank).then(|| shape.dim.iter().map(|dim| usize::try_from(dim.size).ok()).collect())
}

/// The type of a stored tensor, checked so that its size cannot overflow.
pub(super) fn stored_type(code: i32, shape: Option<&TensorShapeProto>) -> Result<TensorType> {
    let sizes = shape.map_or(Some(Vec::new()), |shape| declared(shape)?.into_iter().collect());
    let ty = TensorType::new(dtype(code)?, sizes.ok_or_else(|| Error::model("a stored tensor has a negative size"))?);
    ty.check().map(|()| ty)
}

/// A tensor of type `ty` from the raw elements of TensorFlow's type `code`.
pub(super) fn from_raw(code: i32, ty: TensorType, raw: Bytes) -> Result<Tensor> {
    match DataType::try_from(code) {
        Ok(DataType::DtHalf) => Tensor::converted(ty, &raw, |bytes| f16::from_le_bytes(bytes).to_f32()),
        Ok(DataType::DtBfloat16) => Tensor::converted(ty, &raw, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Ok(DataType::DtDouble) => Tensor::converted(ty, &raw, |bytes| f64::from_le_bytes(bytes) as f32),
        _ => Tensor::from_bytes(ty, raw),
    }
}

/// The values that `proto` lists, as a vector. Its last value stands for all the rest, and none for zeros.
pub(super) fn listed(proto: &TensorProto) -> Result<Tensor> {
    let dtype = dtype(proto.dtype)?;
    let halves = proto.half_val.iter().map(|&bits| bits as u16);
    let integers = |values: Vec<i64>| Tensor::from_i64(TensorType::new(dtype, [values.len()]), values);
    let values = match proto.dtype() {
        DataType::DtFloat => Tensor::vector(proto.float_val.clone()),
        DataType::DtDouble => Tensor::vector(proto.double_val.iter().map(|&value| value as f32).collect()),
        DataType::DtHalf => Tensor::vector(halves.map(|bits| f16::from_bits(bits).to_f32()).collect()),
        DataType::DtBfloat16 => Tensor::vector(halves.map(|bits| bf16::from_bits(bits).to_f32()).collect()),
        DataType::DtInt64 => Tensor::vector(proto.int64_val.clone()),
        DataType::DtBool => integers(proto.bool_val.iter().map(|&value| value.into()).collect()),
        _ => integers(proto.int_val.iter().map(|&value| value.into()).collect()),
    };
    Ok(if values.elements() == 0 { Tensor::zeros(TensorType::new(dtype, [1])) } else { values })
}

/// Repeats the last of the [`listed`] values until they fill `ty`.
pub(super) fn filled(listed: &Tensor, ty: TensorType) -> Result<Tensor> {
    if listed.elements() > ty.elements().max(1) {
        return Err(Error::model(format!("{} values overfill a tensor of shape {:?}", listed.elements(), ty.shape)));
    }
    let given = listed.bytes();
    let mut raw = given[given.len() - ty.dtype.size()..].repeat(ty.elements());
    raw.iter_mut().zip(given).for_each(|(byte, given)| *byte = *given);
    Tensor::from_bytes(ty, raw.into())
}

/// The real and the imaginary parts of a constant of complex64.
pub(super) fn complex_parts(proto: &TensorProto) -> Result<[Tensor; 2]> {
    /// Only a list that is spelled out may be longer.
    const MAX_FILLED: usize = 1 << 22;
    let ty = stored_type(DataType::DtFloat.into(), proto.tensor_shape.as_ref())?;
    let raw = proto.tensor_content.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
    let mut numbers: Vec<_> = raw.chain(proto.scomplex_val.iter().copied()).collect();
    numbers.resize(numbers.len().max(2), 0.0);
    if ty.elements() > MAX_FILLED.max(numbers.len() / 2) {
        return Err(Error::unsupported(format!("it repeats a complex number more than {MAX_FILLED} times")));
    }
    let part =
        |first: usize| filled(&Tensor::vector(numbers[first..].iter().copied().step_by(2).collect()), ty.clone());
    Ok([part(0)?, part(1)?])
}
