//! Reads statistics of version 1, whose keys were made from the passes' result and not from identities.
//!
//! A key names a source node and an op, and says nothing of what the op computes. So where a source node is now made of
//! other ops, even a key that still exists may stand for another tensor. Only the node's result is sure to be the same.
//! And a tensor under an unchanged key may hold other values, if a scale no longer moves past it or a mask was tamed.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use quantize_graph::{Binary, Graph, Op, Result, ValueId};

use super::bounds::{Bound, Fit};
use super::statistics::other_inputs;
use super::{Fallback, Observed, TensorStatistics, is_activation};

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

/// The statistics of the tensors of `graph`, as far as `tensors` and `fallback` have them.
pub(super) fn migrate(
    tensors: &BTreeMap<String, TensorStatistics>,
    graph: &Graph,
    fallback: &mut Fallback<'_>,
) -> Result<Observed> {
    let keys = keys(graph).collect_vec();
    let mut saved = matched(tensors, graph, &keys)?;
    let mut known: HashMap<ValueId, Bound> = HashMap::new();
    // Operands come before their readers.
    for &(value, _) in &keys {
        let follows_change =
            graph.producer(value).is_some_and(|node| node.inputs.iter().any(|&input| fallback.has_served(input)));
        let saved = saved.remove(&value);
        let has_saved = saved.is_some();
        let needs_bound = !has_saved || follows_change || may_hold_mask(graph, value);
        let bound = if needs_bound { Bound::from_operands(graph, value, &known) } else { None };
        let is_doubtful = |saved: &_| bound.as_ref().is_some_and(|bound| contradicts(bound, saved, follows_change));
        let found = match saved.filter(|saved| !is_doubtful(saved)) {
            Some(saved) => Some(Bound::observed(saved)),
            None => fallback.serve(value, bound.filter(|bound| bound.fit != Fit::Loose || has_saved))?,
        };
        known.extend(found.map(|found| (value, found)));
    }
    Ok(Observed::of_bounds(graph, known))
}

/// Names each activation after the last source node that it stands for, and the op that makes it.
fn keys(graph: &Graph) -> impl Iterator<Item = (ValueId, String)> {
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

/// The saved statistics whose keys point to tensors of `graph`.
fn matched(tensors: &BTreeMap<String, TensorStatistics>, graph: &Graph, keys: &[(ValueId, String)]) -> Result<Saved> {
    let mut known = Saved::new();
    let mut saved: BTreeMap<&str, &TensorStatistics> =
        tensors.iter().map(|(key, tensor)| (key.as_str(), tensor)).collect();
    let mut wanted: HashMap<&str, BTreeMap<Place<'_>, ValueId>> = HashMap::new();
    for (value, key) in keys {
        if graph.producer(*value).is_some() {
            let (source, place) = split_key(key);
            wanted.entry(source).or_default().insert(place, *value);
        } else {
            // No pass changes an input, so only other options can have.
            let input = saved.remove(key.as_str()).filter(|tensor| tensor.fits(graph.shape(*value)));
            let input = input.ok_or_else(other_inputs)?;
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
        if wanted.keys().eq(saved.keys()) && pairs.clone().all(|(value, tensor)| tensor.fits(graph.shape(value))) {
            known.extend(pairs.map(|(value, tensor)| (value, tensor.clone())));
        } else if !source.is_empty() {
            known.extend(result_of_source(graph, source, &wanted, saved));
        }
    }
    Ok(known)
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
    let tensor = saved.values().exactly_one().ok().filter(|tensor| tensor.fits(graph.shape(value)))?;
    Some((value, (*tensor).clone()))
}

/// Splits `source OP #repeat`.
fn split_key(key: &str) -> (&str, Place<'_>) {
    let numbered = key.rsplit_once(" #").and_then(|(name, repeat)| Some((name, repeat.parse().ok()?)));
    let (name, repeat) = numbered.unwrap_or((key, 0));
    let (source, op) = name.rsplit_once(' ').unwrap_or(("", name));
    (source, Place { op, repeat })
}
