//! Gives the hottest neurons of a feed-forward block a path of their own.
//!
//! A few of its thousands of neurons fire a hundred times harder than the rest, on a few tokens. They set the scale of
//! the hidden tensor and of the block's result. Computed apart, in int16, they leave both scales to the others.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{Activation, Binary, Build, Graph, Node, Op, Patch, Result, Rewrite, Tensor, Unary, ValueId};
use quantize_passes::require;
use quantize_targets::gelu_by_sigmoid;

use super::IsFree;
use super::dense::Dense;
use super::survey::Survey;

pub(super) const MOST_HOT: usize = 32;
/// A path of so many neurons is a whole number of vectors.
const HOT_COUNTS: [usize; 3] = [8, 16, MOST_HOT];
/// The hot path is at most one in so many neurons.
const RARITY: usize = 8;
/// It must make a scale so many times finer, and each larger count likewise.
const LEAST_GAIN: f32 = 1.25;
const MOST_OPS: usize = 24;

/// `down(f(up(x), …))`, where `f` treats each neuron by itself: an activation function, perhaps with a gate.
pub(super) struct FeedForward<'g> {
    /// The layers that go up and the ops of `f`, each after its operands.
    pub hidden: Vec<&'g Node>,
    down: Dense<'g>,
}

impl<'g> FeedForward<'g> {
    pub fn ending_in(graph: &'g Graph, down: &'g Node) -> Option<Self> {
        let mut block = Self { hidden: Vec::new(), down: Dense::unshared(graph, down)? };
        block.include(graph, down.input(0), MOST_OPS)?;
        let is_inside = |user: &Node| user.id == down.id || block.hidden.iter().any(|node| node.id == user.id);
        let stays_inside = |node: &&Node| !graph.is_output(node.output()) && graph.users(node.output()).all(is_inside);
        let reads_neurons =
            |node: &&Node| node.op.weight_axis().is_some() && graph.producer(node.input(0)).is_some_and(is_inside);
        (block.hidden.iter().all(stays_inside) && !block.hidden.iter().any(reads_neurons)).then_some(block)
    }

    fn include(&mut self, graph: &'g Graph, value: ValueId, reach: usize) -> Option<()> {
        let (ty, has_neurons_last) = (graph.ty(value), graph.shape(value).last() == Some(&self.width()));
        if graph.constant(value).is_some() {
            return (ty.elements() == 1 || (has_neurons_last && ty.elements() == self.width())).then_some(());
        }
        require!(has_neurons_last && ty.elements() == graph.ty(self.down.node.input(0)).elements());
        let maker = graph.producer(value)?;
        if self.hidden.iter().any(|node| node.id == maker.id) {
            return Some(());
        }
        match maker.op {
            Op::Unary(_) | Op::Binary { .. } | Op::Clamp { .. } | Op::Reshape { .. } => {
                let reach = reach.checked_sub(1).filter(|_| self.hidden.len() < MOST_OPS)?;
                maker.inputs.iter().try_for_each(|&input| self.include(graph, input, reach))?;
            }
            _ => {
                require!(Dense::unshared(graph, maker).is_some());
            }
        }
        self.hidden.push(maker);
        Some(())
    }

    pub fn width(&self) -> usize {
        self.down.inputs
    }

    /// Adds the block with only those `neurons`.
    fn add_part(&self, graph: &Graph, patch: &mut Patch<'_>, neurons: &[usize], is_hot: bool) -> Result<ValueId> {
        let mut copies = HashMap::new();
        for node in &self.hidden {
            let is_layer = node.op.weight_axis().is_some();
            let operand = |input: &ValueId| match graph.constant(*input).and_then(Tensor::values::<f32>) {
                Some(each) if each.len() > 1 && !is_layer => {
                    patch.literal(Tensor::vector(neurons.iter().map(|&neuron| each[neuron]).collect()))
                }
                _ => *copies.get(input).unwrap_or(input),
            };
            let operands = node.inputs.iter().map(operand).collect_vec();
            let copy = match (Dense::of(graph, node), &node.op) {
                (Some(up), _) => {
                    let weights = neurons.iter().flat_map(|&neuron| up.row(neuron)).copied().collect();
                    up.add_with(patch, operands[0], weights, neurons.iter().map(|&neuron| up.bias[neuron]).collect())?
                }
                (_, Op::Reshape { shape }) => {
                    let shape = [&shape[..shape.len() - 1], &[neurons.len()]].concat();
                    patch.tracing(&node.trace).reshape(operands[0], &shape)?
                }
                // The int16 GELU is a table, whose entries would be too far apart for the usual tokens.
                (_, &Op::Unary(kind @ (Unary::Gelu | Unary::GeluTanh))) if is_hot => {
                    gelu_by_sigmoid(patch.tracing(&node.trace), kind, operands[0])?
                }
                _ => patch.tracing(&node.trace).add(node.op.clone(), &operands)?,
            };
            copies.insert(node.output(), copy);
        }
        let Self { down, .. } = self;
        let weights = down.weights.chunks(down.inputs).flat_map(|row| neurons.iter().map(|&neuron| row[neuron]));
        let bias = if is_hot { vec![0.0; down.bias.len()] } else { down.bias.to_vec() };
        down.add_with(patch, copies[&down.node.input(0)], weights.collect(), bias)
    }
}

pub(super) fn split_off_hottest(graph: &Graph, down: &Node, survey: &Survey, is_free: IsFree<'_>) -> Rewrite {
    require!(down.op.activation() == Some(Activation::None));
    let block = FeedForward::ending_in(graph, down).filter(|it| it.hidden.iter().all(|node| is_free(graph, node)))?;
    // Two layers in a row have no neurons between them.
    let is_linear =
        |node: &&Node| node.op.only_moves() || node.op == Op::FullyConnected { activation: Activation::None };
    require!(!block.hidden.iter().all(is_linear));
    let hidden = survey.of(graph, down.input(0))?;
    let peaks = hidden.min.iter().zip(&hidden.max).map(|(min, max)| max.max(-min)).collect_vec();
    let effects = peaks.iter().zip(block.down.column_peaks()).map(|(peak, weight)| peak * weight).collect_vec();
    let hot = hottest(&peaks, &effects)?;
    let cold = (0..block.width()).filter(|neuron| !hot.contains(neuron)).collect_vec();
    graph.replace(&[&block.hidden[..], &[down]].concat(), |patch| {
        let of_cold = block.add_part(graph, patch, &cold, false)?;
        let of_hot = block.add_part(graph, patch, &hot, true)?;
        patch.binary(Binary::Add, of_cold, of_hot)
    })
}

/// The neurons that stand out by their own `peaks`, or by their `effects` on some channel of the result.
fn hottest(peaks: &[f32], effects: &[f32]) -> Option<Vec<usize>> {
    let usual = |values: &[f32]| values.iter().copied().sorted_by(f32::total_cmp).nth(values.len() * 9 / 10);
    let (usual_peak, usual_effect) = (usual(peaks)?.max(1e-20), usual(effects)?.max(1e-20));
    let heat = |neuron: usize| (peaks[neuron] / usual_peak).max(effects[neuron] / usual_effect);
    let order = (0..peaks.len()).sorted_by(|&a, &b| heat(b).total_cmp(&heat(a))).collect_vec();
    let mut count = 0;
    for more in HOT_COUNTS.into_iter().filter(|more| more * RARITY <= peaks.len()) {
        if heat(order[count]) > LEAST_GAIN * heat(order[more]) {
            count = more;
        }
    }
    (count > 0).then(|| order[..count].iter().copied().sorted().collect())
}
