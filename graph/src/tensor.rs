//! Immutable tensor data, cheap to clone and able to live in a memory-mapped file.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use half::f16;

use crate::{DType, Error, Granularity, Grid, Quantization, Result, TensorType, storage};

/// A Rust type that holds one element. `u8` also holds [`DType::Bool`], and `i8` [`DType::I4`].
pub trait Element: Pod + Send + Sync + PartialOrd {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })*
    };
}
elements!(f32 => F32, f16 => F16, i64 => I64, i32 => I32, i16 => I16, i8 => I8, u8 => U8);

#[derive(Clone)]
pub struct Tensor {
    ty: TensorType,
    /// Little-endian, row-major, and aligned for the element type.
    data: Bytes,
    grid: Option<Arc<Grid>>,
}

struct Owner<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Owner<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// Panics unless `values` fill `shape`: data from a file goes through [`Tensor::from_bytes`].
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Self {
        Self::typed(TensorType::new(T::DTYPE, shape), values)
    }

    /// Like [`Tensor::new`], for quantized, boolean and 4-bit types.
    pub fn typed<T: Element>(ty: TensorType, values: Vec<T>) -> Self {
        assert!(holds::<T>(ty.dtype) && values.len() == ty.elements(), "{} values for {ty}", values.len());
        Self { ty, data: Bytes::from_owner(Owner(values)), grid: None }
    }

    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new([], vec![value])
    }

    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self::new([values.len()], values)
    }

    pub fn zeros(ty: TensorType) -> Self {
        let words = vec![0; ty.bytes().div_ceil(8)];
        Self::from_words(ty, words)
    }

    /// Takes raw data from the start of `words`, which are aligned for every type.
    pub fn from_words(ty: TensorType, words: Vec<u64>) -> Self {
        Self { data: Bytes::from_owner(Owner(words)).slice(..ty.bytes()), ty, grid: None }
    }

    /// Wraps raw little-endian data, copying it only if it is misaligned.
    pub fn from_bytes(ty: TensorType, data: Bytes) -> Result<Self> {
        ty.check()?;
        if data.len() != ty.bytes() {
            return Err(Error::model(format!("a {ty} tensor needs {} bytes, but has {}", ty.bytes(), data.len())));
        }
        if data.as_ptr().addr().is_multiple_of(ty.dtype.size()) {
            return Ok(Self { ty, data, grid: None });
        }
        Self::derived(ty, &data, 1, |_, from, to| to.copy_from_slice(from))
    }

    /// Converts `raw` elements of `N` bytes each, which need not be aligned.
    pub fn converted<const N: usize, T: Element>(
        ty: TensorType,
        raw: &[u8],
        convert: impl Fn([u8; N]) -> T + Sync,
    ) -> Result<Self> {
        if raw.len() != ty.elements() * N {
            return Err(Error::model(format!("{} bytes do not fill a tensor of shape {:?}", raw.len(), ty.shape)));
        }
        Self::derived(ty, raw, 1, |_, from, to| {
            let pairs = bytemuck::cast_slice_mut(to).iter_mut().zip(from.as_chunks().0);
            pairs.for_each(|(to, from)| *to = convert(*from));
        })
    }

    /// These floats, each multiplied by a factor. The `factors` take turns, for `run` elements each.
    pub fn scaled(&self, factors: &[f32], run: usize) -> Result<Self> {
        let unit = if run == 1 { factors.len() } else { run };
        Self::derived(self.ty.clone(), &self.data, unit, |first, from, to| {
            let from = bytemuck::cast_slice::<u8, f32>(from).chunks(unit);
            let to = bytemuck::cast_slice_mut::<u8, f32>(to).chunks_mut(unit);
            for (index, (to, from)) in (first / unit..).zip(to.zip(from)) {
                let (pairs, factor) = (to.iter_mut().zip(from), factors[index % factors.len()]);
                match run {
                    1 => pairs.zip(factors).for_each(|((to, from), factor)| *to = from * factor),
                    _ => pairs.for_each(|(to, from)| *to = from * factor),
                }
            }
        })
    }

    /// Has an element for each one of `source`. `fill` gets the index of a piece's first element, which is a
    /// multiple of `unit`, and the piece's bytes on both sides.
    fn derived(
        ty: TensorType,
        source: &[u8],
        unit: usize,
        fill: impl Fn(usize, &[u8], &mut [u8]) + Sync,
    ) -> Result<Self> {
        let (from, to) = (source.len() / ty.elements().max(1), ty.dtype.size());
        let data = storage::derive(ty.bytes(), unit * to, |offset, piece| {
            let source = &source[offset / to * from..][..piece.len() / to * from];
            fill(offset / to, source, piece);
        })?;
        storage::release(source);
        Ok(Self { ty, data, grid: None })
    }

    /// Converts `values` to `dtype` as `as` does; nonzero is true.
    pub fn from_f64(dtype: DType, shape: impl Into<Vec<usize>>, values: impl IntoIterator<Item = f64>) -> Self {
        let (ty, values) = (TensorType::new(dtype, shape), values.into_iter());
        match dtype {
            DType::F32 => Self::typed(ty, values.map(|value| value as f32).collect()),
            DType::F16 => Self::typed(ty, values.map(f16::from_f64).collect()),
            DType::Bool => Self::from_i64(ty, values.map(|value| i64::from(value != 0.0))),
            _ => Self::from_i64(ty, values.map(|value| value as i64)),
        }
    }

    /// Stores `values` as raw elements of `ty`, saturating at its limits; nonzero is true.
    pub fn from_i64(ty: TensorType, values: impl IntoIterator<Item = i64>) -> Self {
        let ((least, greatest), values) = (ty.dtype.limits(), values.into_iter());
        let fit = |value: i64| value.clamp(least, greatest);
        match ty.dtype {
            DType::F32 => Self::typed(ty, values.map(|value| value as f32).collect()),
            DType::F16 => Self::typed(ty, values.map(|value| f16::from_f64(value as f64)).collect()),
            DType::I64 => Self::typed(ty, values.collect()),
            DType::I32 => Self::typed(ty, values.map(|value| fit(value) as i32).collect()),
            DType::I16 => Self::typed(ty, values.map(|value| fit(value) as i16).collect()),
            DType::I8 | DType::I4 => Self::typed(ty, values.map(|value| fit(value) as i8).collect()),
            DType::U8 => Self::typed(ty, values.map(|value| fit(value) as u8).collect()),
            DType::Bool => Self::typed(ty, values.map(|value| u8::from(value != 0)).collect()),
        }
    }

    /// Rounds real `values` to the quantized type `ty`, ties away from zero, as QUANTIZE does.
    pub fn quantize(ty: TensorType, values: &[f32]) -> Self {
        let quantization = ty.quantization.clone().expect("a quantized type");
        let shape = ty.shape.clone();
        let level =
            |(value, (scale, zero)): (&f32, (f32, i32))| ((value / scale).round() as i64).saturating_add(zero.into());
        Self::from_i64(ty, values.iter().zip(quantization.by_element(&shape)).map(level))
    }

    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    pub fn elements(&self) -> usize {
        self.ty.elements()
    }

    pub fn bytes(&self) -> &Bytes {
        &self.data
    }

    /// The raw elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Option<&[T]> {
        holds::<T>(self.dtype()).then(|| if self.data.is_empty() { &[] } else { bytemuck::cast_slice(&self.data) })
    }

    /// The real numbers that the elements stand for.
    pub fn to_f32(&self) -> Cow<'_, [f32]> {
        if let Some(values) = self.values::<f32>() {
            return Cow::Borrowed(values);
        }
        if let Some(values) = self.values::<f16>() {
            return values.iter().map(|value| value.to_f32()).collect();
        }
        if let (Some(levels), Some(quantization)) = (self.values::<i8>(), &self.ty.quantization) {
            let mut values = Vec::with_capacity(levels.len());
            let parameters = quantization.scales.iter().zip(&quantization.zero_points).cycle();
            for (run, (scale, &zero)) in levels.chunks(quantization.run_length(self.shape())).zip(parameters) {
                values.extend(run.iter().map(|&level| (f32::from(level) - zero as f32) * scale));
            }
            return values.into();
        }
        let integers = self.to_i64().into_iter();
        match &self.ty.quantization {
            Some(quantization) => integers
                .zip(quantization.by_element(self.shape()))
                .map(|(level, (scale, zero))| level.saturating_sub(zero.into()) as f32 * scale)
                .collect(),
            None => integers.map(|value| value as f32).collect(),
        }
    }

    /// The raw elements as integers; floats are truncated.
    pub fn to_i64(&self) -> Vec<i64> {
        fn widen<T: Element + Into<i64>>(tensor: &Tensor) -> Vec<i64> {
            tensor.values::<T>().unwrap_or_default().iter().map(|&value| value.into()).collect()
        }
        match self.dtype() {
            DType::F32 | DType::F16 => self.to_f32().iter().map(|&value| value as i64).collect(),
            DType::I64 => widen::<i64>(self),
            DType::I32 => widen::<i32>(self),
            DType::I16 => widen::<i16>(self),
            DType::I8 | DType::I4 => widen::<i8>(self),
            DType::U8 | DType::Bool => widen::<u8>(self),
        }
    }

    /// Whether no element is NaN or infinite.
    pub fn is_finite(&self) -> bool {
        // Without an early exit, the loop vectorizes.
        !self.dtype().is_float() || self.to_f32().iter().fold(true, |finite, value| finite & value.is_finite())
    }

    /// The one number that every element equals, if there is one.
    pub fn splat(&self) -> Option<f32> {
        let values = self.to_f32();
        values.first().copied().filter(|first| values.iter().all(|value| value == first))
    }

    /// The same data in another shape with as many elements.
    pub fn reshaped(&self, shape: impl Into<Vec<usize>>) -> Self {
        let ty = self.ty.with_shape(shape);
        assert_eq!(ty.elements(), self.elements(), "{} cannot become {ty}", self.ty);
        let grid = self.grid().and_then(|grid| grid.reshaped(self.shape(), &ty.shape));
        Self { ty, data: self.data.clone(), grid: grid.map(Arc::new) }
    }

    /// A part along the first axis, which shares the data.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let within = |whole: usize| whole / self.shape()[0] * rows.start..whole / self.shape()[0] * rows.end;
        let mut ty = self.ty.clone();
        ty.shape[0] = rows.len();
        if let Some(Quantization {
            scales,
            zero_points,
            granularity: granularity @ (Granularity::Channel(0) | Granularity::Block(_)),
        }) = self.ty.quantization.as_deref()
        {
            let kept = within(scales.len());
            let (scales, zero_points) = (scales[kept.clone()].to_vec(), zero_points[kept].to_vec());
            ty.quantization = Some(Arc::new(Quantization { scales, zero_points, granularity: *granularity }));
        }
        Self { ty, data: self.data.slice(within(self.data.len())), grid: None }
    }

    /// The levels that these float values were trained to lie on.
    pub fn grid(&self) -> Option<&Grid> {
        self.grid.as_deref()
    }

    pub fn with_grid(self, grid: Option<Grid>) -> Self {
        Self { grid: grid.map(Arc::new), ..self }
    }
}

fn holds<T: Element>(dtype: DType) -> bool {
    T::DTYPE == dtype || matches!((T::DTYPE, dtype), (DType::U8, DType::Bool) | (DType::I8, DType::I4))
}

/// Bit for bit, so that equal tensors can share storage.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.grid == other.grid && self.data == other.data
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const SHOWN: usize = 8;
        match self.elements() {
            ..=SHOWN if self.dtype().is_float() => write!(f, "{} {:?}", self.ty, self.to_f32()),
            ..=SHOWN => write!(f, "{} {:?}", self.ty, self.to_i64()),
            _ => write!(f, "{}", self.ty),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misaligned_bytes_are_read_correctly() {
        let file = Tensor::vector(vec![0x0000_0100_i32, 0x0000_0200, 0]).bytes().slice(1..9);
        let tensor = Tensor::from_bytes(TensorType::new(DType::I32, [2]), file).unwrap();
        assert_eq!(tensor.values::<i32>().unwrap(), [1, 2]);
    }

    #[test]
    fn quantizing_rounds_away_from_zero_and_saturates_by_channel() {
        let scales = Quantization::symmetric(vec![1.0, 0.01], Granularity::Channel(1));
        let tensor = Tensor::quantize(TensorType::quantized(DType::I8, [2, 2], scales), &[-2.5, 0.02, 0.5, 9.0]);
        assert_eq!(tensor.to_i64(), [-3, 2, 1, 127]);
        assert_eq!(*tensor.to_f32(), [-3.0, 0.02, 1.0, 1.27]);
    }
}
