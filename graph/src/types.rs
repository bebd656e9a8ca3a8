//! Element types and tensor types.

use std::fmt;
use std::sync::Arc;

use crate::{Error, Granularity, Quantization, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DType {
    F32,
    F16,
    I64,
    I32,
    I16,
    I8,
    U8,
    /// One `i8` an element in memory; only files pack two to a byte.
    I4,
    /// One byte an element, 0 or 1.
    Bool,
}

impl DType {
    /// Bytes an element in memory.
    pub fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::I16 => 2,
            Self::I8 | Self::U8 | Self::I4 | Self::Bool => 1,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16)
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// The least and greatest value of an integer type. Floats report the limits of `i64`.
    pub fn limits(self) -> (i64, i64) {
        match self {
            Self::I32 => (i32::MIN.into(), i32::MAX.into()),
            Self::I16 => (-32768, 32767),
            Self::I8 => (-128, 127),
            Self::U8 => (0, 255),
            Self::I4 => (-8, 7),
            Self::Bool => (0, 1),
            Self::I64 | Self::F32 | Self::F16 => (i64::MIN, i64::MAX),
        }
    }

    /// NumPy's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F16 => "float16",
            Self::I64 => "int64",
            Self::I32 => "int32",
            Self::I16 => "int16",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I4 => "int4",
            Self::Bool => "bool",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Present exactly when the integers stand for real numbers.
    pub quantization: Option<Arc<Quantization>>,
}

impl TensorType {
    pub const MAX_RANK: usize = 16;
    /// Runtimes count a tensor's elements in an `i32`.
    pub const MAX_ELEMENTS: usize = i32::MAX as usize;

    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into(), quantization: None }
    }

    pub fn f32(shape: impl Into<Vec<usize>>) -> Self {
        Self::new(DType::F32, shape)
    }

    pub fn quantized(dtype: DType, shape: impl Into<Vec<usize>>, quantization: Quantization) -> Self {
        Self { dtype, shape: shape.into(), quantization: Some(Arc::new(quantization)) }
    }

    /// The same kind of element in another shape.
    pub fn with_shape(&self, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype: self.dtype, shape: shape.into(), quantization: self.quantization.clone() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Bytes in memory.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    pub fn is_quantized(&self) -> bool {
        self.quantization.is_some()
    }

    /// The scale and zero point of a per-tensor quantized type.
    pub fn scale_and_zero(&self) -> Option<(f32, i32)> {
        let quantization = self.quantization.as_deref()?;
        (quantization.granularity == Granularity::Tensor).then(|| (quantization.scales[0], quantization.zero_points[0]))
    }

    /// Refuses types that are too large or inconsistent. After it, sizes cannot overflow.
    pub fn check(&self) -> Result<()> {
        if self.rank() > Self::MAX_RANK {
            let limit = Self::MAX_RANK;
            return Err(Error::model(format!("a tensor has {} axes; the limit is {limit}", self.rank())));
        }
        let elements = self.shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        if elements.is_none_or(|count| count > Self::MAX_ELEMENTS) {
            let (shape, limit) = (&self.shape, Self::MAX_ELEMENTS);
            return Err(Error::model(format!("a tensor of shape {shape:?} has more than {limit} elements")));
        }
        match &self.quantization {
            Some(_) if !self.dtype.is_integer() => {
                Err(Error::model(format!("a {} tensor has quantization parameters", self.dtype)))
            }
            Some(quantization) => quantization.check(&self.shape),
            None => Ok(()),
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        self.quantization.as_ref().map_or(Ok(()), |quantization| write!(f, " {quantization}"))
    }
}
