//! Parameters, buffers and constants. Each is a strided window on a raw storage, which several may share.

use std::collections::HashMap;

use bytes::Bytes;
use half::{bf16, f16};
use itertools::{Itertools, izip};
use quantize_graph::{DType, Error, Result, Tensor, TensorType, shape, storage};

use super::package::{EXPORT_AGAIN, Package};
use super::schema::{Payload, Payloads, STRIDED_LAYOUT, ScalarType, Size, TensorMeta};

/// A window may repeat its storage, as an expanded tensor does. All of those together may add this many bytes.
const MAX_REPEATED_BYTES: usize = 1 << 28;

pub(super) struct Weights<'s> {
    package: Package<'s>,
    /// By key, with the path of its storage.
    payloads: HashMap<String, (String, Payload)>,
    storages: HashMap<String, Bytes>,
    /// By storage and window, so that tied weights are one tensor.
    tensors: HashMap<(String, Window), Tensor>,
    /// The bytes that were copied out of each storage.
    copied: HashMap<String, usize>,
    repeated_bytes: usize,
}

/// In elements.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Window {
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl<'s> Weights<'s> {
    pub fn new(mut package: Package<'s>) -> Result<Self> {
        let mut payloads = HashMap::new();
        for folder in ["weights", "constants"] {
            let Payloads { config } =
                package.table(&format!("data/{folder}/{}_{folder}_config.json", package.model))?;
            payloads.extend(
                config
                    .into_iter()
                    .map(|(key, payload)| (key, (format!("data/{folder}/{}", payload.path_name), payload))),
            );
        }
        let (storages, tensors, copied) = Default::default();
        Ok(Self { package, payloads, storages, tensors, copied, repeated_bytes: 0 })
    }

    /// Whether another tensor lies in the storage of `key`.
    pub fn shares_storage(&self, key: &str) -> bool {
        self.payloads
            .get(key)
            .is_some_and(|(path, _)| self.payloads.values().filter(|(other, _)| other == path).count() > 1)
    }

    pub fn tensor(&mut self, key: &str) -> Result<Tensor> {
        self.read(key).map_err(|error| error.context(key))
    }

    fn read(&mut self, key: &str) -> Result<Tensor> {
        let (path, payload) =
            self.payloads.get(key).ok_or_else(|| Error::model("the archive lacks this weight").help(EXPORT_AGAIN))?;
        let meta = payload.tensor_meta.as_ref().filter(|meta| !payload.use_pickle && meta.layout == STRIDED_LAYOUT);
        let meta =
            meta.ok_or_else(|| Error::unsupported("it is sparse, or a subclass of Tensor, and so is pickled"))?;
        let (window, stored) = (Window::of(meta)?, meta.dtype);
        let ty = TensorType::new(stored.dtype()?, window.shape.clone());
        ty.check()?;
        if ty.elements() == 0 {
            return Ok(Tensor::zeros(ty));
        }
        let (path, width) = (path.clone(), width_of(stored)?);
        if let Some(known) = self.tensors.get(&(path.clone(), window.clone())).filter(|known| *known.ty() == ty) {
            return Ok(known.clone());
        }
        if !self.storages.contains_key(&path) {
            self.storages.insert(path.clone(), self.package.member(&path)?);
        }
        let whole = self.storages[&path].clone();
        if window.end().and_then(|end| end.checked_mul(width)).is_none_or(|end| end > whole.len()) {
            let error = Error::model(format!("its storage has only {} bytes", whole.len()));
            return Err(error.help("export the model with its weights loaded, and not on the meta device"));
        }
        self.pay_for(&path, ty.elements() * width, whole.len())?;
        let tensor = decoded(stored, ty, window.elements(&whole, width)?)?;
        self.tensors.insert((path, window), tensor.clone());
        Ok(tensor)
    }

    /// A storage may be read twice over, as by a weight and its transpose, before that counts as repeating it.
    fn pay_for(&mut self, path: &str, bytes: usize, storage_bytes: usize) -> Result<()> {
        let copied = self.copied.entry(path.to_owned()).or_default();
        let free = (2 * storage_bytes).saturating_sub(*copied);
        *copied += bytes;
        self.repeated_bytes += bytes.saturating_sub(free);
        if self.repeated_bytes > MAX_REPEATED_BYTES {
            let message = format!("the weights repeat their storages by more than {MAX_REPEATED_BYTES} bytes");
            return Err(Error::unsupported(message).help("expand such tensors in forward, and not in __init__"));
        }
        Ok(())
    }
}

impl Window {
    fn of(meta: &TensorMeta) -> Result<Self> {
        let fixed = |sizes: &[Size]| sizes.iter().map(Size::fixed).collect::<Option<Vec<_>>>();
        match (fixed(&meta.sizes), fixed(&meta.strides), meta.storage_offset.fixed()) {
            (Some(shape), Some(strides), Some(offset)) if shape.len() == strides.len() => {
                Ok(Self { shape, strides, offset })
            }
            _ => Err(Error::model("its sizes or strides are out of range").help(EXPORT_AGAIN)),
        }
    }

    /// One past the last element that it reads, of a window that is not empty.
    fn end(&self) -> Option<usize> {
        let mut reaches = izip!(&self.shape, &self.strides).map(|(size, stride)| (size - 1).checked_mul(*stride));
        reaches.try_fold(self.offset, |end, reach| end.checked_add(reach?))?.checked_add(1)
    }

    /// Its elements of `width` bytes, in row-major order. They are copied only if they lie in another.
    fn elements(&self, whole: &Bytes, width: usize) -> Result<Bytes> {
        let (dense, length) = (shape::strides(&self.shape), self.shape.iter().product::<usize>() * width);
        let long_axes = izip!(&self.shape, &self.strides, &dense).filter(|(size, ..)| **size > 1).collect_vec();
        if long_axes.iter().all(|(_, stride, dense)| stride == dense) {
            return Ok(whole.slice(self.offset * width..self.offset * width + length));
        }
        storage::derive(length, width, |start, piece| {
            for (index, element) in (start / width..).zip(piece.chunks_mut(width)) {
                let steps = long_axes.iter().map(|&(size, stride, dense)| index / dense % size * stride);
                element.copy_from_slice(&whole[(self.offset + steps.sum::<usize>()) * width..][..width]);
            }
        })
    }
}

fn width_of(stored: ScalarType) -> Result<usize> {
    match stored {
        ScalarType::FLOAT16 | ScalarType::BFLOAT16 => Ok(size_of::<f16>()),
        ScalarType::FLOAT64 => Ok(size_of::<f64>()),
        _ => stored.dtype().map(DType::size),
    }
}

fn decoded(stored: ScalarType, ty: TensorType, raw: Bytes) -> Result<Tensor> {
    match stored {
        ScalarType::FLOAT16 => Tensor::converted(ty, &raw, |bytes| f16::from_le_bytes(bytes).to_f32()),
        ScalarType::BFLOAT16 => Tensor::converted(ty, &raw, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        ScalarType::FLOAT64 => Tensor::converted(ty, &raw, |bytes| f64::from_le_bytes(bytes) as f32),
        ScalarType::BOOL => Tensor::converted(ty, &raw, |[byte]| u8::from(byte != 0)),
        _ => Tensor::from_bytes(ty, raw),
    }
}
