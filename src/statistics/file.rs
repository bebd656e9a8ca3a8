//! The stored form of statistics: versioned JSON.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, Write};

use quantize_graph::{Error, Result};
use quantize_quantizer::{self as quantizer, Histogram, TensorStatistics};
use serde::{Deserialize, Serialize, Serializer};

use super::{Part, Statistics};
use crate::files::Content;
use crate::pipeline::Fingerprint;

const FORMAT: &str = "quantize statistics";
/// In version 1, `tensors` is what `tensors_by_op` is now.
const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Heading {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct File<Tensors> {
    format: String,
    version: u32,
    model: String,
    inputs: BTreeMap<String, Vec<usize>>,
    parts: Vec<Part>,
    samples: u64,
    tensors: Tensors,
    #[serde(skip_serializing_if = "Option::is_none")]
    tensors_by_op: Option<Tensors>,
}

#[derive(Serialize, Deserialize)]
struct StoredTensor {
    min: Vec<f32>,
    max: Vec<f32>,
    lowest_peak: Option<f32>,
    /// The number and count of each bin that is not empty.
    histogram: Option<Vec<(usize, u64)>>,
}

/// The stored form is several times the size of the one in memory, so only one tensor at a time takes it.
struct WrittenTensors<'a>(&'a BTreeMap<String, TensorStatistics>);

impl Serialize for WrittenTensors<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, tensor)| (key, StoredTensor::from(tensor))))
    }
}

impl From<&TensorStatistics> for StoredTensor {
    fn from(tensor: &TensorStatistics) -> Self {
        Self {
            min: tensor.min.clone(),
            max: tensor.max.clone(),
            lowest_peak: tensor.lowest_peak,
            histogram: tensor.histogram.as_ref().map(|histogram| histogram.counts().collect()),
        }
    }
}

/// Leaves the stored form as soon as it is parsed. `None` if its figures make no sense.
#[derive(Deserialize)]
#[serde(from = "StoredTensor")]
struct ReadTensor(Option<TensorStatistics>);

impl From<StoredTensor> for ReadTensor {
    fn from(StoredTensor { min, max, lowest_peak, histogram }: StoredTensor) -> Self {
        let is_sound = min.len() == max.len() && min.iter().chain(&max).chain(&lowest_peak).all(|end| end.is_finite());
        match histogram.map(|counts| Histogram::from_counts(&counts)) {
            _ if !is_sound => Self(None),
            Some(None) => Self(None),
            histogram => Self(Some(TensorStatistics { min, max, lowest_peak, histogram: histogram.flatten() })),
        }
    }
}

impl Content for Statistics {
    fn write_to(&self, writer: &mut dyn Write) -> io::Result<()> {
        let Statistics { model, parts, observed, .. } = self;
        let file = File {
            format: FORMAT.into(),
            version: VERSION,
            model: model.hash.clone(),
            inputs: model.input_shapes.clone(),
            parts: parts.clone(),
            samples: observed.samples,
            tensors: WrittenTensors(&observed.tensors),
            tensors_by_op: (!observed.by_op.is_empty()).then_some(WrittenTensors(&observed.by_op)),
        };
        Ok(serde_json::to_writer(writer, &file)?)
    }
}

fn damaged(fault: &dyn std::fmt::Display) -> Error {
    Error::data(format!("it is damaged, or holds no statistics: {fault}")).help("make them with `quantize calibrate`")
}

impl Heading {
    fn check(&self) -> Result<()> {
        let Self { format, version } = self;
        if format != FORMAT {
            return Err(damaged(&format!("its format is {format}")));
        }
        if !(1..=VERSION).contains(version) {
            return Err(Error::data(format!(
                "its version is {version}, but this quantize reads versions up to {VERSION}"
            ))
            .help("upgrade quantize, or calibrate again"));
        }
        Ok(())
    }
}

pub(super) fn read(mut text: impl Read + Seek) -> Result<Statistics> {
    let file = serde_json::from_reader(&mut text).or_else(|error| {
        // Another version need not parse, and should be named for what it is.
        if let Some(heading) = text.rewind().ok().and_then(|()| serde_json::from_reader::<_, Heading>(text).ok()) {
            heading.check()?;
        }
        Err(damaged(&error))
    });
    let File { format, version, model, inputs, parts, samples, tensors, tensors_by_op } = file?;
    Heading { format, version }.check()?;
    let (tensors, by_op) =
        if version == 1 { (BTreeMap::new(), tensors) } else { (tensors, tensors_by_op.unwrap_or_default()) };
    let observed = quantizer::Statistics { samples, tensors: sound(tensors)?, by_op: sound(by_op)? };
    Ok(Statistics { model: Fingerprint { hash: model, input_shapes: inputs }, parts, observed, warnings: Vec::new() })
}

fn sound(tensors: BTreeMap<String, ReadTensor>) -> Result<BTreeMap<String, TensorStatistics>> {
    let tensor = |(key, ReadTensor(tensor))| match tensor {
        Some(tensor) => Ok((key, tensor)),
        None => Err(damaged(&format!("the figures of {key} make no sense"))),
    };
    tensors.into_iter().map(tensor).collect()
}
