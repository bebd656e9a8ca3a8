//! What calibration keeps of each tensor. Its size does not depend on the number of samples.

use std::collections::BTreeMap;

use quantize_engine::vector::channel_min_max;
use quantize_graph::{Error, Graph, Result, ValueId, Warning};

use super::completion::Fallback;
use super::migration::migrate;
use super::{Histogram, Observed, is_activation, observe_all};
use crate::range::Range;
use crate::{Progress, Samples};
use quantize_targets::masks::MASKED_BELOW;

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
            *lowest = peaks.filter(|&peak| peak > MASKED_BELOW).fold(*lowest, f32::min);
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
        if self.is_blank() {
            return;
        }
        for ends in [&mut self.min, &mut self.max] {
            ends.iter_mut().zip(gains).for_each(|(end, gain)| *end *= gain);
        }
        self.histogram = None;
    }

    pub(super) fn fits(&self, shape: &[usize]) -> bool {
        self.min.len() == channel_count(shape)
    }

    /// Whether no value has entered it.
    pub(crate) fn is_blank(&self) -> bool {
        self.min.iter().zip(&self.max).all(|(min, max)| min > max)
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

/// The statistics of a whole model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Statistics {
    pub samples: u64,
    /// Keyed by each tensor's identity.
    pub tensors: BTreeMap<String, TensorStatistics>,
    /// Those of further samples, from files of version 1. Only a graph can say which tensors their keys mean.
    pub by_op: BTreeMap<String, TensorStatistics>,
}

impl Statistics {
    pub(super) fn new(graph: &Graph, observed: &Observed, samples: usize) -> Self {
        let tensors = observed.by_identity(graph).into_iter().map(|(identity, tensor)| (identity.to_string(), tensor));
        Self { samples: samples as u64, tensors: tensors.collect(), by_op: BTreeMap::new() }
    }

    /// Adds the statistics of other samples. The result is the same in any order.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        if !can_merge(&self.tensors, &other.tensors) || !can_merge(&self.by_op, &other.by_op) {
            return Err(mismatch("the statistics describe different tensors"));
        }
        self.samples = self.samples.saturating_add(other.samples);
        for (mine, theirs) in [(&mut self.tensors, &other.tensors), (&mut self.by_op, &other.by_op)] {
            for (key, tensor) in theirs {
                mine.entry(key.clone()).and_modify(|own| own.merge(tensor)).or_insert_with(|| tensor.clone());
            }
        }
        Ok(())
    }

    /// Statistics of just the tensors of `graph`. Those that `self` lacks are measured on `samples`, or else follow from
    /// their operands' ranges.
    pub(crate) fn for_graph(
        &self,
        graph: &Graph,
        samples: &dyn Samples,
        progress: &dyn Progress,
        warnings: &mut Vec<Warning>,
    ) -> Result<Observed> {
        let measure = || observe_all(graph, samples, progress);
        let mut fallback = Fallback::new((samples.count() > 0).then_some(&measure));
        let mut parts = Vec::new();
        if !self.by_op.is_empty() {
            parts.push(migrate(&self.by_op, graph, &mut fallback)?);
        }
        if !self.tensors.is_empty() || parts.is_empty() {
            parts.push(self.matched(graph)?.completed(graph, &mut fallback)?);
        }
        let is_lacking =
            |&value: &ValueId| is_activation(graph, value) && parts.iter().any(|part| part.of(value).is_none());
        if let Some(value) = graph.value_ids().find(is_lacking) {
            return Err(underivable(graph, value));
        }
        warnings.extend(fallback.warning(graph));
        Ok(parts.into_iter().reduce(|all, part| all.merged(&part)).unwrap_or_default())
    }

    fn matched(&self, graph: &Graph) -> Result<Observed> {
        let saved = |value: ValueId| {
            let tensor = self.tensors.get(&graph.identity(value)?.to_string())?;
            (is_activation(graph, value) && tensor.fits(graph.shape(value))).then(|| tensor.clone())
        };
        let observed = Observed(graph.value_ids().map(saved).collect());
        // No pass changes an input, so only other options can have.
        if graph.inputs().iter().any(|port| is_activation(graph, port.value) && observed.of(port.value).is_none()) {
            return Err(other_inputs());
        }
        Ok(observed)
    }
}

fn can_merge(some: &BTreeMap<String, TensorStatistics>, others: &BTreeMap<String, TensorStatistics>) -> bool {
    let [own, theirs] = [some, others].map(|tensors| tensors.iter().map(|(key, tensor)| (key, tensor.min.len())));
    some.is_empty() || others.is_empty() || own.eq(theirs)
}

fn mismatch(message: &str) -> Error {
    Error::data(message).help("calibrate again, with the same model and the same --input, --output and layout options")
}

pub(super) fn other_inputs() -> Error {
    mismatch("the statistics were made with options that give other inputs")
}

fn underivable(graph: &Graph, value: ValueId) -> Error {
    let error = Error::data("the statistics lack a tensor: another release or other options gave another graph");
    let error = error.help("add --data with some samples, or calibrate again with the options of this conversion");
    graph.producer(value).into_iter().fold(error, |error, node| error.at(&node.trace))
}
