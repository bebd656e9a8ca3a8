//! Memory for kernels: aligned to cache lines, and viewed as any element type.

use std::cell::RefCell;

use bytemuck::Pod;
use bytes::Bytes;
use quantize_graph::{Error, Result, Tensor, TensorType};

const CACHE_LINE: usize = 64;

#[derive(Default)]
pub(crate) struct Buffer {
    /// A cache line longer than needed: asking the allocator for alignment would forgo lazily zeroed pages.
    storage: Vec<u8>,
    start: usize,
    length: usize,
}

impl Buffer {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let storage: Vec<u8> = bytemuck::try_zeroed_vec(bytes.saturating_add(CACHE_LINE)).map_err(|()| {
            Error::unsupported(format!("there is not enough memory for a tensor of {bytes} bytes"))
                .help("use smaller input shapes, or fewer threads")
        })?;
        Ok(Self { start: storage.as_ptr().addr().wrapping_neg() % CACHE_LINE, storage, length: bytes })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.length]
    }

    pub fn into_tensor(self, ty: &TensorType) -> Result<Tensor> {
        Tensor::from_bytes(ty.clone(), Bytes::from_owner(self))
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.storage[self.start..][..self.length]
    }
}

pub(crate) fn copy_to_tensor(ty: &TensorType, data: &[u8]) -> Result<Tensor> {
    let mut buffer = Buffer::zeroed(data.len())?;
    buffer.bytes_mut().copy_from_slice(data);
    buffer.into_tensor(ty)
}

/// An empty slice may have any address, so it is not checked for alignment.
pub(crate) fn cast<T: Pod>(bytes: &[u8]) -> &[T] {
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

pub(crate) fn cast_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

/// Lends `work` this thread's space for `count` elements, whose values are left over from earlier work.
pub(crate) fn with_scratch<T: Pod>(count: usize, work: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
    thread_local! {
        /// A stack, since borrowers nest.
        static SPARE: RefCell<Vec<Buffer>> = const { RefCell::new(Vec::new()) };
    }
    let bytes = count * size_of::<T>();
    let mut buffer = match SPARE.with_borrow_mut(Vec::pop).filter(|buffer| buffer.length >= bytes) {
        Some(buffer) => buffer,
        None => Buffer::zeroed(bytes)?,
    };
    let result = work(cast_mut(&mut buffer.bytes_mut()[..bytes]));
    SPARE.with_borrow_mut(|spare| spare.push(buffer));
    result
}
