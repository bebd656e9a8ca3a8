//! Memory for kernels: aligned to cache lines, and viewed as any element type.

use std::cell::RefCell;

use bytemuck::Pod;
use bytes::Bytes;
pub(crate) use quantize_graph::Buffer;
use quantize_graph::{Result, Tensor, TensorType};

pub(crate) fn copy_to_tensor(ty: &TensorType, data: &[u8]) -> Result<Tensor> {
    Tensor::from_bytes(ty.clone(), Bytes::copy_from_slice(data))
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
    let mut buffer = match SPARE.with_borrow_mut(Vec::pop).filter(|buffer| buffer.as_ref().len() >= bytes) {
        Some(buffer) => buffer,
        None => Buffer::zeroed(bytes)?,
    };
    let result = work(cast_mut(&mut buffer.bytes_mut()[..bytes]));
    SPARE.with_borrow_mut(|spare| spare.push(buffer));
    result
}
