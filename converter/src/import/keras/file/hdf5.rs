//! The only module that sees `hdf5-reader`. It bounds what a damaged file can make that crate do.

use std::collections::{BTreeMap, HashSet};
use std::panic::{self, AssertUnwindSafe};

use bytes::Bytes;
use hdf5_reader::group::Group;
use hdf5_reader::messages::HdfMessage;
use hdf5_reader::messages::datatype::StringSize;
use hdf5_reader::messages::layout::DataLayout;
use hdf5_reader::{ByteOrder, Datatype, Hdf5File, OpenOptions};
use quantize_graph::{DType, Error, Result, Tensor, TensorType};

/// Keras makes paths of a few levels for each nested model.
const MAX_PATH_BYTES: usize = 4096;
/// Compressed weights may turn out this many times the size of the file, or else this many bytes.
const MAX_EXPANSION: usize = 64;
const ALWAYS_ALLOWED_BYTES: usize = 64 << 20;

/// The groups and datasets of a file, by path.
pub(super) struct Hdf5 {
    groups: BTreeMap<String, Group>,
    pub datasets: BTreeMap<String, Dataset>,
    size: usize,
}

#[derive(Clone)]
pub(in crate::import::keras) struct Dataset {
    dataset: hdf5_reader::Dataset,
    /// Its place in the file, if it is stored in one piece.
    contiguous: Option<Bytes>,
}

impl Hdf5 {
    pub fn open(bytes: Bytes) -> Result<Self> {
        let (limit, mut unpacked) = (bytes.len().saturating_mul(MAX_EXPANSION).max(ALWAYS_ALLOWED_BYTES), 0usize);
        let options = OpenOptions { max_read_bytes: limit, ..OpenOptions::default() };
        let options = options.with_max_chunk_bytes(limit).with_chunk_cache_bytes(0);
        let file = guarded(|| Hdf5File::from_owner(bytes.clone(), options))?;
        let mut contents = Self { groups: BTreeMap::new(), datasets: BTreeMap::new(), size: bytes.len() };
        let (mut unlisted, mut seen) = (vec![(String::new(), guarded(|| file.root_group())?)], HashSet::new());
        while let Some((path, group)) = unlisted.pop() {
            if !seen.insert(group.address()) {
                return Err(damaged("its groups form a cycle"));
            }
            if path.len() > MAX_PATH_BYTES {
                let message =
                    format!("a path in the HDF5 file has {} bytes, over the limit of {MAX_PATH_BYTES}", path.len());
                return Err(Error::unsupported(message).help("give the layers shorter names"));
            }
            // Some versions of Keras joined paths with backslashes on Windows.
            let inside = |name: &str| format!("{path}/{}", name.replace('\\', "/"));
            let (groups, datasets) = guarded(|| group.members())?;
            unlisted.extend(groups.into_iter().map(|group| (inside(group.name()), group)));
            for dataset in datasets {
                let size = guarded(|| dataset.raw_byte_len())?;
                unpacked = unpacked.saturating_add(size);
                if unpacked > limit {
                    return Err(too_large(unpacked, limit));
                }
                let contiguous = contiguous_data(&file, &dataset, &bytes, size)?;
                contents.datasets.insert(inside(dataset.name()), Dataset { dataset, contiguous });
            }
            contents.groups.insert(path, group);
        }
        Ok(contents)
    }

    pub fn has_group(&self, path: &str) -> bool {
        self.groups.contains_key(path)
    }

    /// The strings in an attribute of the group at `path`; none if either is absent.
    pub fn strings(&self, path: &str, attribute: &str) -> Result<Vec<Vec<u8>>> {
        let Some(group) = self.groups.get(path) else { return Ok(Vec::new()) };
        let attributes = guarded(|| group.raw_attributes())?;
        let Some(found) = attributes.iter().find(|found| found.name() == attribute) else { return Ok(Vec::new()) };
        let (message, mut budget) = (found.message(), self.size);
        let trimmed = |text: &[u8]| text.split(|&byte| byte == 0).next().unwrap_or_default().to_vec();
        match message.datatype {
            Datatype::String { size: StringSize::Fixed(size @ 1..), .. } => {
                Ok(message.raw_data.chunks_exact(size as usize).map(trimmed).collect())
            }
            Datatype::String { size: StringSize::Variable, .. } | Datatype::VarLen { .. } => {
                let fetch = |reference| {
                    let text = guarded(|| group.resolve_vlen_reference_bytes(reference, 1))?;
                    budget =
                        budget.checked_sub(text.len()).ok_or_else(|| damaged("its text is larger than the file"))?;
                    Ok(trimmed(&text))
                };
                message.raw_data.chunks_exact(8 + usize::from(group.offset_size())).map(fetch).collect()
            }
            // NumPy takes an empty list for floats.
            _ => Ok(Vec::new()),
        }
    }
}

fn contiguous_data(
    file: &Hdf5File,
    dataset: &hdf5_reader::Dataset,
    bytes: &Bytes,
    size: usize,
) -> Result<Option<Bytes>> {
    let header = guarded(|| file.get_or_parse_header(dataset.address()))?;
    let layout = header.messages.iter().find_map(|message| match message {
        HdfMessage::DataLayout(message) => Some(&message.layout),
        _ => None,
    });
    match layout {
        Some(&DataLayout::Contiguous { address, size: stored }) if size > 0 => {
            let start = usize::try_from(address).ok().filter(|_| stored == size as u64);
            let range = start.and_then(|start| Some(start..start.checked_add(size).filter(|&end| end <= bytes.len())?));
            range
                .map(|range| Some(bytes.slice(range)))
                .ok_or_else(|| damaged("some of its weights are not in the file"))
        }
        _ => Ok(None),
    }
}

impl Dataset {
    /// Floats of every width become float32.
    pub fn read(&self) -> Result<Tensor> {
        let shape: Vec<_> = self.dataset.shape().iter().map(|&size| size as usize).collect();
        let data =
            || self.contiguous.clone().map_or_else(|| guarded(|| self.dataset.read_raw_bytes()).map(Bytes::from), Ok);
        let typed = |dtype| Tensor::from_bytes(TensorType::new(dtype, shape.clone()), data()?);
        match self.dataset.dtype() {
            Datatype::FloatingPoint { size: 4, byte_order: ByteOrder::LittleEndian } => typed(DType::F32),
            Datatype::FloatingPoint { size: 2, byte_order: ByteOrder::LittleEndian } => {
                Ok(Tensor::new(shape.clone(), typed(DType::F16)?.to_f32().into_owned()))
            }
            Datatype::FloatingPoint { size: 8, byte_order: ByteOrder::LittleEndian } => {
                let bits = typed(DType::I64)?.to_i64();
                Ok(Tensor::from_f64(DType::F32, shape, bits.into_iter().map(|bits| f64::from_bits(bits as u64))))
            }
            Datatype::FixedPoint { size: 8, byte_order: ByteOrder::LittleEndian, .. } => typed(DType::I64),
            Datatype::FixedPoint { size: 4, byte_order: ByteOrder::LittleEndian, .. } => typed(DType::I32),
            _ => Err(Error::unsupported("its weights are not little-endian float16, float32 or float64")),
        }
    }
}

/// Turns the crate's errors into ours, and its panics too.
fn guarded<T>(read: impl FnOnce() -> hdf5_reader::error::Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(read)).map_err(|_| damaged("it cannot be parsed"))?.map_err(damaged)
}

fn too_large(size: usize, limit: usize) -> Error {
    Error::unsupported(format!("the HDF5 file's weights unpack to at least {size} bytes, over the limit of {limit}"))
        .detail(format!("the limit is {MAX_EXPANSION} times the file, or {ALWAYS_ALLOWED_BYTES} bytes if that is more"))
        .help("load the model in Keras, and save it again, which leaves the weights uncompressed")
}

fn damaged(reason: impl std::fmt::Display) -> Error {
    Error::model(format!("the HDF5 file is damaged or cut short: {reason}")).help("copy or download the model again")
}
