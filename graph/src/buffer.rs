//! Zeroed memory that is aligned to cache lines, and quick to get in bulk.

use bytes::Bytes;
use memmap2::MmapMut;

use crate::{Error, Result, Tensor, TensorType};

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

pub struct Buffer {
    storage: Storage,
    start: usize,
    length: usize,
}

enum Storage {
    /// A cache line longer than needed: asking the allocator for alignment would forgo lazily zeroed pages.
    Heap(Vec<u8>),
    /// In huge pages where the system has them: faulting small ones in costs more than packing weights does.
    Mapped(MmapMut),
}

impl Default for Buffer {
    fn default() -> Self {
        Self { storage: Storage::Heap(Vec::new()), start: 0, length: 0 }
    }
}

impl Buffer {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let buffer = if bytes < HUGE_PAGE { Self::on_heap(bytes) } else { Self::mapped(bytes) };
        buffer.ok_or_else(|| {
            Error::unsupported(format!("there is not enough memory for a tensor of {bytes} bytes"))
                .help("use smaller input shapes, or fewer threads")
        })
    }

    fn on_heap(length: usize) -> Option<Self> {
        let heap: Vec<u8> = bytemuck::try_zeroed_vec(length + CACHE_LINE).ok()?;
        Some(Self { start: heap.as_ptr().addr().wrapping_neg() % CACHE_LINE, storage: Storage::Heap(heap), length })
    }

    fn mapped(length: usize) -> Option<Self> {
        let map = MmapMut::map_anon(length.checked_add(HUGE_PAGE)?).ok()?;
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        // Only advice, and only for pages that will be full.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, length / HUGE_PAGE * HUGE_PAGE);
        Some(Self { storage: Storage::Mapped(map), start, length })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let storage: &mut [u8] = match &mut self.storage {
            Storage::Heap(heap) => heap,
            Storage::Mapped(map) => map,
        };
        &mut storage[self.start..][..self.length]
    }

    pub fn into_tensor(self, ty: &TensorType) -> Result<Tensor> {
        Tensor::from_bytes(ty.clone(), Bytes::from_owner(self))
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        let storage: &[u8] = match &self.storage {
            Storage::Heap(heap) => heap,
            Storage::Mapped(map) => map,
        };
        &storage[self.start..][..self.length]
    }
}
