//! NumPy's element types, and how their values become those of a model's input.

use bytes::Bytes;
use half::f16;
use quantize_graph::{DType, Error, Result, Tensor, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Element {
    /// `f`, `i`, `u` or `b`; or `U` or `S`, for the text that only labels may be.
    kind: char,
    pub size: usize,
    big_endian: bool,
}

const NAMES: [(&str, char, usize); 12] = [
    ("float16", 'f', 2),
    ("float32", 'f', 4),
    ("float64", 'f', 8),
    ("int8", 'i', 1),
    ("int16", 'i', 2),
    ("int32", 'i', 4),
    ("int64", 'i', 8),
    ("uint8", 'u', 1),
    ("uint16", 'u', 2),
    ("uint32", 'u', 4),
    ("uint64", 'u', 8),
    ("bool", 'b', 1),
];

impl Element {
    /// Reads a name such as `float32`, or a type string such as `<f4`.
    pub fn parse(text: &str) -> Result<Self> {
        let code = text.trim_start_matches(['<', '>', '|', '=']);
        match NAMES.iter().find(|(name, kind, size)| text == *name || code == format!("{kind}{size}")) {
            Some(&(_, kind, size)) => Ok(Self { kind, size, big_endian: text.starts_with('>') && size > 1 }),
            None if code.starts_with('O') || text == "object" => {
                Err(Error::data("it holds pickled Python objects, which are never loaded")
                    .help("save one array of numbers, as in np.save(path, np.stack(samples))"))
            }
            None => Err(Self::not_numbers(text)),
        }
    }

    pub fn not_numbers(kind: &str) -> Error {
        Error::data(format!("its elements are of type {kind}, not real numbers"))
            .help("convert it with .astype(np.float32)")
    }

    /// Also takes NumPy's strings, such as `<U5`.
    pub fn parse_with_text(text: &str) -> Result<Self> {
        let code = text.trim_start_matches(['<', '>', '|', '=']);
        let length = code.get(1..).and_then(|length| length.parse::<u16>().ok()).filter(|&length| length > 0);
        match (code.chars().next(), length.map(usize::from)) {
            (Some('S'), Some(length)) => Ok(Self::bytes(length)),
            (Some('U'), Some(length)) => Ok(Self { kind: 'U', size: 4 * length, big_endian: text.starts_with('>') }),
            _ => Self::parse(text),
        }
    }

    /// A string of up to `length` bytes.
    pub fn bytes(length: usize) -> Self {
        Self { kind: 'S', size: length, big_endian: false }
    }

    pub fn is_text(self) -> bool {
        matches!(self.kind, 'S' | 'U')
    }

    pub fn texts(self, bytes: Bytes) -> Vec<String> {
        let code = if self.big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
        let decode = |text: &[u8]| match self.kind {
            'U' => text.as_chunks().0.iter().filter_map(|&character| char::from_u32(code(character))).collect(),
            _ => String::from_utf8_lossy(text).into_owned(),
        };
        bytes.chunks_exact(self.size).map(|text| decode(text).trim_end_matches('\0').to_owned()).collect()
    }

    pub fn of(dtype: DType) -> Self {
        Self::parse(if dtype == DType::I4 { DType::I8 } else { dtype }.name()).expect("NumPy has every such type")
    }

    pub fn name(self) -> &'static str {
        NAMES.iter().find(|known| (known.1, known.2) == (self.kind, self.size)).map_or("", |known| known.0)
    }

    /// The type string of little-endian elements.
    pub fn code(self) -> String {
        format!("{}{}{}", if self.size == 1 { '|' } else { '<' }, self.kind, self.size)
    }

    /// The same values in little-endian order.
    pub fn little_endian(self, bytes: Bytes) -> (Self, Bytes) {
        if !self.big_endian {
            return (self, bytes);
        }
        let mut bytes = Vec::from(bytes);
        bytes.chunks_exact_mut(self.size).for_each(<[u8]>::reverse);
        (Self { big_endian: false, ..self }, bytes.into())
    }

    /// Little-endian `bytes` as real numbers.
    pub fn reals(self, bytes: &[u8]) -> Vec<f64> {
        fn widen<T: bytemuck::Pod>(bytes: &[u8], real: fn(T) -> f64) -> Vec<f64> {
            bytes.chunks_exact(size_of::<T>()).map(|bytes| real(bytemuck::pod_read_unaligned(bytes))).collect()
        }
        match (self.kind, self.size) {
            ('f', 2) => widen(bytes, f16::to_f64),
            ('f', 4) => widen::<f32>(bytes, f64::from),
            ('f', _) => widen::<f64>(bytes, f64::from),
            ('i', 1) => widen::<i8>(bytes, f64::from),
            ('i', 2) => widen::<i16>(bytes, f64::from),
            ('i', 4) => widen::<i32>(bytes, f64::from),
            ('i', _) => widen(bytes, |value: i64| value as f64),
            (_, 1) => widen::<u8>(bytes, f64::from),
            (_, 2) => widen::<u16>(bytes, f64::from),
            (_, 4) => widen::<u32>(bytes, f64::from),
            _ => widen(bytes, |value: u64| value as f64),
        }
    }

    /// A tensor of type `ty`. Floats are quantized for a quantized type, and integers taken as they are.
    pub fn tensor(self, bytes: Bytes, ty: &TensorType) -> Result<Tensor> {
        let (element, bytes) = self.little_endian(bytes);
        if element == Self::of(ty.dtype) {
            return finite(Tensor::from_bytes(ty.clone(), bytes)?);
        }
        let values = element.reals(&bytes);
        if ty.dtype.is_float() || (ty.is_quantized() && element.kind == 'f') {
            return convert(&finite(Tensor::from_f64(DType::F32, ty.shape.clone(), values))?, ty);
        }
        whole_numbers(&values, ty)
    }
}

/// The real numbers of `tensor` as a tensor of type `ty`, which has as many elements.
pub(crate) fn convert(tensor: &Tensor, ty: &TensorType) -> Result<Tensor> {
    if tensor.ty().with_shape(ty.shape.clone()) == *ty {
        return Ok(tensor.reshaped(ty.shape.clone()));
    }
    let reals = || tensor.to_f32().iter().copied().map(f64::from).collect::<Vec<_>>();
    if ty.is_quantized() {
        Ok(Tensor::quantize(ty.clone(), &tensor.to_f32()))
    } else if ty.dtype.is_float() {
        finite(Tensor::from_f64(ty.dtype, ty.shape.clone(), reals()))
    } else if tensor.dtype().is_float() || tensor.ty().is_quantized() {
        whole_numbers(&reals(), ty)
    } else {
        whole_numbers(&tensor.to_i64().into_iter().map(|value| value as f64).collect::<Vec<_>>(), ty)
    }
}

fn whole_numbers(values: &[f64], ty: &TensorType) -> Result<Tensor> {
    let (least, greatest) = ty.dtype.limits();
    match values.iter().find(|value| value.fract() != 0.0 || !(least as f64..=greatest as f64).contains(value)) {
        Some(value) => Err(Error::data(format!("it holds {value}, which the {} input cannot take", ty.dtype)).help(
            match ty.is_quantized() {
                true => "integers are fed as they are; give floats to have them quantized",
                false => "give whole numbers that fit the input's type",
            },
        )),
        None => Ok(Tensor::from_i64(ty.clone(), values.iter().map(|&value| value as i64))),
    }
}

fn finite(tensor: Tensor) -> Result<Tensor> {
    if tensor.is_finite() {
        return Ok(tensor);
    }
    let what = if tensor.to_f32().iter().any(|value| value.is_nan()) { "NaN" } else { "an infinite value" };
    Err(Error::data(format!("it holds {what}")).help("remove that sample, or fix the preprocessing that made it"))
}
