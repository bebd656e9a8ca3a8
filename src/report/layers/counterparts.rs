//! Finds the tensor of the source that each tensor of the converted graph stands for.
//!
//! Source names give the candidates. One name may cover many ops, and another converter may have changed
//! them all, so the values of one run decide among the candidates.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{Node, Op, Tensor, ValueId};
use rayon::prelude::*;

use super::{Tensors, is_real};
use crate::report::Pair;
use crate::samples::same_order;

/// How many candidates are tried for a tensor, nearest in the order of execution first.
const MAX_CANDIDATES: usize = 16;
/// How many of their elements are compared.
const MAX_ELEMENTS: usize = 1 << 14;
/// The correlation that makes a match where names and ops do not.
const MIN_CORRELATION: f64 = 0.8;

/// By the converted graph's values.
pub(super) fn find(pair: &Pair<'_>, wanted: &Tensors, got: &Tensors) -> Vec<Option<ValueId>> {
    let (source, converted) = (pair.source, pair.converted);
    let mut by_name: HashMap<(&str, usize), Vec<&Node>> = HashMap::new();
    let mut by_size: HashMap<usize, Vec<&Node>> = HashMap::new();
    for node in source.nodes().filter(|node| wanted.get(node.output()).is_some_and(is_real)) {
        let size = source.ty(node.output()).elements();
        by_size.entry(size).or_default().push(node);
        node.trace.names().for_each(|name| by_name.entry((name, size)).or_default().push(node));
    }

    let best = |node: &Node| {
        let output = got.get(node.output()).filter(|output| is_real(output))?;
        let place = node.id.index() * source.node_count() / converted.node_count();
        let named = node.trace.names().filter_map(|name| by_name.get(&(name, output.elements()))).collect_vec();
        let is_named = !named.is_empty();
        let lists = if is_named { named } else { vec![by_size.get(&output.elements())?] };
        let values = output.to_f32();
        let scored =
            lists.into_iter().flat_map(|nodes| nearest(nodes, place)).unique_by(|other| other.id).filter_map(|other| {
                let theirs = wanted.get(other.output())?;
                let is_twin = is_named && other.op == node.op && same_order(theirs.shape(), output.shape());
                let score = correlation(theirs, &values);
                (is_twin || score >= MIN_CORRELATION).then_some((is_twin, score, other.output()))
            });
        scored.max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))
    };
    let changes_type = |node: &Node| matches!(node.op, Op::Quantize | Op::Dequantize);
    let nodes = converted.nodes().collect_vec();
    let matches: Vec<_> = nodes.par_iter().map(|node| if changes_type(node) { None } else { best(node) }).collect();

    // Where the source fused two ops and the converter did not, both resemble it. The second is the one.
    let best_scores = matches
        .iter()
        .flatten()
        .map(|&(_, score, value)| (value, score))
        .into_grouping_map()
        .max_by(|_, a, b| a.total_cmp(b));
    let mut counterparts = vec![None; converted.value_count()];
    for (link, port) in pair.inputs.iter().zip(converted.inputs()).filter(|(link, _)| link.permutation.is_none()) {
        counterparts[port.value.index()] = Some(source.inputs()[link.port].value);
    }
    for (node, found) in nodes.iter().zip(matches) {
        counterparts[node.output().index()] = match found {
            Some((is_twin, score, value)) => (is_twin || score >= best_scores[&value]).then_some(value),
            None => counterparts[node.input(0).index()].filter(|_| changes_type(node)),
        };
    }
    counterparts
}

/// The few of `nodes`, which are in order, around `place`.
fn nearest<'a, 'g>(nodes: &'a [&'g Node], place: usize) -> impl Iterator<Item = &'g Node> + 'a {
    let middle = nodes.partition_point(|node| node.id.index() < place);
    let first = middle.saturating_sub(MAX_CANDIDATES / 2).min(nodes.len().saturating_sub(MAX_CANDIDATES));
    nodes[first..].iter().copied().take(MAX_CANDIDATES)
}

fn correlation(wanted: &Tensor, got: &[f32]) -> f64 {
    let wanted = wanted.to_f32();
    // An odd step visits every channel, whose number tends to be even.
    let pairs = wanted.iter().zip(got).step_by(got.len().div_ceil(MAX_ELEMENTS) | 1);
    let mut sums = [0.0; 6];
    for (a, b) in pairs.map(|(&a, &b)| (f64::from(a), f64::from(b))).filter(|(a, b)| (a + b).is_finite()) {
        sums.iter_mut().zip([1.0, a, b, a * a, a * b, b * b]).for_each(|(sum, term)| *sum += term);
    }
    let [count, a, b, aa, ab, bb] = sums;
    let correlation = (count * ab - a * b) / ((count * aa - a * a) * (count * bb - b * b)).sqrt();
    if correlation.is_finite() { correlation } else { 0.0 }
}
