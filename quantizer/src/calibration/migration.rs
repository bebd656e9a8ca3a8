//! Fits saved statistics to a graph that another release, with other passes, would have built differently.
//!
//! A key names a source node and an op, and says nothing of what the op computes. So where a source node is now made of
//! other ops, even a key that still exists may stand for another tensor. Only the node's result is sure to be the same.
//! And a tensor under an unchanged key may hold other values, if a scale no longer moves past it or a mask was tamed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;
use quantize_graph::{Binary, Error, Graph, Op, Result, ValueId, Warning};

use super::bounds::{Bound, Fit};
use super::statistics::{channel_count, keys, mismatch};
use super::{Statistics, TensorStatistics, calibrate};
use crate::{Progress, Samples};

/// A saved range that is this many times wider than its operands allow was made with other constants.
const STALE_FACTOR: f32 = 2.0;

type Saved = HashMap<ValueId, TensorStatistics>;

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
        let mut saved = self.matched(graph, &keys)?;
        let mut known: HashMap<ValueId, Bound> = HashMap::new();
        let mut replaced = BTreeSet::new();
        let mut measured = None;
        // Operands come before their readers.
        for (value, key) in &keys {
            let follows_change =
                graph.producer(*value).is_some_and(|node| node.inputs.iter().any(|input| replaced.contains(input)));
            let saved = saved.remove(value);
            let has_saved = saved.is_some();
            let needs_bound = !has_saved || follows_change || may_hold_mask(graph, *value);
            let bound = if needs_bound { Bound::from_operands(graph, *value, &known) } else { None };
            let is_doubtful = |saved: &_| bound.as_ref().is_some_and(|bound| contradicts(bound, saved, follows_change));
            if let Some(saved) = saved.filter(|saved| !is_doubtful(saved)) {
                known.insert(*value, Bound::observed(saved));
                continue;
            }
            if let Some(samples) = samples.filter(|_| measured.is_none()) {
                measured = Some(calibrate(graph, samples, progress)?.tensors);
            }
            let replacement = match &mut measured {
                Some(measured) => measured.remove(key).map(Bound::observed),
                None => bound.filter(|bound| bound.fit != Fit::Loose || has_saved),
            };
            known.insert(*value, replacement.ok_or_else(|| underivable(graph, *value))?);
            replaced.insert(*value);
        }
        if !replaced.is_empty() {
            let origin = if measured.is_some() { "come from --data" } else { "follow from their operands'" };
            let warning =
                Warning::new(format!("the statistics are of another graph, so the ranges of these layers {origin}"))
                    .listing(replaced.iter().map(|&value| graph.label(value)).dedup());
            warnings.push(warning.help("calibrate again, with this release and these options"));
        }
        let tensors = keys.iter().filter_map(|(value, key)| Some((key.clone(), known.remove(value)?.statistics)));
        Ok(Self { samples: self.samples, tensors: tensors.collect() })
    }

    /// The saved statistics whose keys point to tensors of `graph`.
    fn matched(&self, graph: &Graph, keys: &[(ValueId, String)]) -> Result<Saved> {
        let mut known = Saved::new();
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

/// Whether `value` adds, scales or selects a constant.
fn may_hold_mask(graph: &Graph, value: ValueId) -> bool {
    graph.producer(value).is_some_and(|node| {
        matches!(node.op, Op::Binary { kind: Binary::Add | Binary::Sub | Binary::Mul, .. } | Op::Select)
            && node.inputs.iter().any(|&input| graph.constant(input).is_some())
    })
}

/// Whether `saved` is less to be trusted than `bound`. After a changed operand, any bound that will do is preferred.
fn contradicts(bound: &Bound, saved: &TensorStatistics, follows_change: bool) -> bool {
    (follows_change && bound.fit != Fit::Loose)
        || saved.range().width() > STALE_FACTOR * bound.statistics.range().width()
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
