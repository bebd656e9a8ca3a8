//! What the rounding of each op of a quantized graph does to its outputs.
//!
//! The graph is run in float, on its rounded weights. Each op's own rounding and clipping, and the steps of its
//! weights, are then carried to the outputs by the gradient there. An op that merely reads a spoiled tensor
//! is not at fault, however poor its own result.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_engine::{Kernels, Program};
use quantize_graph::{DType, Graph, Node, Op, Result, Tensor, TensorType, ValueId};

use super::backward::{Activations, Backward};
use super::outputs::{goals, output_parts, thinned};
use super::{Goal, MOST_BYTES, bytes_per_thread, packed_bytes};
use crate::Progress;
use crate::measure::decibels;

/// By node index: the SQNR that the outputs would have if that node alone rounded, to first order. Absent for a node
/// that does not round, and for all if the graph is too large or has no float form.
///
/// `samples` have real values, in the layout of the graph's inputs.
pub fn effects_on_outputs(graph: &Graph, samples: &[Vec<Tensor>], progress: &dyn Progress) -> Result<Vec<Option<f64>>> {
    let unknown = vec![None; graph.node_count()];
    // Another converter's op may have no float form, as with a bias that has no scale.
    let Ok(copied) = FloatCopy::new(graph) else { return Ok(unknown) };
    let float = &copied.graph;
    if bytes_per_thread(float) + packed_bytes(float) > MOST_BYTES {
        return Ok(unknown);
    }
    let (program, backward) = rayon::join(|| Program::new(float, Kernels::Reference), || Backward::new(float));
    let Ok(program) = program else { return Ok(unknown) };
    let (mut session, mut activations) = (program.session(), Activations::new(float));

    let parts = output_parts(float);
    let mut runs = Vec::new();
    for sample in samples {
        activations.record_run(&mut session, sample)?;
        runs.push(parts.iter().map(|part| thinned(&Tensor::vector(activations.of(part.value).to_vec()))).collect());
    }
    let mut goals = goals(float, &parts, &runs);
    // A softmax is judged by its logits, but rounds its own result too.
    let softmaxes = parts.iter().zip(&goals).filter(|(part, _)| part.logits.is_some());
    let softmaxes = softmaxes.map(|(part, goal)| Goal { value: part.value, is_logits: false, ..*goal }).collect_vec();
    goals.extend(softmaxes);
    let dead_ends = backward.dead_ends().filter(|&value| goals.iter().all(|goal| goal.value != value)).collect_vec();
    goals.extend(dead_ends.into_iter().map(|value| Goal { value, signal: None, is_logits: false }));

    let mut noises = unknown;
    let mut random = fastrand::Rng::with_seed(0);
    for sample in samples {
        activations.record_run(&mut session, sample)?;
        let seeds = goals.iter().map(|goal| (goal.value, goal.seed(float, activations.of(goal.value), &mut random)));
        backward.run(&activations, seeds.collect(), |value, gradient| {
            let Some(&original) = copied.originals.get(&value) else { return };
            let Some(node) = graph.producer(original).or_else(|| graph.users(original).next()) else { return };
            let input = float.producer(value).map(|maker| activations.of(maker.input(0)));
            let of_weights = input.and_then(|input| weight_noise(graph, node, input, gradient));
            let of_result = rounding_noise(graph, original, activations.of(value), gradient);
            for noise in of_weights.into_iter().chain(of_result) {
                *noises[node.id.index()].get_or_insert(0.0) += noise;
            }
        })?;
        progress.poll()?;
    }
    Ok(noises.into_iter().map(|noise| Some(decibels(samples.len() as f64, noise?))).collect())
}

/// A quantized graph with every op in float.
struct FloatCopy {
    graph: Graph,
    /// The quantized graph's value for each of its own.
    originals: HashMap<ValueId, ValueId>,
}

impl FloatCopy {
    fn new(quantized: &Graph) -> Result<Self> {
        let is_narrow = |ty: &TensorType| ty.is_quantized() || ty.dtype == DType::F16;
        let widened = |constant: &Tensor| match constant.ty() {
            ty if is_narrow(ty) => Tensor::new(constant.shape(), constant.to_f32().into_owned()),
            _ => constant.clone(),
        };
        let mut graph = Graph::new();
        let mut copies = HashMap::new();
        for value in quantized.value_ids() {
            copies.extend(quantized.constant(value).map(|constant| (value, graph.add_constant(widened(constant)))));
        }
        for port in quantized.inputs() {
            let ty = quantized.ty(port.value);
            let ty = if is_narrow(ty) { TensorType::f32(ty.shape.clone()) } else { ty.clone() };
            copies.insert(port.value, graph.add_input(&port.name, ty)?);
        }
        for node in quantized.nodes() {
            let inputs = node.inputs.iter().map(|input| copies[input]).collect_vec();
            let results = match node.op {
                Op::Dequantize if graph.constant(inputs[0]).is_some() => inputs,
                Op::Cast(_) if quantized.ty(node.output()).is_quantized() => {
                    graph.add_node(Op::Cast(DType::F32), &inputs, node.trace.clone())?
                }
                Op::Quantize | Op::Dequantize => {
                    let copy = Op::Reshape { shape: quantized.shape(node.output()).to_vec() };
                    graph.add_node(copy, &inputs, node.trace.clone())?
                }
                _ => graph.add_node(node.op.clone(), &inputs, node.trace.clone())?,
            };
            copies.extend(node.outputs.iter().copied().zip(results));
        }
        quantized.outputs().iter().for_each(|port| graph.add_output(&port.name, copies[&port.value]));
        let activations = copies.into_iter().filter(|&(_, copied)| graph.constant(copied).is_none());
        Ok(Self { originals: activations.map(|(original, copied)| (copied, original)).collect(), graph })
    }
}

/// The squared effect of holding `values` in the type of `value`. Clipping pushes a whole channel one way, so the
/// effects within a channel are added before they are squared.
fn rounding_noise(graph: &Graph, value: ValueId, values: &[f32], gradient: &[f32]) -> Option<f64> {
    let ty = graph.ty(value);
    let (scale, zero) = ty.scale_and_zero()?;
    if graph.producer(value).is_some_and(|maker| maker.op.only_picks()) {
        return None;
    }
    let (least, greatest) = ty.dtype.limits();
    let (least, greatest) = ((least - i64::from(zero)) as f32, (greatest - i64::from(zero)) as f32);
    let mut channels = vec![0.0; ty.shape.last().map_or(1, |&width| width.max(1))];
    for (values, slopes) in values.chunks(channels.len()).zip(gradient.chunks(channels.len())) {
        for ((sum, value), slope) in channels.iter_mut().zip(values).zip(slopes) {
            let effect = ((value / scale).round().clamp(least, greatest) * scale - value) * slope;
            *sum += if effect.is_finite() { f64::from(effect) } else { 0.0 };
        }
    }
    Some(channels.iter().map(|sum| sum * sum).sum())
}

/// The squared effect of a layer's weights, each of which errs evenly within half a step.
fn weight_noise(graph: &Graph, layer: &Node, input: &[f32], gradient: &[f32]) -> Option<f64> {
    let (axis, stored) = (layer.op.weight_axis()?, *layer.inputs.get(1)?);
    let widening = graph.producer(stored).filter(|node| node.op == Op::Dequantize);
    let weights = graph.constant(widening.map_or(stored, |node| node.input(0)))?;
    let (steps, channels) = (&weights.ty().quantization.as_ref()?.scales, weights.shape()[axis].max(1));
    let mean_square = |values: &[f32]| {
        let squares = values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2));
        squares.sum::<f64>() / values.len().max(1) as f64
    };
    let steps_per_channel = (steps.len() / channels).max(1);
    let variances = steps.chunks(steps_per_channel).map(|steps| mean_square(steps) / 12.0).collect_vec();
    let slopes = gradient.iter().zip(variances.iter().cycle());
    let noise: f64 = slopes.map(|(&slope, variance)| f64::from(slope).powi(2) * variance).sum();
    Some(noise * mean_square(input) * (weights.elements() / channels) as f64)
}
