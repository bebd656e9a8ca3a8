//! Arrays in memory, as callers pass them, and arrays wherever they are stored.

use std::fmt;
use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use quantize_graph::{Buffer, DType, Error, Result, TensorType, shape};

use super::element::Element;
use super::storage::{Spool, Storage};

/// A row-major array of numbers: samples going in, or outputs coming back.
///
/// Any `ndarray` array or view turns into one, and [`Array::view`] gives one back.
#[derive(Clone, PartialEq)]
pub struct Array {
    element: Element,
    shape: Vec<usize>,
    bytes: Bytes,
}

impl Array {
    /// Wraps raw elements. `dtype` is NumPy's name for them, such as `float32`, which means little-endian,
    /// or its type string, such as `>f8`. Floats, integers and booleans are taken.
    pub fn new(dtype: &str, shape: &[usize], bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self, crate::Error> {
        let fail = |error: Error| crate::Error(error.context("an array"));
        let (element, bytes) = (Element::parse(dtype).map_err(fail)?, Bytes::from_owner(bytes));
        if byte_count(element, shape).map_err(fail)? != bytes.len() {
            let message = format!("{} bytes do not make a {dtype} array of shape {shape:?}", bytes.len());
            return Err(crate::Error(Error::data(message).help("give as many elements as the shape has")));
        }
        let (element, bytes) = element.little_endian(bytes);
        Ok(Self::of_aligned(element, shape.to_vec(), aligned(bytes, element).map_err(crate::Error)?))
    }

    /// Copies `values`, which must fill `shape`.
    pub fn from_f32(shape: &[usize], values: &[f32]) -> Result<Self, crate::Error> {
        Self::new("float32", shape, bytemuck::cast_slice::<f32, u8>(values).to_vec())
    }

    /// NumPy's name for the element type.
    pub fn dtype(&self) -> &str {
        self.element.name()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, little-endian.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The elements, cast to floats.
    pub fn to_f32(&self) -> Vec<f32> {
        self.element.reals(&self.bytes).into_iter().map(|value| value as f32).collect()
    }

    pub(crate) fn of(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>) -> Result<Self> {
        let element = Element::of(dtype);
        Ok(Self::of_aligned(element, shape, aligned(bytes.into(), element)?))
    }

    pub(super) fn of_aligned(element: Element, shape: Vec<usize>, bytes: Bytes) -> Self {
        Self { element, shape, bytes }
    }

    pub(crate) fn write_npy(&self, writer: &mut impl Write) -> io::Result<()> {
        super::npy::write_header(writer, self.element, &self.shape)?;
        writer.write_all(&self.bytes)
    }

    pub(super) fn shared_bytes(&self) -> Bytes {
        self.bytes.clone()
    }

    pub(super) fn stored(&self, storage: Storage) -> StoredArray {
        StoredArray { element: self.element, shape: self.shape.clone(), storage }
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape)
    }
}

/// At an address where they can be viewed as elements. Memory from the allocator nearly always is.
fn aligned(bytes: Bytes, element: Element) -> Result<Bytes> {
    if bytes.as_ptr().addr().is_multiple_of(element.size) {
        return Ok(bytes);
    }
    let mut buffer = Buffer::zeroed(bytes.len())?;
    buffer.bytes_mut().copy_from_slice(&bytes);
    Ok(Bytes::from_owner(buffer))
}

/// The size of an array, once it is known not to overflow.
pub(super) fn byte_count(element: Element, shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(element.size, |bytes, &size| bytes.checked_mul(size.max(1)));
    match bound.filter(|_| shape.len() <= TensorType::MAX_RANK) {
        Some(_) => Ok(element.size * shape.iter().product::<usize>()),
        None => Err(Error::data("its shape is impossibly large").help("save it again")),
    }
}

/// A row-major array whose storage holds all of its bytes.
#[derive(Clone, Debug)]
pub(super) struct StoredArray {
    pub element: Element,
    pub shape: Vec<usize>,
    pub storage: Storage,
}

impl StoredArray {
    pub fn of_texts(texts: &[String]) -> Self {
        let size = texts.iter().map(String::len).max().unwrap_or(0).max(1);
        let bytes: Bytes = texts.iter().flat_map(|text| text.bytes().chain(std::iter::repeat(0)).take(size)).collect();
        Self { element: Element::bytes(size), shape: vec![texts.len()], storage: Storage::Memory(bytes) }
    }

    /// Of `count` elements, from the one at `first`.
    pub fn bytes(&self, first: usize, count: usize) -> Result<Bytes> {
        self.storage.read(first * self.element.size, count * self.element.size)
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Takes the storage to be column-major, and copies it to `spool` in row-major order, some rows at a time.
    /// It must not be in `spool` already, which is locked meanwhile.
    pub fn reordered(self, spool: &Arc<Spool>) -> Result<Self> {
        const BLOCK_BYTES: usize = 32 << 20;
        let Some((&rows, rest)) = self.shape.split_first().filter(|_| self.elements() > 0) else { return Ok(self) };
        let (size, columns) = (self.element.size, self.elements() / rows);
        let strides = shape::strides(rest);
        // Where in a row the element lies that is stored as the given column.
        let place = |column: usize| {
            let step = |(column, place), (size, stride)| (column / size, place + column % size * stride);
            rest.iter().copied().zip(strides.iter().copied()).fold((column, 0), step).1
        };
        let (block_rows, read_columns) = (BLOCK_BYTES.div_ceil(columns * size), BLOCK_BYTES.div_ceil(rows * size));
        let blocks = (0..rows).step_by(block_rows).map(|first_row| {
            let height = block_rows.min(rows - first_row);
            let mut block = vec![0; height * columns * size];
            for first in (0..columns).step_by(read_columns) {
                let stored = self.storage.read(first * rows * size, read_columns.min(columns - first) * rows * size)?;
                for (column, values) in (first..).zip(stored.chunks_exact(rows * size)) {
                    let at = place(column) * size;
                    for (row, value) in
                        block.chunks_exact_mut(columns * size).zip(values[first_row * size..].chunks(size))
                    {
                        row[at..at + size].copy_from_slice(value);
                    }
                }
            }
            Ok(block)
        });
        let (storage, _) = spool.append(blocks)?;
        Ok(Self { storage, ..self })
    }
}
