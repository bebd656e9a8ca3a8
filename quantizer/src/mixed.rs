//! Automatic mixed precision: raises the cheapest set of layers that reaches a wanted SQNR.
//!
//! Each layer is quantized alone, to learn how much noise it adds to the outputs. Layers are then put in
//! order of noise removed for time spent, and a bisection finds how many of them it takes. Every trial
//! is a whole conversion with those layers overridden, so a recipe that names them gives the same model.

use std::collections::BTreeMap;

use itertools::Itertools;
use quantize_graph::{Error, ErrorKind, Graph, Node, NodeId, Result, RuntimeVersion, Target};

use crate::calibration::{Observed, is_activation};
use crate::cost::{ELEMENT_COST, node_cost};
use crate::plan::{Plan, Step};
use crate::ranges::{Ranges, Saturation};
use crate::recovery::{Candidate, Recovery, Score};
use crate::{Override, Precision, Raised, Settings};

/// Samples on which each layer's effect is measured.
const SAMPLES: usize = 6;
/// Past this many layers, neighbours are measured together.
const MOST_MEASUREMENTS: usize = 400;
/// The judge compares large outputs on a part of their elements, so it keeps a little in hand.
const MARGIN: f64 = 0.05;

/// The nodes that one source name selects.
struct Layer<'g> {
    name: &'g str,
    nodes: Vec<NodeId>,
    /// What it adds to the outputs when it alone is quantized, as a share of their signal.
    noise: f64,
    sqnr_alone: f64,
}

/// The candidate whose outputs all reach `wanted`, what was raised for it, and the settings that give it.
/// `start` is the model with nothing raised.
pub(crate) fn raise(
    recovery: &Recovery<'_>,
    start: Candidate,
    wanted: f64,
    settings: &Settings,
) -> Result<(Candidate, Vec<Raised>, Settings)> {
    // Large numbers in one part of an output must not hide the loss of another part.
    let suffices = |score: &Score| score.outputs.iter().chain(&score.parts).all(|&sqnr| sqnr >= wanted + MARGIN);
    if suffices(&start.score) {
        return Ok((start, Vec::new(), settings.clone()));
    }
    let layers = by_worth(recovery.graph, measure(recovery, &start, settings)?);
    // Each move takes one layer up one rung, and all layers take a rung before any takes the next.
    let rungs = rungs(settings).iter().copied().filter(|&rung| rung > settings.scheme.precision());
    let moves = rungs.cartesian_product(&layers).collect_vec();
    let standing = |count: usize| &moves[count.saturating_sub(layers.len())..count];
    let settings_after = |count: usize| {
        let raised = standing(count).iter().map(|(rung, layer)| Override {
            nodes: layer.nodes.clone(),
            precision: Some(*rung),
            range: None,
        });
        Settings { overrides: settings.overrides.iter().cloned().chain(raised).collect(), ..settings.clone() }
    };
    let attempt = |count: usize| recovery.best(&settings_after(count)).map(|(best, _)| best);

    let (mut too_few, mut enough, mut found) = (0, 0, start);
    while !suffices(&found.score) && enough < moves.len() {
        (too_few, enough) = (enough, enough + layers.len());
        found = attempt(enough)?;
    }
    check_reached(&found, wanted)?;
    while enough - too_few > 1 && suffices(&found.score) {
        // Few layers are usually at fault, so look at the near end first.
        let count = too_few + (enough - too_few).div_ceil(3);
        match attempt(count)? {
            candidate if suffices(&candidate.score) => (enough, found) = (count, candidate),
            _ => too_few = count,
        }
    }
    let raised = |&(precision, layer): &(Precision, &Layer<'_>)| Raised {
        name: layer.name.to_owned(),
        precision,
        sqnr_alone: layer.sqnr_alone,
    };
    Ok((found, standing(enough).iter().map(raised).collect(), settings_after(enough)))
}

/// What a layer can be raised to, from the cheapest on. LiteRT runs float faster than int16, which
/// XNNPACK lacks; an NPU has no float at all.
fn rungs(settings: &Settings) -> &'static [Precision] {
    const FIRST_WITH_FLOAT16: RuntimeVersion = RuntimeVersion(1, 15);
    match settings.target {
        Target::LiteRt if settings.runtime.is_some_and(|runtime| runtime < FIRST_WITH_FLOAT16) => &[Precision::Float32],
        Target::LiteRt => &[Precision::Float16, Precision::Float32],
        Target::Micro => &[Precision::Int16, Precision::Float32],
        Target::EthosU55 | Target::EthosU85 => &[Precision::Int16],
    }
}

fn check_reached(closest: &Candidate, wanted: f64) -> Result<()> {
    let outputs = closest.choices.graph.outputs().iter().zip(&closest.score.outputs);
    let Some((port, &reached)) = outputs.min_by(|a, b| a.1.total_cmp(b.1)).filter(|(_, reached)| **reached < wanted)
    else {
        return Ok(());
    };
    let message = format!(
        "{wanted} dB is out of reach: the best is {reached:.1} dB for output {}, with every layer as precise as the target allows",
        port.name
    );
    let help = format!("ask for --min-sqnr {} or less, or choose another --target or --io", (reached - 0.5).floor());
    Err(Error::new(ErrorKind::Accuracy, message).help(help))
}

fn measure<'a>(recovery: &Recovery<'a>, start: &Candidate, settings: &Settings) -> Result<Vec<Layer<'a>>> {
    let graph = recovery.graph;
    let mut by_name: BTreeMap<&str, Vec<NodeId>> = BTreeMap::new();
    for node in graph.nodes() {
        node.trace.names().for_each(|name| by_name.entry(name).or_default().push(node.id));
    }
    // What a recipe has decided stays as it is.
    let mut is_decided = vec![false; graph.node_count()];
    settings
        .overrides
        .iter()
        .filter(|rule| rule.precision.is_some())
        .flat_map(|rule| &rule.nodes)
        .for_each(|node| is_decided[node.index()] = true);
    let is_open = |name: &&str| by_name[name].iter().all(|node| !is_decided[node.index()]);
    let name_of = |node: &'a Node| node.trace.names().filter(is_open).min_by_key(|name| by_name[name].len());
    let names = graph
        .nodes()
        .filter(|node| start.plan.steps[node.id.index()].precision < Precision::Float32)
        .filter_map(name_of)
        .unique();
    let mut layers = names
        .map(|name| Layer { name, nodes: by_name[name].clone(), noise: 0.0, sqnr_alone: Score::BEST })
        .collect_vec();

    let equalized = &*start.choices.graph;
    let no_ranges = Ranges::new(equalized, &Observed::default(), Saturation::Exact);
    let float =
        Plan::new(equalized, &vec![Precision::Float32; graph.node_count()], &no_ranges, &Settings::default(), &|_| {
            None
        })?;
    let rounds = |node: &NodeId| {
        let node = graph.node(*node);
        !node.op.only_moves() || node.inputs.len() > 1
    };
    let mut rounding = layers.iter_mut().filter(|layer| layer.nodes.iter().any(rounds)).collect_vec();
    let together = rounding.len().div_ceil(MOST_MEASUREMENTS).max(1);
    recovery.progress.begin("measuring each layer", rounding.len().div_ceil(together));
    for batch in rounding.chunks_mut(together) {
        let mut plan = float.clone();
        for &node in batch.iter().flat_map(|layer| &layer.nodes) {
            plan.steps[node.index()] = alone(&start.plan.steps[node.index()], &float.steps[node.index()], settings);
        }
        let score = recovery.judge.score_on(equalized, &plan, SAMPLES)?;
        for layer in batch {
            (layer.noise, layer.sqnr_alone) =
                (score.noise / together as f64, score.outputs.iter().copied().fold(Score::BEST, f64::min));
        }
        recovery.progress.advance()?;
    }
    Ok(layers)
}

/// A step that rounds as `quantized` does, for use among float neighbours.
///
/// Eight-bit weights of int8 layers are left as floats: they were fitted to quantized neighbours, and
/// what they add is small beside the rounding of activations.
fn alone(quantized: &Step, float: &Step, settings: &Settings) -> Step {
    let has_fine_weights = quantized.weight_format.is_some() && !settings.four_bit_weights && !settings.per_tensor;
    if quantized.precision != Precision::Int8 || !has_fine_weights {
        return quantized.clone();
    }
    let operands = [&quantized.operands[..1], &float.operands[1..]].concat();
    Step { operands, results: quantized.results.clone(), ..float.clone() }
}

/// Orders layers by the noise that raising them removes for its cost, which includes the conversions
/// around them and so falls once their neighbours have risen.
fn by_worth<'g>(graph: &Graph, mut layers: Vec<Layer<'g>>) -> Vec<Layer<'g>> {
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
