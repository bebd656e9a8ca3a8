//! The layers that may rise, and how much noise each adds to the outputs on each rung.

use std::collections::BTreeMap;

use itertools::Itertools;
use quantize_graph::{DType, Graph, Node, NodeId, Op, Result, ValueId};
use quantize_targets::WORTH_SHRINKING;

use super::ladder::Rung;
use crate::calibration::Observed;
use crate::measure::{BEST_DECIBELS, decibels};
use crate::plan::{Assignment, NodePlan, Operand, Plan};
use crate::ranges::{Ranges, Saturation};
use crate::recovery::{Candidate, Judge};
use crate::selectors::Matchers;
use crate::sensitivity::Influence;
use crate::{Precision, Progress, Settings};

/// On how many samples each layer's effect is measured.
const SAMPLES: usize = 12;
/// Past this many layers, neighbours are measured together.
const MOST_MEASUREMENTS: usize = 400;
/// The noise of weights in float16, as a share of that of the layer before it rose.
const FLOAT16_SHARE: f64 = 1e-4;

/// The nodes that one source name selects.
pub(super) struct Layer<'g> {
    pub name: &'g str,
    pub nodes: Vec<NodeId>,
    /// What it adds to the outputs when it alone is quantized, as a share of their signal.
    pub noise: f64,
    /// The same on each rung.
    pub noises: Vec<f64>,
    /// The worst output's figure when it alone is quantized, and has not risen.
    pub figure_alone: f64,
}

impl Layer<'_> {
    /// Whether it has constants that a precision can store narrow.
    pub fn has_weights(&self, graph: &Graph) -> bool {
        let is_large = |&input: &_| {
            graph.constant(input).is_some_and(|it| it.dtype().is_float() && it.elements() >= WORTH_SHRINKING)
        };
        let mut nodes = self.nodes.iter().map(|&node| graph.node(node));
        nodes.any(|node| {
            node.op.weight_axis().is_some() || matches!(node.op, Op::Lstm { .. }) || node.inputs.iter().any(is_large)
        })
    }
}

/// The layers that `start` quantizes and that no recipe has decided.
pub(super) fn open_layers<'a>(start: &'a Candidate, settings: &Settings) -> Vec<Layer<'a>> {
    let graph = &*start.choices.graph;
    let matchers = Matchers::new(&settings.selectors, graph);
    let mut by_name: BTreeMap<&str, Vec<NodeId>> = BTreeMap::new();
    for node in graph.nodes().filter(|node| !node.op.steers()) {
        node.trace.names().for_each(|name| by_name.entry(name).or_default().push(node.id));
    }
    let is_open = |name: &&str| by_name[name].iter().all(|&node| !matchers.is_decided(graph.node(node)));
    let name_of = |node: &'a Node| node.trace.names().filter(is_open).min_by_key(|name| by_name[name].len());
    let names = graph
        .nodes()
        .filter(|node| start.plan.nodes[node.id.index()].precision < Precision::Float32 && !node.op.steers())
        .filter_map(name_of)
        .unique();
    let layer = |name| Layer {
        name,
        nodes: by_name[name].clone(),
        noise: 0.0,
        noises: Vec::new(),
        figure_alone: BEST_DECIBELS,
    };
    names.map(layer).collect()
}

/// Where a layer's noise is learned from.
pub(super) enum Evidence<'e, 'a> {
    /// Running the model with that layer alone quantized. It sees what no gradient does, and takes a run for each layer.
    Runs(&'e Judge<'a>),
    Gradients(&'e Influence),
    /// The model is too large for either.
    Nothing,
}

/// Fills in the noises of `layers`, as `start` has them and on each of `rungs`.
pub(super) fn assess(
    layers: &mut [Layer<'_>],
    rungs: &[Rung],
    evidence: &Evidence<'_, '_>,
    start: &Candidate,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<()> {
    let graph = &*start.choices.graph;
    let effects = |layers: &[Layer<'_>], plan: &Plan| match evidence {
        Evidence::Runs(judge) => measure(layers, judge, graph, plan, settings, progress),
        Evidence::Gradients(influence) => {
            Ok(layers.iter().map(|layer| foresee(layer, influence, graph, plan)).collect())
        }
        Evidence::Nothing => Ok(layers.iter().map(|layer| guess(layer, plan)).collect()),
    };
    let as_they_are = effects(layers, &start.plan)?;
    for (layer, (noise, figure)) in layers.iter_mut().zip(as_they_are) {
        (layer.noise, layer.figure_alone) = (noise, figure);
    }
    for rung in rungs {
        let noises = match rung.precision {
            Precision::Float32 => vec![0.0; layers.len()],
            Precision::Float16 => layers.iter().map(|layer| FLOAT16_SHARE * layer.noise).collect(),
            _ => {
                let raised = settings.with_selectors(layers.iter().map(|layer| rung.selector(layer.name)));
                effects(layers, &start.replanned(&raised)?)?.into_iter().map(|(noise, _)| noise).collect_vec()
            }
        };
        layers.iter_mut().zip(noises).for_each(|(layer, noise)| layer.noises.push(noise));
    }
    Ok(())
}

/// Quantizes each of `layers` alone, as `plan` does. Gives its noise, and the worst output's figure.
fn measure(
    layers: &[Layer<'_>],
    judge: &Judge<'_>,
    graph: &Graph,
    plan: &Plan,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Vec<(f64, f64)>> {
    let no_ranges = Ranges::new(graph, &Observed::default(), Saturation::Exact);
    let float = Plan::new(graph, &Assignment::float(graph), &no_ranges, &Settings::default(), &|_| None)?;
    let rounds = |node: &NodeId| {
        let (step, node) = (&plan.nodes[node.index()], graph.node(*node));
        let is_narrow = |operand: &Operand| operand.ty().is_quantized() || operand.ty().dtype == DType::F16;
        (!node.op.only_moves() || node.inputs.len() > 1) && step.operands.iter().any(is_narrow)
    };
    let rounding = layers.iter().positions(|layer| layer.nodes.iter().any(rounds)).collect_vec();
    let together = rounding.len().div_ceil(MOST_MEASUREMENTS).max(1);
    progress.begin("measuring each layer", rounding.len().div_ceil(together));
    let mut effects = vec![(0.0, BEST_DECIBELS); layers.len()];
    for batch in rounding.chunks(together) {
        let mut partly = float.clone();
        for &node in batch.iter().flat_map(|&layer| &layers[layer].nodes) {
            partly.nodes[node.index()] = alone(&plan.nodes[node.index()], &float.nodes[node.index()], settings);
        }
        let score = judge.score_on(graph, &partly, SAMPLES)?;
        batch.iter().for_each(|&layer| effects[layer] = (score.noise / together as f64, score.lowest_figure()));
        progress.advance()?;
    }
    Ok(effects)
}

/// A step that rounds as `quantized` does, for use among float neighbours.
///
/// Eight-bit weights of int8 layers are left as floats: they were fitted to quantized neighbours, and
/// what they add is small beside the rounding of activations.
fn alone(quantized: &NodePlan, float: &NodePlan, settings: &Settings) -> NodePlan {
    let has_eight_bits = quantized.weight_format.as_ref().is_some_and(|it| it.dtype == DType::I8);
    if quantized.precision != Precision::Int8 || !has_eight_bits || settings.per_tensor {
        return quantized.clone();
    }
    let operands = [&quantized.operands[..1], &float.operands[1..]].concat();
    NodePlan { operands, results: quantized.results.clone(), ..float.clone() }
}

/// The same two figures as [`measure`] gives, to first order. A tensor's rounding counts half for the op that makes it and
/// half for those that read it, since both must rise to be rid of it.
fn foresee(layer: &Layer<'_>, influence: &Influence, graph: &Graph, plan: &Plan) -> (f64, f64) {
    let of_node = |&id: &NodeId| {
        let (node, step) = (graph.node(id), &plan.nodes[id.index()]);
        if node.op.only_moves() {
            return 0.0;
        }
        let mut noise: f64 =
            node.outputs.iter().zip(&step.results).map(|(&y, ty)| influence.rounding_noise(y, ty) / 2.0).sum();
        for (&x, operand) in node.inputs.iter().zip(&step.operands) {
            noise += match operand {
                Operand::Activation(ty) => {
                    let shares = if is_computed(graph, x) { 2 * graph.users(x).len() } else { graph.users(x).len() };
                    influence.rounding_noise(x, ty) / shares as f64
                }
                Operand::Constant(weights) if node.op.weight_axis().is_some() && x == node.input(1) => {
                    let is_hybrid = step.precision.integer_type().is_none() && step.reads_directly(node, weights);
                    let of_input =
                        if is_hybrid && weights.ty().is_quantized() { influence.dynamic_noise(node) } else { 0.0 };
                    influence.weight_noise(node, weights) + of_input
                }
                Operand::Constant(_) => 0.0,
            };
        }
        noise
    };
    let noise = layer.nodes.iter().map(of_node).sum::<f64>();
    // So that a layer which no gradient reaches still has its turn.
    let noise = if noise.is_finite() { noise + guess(layer, plan).0 * 1e-6 } else { 1.0 };
    (noise, decibels(1.0, noise))
}

/// Whether arithmetic made `value`, and it is not just an input that was moved.
fn is_computed(graph: &Graph, value: ValueId) -> bool {
    !graph.is_moved_input(value)
}

/// By the precisions alone.
fn guess(layer: &Layer<'_>, plan: &Plan) -> (f64, f64) {
    let of_node = |node: &NodeId| match &plan.nodes[node.index()] {
        step if step.weight_format.as_ref().is_some_and(|it| it.dtype == DType::I4) => 1e-2,
        step if step.precision == Precision::Int8 => 1e-3,
        step if step.weight_format.is_some() => 1e-4,
        _ => 1e-8,
    };
    let noise = layer.nodes.iter().map(of_node).sum();
    (noise, decibels(1.0, noise))
}
