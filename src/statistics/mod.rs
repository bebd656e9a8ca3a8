//! Calibration as a value: made on any machine, merged, and converted from.

mod file;
mod shard;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use itertools::Itertools;
use quantize_graph::{Error, Graph, Result, Tensor};
use quantize_quantizer::{self as quantizer, Samples};
use serde::{Deserialize, Serialize};
pub use shard::Shard;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{cannot_read, counted};
use crate::files::Content;
use crate::pipeline::{Fingerprint, Joined};
use crate::{Job, Model, Warning, files};

/// What a model's tensors held on some samples. Its size does not depend on their number.
#[derive(Clone)]
pub struct Statistics {
    model: Fingerprint,
    parts: Vec<Part>,
    observed: quantizer::Statistics,
    warnings: Vec<Warning>,
}

/// One run of calibration.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Part {
    /// A hash that tells one set of samples from another.
    data: String,
    shard: Shard,
}

impl Statistics {
    /// Reads a file that [`Statistics::save`] wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, crate::Error> {
        let path = path.as_ref();
        let opened = std::fs::File::open(path).map_err(|error| crate::Error(cannot_read(path, error)))?;
        file::read(std::io::BufReader::new(opened)).map_err(|error| crate::Error(error.context(path.display())))
    }

    /// Reads what [`Statistics::to_bytes`] gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, crate::Error> {
        file::read(std::io::Cursor::new(bytes)).map_err(crate::Error)
    }

    /// The content of a statistics file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write_to(&mut bytes).expect("statistics are plain data");
        bytes
    }

    /// Writes a file, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), crate::Error> {
        files::save(&[(path.as_ref(), self)], &[]).map_err(crate::Error)
    }

    /// How many runs of the model they cover.
    pub fn samples(&self) -> u64 {
        self.observed.samples
    }

    /// What came up while they were made. It is not stored.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Adds those of other samples of the same model. The order of merging changes nothing.
    pub fn merge(&mut self, other: &Self) -> Result<(), crate::Error> {
        other.check_model(&self.model).map_err(crate::Error)?;
        let mut pairs = self.parts.iter().cartesian_product(&other.parts);
        if let Some((a, b)) = pairs.find(|(a, b)| a.data == b.data && a.shard.overlaps(b.shard)) {
            let error = Error::data(format!("shards {} and {} of the same samples overlap", a.shard, b.shard));
            return Err(crate::Error(error.help("merge each shard once, and split the samples in one way only")));
        }
        self.observed.merge(&other.observed).map_err(crate::Error)?;
        self.parts.extend(other.parts.iter().cloned());
        self.parts.sort();
        Ok(())
    }

    pub(crate) fn input_shapes(&self) -> &BTreeMap<String, Vec<usize>> {
        &self.model.input_shapes
    }

    /// Counts the shards, if some are absent.
    pub(crate) fn gaps(&self) -> Option<Error> {
        let shares = self.parts.iter().map(|part| (&part.data, part.shard.share())).into_grouping_map().sum();
        let shards = self.parts.iter().filter(|part| shares[&part.data] < 1.0 - 1e-9).map(|part| part.shard).join(", ");
        let error = Error::data(format!("some shards are missing: the statistics have only {shards}"));
        (!shards.is_empty()).then(|| error.help("merge the others in, so that the ranges cover every sample"))
    }

    /// What the quantizer takes, once it is sure to be about this graph.
    pub(crate) fn for_model(&self, model: &Fingerprint) -> Result<&quantizer::Statistics> {
        self.check_model(model)?;
        if self.samples() == 0 {
            return Err(Error::data("the statistics cover no samples").help("merge in the other shards"));
        }
        Ok(&self.observed)
    }

    fn check_model(&self, model: &Fingerprint) -> Result<()> {
        if self.model != *model {
            return Err(Error::data("the statistics were made for a different model").help(SAME_OPTIONS));
        }
        Ok(())
    }
}

const SAME_OPTIONS: &str = "calibrate again, with the same model and the same --input, --output, --signature, --size, --channels-last, --raw-input, --task and --target";

impl fmt::Debug for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (tensors, samples) = (
            counted(self.observed.tensors.len().max(self.observed.by_op.len()), "tensor"),
            counted(self.samples() as usize, "sample"),
        );
        write!(f, "statistics of {tensors} on {samples}")
    }
}

pub(crate) fn calibrate(job: &Job, shard: Shard) -> Result<Statistics> {
    struct Subset<'a>(&'a dyn Samples, Vec<usize>);

    impl Samples for Subset<'_> {
        fn count(&self) -> usize {
            self.1.len()
        }

        fn get(&self, index: usize) -> Result<Vec<Tensor>> {
            self.0.get(self.1[index])
        }
    }

    let joined = Joined::new(job, None, true)?;
    let samples = joined.samples.as_ref().ok_or_else(crate::samples::none_given)?;
    let subset = Subset(samples, shard.of(samples.count()));
    let observed = quantizer::calibrate(&joined.simplified, &subset, &joined.settings, &job.watcher)?;
    let parts = vec![Part { data: data_hash(samples)?, shard }];
    Ok(Statistics { model: joined.fingerprint, parts, observed, warnings: Warning::all(joined.warnings) })
}

/// Of the file that holds the graph, and of the weights, which may be in other files.
pub(crate) fn model_hash(model: &Model, imported: &Graph) -> String {
    // Smaller constants may be an importer's own, and change with its version.
    const MIN_ELEMENTS: usize = 16;
    let weights = imported.value_ids().filter_map(|value| imported.constant(value)?.values::<f32>());
    let bits = weights.filter(|values| values.len() >= MIN_ELEMENTS).flatten().map(|value| u64::from(value.to_bits()));
    let mut hash = Xxh3::new();
    hash.update(&model.graph_file());
    // A sum depends on neither the order of the weights nor their layout.
    hash.update(&bits.fold(0, u64::wrapping_add).to_le_bytes());
    format!("{:032x}", hash.digest128())
}

/// Of the number of samples and a few of them, which every shard can afford to read.
fn data_hash(samples: &dyn Samples) -> Result<String> {
    const PROBES: usize = 8;
    let mut hash = Xxh3::new();
    hash.update(&(samples.count() as u64).to_le_bytes());
    // Which samples these are is part of the file format.
    let probes = PROBES.min(samples.count());
    for index in (0..probes).map(|probe| (2 * probe + 1) * samples.count() / (2 * probes)) {
        samples.get(index)?.iter().for_each(|tensor| hash.update(tensor.bytes()));
    }
    Ok(format!("{:016x}", hash.digest()))
}
