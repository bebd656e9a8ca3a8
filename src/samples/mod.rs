//! Samples as people keep them, read one at a time.
//!
//! [`Data`] names the sources. A [`Catalog`] lists the [`chunk::Chunk`]s in them, before the model is
//! read. Binding those to a graph's inputs gives a [`SampleSet`].

mod array;
mod catalog;
mod chunk;
mod column;
mod doubts;
mod element;
mod fitting;
mod folder;
mod growth;
mod image;
mod labels;
mod npy;
mod numbers;
mod order;
mod origin;
mod rescaling;
mod rivals;
mod scaling;
mod set;
mod signatures;
mod sound;
mod spelling;
mod storage;
mod table;
mod trajectory;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use array::Array;
pub(crate) use catalog::{Catalog, names, none_given, same_name};
pub(crate) use chunk::same_order;
pub(crate) use element::convert;
pub(crate) use fitting::{Fit, check_all_used};
pub(crate) use image::{LUMA, Layout as ImageLayout};
pub use numbers::Number;
pub(crate) use rescaling::takes_raw_pixels;
pub(crate) use scaling::{for_each_channel, is_for_bytes};
pub(crate) use set::{SampleSet, class_count, transpose};
use storage::{Spool, Storage};
pub(crate) use trajectory::Trajectory;

use crate::Error;

/// Which input some samples are for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Binding {
    /// The inputs that the keys of an `.npz` name, or else the model's only input.
    Auto,
    /// The input with this name, in the tensor list or in the signature.
    Name(String),
    /// The input at this place in the model's order, as a `representative_dataset` gives them. The place after the
    /// last input holds the samples' classes, as in a labelled data set.
    Position(usize),
}

/// Where a job's samples are. Several sources for one input follow each other.
///
/// Arrays are in the source model's layout. Their first axis counts samples, and a batch axis of 1 may
/// follow it or not.
#[derive(Clone, Debug, Default)]
pub struct Data {
    sources: Vec<(Binding, Source)>,
    /// Those that are for one signature, by its key.
    of_signatures: Vec<(String, Data)>,
    spool: Arc<Spool>,
}

#[derive(Clone, Debug)]
enum Source {
    Path(PathBuf),
    Array(array::StoredArray),
}

impl Data {
    /// No samples.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an `.npz`, `.npy`, `.csv` or `.wav` file, an image, or a folder of arrays, images or sounds. It is read when a job needs it.
    pub fn add_path(&mut self, binding: Binding, path: impl Into<PathBuf>) {
        self.sources.push((binding, Source::Path(path.into())));
    }

    /// Adds an [`Array`], or a copy of any `ndarray` array or view. It stays in memory.
    pub fn add_array(&mut self, binding: Binding, array: impl Into<Array>) {
        let array = array.into();
        self.sources.push((binding, Source::Array(array.stored(Storage::Memory(array.shared_bytes())))));
    }

    /// Adds `samples` for the signature `key` alone, which then takes no others.
    pub fn add_signature(&mut self, key: impl Into<String>, samples: Data) {
        self.of_signatures.push((key.into(), samples));
    }

    /// Adds a copy of an array in a temporary file, so that a stream of samples takes no memory.
    #[doc(hidden)]
    pub fn spool_array(&mut self, binding: Binding, array: &Array) -> Result<(), Error> {
        let (storage, _) = self.spool.append([Ok(array.bytes())]).map_err(Error)?;
        self.sources.push((binding, Source::Array(array.stored(storage))));
        Ok(())
    }

    /// Adds class names, one for each sample of a data set's item.
    #[doc(hidden)]
    pub fn add_class_names(&mut self, binding: Binding, names: &[String]) {
        self.sources.push((binding, Source::Array(array::StoredArray::of_texts(names))));
    }

    /// Adds `PATH` or `NAME=PATH`. An argument that is the name of a file as a whole is that file.
    pub(crate) fn add_argument(&mut self, argument: &OsStr) {
        match argument.to_str().filter(|_| !Path::new(argument).exists()).and_then(|text| text.split_once('=')) {
            Some((name, path)) => self.add_path(Binding::Name(name.to_owned()), path),
            None => self.add_path(Binding::Auto, argument),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    pub(crate) fn has_arrays(&self) -> bool {
        self.sources.iter().any(|(_, source)| matches!(source, Source::Array(_)))
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        let all = [self].into_iter().chain(self.of_signatures.iter().map(|(_, data)| data));
        all.flat_map(|data| &data.sources)
            .filter_map(|(_, source)| if let Source::Path(path) = source { Some(path) } else { None })
    }
}
