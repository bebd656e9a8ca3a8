//! Where weights live, so that a model need not fit in memory twice.
//!
//! Those of the source stay in its mapped files. Those that we derive, as by transposing, are in memory up to a
//! budget, and past it in mapped temporary files. Whoever has read mapped weights [releases](release) them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use memmap2::Mmap;
use rayon::prelude::*;

use crate::{Buffer, Result};

/// How many bytes of derived weights the process keeps in memory.
const BUDGET: usize = 512 << 20;
/// Less than this is not worth a system call, a file or a thread.
const PIECE: usize = 256 << 10;
/// How much is in memory at once on its way to or from a file.
pub const BAND: usize = 16 << 20;

static IN_MEMORY: AtomicUsize = AtomicUsize::new(0);

/// Every live mapping, by its address.
fn mappings() -> MutexGuard<'static, BTreeMap<usize, Arc<Mmap>>> {
    static MAPPINGS: Mutex<BTreeMap<usize, Arc<Mmap>>> = Mutex::new(BTreeMap::new());
    MAPPINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Mapped(Arc<Mmap>);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        mappings().remove(&self.0.as_ptr().addr());
    }
}

/// The content of `file`, which takes memory only where it is read.
pub fn map(file: &File) -> io::Result<Bytes> {
    #[allow(unsafe_code)]
    // SAFETY: the mapping is read-only, and we never write to a file that we have mapped. Like every
    // model runtime, we rely on nobody else changing the file meanwhile.
    let mapping = Arc::new(unsafe { Mmap::map(file) }?);
    mappings().insert(mapping.as_ptr().addr(), mapping.clone());
    Ok(Bytes::from_owner(Mapped(mapping)))
}

/// Gives back the memory that reading `data` took, if it is mapped. It can still be read again.
pub fn release(data: &[u8]) {
    if data.len() < PIECE {
        return;
    }
    let address = data.as_ptr().addr();
    let nearest = mappings().range(..=address).next_back().map(|(start, mapping)| (address - start, mapping.clone()));
    if let Some((offset, mapping)) = nearest.filter(|(offset, mapping)| offset + data.len() <= mapping.len()) {
        drop_pages(&mapping, offset, data.len());
    }
}

#[cfg(unix)]
fn drop_pages(mapping: &Mmap, offset: usize, length: usize) {
    #[allow(unsafe_code)]
    // SAFETY: the range lies within a read-only mapping of a file, from which dropped pages are read again.
    let _ = unsafe { mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, length) };
}

#[cfg(not(unix))]
fn drop_pages(_: &Mmap, _: usize, _: usize) {}

struct Counted(Buffer);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        IN_MEMORY.fetch_sub(self.as_ref().len(), Ordering::Relaxed);
    }
}

/// `length` bytes, aligned for every type. `fill` writes each piece, whose offset is a multiple of `unit`.
pub fn derive(length: usize, unit: usize, fill: impl Fn(usize, &mut [u8]) + Sync) -> Result<Bytes> {
    let fits = length < PIECE || IN_MEMORY.load(Ordering::Relaxed) + length <= BUDGET;
    derive_in(fits, length, unit, fill)
}

fn derive_in(memory: bool, length: usize, unit: usize, fill: impl Fn(usize, &mut [u8]) + Sync) -> Result<Bytes> {
    let piece = PIECE.next_multiple_of(unit.max(1));
    let fill_band = |start: usize, band: &mut [u8]| match band.len() {
        0 => {}
        length if length <= piece => fill(start, band),
        _ => band.par_chunks_mut(piece).enumerate().for_each(|(index, part)| fill(start + index * piece, part)),
    };
    // Without room on the disk, memory is the better way to fail.
    if !memory && let Ok(bytes) = spill(length, BAND.next_multiple_of(piece).min(length), fill_band) {
        return Ok(bytes);
    }
    let mut buffer = Buffer::zeroed(length)?;
    fill_band(0, buffer.bytes_mut());
    IN_MEMORY.fetch_add(length, Ordering::Relaxed);
    Ok(Bytes::from_owner(Counted(buffer)))
}

/// The file has no name, so it goes with the process however that ends.
fn spill(length: usize, band: usize, fill: impl Fn(usize, &mut [u8])) -> io::Result<Bytes> {
    let (mut file, mut buffer) = (tempfile::tempfile()?, Buffer::zeroed(band).map_err(io::Error::other)?);
    for start in (0..length).step_by(band) {
        let band = &mut buffer.bytes_mut()[..band.min(length - start)];
        fill(start, band);
        file.write_all(band)?;
    }
    map(&file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_data_is_the_same_in_memory_and_on_disk_and_survives_release() {
        const UNIT: usize = 1000;
        let wanted: Vec<u8> = (0..=250).collect::<Vec<_>>().repeat((BAND + 3 * PIECE) / 251);
        for memory in [true, false] {
            let copy = |offset: usize, piece: &mut [u8]| {
                assert!(offset.is_multiple_of(UNIT));
                piece.copy_from_slice(&wanted[offset..][..piece.len()]);
            };
            let data = derive_in(memory, wanted.len(), UNIT, copy).unwrap();
            assert_eq!(mappings().contains_key(&data.as_ptr().addr()), !memory);
            release(&data[7..]);
            assert!(data == wanted);
        }
    }
}
