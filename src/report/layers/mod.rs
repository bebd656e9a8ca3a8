//! Error by layer.
//!
//! Both graphs run on a few samples, and keep every tensor. A layer's *accumulated* error is its output
//! against its counterpart's in the source. Its *own* error is its output against the same op in float
//! on the same inputs.

mod counterparts;
mod gains;
mod histogram;
mod probe;

use std::collections::HashMap;

use itertools::Itertools;
use quantize_engine::Session;
use quantize_graph::{self as graph, DType, Graph, Node, Op, Result, Tensor, ValueId};
use quantize_quantizer::{Progress, Samples, effects_on_outputs, spread, telling_ranges};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

pub use self::histogram::Histogram;
use self::probe::{Observed, Probe};
use super::noise::Noise;
use super::{Pair, Report};
use crate::Precision;
use crate::samples::SampleSet;

/// Enough for a figure to within a decibel or so, at three runs of the model each.
const MAX_RUNS: usize = 8;
/// How many of those are traced to the outputs, at three runs each again.
const TRACED_RUNS: usize = 4;

/// One op of the converted model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layer {
    /// The first of its source names, or the name of the input that it quantizes.
    pub name: String,
    /// The TFLite op.
    pub op: String,
    /// The innermost `file:line` of the user's own code.
    pub location: Option<String>,
    /// The source nodes that were fused into it.
    pub sources: Vec<LayerSource>,
    /// The arithmetic that it uses.
    pub precision: Precision,
    /// Of its output.
    pub shape: Vec<usize>,
    /// The least and greatest value that its quantized output can hold.
    pub range: Option<(f32, f32)>,
    /// The share of its values, from 0 to 1, that fell outside that range, where later layers can tell.
    pub clipped: Option<f64>,
    /// Against the source, with the error of all the layers before it. Absent where the source has no such tensor.
    pub sqnr: Option<f64>,
    /// The lowest accumulated SQNR among the tensors that it reads.
    pub input_sqnr: Option<f64>,
    /// Against the same op in float, on the same inputs and rounded weights. Absent for a float op.
    pub own_sqnr: Option<f64>,
    /// What rounding leaves of its integer weights, estimated from their steps.
    pub weight_sqnr: Option<f64>,
    /// The outputs' SQNR if this layer alone rounded, to first order. Absent for one that rounds nothing.
    pub sqnr_alone: Option<f64>,
    /// Of its values before they are rounded and clipped.
    pub histogram: Histogram,
    /// Their least and greatest along the last axis. Neighbours are joined, to leave at most 128.
    pub channel_ranges: Vec<(f32, f32)>,
}

/// A node or layer of the source model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerSource {
    /// Its name, by which a recipe can select it.
    pub name: String,
    /// Its type in the source framework; empty when unknown.
    pub kind: String,
    /// The user's code that made it, innermost first, as `file:line in function`.
    pub stack: Vec<String>,
}

/// Every tensor of one run, by value.
struct Tensors(Vec<Option<Tensor>>);

impl Tensors {
    fn record(graph: &Graph, session: &mut Session<'_>, inputs: &[Tensor]) -> Result<Self> {
        let mut tensors = vec![None; graph.value_count()];
        session.run_observed(inputs, &mut |value, data| {
            tensors[value.index()] = Tensor::from_bytes(graph.ty(value).clone(), data.to_vec().into()).ok();
        })?;
        Ok(Self(tensors))
    }

    /// Absent for weights.
    fn get(&self, value: ValueId) -> Option<&Tensor> {
        self.0[value.index()].as_ref()
    }
}

impl Report {
    /// Fills in the layers, from a few of the given `runs` of `samples`.
    pub(crate) fn measure_layers(
        &mut self,
        pair: &Pair<'_>,
        samples: &SampleSet,
        runs: &[usize],
        progress: &dyn Progress,
    ) -> Result<()> {
        let runs = spread(runs.len(), MAX_RUNS).into_iter().map(|place| runs[place]);
        progress.begin("measuring layers", runs.len());
        let (source, converted) = pair.programs()?;
        let (mut source, mut converted) = (source.session(), converted.session());
        let mut probes: Vec<(Probe<'_>, Observed)> = Vec::new();
        let (mut traced, feeder) = (Vec::new(), pair.feeder(samples)?);
        for run in runs {
            let inputs = samples.get(run)?;
            let own_inputs = pair.converted_inputs(&feeder, run, &inputs)?;
            if traced.len() < TRACED_RUNS {
                traced.push(pair.real_inputs(&inputs, &own_inputs)?);
            }
            let (wanted, got) = rayon::join(
                || Tensors::record(pair.source, &mut source, &inputs),
                || Tensors::record(pair.converted, &mut converted, &own_inputs),
            );
            let (wanted, got) = (wanted?, got?);
            // Another run may take another branch.
            if probes.is_empty() || pair.converted.has_control_flow() {
                probes.extend(plan(pair, &wanted, &got));
                probes = probes
                    .into_iter()
                    .unique_by(|(probe, _)| probe.node.id)
                    .sorted_by_key(|(probe, _)| probe.node.id.index())
                    .collect();
            }
            probes.par_iter_mut().try_for_each(|(probe, observed)| probe.observe(&wanted, &got, observed))?;
            progress.advance()?;
        }
        self.layers = probes.par_iter().map(|(probe, observed)| layer(pair, probe, observed)).collect();
        follow_inputs(pair.converted, &probes, &mut self.layers);
        let effects = effects_on_outputs(pair.converted, &traced, progress)?;
        for (layer, (probe, _)) in self.layers.iter_mut().zip(&probes) {
            layer.sqnr_alone = effects[probe.node.id.index()];
        }
        Ok(())
    }
}

/// Fills in each layer's `input_sqnr`. An op with no figure of its own passes on that of its inputs.
fn follow_inputs(graph: &Graph, probes: &[(Probe<'_>, Observed)], layers: &mut [Layer]) {
    let mut by_node: HashMap<_, _> = probes.iter().map(|(probe, _)| probe.node.id).zip(layers).collect();
    let mut by_value = vec![None; graph.value_count()];
    for node in graph.nodes() {
        let mut sqnr = node.inputs.iter().filter_map(|input| by_value[input.index()]).reduce(f64::min);
        if let Some(layer) = by_node.remove(&node.id) {
            layer.input_sqnr = sqnr;
            sqnr = layer.sqnr.or(sqnr);
        }
        node.outputs.iter().for_each(|output| by_value[output.index()] = sqnr);
    }
}

/// A probe for each op that makes real numbers from the model's inputs.
fn plan<'g>(pair: &Pair<'g>, wanted: &Tensors, got: &Tensors) -> Vec<(Probe<'g>, Observed)> {
    let counterparts = counterparts::find(pair, wanted, got);
    let telling = telling_ranges(pair.converted);
    let is_layer =
        |node: &&Node| node.op != Op::Dequantize && !node.op.steers() && got.get(node.output()).is_some_and(is_real);
    let nodes: Vec<&Node> = pair.converted.nodes().filter(is_layer).collect();
    let probe = |node: &'g Node| {
        Probe::new(pair, node, counterparts[node.output().index()], telling[node.output().index()], got)
    };
    nodes.into_par_iter().map(|node| (probe(node), Observed::default())).collect()
}

fn is_real(tensor: &Tensor) -> bool {
    tensor.elements() > 0 && (tensor.dtype().is_float() || tensor.ty().is_quantized())
}

fn layer(pair: &Pair<'_>, probe: &Probe<'_>, observed: &Observed) -> Layer {
    let (graph, node) = (pair.converted, probe.node);
    // Glue that the quantizer added has no trace, and goes by what it reads.
    let read = graph.producer(node.input(0)).map(|producer| &producer.trace);
    let trace = read.filter(|_| node.trace.is_empty()).unwrap_or(&node.trace);
    let input = graph.inputs().iter().find(|port| port.value == node.input(0)).map(|port| port.name.as_str());
    Layer {
        name: input.filter(|_| node.op == Op::Quantize).or(trace.names().next()).unwrap_or("(unnamed)").to_owned(),
        op: node.op.name().to_owned(),
        location: trace.published_location().map(|frame| frame.to_string()),
        sources: trace.sources().map(LayerSource::of).collect(),
        precision: precision(graph, node),
        shape: graph.shape(node.output()).to_vec(),
        range: probe.range,
        clipped: probe.range.map(|_| observed.clipped as f64 / observed.count.max(1) as f64),
        sqnr: observed.accumulated.as_ref().map(|sums| if probe.is_output { sums.plain_sqnr() } else { sums.sqnr() }),
        input_sqnr: None,
        own_sqnr: observed.own.map(|noise| noise.sqnr()),
        weight_sqnr: weight_sqnr(graph, node),
        sqnr_alone: None,
        histogram: observed.bins.histogram(),
        channel_ranges: observed
            .channel_ranges
            .iter()
            .map(|&(min, max)| if min <= max { (min, max) } else { (0.0, 0.0) })
            .collect(),
    }
}

impl LayerSource {
    fn of(source: &graph::Source) -> Self {
        let line = |frame: &graph::Frame| {
            if frame.function.is_empty() { frame.to_string() } else { format!("{frame} in {}", frame.function) }
        };
        Self {
            name: source.name.to_string(),
            kind: source.kind.to_string(),
            stack: source.published().user_frames().map(line).collect(),
        }
    }
}

/// The constant that `value` is, as it is stored and before it is widened for the op that reads it.
fn stored_constant(graph: &Graph, value: ValueId) -> Option<&Tensor> {
    let widening = graph.producer(value).filter(|node| node.op == Op::Dequantize);
    graph.constant(widening.map_or(value, |node| node.input(0)))
}

/// The source's weights are no yardstick: accuracy recovery moves them on purpose before it rounds them.
fn weight_sqnr(graph: &Graph, node: &Node) -> Option<f64> {
    let weights = stored_constant(graph, node.input(node.op.weight_axis().map(|_| 1)?))?;
    let quantization = weights.ty().quantization.as_ref()?;
    let (values, mut noise) = (weights.to_f32(), Noise::default());
    for (run, &step) in values.chunks(quantization.run_length(weights.shape())).zip(quantization.scales.iter().cycle())
    {
        let signal: f64 = run.iter().map(|&value| f64::from(value).powi(2)).sum();
        // Rounding errs evenly within half a step. The step of a dead channel means nothing.
        let error = if signal > 0.0 { run.len() as f64 * f64::from(step).powi(2) / 12.0 } else { 0.0 };
        noise.add(Noise { signal, error, max_error: 0.0 });
    }
    Some(noise.sqnr())
}

fn precision(graph: &Graph, node: &Node) -> Precision {
    let output = graph.ty(node.output());
    let stored = || node.inputs.iter().filter_map(|&input| stored_constant(graph, input));
    match output.dtype {
        DType::I8 | DType::U8 | DType::I4 => Precision::Int8,
        _ if output.is_quantized() => Precision::Int16,
        _ if node.inputs.iter().any(|&input| graph.ty(input).is_quantized()) => Precision::Dynamic,
        _ if stored().any(|tensor| tensor.ty().is_quantized()) => Precision::WeightOnly,
        _ if stored().any(|tensor| tensor.dtype() == DType::F16) => Precision::Float16,
        _ => Precision::Float32,
    }
}
