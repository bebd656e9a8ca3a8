//! How much noise each layer adds to the outputs, and so the order in which layers are worth raising.

use std::collections::BTreeMap;

use itertools::Itertools;
use quantize_graph::{Graph, Node, NodeId, Result};

use crate::calibration::{Observed, is_activation};
use crate::cost::{ELEMENT_COST, affordable_samples, node_cost};
use crate::measure::BEST_DECIBELS;
use crate::plan::{Assignment, NodePlan, Plan};
use crate::ranges::{Ranges, Saturation};
use crate::recovery::{Candidate, Judge};
use crate::{Precision, Progress, Settings};

/// The fewest and the most samples on which each layer's effect is measured: slow models get few.
const SAMPLES: (usize, usize) = (2, 12);
/// Past this many layers, neighbours are measured together.
const MOST_MEASUREMENTS: usize = 400;

/// The nodes that one source name selects.
pub(super) struct Layer<'g> {
    pub name: &'g str,
    pub nodes: Vec<NodeId>,
    /// What it adds to the outputs when it alone is quantized, as a share of their signal.
    pub noise: f64,
    /// The worst output's figure then.
    pub figure_alone: f64,
}

/// The layers that `start` quantizes and that no recipe has decided.
pub(super) fn open_layers<'a>(start: &'a Candidate) -> Vec<Layer<'a>> {
    let (graph, selected) = (&*start.choices.graph, &start.choices.assignment.selected);
    let mut by_name: BTreeMap<&str, Vec<NodeId>> = BTreeMap::new();
    for node in graph.nodes().filter(|node| !node.op.steers()) {
        node.trace.names().for_each(|name| by_name.entry(name).or_default().push(node.id));
    }
    let is_open = |name: &&str| by_name[name].iter().all(|node| selected[node.index()].is_none());
    let name_of = |node: &'a Node| node.trace.names().filter(is_open).min_by_key(|name| by_name[name].len());
    let names = graph
        .nodes()
        .filter(|node| start.plan.nodes[node.id.index()].precision < Precision::Float32 && !node.op.steers())
        .filter_map(name_of)
        .unique();
    names.map(|name| Layer { name, nodes: by_name[name].clone(), noise: 0.0, figure_alone: BEST_DECIBELS }).collect()
}

/// Quantizes each of `layers` alone, as `start` does, and notes what `judge` makes of it.
pub(super) fn measure(
    layers: &mut [Layer<'_>],
    judge: &Judge<'_>,
    start: &Candidate,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<()> {
    let graph = &*start.choices.graph;
    let samples = (affordable_samples(graph) / 2).clamp(SAMPLES.0, SAMPLES.1);
    let no_ranges = Ranges::new(graph, &Observed::default(), Saturation::Exact);
    let float = Plan::new(graph, &Assignment::float(graph), &no_ranges, &Settings::default(), &|_| None)?;
    let rounds = |node: &NodeId| {
        let node = graph.node(*node);
        !node.op.only_moves() || node.inputs.len() > 1
    };
    let mut rounding = layers.iter_mut().filter(|layer| layer.nodes.iter().any(rounds)).collect_vec();
    let together = rounding.len().div_ceil(MOST_MEASUREMENTS).max(1);
    progress.begin("measuring each layer", rounding.len().div_ceil(together));
    for batch in rounding.chunks_mut(together) {
        let mut plan = float.clone();
        for &node in batch.iter().flat_map(|layer| &layer.nodes) {
            plan.nodes[node.index()] = alone(&start.plan.nodes[node.index()], &float.nodes[node.index()], settings);
        }
        let score = judge.score_on(graph, &plan, samples)?;
        for layer in batch {
            (layer.noise, layer.figure_alone) = (score.noise / together as f64, score.lowest_figure());
        }
        progress.advance()?;
    }
    Ok(())
}

/// A step that rounds as `quantized` does, for use among float neighbours.
///
/// Eight-bit weights of int8 layers are left as floats: they were fitted to quantized neighbours, and
/// what they add is small beside the rounding of activations.
fn alone(quantized: &NodePlan, float: &NodePlan, settings: &Settings) -> NodePlan {
    let has_fine_weights = quantized.weight_format.is_some() && !settings.four_bit_weights && !settings.per_tensor;
    if quantized.precision != Precision::Int8 || !has_fine_weights {
        return quantized.clone();
    }
    let operands = [&quantized.operands[..1], &float.operands[1..]].concat();
    NodePlan { operands, results: quantized.results.clone(), ..float.clone() }
}

/// Orders layers by the noise that raising them removes for its cost, which includes the conversions
/// around them and so falls once their neighbours have risen.
pub(super) fn by_worth<'g>(graph: &Graph, mut layers: Vec<Layer<'g>>) -> Vec<Layer<'g>> {
    let mut is_raised = vec![false; graph.node_count()];
    let mut ordered = Vec::new();
    let at_once = layers.len().div_ceil(MOST_MEASUREMENTS);
    while !layers.is_empty() {
        let worth = |layer: &Layer<'_>| {
            layer.noise / layer.nodes.iter().map(|&node| cost(graph, graph.node(node), &is_raised)).sum::<f64>()
        };
        // Non-negative floats order as their bits do.
        layers.sort_by_cached_key(|layer| std::cmp::Reverse(worth(layer).to_bits()));
        for layer in layers.drain(..at_once.min(layers.len())) {
            layer.nodes.iter().for_each(|node| is_raised[node.index()] = true);
            ordered.push(layer);
        }
    }
    ordered
}

fn cost(graph: &Graph, node: &Node, is_raised: &[bool]) -> f64 {
    let elements = |value| graph.ty(value).elements() as f64;
    let is_low = |neighbour: &Node| !is_raised[neighbour.id.index()];
    let converted_in =
        node.inputs.iter().filter(|&&input| !is_activation(graph, input) || graph.producer(input).is_some_and(is_low));
    let converted_out = node.outputs.iter().filter(|&&output| graph.users(output).any(is_low));
    let touched: f64 = converted_in.chain(converted_out).map(|&value| elements(value)).sum();
    node_cost(graph, node) + ELEMENT_COST * touched
}
