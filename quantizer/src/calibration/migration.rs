//! Fits saved statistics to a graph that another release, with other passes, would have built differently.
//!
//! A key names a source node and an op, and says nothing of what the op computes. So where a source node is now made of
//! other ops, even a key that still exists may stand for another tensor. Only the node's result is sure to be the same.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use quantize_graph::{Error, Graph, Result, ValueId, Warning};

use super::statistics::{channel_count, keys, mismatch};
use super::{Statistics, TensorStatistics, bounds, calibrate};
use crate::{Progress, Samples};

/// The statistics that are known so far.
pub(super) type Known = HashMap<ValueId, TensorStatistics>;

/// What tells a tensor from the others of its source node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place<'k> {
    op: &'k str,
    /// How many ops of that kind come before it.
    repeat: usize,
}

impl Statistics {
    /// Statistics of just the tensors of `graph`. Those that `self` lacks are measured on `samples`, or else follow from
    /// their operands' ranges.
    pub fn migrated(
        &self,
        graph: &Graph,
        samples: Option<&dyn Samples>,
        progress: &dyn Progress,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let keys = keys(graph).collect_vec();
        let mut known = self.still_valid(graph, &keys)?;
        let lacking = keys.iter().filter(|(value, _)| !known.contains_key(value)).collect_vec();
        if let Some(samples) = samples.filter(|_| !lacking.is_empty()) {
            let mut measured = calibrate(graph, samples, progress)?.tensors;
            known.extend(lacking.iter().filter_map(|(value, key)| Some((*value, measured.remove(key)?))));
            let warning = Warning::new("the statistics lack these tensors, so their ranges are those of --data")
                .listing(lacking.iter().map(|(value, _)| graph.label(*value)).dedup());
            warnings.push(warning.help("calibrate again, with this release and these options"));
        }
        // Operands come before their readers.
        for &&(value, _) in &lacking {
            if !known.contains_key(&value) {
                let derived = bounds::from_operands(graph, value, &known).ok_or_else(|| underivable(graph, value))?;
                known.insert(value, derived);
            }
        }
        let tensors = keys.iter().filter_map(|(value, key)| Some((key.clone(), known.remove(value)?))).collect();
        Ok(Self { samples: self.samples, tensors })
    }

    /// The saved statistics that are sure to be about tensors of `graph`.
    fn still_valid(&self, graph: &Graph, keys: &[(ValueId, String)]) -> Result<Known> {
        let mut known = Known::new();
        let mut saved: BTreeMap<&str, &TensorStatistics> =
            self.tensors.iter().map(|(key, tensor)| (key.as_str(), tensor)).collect();
        let mut wanted: HashMap<&str, BTreeMap<Place<'_>, ValueId>> = HashMap::new();
        for (value, key) in keys {
            if graph.producer(*value).is_some() {
                let (source, place) = split_key(key);
                wanted.entry(source).or_default().insert(place, *value);
            } else {
                // No pass changes an input, so only other options can have.
                let input = saved.remove(key.as_str()).filter(|tensor| fits(graph, *value, tensor));
                let input =
                    input.ok_or_else(|| mismatch("the statistics were made with options that give other inputs"))?;
                known.insert(*value, input.clone());
            }
        }
        let mut by_source: HashMap<&str, BTreeMap<Place<'_>, &TensorStatistics>> = HashMap::new();
        for (key, tensor) in saved {
            let (source, place) = split_key(key);
            by_source.entry(source).or_default().insert(place, tensor);
        }
        for (source, wanted) in wanted {
            let Some(saved) = by_source.get(source) else { continue };
            let pairs = wanted.values().copied().zip(saved.values().copied());
            if wanted.keys().eq(saved.keys()) && pairs.clone().all(|(value, tensor)| fits(graph, value, tensor)) {
                known.extend(pairs.map(|(value, tensor)| (value, tensor.clone())));
            } else if !source.is_empty() {
                known.extend(result_of_source(graph, source, &wanted, saved));
            }
        }
        Ok(known)
    }
}

/// The one tensor that other nodes read from `source`, with its saved statistics if it is clear which those are.
fn result_of_source(
    graph: &Graph,
    source: &str,
    wanted: &BTreeMap<Place<'_>, ValueId>,
    saved: &BTreeMap<Place<'_>, &TensorStatistics>,
) -> Option<(ValueId, TensorStatistics)> {
    let is_result = |value: ValueId| {
        graph.is_output(value) || graph.users(value).any(|user| user.trace.names().all(|name| name != source))
    };
    let (_, &value) = wanted.iter().filter(|(_, value)| is_result(**value)).exactly_one().ok()?;
    let tensor = saved.values().exactly_one().ok().filter(|tensor| fits(graph, value, tensor))?;
    Some((value, (*tensor).clone()))
}

/// Splits `source OP #repeat`.
fn split_key(key: &str) -> (&str, Place<'_>) {
    let numbered = key.rsplit_once(" #").and_then(|(name, repeat)| Some((name, repeat.parse().ok()?)));
    let (name, repeat) = numbered.unwrap_or((key, 0));
    let (source, op) = name.rsplit_once(' ').unwrap_or(("", name));
    (source, Place { op, repeat })
}

fn fits(graph: &Graph, value: ValueId, tensor: &TensorStatistics) -> bool {
    tensor.min.len() == channel_count(graph.shape(value))
}

fn underivable(graph: &Graph, value: ValueId) -> Error {
    let error = Error::data("the statistics lack a tensor: another release or other options gave another graph");
    let error = error.help("add --data with some samples, or calibrate again with the options of this conversion");
    graph.producer(value).into_iter().fold(error, |error, node| error.at(&node.trace))
}
