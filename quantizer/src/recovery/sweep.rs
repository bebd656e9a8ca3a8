//! Walks the float and the quantized network side by side over some samples, refitting each layer to
//! the inputs that the quantized layers before it really give.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_engine::{Kernel, Kernels, Operand as Known};
use quantize_graph::{Activation, Binary, Graph, Node, Op, Result, Tensor, TensorType, ValueId};
use rayon::prelude::*;

use super::judge::as_type;
use super::refit::{Budget, FittedLayer, Rows, refit};
use super::steps::Steps;
use crate::plan::{NodePlan, Operand, Plan};
use crate::samples::some_of;
use crate::{Progress, Samples};

/// One tensor for each sample.
type Batch = Vec<Tensor>;

/// Refits the layers of `plan` on as many of `indices` as the budget holds. By node index.
pub(crate) fn sweep(
    graph: &Graph,
    plan: &Plan,
    samples: &dyn Samples,
    indices: &[usize],
    budget: &Budget,
    progress: &dyn Progress,
) -> Result<Vec<Option<FittedLayer>>> {
    let last_uses = last_uses(graph);
    let affordable = |bytes: usize| bytes / peak_bytes(graph, plan, &last_uses).max(1);
    // Fitting on a few samples is worth far more than none, so large activations may stretch the budget.
    let fewest = affordable(4 * budget.activation_bytes).min(2 * Rows::LEAST_SAMPLES);
    let indices = some_of(indices, affordable(budget.activation_bytes).clamp(fewest, budget.samples));
    let mut fitted = vec![None; graph.node_count()];
    let Some(last_layer) = plan
        .nodes
        .iter()
        .rposition(|step| step.weight_format.is_some())
        .filter(|_| indices.len() >= Rows::LEAST_SAMPLES)
    else {
        return Ok(fitted);
    };
    let mut streams = Streams { kernels: plan.kernels, ..Streams::default() };
    let inputs: Vec<_> = indices.par_iter().map(|&index| samples.get(index)).collect::<Result<_>>()?;
    for (position, (port, ty)) in graph.inputs().iter().zip(&plan.inputs).enumerate() {
        streams.float.insert(port.value, inputs.iter().map(|sample| sample[position].clone()).collect());
        streams
            .quantized
            .insert(port.value, inputs.iter().map(|sample| as_type(sample[position].clone(), ty)).collect());
    }
    let mut steps = Steps::record(graph, &inputs)?;
    drop(inputs);

    progress.begin("fitting layers", last_layer + 1);
    for (node, step) in graph.nodes().zip(&plan.nodes).take(last_layer + 1) {
        if node.op.steers() {
            for (output, ty) in node.outputs.iter().zip(&step.results) {
                let Some(batch) = steps.recorded.remove(output) else { continue };
                streams.quantized.insert(*output, batch.iter().map(|tensor| as_type(tensor.clone(), ty)).collect());
                streams.float.insert(*output, batch);
            }
        } else if let Some(slice) = last_step_of_lstm(graph, node).filter(|_| !steps.skips(node)) {
            streams.advance_in_parts(graph, [node, slice], plan, indices.len(), budget)?;
            steps.skip(slice);
        } else if !steps.skips(node) {
            let step = with_weights_of_first_signature(graph, node, step.clone(), &fitted);
            fitted[node.id.index()] = streams.advance(graph, node, step, indices.len(), budget)?;
        }
        for value in node.inputs.iter().chain(&node.outputs).filter(|value| last_uses[value.index()] <= node.id.index())
        {
            streams.float.remove(value);
            streams.quantized.remove(value);
        }
        progress.advance()?;
    }
    Ok(fitted)
}

/// A layer that an earlier signature has too takes the weights that were fitted there, if they suit it.
fn with_weights_of_first_signature(
    graph: &Graph,
    node: &Node,
    mut step: NodePlan,
    fitted: &[Option<FittedLayer>],
) -> NodePlan {
    let layers = step.weight_format.as_ref().and_then(|_| graph.same_layer_in_each_signature(node));
    if let Some(FittedLayer { weights, .. }) = layers.and_then(|layers| fitted[layers[0].id.index()].as_ref())
        && step.weight_format.as_ref().is_some_and(|format| format.describes(weights.ty()))
    {
        step.set_weights(weights.clone(), None);
    }
    step
}

/// The one op that reads the results of `node`, if that is an LSTM and the op takes a part of them.
fn last_step_of_lstm<'g>(graph: &'g Graph, node: &Node) -> Option<&'g Node> {
    let is_lstm = matches!(node.op, Op::Lstm { keeps_state: false, .. });
    graph.sole_user(node.output()).filter(|user| is_lstm && matches!(user.op, Op::Slice { .. }))
}

/// By value index: the last node that reads it.
fn last_uses(graph: &Graph) -> Vec<usize> {
    graph.value_ids().map(|value| graph.users(value).map(|user| user.id.index()).max().unwrap_or(0)).collect()
}

/// The most that both networks hold at once for one sample.
fn peak_bytes(graph: &Graph, plan: &Plan, last_uses: &[usize]) -> usize {
    let mut freed = vec![0; graph.node_count() + 1];
    let inputs = graph.inputs().iter().map(|port| port.value).zip(&plan.inputs).map(|input| (0, input));
    let results = graph.nodes().zip(&plan.nodes).flat_map(|(node, step)| {
        node.outputs.iter().copied().zip(&step.results).map(|result| (node.id.index(), result))
    });
    let (mut live, mut peak, mut now) = (0, 0, 0);
    for (made, (value, quantized)) in inputs.chain(results) {
        live -= freed[now..made].iter().sum::<usize>();
        let bytes = graph.ty(value).bytes() + quantized.bytes();
        freed[last_uses[value.index()].max(made)] += bytes;
        (live, peak, now) = (live + bytes, peak.max(live + bytes), made);
    }
    peak
}

#[derive(Default)]
struct Streams {
    kernels: Kernels,
    float: HashMap<ValueId, Batch>,
    quantized: HashMap<ValueId, Batch>,
}

impl Streams {
    /// Runs `node` in both networks, refitting it in between if it is a layer.
    fn advance(
        &mut self,
        graph: &Graph,
        node: &Node,
        mut step: NodePlan,
        count: usize,
        budget: &Budget,
    ) -> Result<Option<FittedLayer>> {
        let mut inputs = Vec::new();
        for (input, operand) in node.inputs.iter().zip(&step.operands) {
            if let Operand::Activation(ty) = operand {
                inputs.push(convert(&self.quantized[input], ty, self.kernels)?);
            }
        }
        let is_layer = node.op.weight_axis().is_some() && inputs.len() == 1 && graph.constant(node.input(0)).is_none();
        let fitted = if is_layer && step.weight_format.is_some() && graph.work(node).multiply_adds > 0 {
            let rows = Rows::choose(graph, node, count, budget);
            let targets = self.run_float_layer(graph, node, &rows)?;
            let fitted = refit(graph, node, &step, &rows, &inputs[0], targets, budget);
            step.set_weights(fitted.weights.clone(), Some(&fitted.bias));
            Some(fitted)
        } else {
            let (kernel, inputs) = self.float_kernel(graph, node, &node.op)?;
            let results = run(&kernel, &inputs, &graph.types(&node.outputs), count, |_, _| ())?.0;
            self.float.extend(node.outputs.iter().copied().zip(results));
            None
        };
        let results =
            if let Op::FakeQuant(_) = node.op { inputs } else { run_step(node, &step, &inputs, count, self.kernels)? };
        self.quantized.extend(node.outputs.iter().copied().zip(results));
        Ok(fitted)
    }

    /// Runs two nodes that are no layers on a few samples at a time, so that what passes between them is never held for all.
    fn advance_in_parts(
        &mut self,
        graph: &Graph,
        nodes: [&Node; 2],
        plan: &Plan,
        count: usize,
        budget: &Budget,
    ) -> Result<()> {
        const SAMPLES_AT_ONCE: usize = 8;
        let result = nodes[1].output();
        for first in (0..count).step_by(SAMPLES_AT_ONCE) {
            let samples = first..count.min(first + SAMPLES_AT_ONCE);
            let operands = |held: &HashMap<ValueId, Batch>| {
                nodes[0]
                    .inputs
                    .iter()
                    .filter_map(|input| Some((*input, held.get(input)?[samples.clone()].to_vec())))
                    .collect()
            };
            let mut part =
                Self { kernels: self.kernels, float: operands(&self.float), quantized: operands(&self.quantized) };
            for node in nodes {
                part.advance(graph, node, plan.nodes[node.id.index()].clone(), samples.len(), budget)?;
            }
            for (all, mut part) in [(&mut self.float, part.float), (&mut self.quantized, part.quantized)] {
                all.entry(result).or_default().extend(part.remove(&result).into_iter().flatten());
            }
        }
        Ok(())
    }

    fn float_kernel(&self, graph: &Graph, node: &Node, op: &Op) -> Result<(Kernel, Vec<&Batch>)> {
        let known = |&input: &ValueId| graph.constant(input).map_or(Known::Variable(graph.ty(input)), Known::Constant);
        let kernel = Kernel::new(
            op,
            &node.inputs.iter().map(known).collect_vec(),
            &graph.types(&node.outputs),
            Kernels::Reference,
        )?;
        Ok((kernel, node.inputs.iter().filter_map(|input| self.float.get(input)).collect()))
    }

    /// Returns what the quantized layer should give at `rows`, before its activation.
    fn run_float_layer(&mut self, graph: &Graph, layer: &Node, rows: &Rows) -> Result<Vec<f32>> {
        let (min, max) = layer.op.activation().unwrap_or_default().bounds();
        let linear = layer.op.with_activation(Activation::None).unwrap_or(layer.op.clone());
        let (kernel, inputs) = self.float_kernel(graph, layer, &linear)?;
        let shortcut =
            shortcut(graph, layer).and_then(|value| Some((self.float.get(&value)?, self.quantized.get(&value)?)));
        let (mut results, targets) =
            run(&kernel, &inputs, &[graph.ty(layer.output())], inputs[0].len(), |sample, data| {
                let values: &mut [f32] = bytemuck::cast_slice_mut(data);
                let mut targets = rows.outputs_of(sample, values);
                if let Some((float, quantized)) = shortcut {
                    let [float, quantized] =
                        [float, quantized].map(|batch| rows.outputs_of(sample, &batch[sample].to_f32()));
                    targets
                        .iter_mut()
                        .zip(float.iter().zip(quantized))
                        .filter(|(_, (float, quantized))| (*float - quantized).is_finite())
                        .for_each(|(target, (float, quantized))| *target += float - quantized);
                }
                if linear != layer.op {
                    values.iter_mut().for_each(|value| *value = value.clamp(min, max));
                }
                targets
            })?;
        self.float.insert(layer.output(), results.remove(0));
        Ok(targets.concat())
    }
}

/// The other term of the residual sum that `layer` feeds. The layer can make up for its errors too.
fn shortcut(graph: &Graph, layer: &Node) -> Option<ValueId> {
    let is_linear = layer.op.activation() == Some(Activation::None);
    let add = graph
        .sole_user(layer.output())
        .filter(|add| is_linear && matches!(add.op, Op::Binary { kind: Binary::Add, .. }))?;
    add.inputs.iter().copied().find(|&other| other != layer.output() && graph.ty(other) == graph.ty(layer.output()))
}

fn run_step(node: &Node, step: &NodePlan, inputs: &[Batch], count: usize, kernels: Kernels) -> Result<Vec<Batch>> {
    let as_read = |operand: &Operand| match operand {
        Operand::Constant(constant) if !step.reads_directly(node, constant) => {
            Operand::Constant(Tensor::new(constant.shape(), constant.to_f32().into_owned()))
        }
        other => other.clone(),
    };
    let operands = step.operands.iter().map(as_read).collect_vec();
    let known = operands.iter().map(|operand| match operand {
        Operand::Activation(ty) => Known::Variable(ty),
        Operand::Constant(constant) => Known::Constant(constant),
    });
    let types = step.results.iter().collect_vec();
    let kernel = Kernel::new(&node.op, &known.collect_vec(), &types, kernels)?;
    Ok(run(&kernel, &inputs.iter().collect_vec(), &types, count, |_, _| ())?.0)
}

fn convert(batch: &Batch, ty: &TensorType, kernels: Kernels) -> Result<Batch> {
    if batch[0].ty() == ty {
        return Ok(batch.clone());
    }
    let op = if ty.is_quantized() { Op::Quantize } else { Op::Dequantize };
    let kernel = Kernel::new(&op, &[Known::Variable(batch[0].ty())], &[ty], kernels)?;
    Ok(run(&kernel, &[batch], &[ty], batch.len(), |_, _| ())?.0.remove(0))
}

/// Runs `kernel` on each sample, and lets `finish` work on the first result while it is in cache.
fn run<T: Send>(
    kernel: &Kernel,
    inputs: &[&Batch],
    types: &[&TensorType],
    count: usize,
    finish: impl Fn(usize, &mut [u8]) -> T + Sync,
) -> Result<(Vec<Batch>, Vec<T>)> {
    let run_one = |sample: usize| {
        let mut words = types.iter().map(|ty| vec![0u64; ty.bytes().div_ceil(8)]).collect_vec();
        let mut outputs = words
            .iter_mut()
            .zip(types)
            .map(|(words, ty)| &mut bytemuck::cast_slice_mut(words)[..ty.bytes()])
            .collect_vec();
        kernel.run(&inputs.iter().map(|batch| &batch[sample].bytes()[..]).collect_vec(), &mut outputs)?;
        let extra = finish(sample, outputs[0]);
        Ok((
            words.into_iter().zip(types).map(|(words, &ty)| Tensor::from_words(ty.clone(), words)).collect_vec(),
            extra,
        ))
    };
    let (by_sample, extras): (Vec<_>, Vec<_>) = (0..count).into_par_iter().map(run_one).collect::<Result<_>>()?;
    Ok((
        (0..types.len()).map(|output| by_sample.iter().map(|results| results[output].clone()).collect()).collect(),
        extras,
    ))
}
