//! NumPy's `.npy` files, alone or in an `.npz` archive.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use npyz::{DType, NpyHeader, Order, WriteOptions, WriterBuilder};
use quantize_graph::{Error, Result};
use zip::{CompressionMethod, ZipArchive};

use super::array::{StoredArray, byte_count};
use super::element::Element;
use super::storage::{Spool, Storage};
use crate::error::cannot_read;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// The magic, a version, and a length of up to four bytes.
const PREFIX_BYTES: usize = MAGIC.len() + 6;
const MAX_HEADER_BYTES: usize = 1 << 16;
/// The most that one compressed array may unpack to.
const MAX_UNPACKED_BYTES: usize = 64 << 30;

/// An array in a file, of which only the header has been read.
#[derive(Clone, Debug)]
pub(super) struct NpyFile {
    path: Arc<Path>,
    /// Its number in an archive, if it is compressed there.
    compressed: Option<usize>,
    /// Where its header starts, if it is not.
    start: u64,
    header: Header,
}

#[derive(Clone, Debug)]
struct Header {
    element: Element,
    shape: Vec<usize>,
    column_major: bool,
    length: usize,
}

fn damaged(fault: impl std::fmt::Display) -> Error {
    Error::data(format!("it is damaged: {fault}")).help("copy it again, or save it again with np.save or np.savez")
}

fn open_archive(path: &Path) -> Result<ZipArchive<BufReader<File>>> {
    ZipArchive::new(BufReader::new(File::open(path).map_err(|error| cannot_read(path, error))?)).map_err(damaged)
}

impl NpyFile {
    /// The arrays of an `.npy`: more than one, if `np.save` appended to it.
    pub fn open(path: &Path) -> Result<Vec<Self>> {
        let mut file = File::open(path).map_err(|error| cannot_read(path, error))?;
        let size = file.metadata().map_err(|error| cannot_read(path, error))?.len();
        let (shared, mut arrays, mut start) = (Arc::<Path>::from(path), Vec::new(), 0);
        while arrays.is_empty() || start < size {
            file.seek(SeekFrom::Start(start)).map_err(|error| cannot_read(path, error))?;
            let header = read_header(&mut file, size - start).map_err(|error| match arrays.len() {
                0 => error,
                count => error.context(format!("the {} bytes after array {count}", size - start)),
            })?;
            let length = header.length + byte_count(header.element, &header.shape)?;
            arrays.push(Self { path: shared.clone(), compressed: None, start, header });
            start += length as u64;
        }
        Ok(arrays)
    }

    /// The arrays of an `.npz` by key. One that cannot be read is no fault until it is needed.
    pub fn open_all(path: &Path) -> Result<Vec<(String, Result<Self>)>> {
        let mut archive = open_archive(path)?;
        let file_size = path.metadata().map_err(|error| cannot_read(path, error))?.len();
        let (path, mut arrays) = (Arc::<Path>::from(path), Vec::new());
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index).map_err(damaged)?;
            let Some(key) = entry.name().strip_suffix(".npy").map(str::to_owned) else { continue };
            let (start, compressed) = (entry.data_start(), entry.compression() != CompressionMethod::Stored);
            let size = if compressed { entry.size() } else { entry.size().min(file_size.saturating_sub(start)) };
            let file = |header| Self { path: path.clone(), compressed: compressed.then_some(index), start, header };
            arrays.push((key, read_header(&mut entry, size).map(file)));
        }
        if arrays.is_empty() {
            return Err(
                Error::data("it is an archive with no NumPy arrays in it").help("unpack it, and give the folder")
            );
        }
        Ok(arrays)
    }

    pub fn element(&self) -> Element {
        self.header.element
    }

    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    /// The array in a form that can be read at any place: where it is, or else as a copy in a spool.
    pub fn load(&self, spools: &Spools) -> Result<StoredArray> {
        let Header { element, shape, column_major, length } = self.header.clone();
        let storage = match self.compressed {
            Some(index) => self.unpack(index, &spools.unpacked)?,
            None => Storage::File { path: self.path.clone(), start: self.start + length as u64 },
        };
        let array = StoredArray { element, shape, storage };
        if column_major { array.reordered(&spools.reordered) } else { Ok(array) }
    }

    fn unpack(&self, index: usize, spool: &Arc<Spool>) -> Result<Storage> {
        let wanted = byte_count(self.header.element, self.shape())?;
        if wanted > MAX_UNPACKED_BYTES {
            return Err(Error::data(format!(
                "it unpacks to {wanted} bytes, and the limit is {} GiB",
                MAX_UNPACKED_BYTES >> 30
            ))
            .help("save it uncompressed, with np.savez"));
        }
        let mut archive = open_archive(&self.path)?;
        let mut entry = archive.by_index(index).map_err(damaged)?;
        io::copy(&mut entry.by_ref().take(self.header.length as u64), &mut io::sink()).map_err(damaged)?;
        // Asking for one byte more reaches the end, where the checksum is tested.
        let mut data = entry.take(wanted as u64 + 1);
        let pieces = std::iter::from_fn(|| {
            let mut piece = Vec::new();
            let length = data.by_ref().take(1 << 20).read_to_end(&mut piece).map_err(damaged);
            length.map(|length| (length > 0).then_some(piece)).transpose()
        });
        match spool.append(pieces)? {
            (storage, length) if length == wanted as u64 => Ok(storage),
            _ => Err(damaged("its size is not that of its shape")),
        }
    }
}

/// An array may pass through both, being read from one while it is written to the other.
#[derive(Default)]
pub(super) struct Spools {
    pub unpacked: Arc<Spool>,
    reordered: Arc<Spool>,
}

/// Reads the header of an array that has `size` bytes in all.
fn read_header(reader: &mut impl Read, size: u64) -> Result<Header> {
    let mut bytes = header_bytes(reader)?;
    let length = bytes.len();
    let text = &mut bytes[length.min(PREFIX_BYTES)..];
    // Only records nest, and the parser takes twice as long for each level.
    if text.iter().filter(|byte| b"{[(".contains(byte)).count() > 2 {
        return Err(Element::not_numbers("record"));
    }
    // Python 2 wrote `3L` for a size.
    text.iter_mut().filter(|byte| **byte == b'L').for_each(|byte| *byte = b' ');
    let header = NpyHeader::from_reader(&bytes[..]).map_err(|_| damaged("its header makes no sense"))?;

    let element = Element::parse_with_text(header.dtype().descr().trim_matches('\''))?;
    let shape = header.shape().iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect_vec();
    if byte_count(element, &shape)? as u64 > size.saturating_sub(length as u64) {
        return Err(damaged(format!("it is cut short of its shape, {shape:?}")));
    }
    Ok(Header { element, column_major: header.order() == Order::Fortran && shape.len() > 1, shape, length })
}

/// The parser would set aside as much memory as the header says that it needs.
fn header_bytes(reader: &mut impl Read) -> Result<Vec<u8>> {
    let mut bytes = vec![0; PREFIX_BYTES];
    reader.read_exact(&mut bytes).map_err(|_| damaged("it ends within its header"))?;
    let length = match bytes.strip_prefix(MAGIC) {
        Some(&[1, _, low, high, ..]) => PREFIX_BYTES - 2 + usize::from(u16::from_le_bytes([low, high])),
        Some(&[2 | 3, _, a, b, c, d]) => PREFIX_BYTES + u32::from_le_bytes([a, b, c, d]) as usize,
        _ => return Err(damaged("it does not start as a NumPy array does")),
    };
    if length > MAX_HEADER_BYTES {
        return Err(damaged(format!("its header has {length} bytes, and the limit is {MAX_HEADER_BYTES}")));
    }
    bytes.resize(length.max(PREFIX_BYTES), 0);
    reader.read_exact(&mut bytes[PREFIX_BYTES..]).map_err(|_| damaged("it ends within its header"))?;
    Ok(bytes)
}

pub(super) fn write_header(writer: &mut impl Write, element: Element, shape: &[usize]) -> io::Result<()> {
    let dtype = DType::Plain(element.code().parse().map_err(io::Error::other)?);
    let shape = shape.iter().map(|&size| size as u64).collect_vec();
    WriteOptions::new_header_only().dtype(dtype).shape(&shape).writer(writer).write_header_only().map(drop)
}
