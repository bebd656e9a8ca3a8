//! What calibration keeps of each tensor. Its size does not depend on the number of samples.

use std::collections::{BTreeMap, HashMap};

use quantize_engine::vector::channel_min_max;
use quantize_graph::{Error, Graph, Result, ValueId};

use super::{Histogram, Observed, is_activation};
use crate::prepare::MASKED;
use crate::ranges::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct TensorStatistics {
    /// The extremes of each index along the last axis. Always finite.
    pub min: Vec<f32>,
    pub max: Vec<f32>,
    /// For the input of a softmax, the lowest of the rows' maxima.
    pub lowest_peak: Option<f32>,
    pub histogram: Option<Histogram>,
}

impl TensorStatistics {
    pub(super) fn new(shape: &[usize], feeds_softmax: bool) -> Self {
        let channels = channel_count(shape);
        Self {
            min: vec![f32::MAX; channels],
            max: vec![f32::MIN; channels],
            lowest_peak: feeds_softmax.then_some(f32::MAX),
            histogram: None,
        }
    }

    /// Widens the extremes. Notes an infinity as the largest float of its sign, and NaN as the largest of all.
    /// Returns whether there was none.
    pub(super) fn add(&mut self, data: &[f32]) -> bool {
        let before = (self.min.clone(), self.max.clone());
        let is_finite = channel_min_max(data, &mut self.min, &mut self.max);
        if !is_finite {
            (self.min, self.max) = before;
            let bounded = |value: &f32| if value.is_nan() { f32::MAX } else { value.clamp(f32::MIN, f32::MAX) };
            channel_min_max(&Vec::from_iter(data.iter().map(bounded)), &mut self.min, &mut self.max);
        }
        if let Some(lowest) = &mut self.lowest_peak {
            let peaks = data.chunks(self.min.len()).map(|row| row.iter().copied().fold(f32::MIN, f32::max));
            *lowest = peaks.filter(|&peak| peak > MASKED / 2.0).fold(*lowest, f32::min);
        }
        is_finite
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.min.iter_mut().zip(&other.min).for_each(|(mine, theirs)| *mine = mine.min(*theirs));
        self.max.iter_mut().zip(&other.max).for_each(|(mine, theirs)| *mine = mine.max(*theirs));
        self.lowest_peak = self.lowest_peak.zip(other.lowest_peak).map(|(mine, theirs)| mine.min(theirs));
        self.histogram = self.histogram.take().zip(other.histogram.as_ref()).map(|(mine, theirs)| mine.merged(theirs));
    }

    /// What would have been seen had each channel been multiplied by its positive gain.
    pub(crate) fn scale_channels(&mut self, gains: &[f32]) {
        for ends in [&mut self.min, &mut self.max] {
            ends.iter_mut().zip(gains).for_each(|(end, gain)| *end *= gain);
        }
        self.histogram = None;
    }

    pub(crate) fn range(&self) -> Range {
        let (min, max) =
            (self.min.iter().copied().fold(f32::MAX, f32::min), self.max.iter().copied().fold(f32::MIN, f32::max));
        if min <= max { Range::new(min, max) } else { Range::ZERO }
    }
}

pub(super) fn channel_count(shape: &[usize]) -> usize {
    shape.last().copied().unwrap_or(1).max(1)
}

/// The statistics of a whole model, keyed by names that come from the source, not from our graph.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Statistics {
    pub samples: u64,
    pub tensors: BTreeMap<String, TensorStatistics>,
}

impl Statistics {
    pub(super) fn new(graph: &Graph, mut observed: Observed, samples: usize) -> Self {
        let tensors = keys(graph).filter_map(|(value, key)| Some((key, observed.0[value.index()].take()?)));
        Self { samples: samples as u64, tensors: tensors.collect() }
    }

    /// Adds the statistics of other samples. The result is the same in any order.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        let layout = |statistics: &'_ Self| {
            statistics.tensors.iter().map(|(key, tensor)| (key.clone(), tensor.min.len())).collect::<Vec<_>>()
        };
        if layout(self) != layout(other) {
            return Err(mismatch("the statistics describe different tensors"));
        }
        self.samples = self.samples.saturating_add(other.samples);
        self.tensors.values_mut().zip(other.tensors.values()).for_each(|(mine, theirs)| mine.merge(theirs));
        Ok(())
    }

    pub(crate) fn for_graph(&self, graph: &Graph) -> Result<Observed> {
        let mut observed = Observed(vec![None; graph.value_count()]);
        for (value, key) in keys(graph) {
            let channels = channel_count(graph.shape(value));
            let fits = |tensor: &&TensorStatistics| {
                [&tensor.min, &tensor.max]
                    .iter()
                    .all(|ends| ends.len() == channels && ends.iter().all(|end| end.is_finite()))
            };
            let tensor = self.tensors.get(&key).filter(fits);
            observed.0[value.index()] =
                Some(tensor.ok_or_else(|| mismatch(format!("the statistics have nothing for {key}")))?.clone());
        }
        Ok(observed)
    }
}

pub(super) fn mismatch(message: impl Into<String>) -> Error {
    Error::data(message).help("calibrate again, with the same model and the same --input, --output and layout options")
}

/// Names each activation after the last source node that it stands for, and the op that makes it.
pub(super) fn keys(graph: &Graph) -> impl Iterator<Item = (ValueId, String)> {
    let mut seen: HashMap<String, usize> = HashMap::new();
    graph.value_ids().filter(|&value| is_activation(graph, value)).map(move |value| {
        let name = match graph.producer(value) {
            Some(node) => format!("{} {}", node.trace.names().last().unwrap_or_default(), node.op.name()),
            None => graph.label(value),
        };
        match *seen.entry(name.clone()).and_modify(|count| *count += 1).or_insert(0) {
            0 => (value, name),
            count => (value, format!("{name} #{count}")),
        }
    })
}
