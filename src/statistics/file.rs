//! The stored form of statistics: versioned JSON.

use std::collections::BTreeMap;

use quantize_graph::{Error, Result};
use quantize_quantizer::{self as quantizer, Histogram, TensorStatistics};
use serde::{Deserialize, Serialize};

use super::{Part, Statistics};

const FORMAT: &str = "quantize statistics";
const VERSION: u32 = 1;
/// A histogram takes far more room in memory than an empty one does in a file.
const MAX_TENSORS: usize = 1 << 17;

#[derive(Serialize, Deserialize)]
struct Heading {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct File {
    format: String,
    version: u32,
    model: String,
    inputs: BTreeMap<String, Vec<usize>>,
    parts: Vec<Part>,
    samples: u64,
    tensors: BTreeMap<String, StoredTensor>,
}

#[derive(Serialize, Deserialize)]
struct StoredTensor {
    min: Vec<f32>,
    max: Vec<f32>,
    lowest_peak: Option<f32>,
    /// The number and count of each bin that is not empty.
    histogram: Option<Vec<(usize, u64)>>,
}

pub(super) fn write(statistics: &Statistics) -> Vec<u8> {
    let Statistics { model, inputs, parts, observed, .. } = statistics;
    let stored = |tensor: &TensorStatistics| StoredTensor {
        min: tensor.min.clone(),
        max: tensor.max.clone(),
        lowest_peak: tensor.lowest_peak,
        histogram: tensor.histogram.as_ref().map(|histogram| histogram.counts().collect()),
    };
    let file = File {
        format: FORMAT.into(),
        version: VERSION,
        model: model.clone(),
        inputs: inputs.clone(),
        parts: parts.clone(),
        samples: observed.samples,
        tensors: observed.tensors.iter().map(|(key, tensor)| (key.clone(), stored(tensor))).collect(),
    };
    serde_json::to_vec(&file).expect("statistics are plain data")
}

pub(super) fn read(bytes: &[u8]) -> Result<Statistics> {
    let damaged = |fault: &dyn std::fmt::Display| {
        Error::data(format!("it is damaged, or holds no statistics: {fault}"))
            .help("make them with `quantize calibrate`")
    };
    let Heading { format, version } = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
    if format != FORMAT {
        return Err(damaged(&format!("its format is {format}")));
    }
    if version != VERSION {
        return Err(Error::data(format!("its version is {version}, but this quantize reads version {VERSION}"))
            .help("upgrade quantize, or calibrate again"));
    }
    let File { model, inputs, parts, samples, tensors, .. } =
        serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
    if tensors.len() > MAX_TENSORS {
        return Err(damaged(&format!("it has more than {MAX_TENSORS} tensors")));
    }
    let tensor = |(key, StoredTensor { min, max, lowest_peak, histogram }): (String, StoredTensor)| {
        let histogram = histogram.map_or(Some(None), |counts| Histogram::from_counts(counts).map(Some));
        let is_sound = min.len() == max.len() && min.iter().chain(&max).chain(&lowest_peak).all(|end| end.is_finite());
        match histogram.filter(|_| is_sound) {
            Some(histogram) => Ok((key, TensorStatistics { min, max, lowest_peak, histogram })),
            None => Err(damaged(&format!("the figures of {key} make no sense"))),
        }
    };
    let observed = quantizer::Statistics { samples, tensors: tensors.into_iter().map(tensor).collect::<Result<_>>()? };
    Ok(Statistics { model, inputs, parts, observed, warnings: Vec::new() })
}
