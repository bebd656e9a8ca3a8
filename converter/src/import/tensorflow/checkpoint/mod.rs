//! Reads a SavedModel's `variables` folder. Its data files are mapped, and only what is asked for is touched.

mod slices;
mod table;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;
use quantize_graph::{Error, Result, Tensor, storage};
use quantize_schemas::tensorflow::bundle_header_proto::Endianness;
use quantize_schemas::tensorflow::{BundleEntryProto, BundleHeaderProto};

use super::tensor::{from_raw, stored_type};
use crate::import::source::read_file;

const COPY_AGAIN: &str = "copy or download the whole SavedModel folder again";

pub(super) struct Checkpoint {
    folder: PathBuf,
    records: HashMap<Vec<u8>, Bytes>,
    shard_count: i32,
    shards: HashMap<i32, Bytes>,
}

impl Checkpoint {
    pub fn open(saved_model: Option<&Path>) -> Result<Self> {
        let folder = saved_model.map(|folder| folder.join("variables")).ok_or_else(|| {
            Error::model("the SavedModel's weights are in its variables folder, which a model in memory lacks")
                .help("give the path of the SavedModel's folder")
        })?;
        if !folder.is_dir() {
            let message = format!("the SavedModel's variables folder, {}, is missing", folder.display());
            return Err(Error::model(message).help(COPY_AGAIN));
        }
        let index = folder.join("variables.index");
        let damaged = |why: &str| Error::model(format!("cannot use {}: {why}", index.display())).help(COPY_AGAIN);
        let records = table::read(&read_part(&index)?).map_err(damaged)?;
        let header = records.get(&[][..]).and_then(|record| BundleHeaderProto::decode(&record[..]).ok());
        let header = header.ok_or_else(|| damaged("it has no header"))?;
        if header.endianness() == Endianness::Big {
            return Err(damaged("it is big-endian").help("save the model on a little-endian machine"));
        }
        Ok(Self { folder, records, shard_count: header.num_shards, shards: HashMap::new() })
    }

    pub fn tensor(&mut self, key: &[u8]) -> Result<Tensor> {
        let name = String::from_utf8_lossy(key);
        let entry = self.entry(key, &name)?;
        if entry.slices.is_empty() {
            return self.stored(&entry, &name);
        }
        let misfit = || Error::model(format!("the pieces of {name} do not fit together")).help(COPY_AGAIN);
        let keys = entry.slices.iter().map(|slice| slices::key(key, slice)).collect_vec();
        if !keys.iter().all_unique() {
            return Err(misfit());
        }
        let mut pieces = Vec::new();
        for (slice, key) in entry.slices.iter().zip(keys) {
            pieces.push((slice, self.stored(&self.entry(&key, &name)?, &name)?));
        }
        slices::join(stored_type(entry.dtype, entry.shape.as_ref())?, &pieces).ok_or_else(misfit)
    }

    fn entry(&self, key: &[u8], name: &str) -> Result<BundleEntryProto> {
        let entry = self.records.get(key).and_then(|record| BundleEntryProto::decode(&record[..]).ok());
        entry.ok_or_else(|| {
            Error::model(format!("the checkpoint in {} has no value for {name}", self.folder.display()))
                .help("check that saved_model.pb and the variables folder come from the same export")
        })
    }

    fn stored(&mut self, entry: &BundleEntryProto, name: &str) -> Result<Tensor> {
        let path = self.folder.join(format!("variables.data-{:05}-of-{:05}", entry.shard_id, self.shard_count));
        let shard = match self.shards.entry(entry.shard_id) {
            Entry::Occupied(shard) => shard.into_mut(),
            Entry::Vacant(place) => place.insert(read_part(&path)?),
        };
        let damaged = |why: String| Error::model(format!("{} is {why}", path.display())).help(COPY_AGAIN);
        let within = || shard.get(usize::try_from(entry.offset).ok()?..)?.get(..usize::try_from(entry.size).ok()?);
        let raw = within().ok_or_else(|| damaged(format!("truncated: it ends before {name} does")))?;
        if table::masked_crc(raw) != entry.crc32c {
            return Err(damaged(format!("damaged: {name} has a bad checksum")));
        }
        storage::release(raw);
        from_raw(entry.dtype, stored_type(entry.dtype, entry.shape.as_ref())?, shard.slice_ref(raw))
    }
}

/// The indices along each axis of a tensor of `shape` that a restore op's `piece` asks for.
pub(super) fn piece_ranges(piece: &[u8], shape: &[usize]) -> Result<Vec<Range<usize>>> {
    let piece = String::from_utf8_lossy(piece);
    slices::parse(&piece)
        .and_then(|slice| slices::ranges(&slice, shape))
        .ok_or_else(|| Error::model(format!("a saved tensor of shape {shape:?} has no piece \"{piece}\"")))
}

fn read_part(path: &Path) -> Result<Bytes> {
    let bytes = read_file(path).map_err(|error| error.help(COPY_AGAIN))?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::model(format!("{} is a Git LFS pointer, not the weights themselves", path.display()))
            .help("fetch them with `git lfs pull`"));
    }
    Ok(bytes)
}
