//! NumPy's `.npy` files, alone or in an `.npz` archive.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use quantize_graph::{Error, Result};
use serde::Deserialize;
use zip::{CompressionMethod, ZipArchive};

use super::array::{StoredArray, byte_count};
use super::element::Element;
use super::storage::{Spool, Storage};
use crate::error::cannot_read;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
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
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(|error| cannot_read(path, error))?;
        let size = file.metadata().map_err(|error| cannot_read(path, error))?.len();
        Ok(Self { path: path.into(), compressed: None, start: 0, header: read_header(&mut file, size)? })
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
            return Err(Error::data(format!("it unpacks to more than {} GiB", MAX_UNPACKED_BYTES >> 30))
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
    #[derive(Deserialize)]
    struct Fields {
        descr: serde_json::Value,
        fortran_order: bool,
        shape: Vec<usize>,
    }
    let mut read = |length: usize| {
        let mut bytes = vec![0; length];
        reader.read_exact(&mut bytes).map(|()| bytes).map_err(|_| damaged("it ends within its header"))
    };
    let width = match read(MAGIC.len() + 2)?.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        _ => return Err(damaged("it does not start as a NumPy array does")),
    };
    let text_length = read(width)?.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
    if text_length > MAX_HEADER_BYTES {
        return Err(damaged("its header is too long"));
    }
    // The header is a Python literal, a few spellings away from JSON.
    let spellings = [
        (" ", ""),
        ("'", "\""),
        ("(", "["),
        (")", "]"),
        ("L", ""),
        (",]", "]"),
        (",}", "}"),
        ("True", "true"),
        ("False", "false"),
    ];
    let text = String::from_utf8_lossy(&read(text_length)?).into_owned();
    let json = spellings.iter().fold(text, |text, (python, json)| text.replace(python, json));
    let Fields { descr, fortran_order, shape } =
        serde_json::from_str(&json).map_err(|_| damaged("its header makes no sense"))?;

    let element = Element::parse(descr.as_str().unwrap_or("record"))?;
    let length = MAGIC.len() + 2 + width + text_length;
    if byte_count(element, &shape)? as u64 > size.saturating_sub(length as u64) {
        return Err(damaged(format!("it is cut short of its shape, {shape:?}")));
    }
    Ok(Header { element, column_major: fortran_order && shape.len() > 1, shape, length })
}

pub(super) fn write_header(element: Element, shape: &[usize]) -> Vec<u8> {
    const ALIGNMENT: usize = 64;
    const PREFIX: usize = MAGIC.len() + 4;
    let sizes = shape.iter().map(|size| format!("{size},")).join(" ");
    let fields = format!("{{'descr': '{}', 'fortran_order': False, 'shape': ({sizes}), }}", element.code());
    let length = (PREFIX + fields.len() + 1).next_multiple_of(ALIGNMENT) - PREFIX;
    [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), format!("{fields:0$}\n", length - 1).as_bytes()].concat()
}
