//! Keeps each image at the input's size, since a conversion goes through its samples many times.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use quantize_graph::Result;

use crate::samples::storage::{Spool, Storage};

/// Some 28,000 images of 224 × 224. Any more are decoded each time.
const MAX_KEPT_BYTES: usize = 4 << 30;

/// In a temporary file, so that memory does not grow with the number of images.
#[derive(Debug, Default)]
pub(super) struct Cache {
    spool: Arc<Spool>,
    kept_bytes: AtomicUsize,
}

/// One image's place in a cache.
#[derive(Debug, Default)]
pub(super) struct Slot(Mutex<Option<Kept>>);

#[derive(Debug)]
struct Kept {
    storage: Storage,
    length: usize,
    /// Most pixels fit a byte each. The others are kept as floats.
    is_bytes: bool,
}

impl Cache {
    pub fn pixels(&self, slot: &Slot, decode: impl FnOnce() -> Result<Vec<f32>>) -> Result<Vec<f32>> {
        let mut slot = slot.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(Kept { storage, length, is_bytes }) = &*slot else {
            let pixels = decode()?;
            *slot = self.keep(&pixels);
            return Ok(pixels);
        };
        let bytes = storage.read(0, *length)?;
        Ok(if *is_bytes {
            bytes.iter().copied().map(f32::from).collect()
        } else {
            bytemuck::pod_collect_to_vec(&bytes)
        })
    }

    pub fn is_full(&self) -> bool {
        self.kept_bytes.load(Ordering::Relaxed) > MAX_KEPT_BYTES
    }

    /// A full disk only costs time.
    fn keep(&self, pixels: &[f32]) -> Option<Kept> {
        let narrow: Vec<u8> = pixels.iter().map(|&pixel| pixel as u8).collect();
        let is_bytes = narrow.iter().map(|&byte| f32::from(byte)).eq(pixels.iter().copied());
        let bytes = if is_bytes { &narrow } else { bytemuck::cast_slice(pixels) };
        if self.kept_bytes.fetch_add(bytes.len(), Ordering::Relaxed) > MAX_KEPT_BYTES {
            return None;
        }
        let (storage, _) = self.spool.append([Ok(bytes)]).ok()?;
        Some(Kept { storage, length: bytes.len(), is_bytes })
    }
}
