//! Puts dead channels to work.
//!
//! Training leaves some channels that no input can lift above zero: a quarter of those in a MobileNet's first
//! layers. Each becomes a copy of a channel whose rounding costs much. The two are shifted half a step against each
//! other, and the next layer reads their mean, which has nine bits.

use itertools::Itertools;
use quantize_graph::{Activation, Graph, Node, NodeId, Op, PadMode, Tensor, ValueId};

use super::classes::absorbs_scales;
use crate::layout::WeightLayout;
use crate::range::Range;

/// What is known of the activations.
pub(in crate::recovery) struct Rounding<'a> {
    pub range: &'a dyn Fn(ValueId) -> Range,
    /// For each channel, what noise of variance one costs.
    pub amplifications: &'a dyn Fn(ValueId) -> Vec<f32>,
}

/// Changes only the nodes that `is_free`. Returns whether it found a dead channel to use.
pub(in crate::recovery) fn reuse_dead_channels(
    graph: &mut Graph,
    rounding: &Rounding<'_>,
    is_free: impl Fn(&Node) -> bool,
) -> bool {
    let mut found = false;
    for id in graph.nodes().map(|node| node.id).collect_vec() {
        let chain = chain_from(graph, graph.node(id))
            .filter(|chain| chain.iter().all(|layer| is_free(layer) && graph.users(layer.input(1)).len() == 1));
        for (node, Layer { weights, bias, .. }) in
            chain.and_then(|chain| with_copies(graph, &chain, rounding)).into_iter().flatten()
        {
            let shape = graph.shape(graph.node(node).input(1)).to_vec();
            graph.set_constant(node, 1, Tensor::new(shape, weights));
            graph.set_constant(node, 2, Tensor::vector(bias));
            found = true;
        }
    }
    found
}

/// A rectified layer that mixes channels, perhaps a depthwise one, and the next that mixes them, each the only
/// reader of the one before.
fn chain_from<'g>(graph: &'g Graph, first: &'g Node) -> Option<Vec<&'g Node>> {
    let mixes = |node: &Node| absorbs_scales(graph, node) && WeightLayout::of(graph, node).groups == 1;
    let next = |node: &Node| {
        let user = graph.sole_user(node.output())?;
        let pads_image =
            matches!(&user.op, Op::Pad { amounts, mode: PadMode::Constant(0.0) } if amounts.last() == Some(&[0, 0]));
        if pads_image { graph.sole_user(user.output()) } else { Some(user) }
    };
    (matches!(first.op.activation()?, Activation::Relu | Activation::Relu6) && mixes(first)).then_some(())?;
    let second = next(first).filter(|second| absorbs_scales(graph, second))?;
    let WeightLayout { inputs, outputs, groups, .. } = WeightLayout::of(graph, second);
    if groups == 1 {
        return Some(vec![first, second]);
    }
    // A dead channel comes out of it as a constant, which only a layer without padding can take into its bias.
    let third = graph
        .sole_user(second.output())
        .filter(|third| mixes(third) && !matches!(third.op, Op::TransposeConv { .. }))?;
    (inputs == 1 && outputs == groups && WeightLayout::of(graph, third).taps == 1).then(|| vec![first, second, third])
}

struct Layer {
    layout: WeightLayout,
    weights: Vec<f32>,
    bias: Vec<f32>,
}

impl Layer {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let [weights, bias] = [1, 2].map(|operand| Some(graph.constant(node.input(operand))?.to_f32().into_owned()));
        Some(Self { layout: WeightLayout::of(graph, node), weights: weights?, bias: bias? })
    }

    /// Makes output `to` a copy of `from`, and moves them `shift` apart each way.
    fn copy_output(&mut self, from: usize, to: usize, shift: f32) {
        for (source, target) in self.layout.of_output(from).zip(self.layout.of_output(to)) {
            self.weights[target] = self.weights[source];
        }
        (self.bias[from], self.bias[to]) = (self.bias[from] - shift, self.bias[from] + shift);
    }

    /// Reads the mean of inputs `live` and `dead` in place of the first. The second used to be `constant`.
    fn share_input(&mut self, live: usize, dead: usize, constant: f32) {
        for (output, tap) in (0..self.layout.outputs).cartesian_product(0..self.layout.taps) {
            let [live, dead] = [live, dead].map(|input| self.layout.index(output, tap, input));
            self.bias[output] += self.weights[dead] * constant;
            self.weights[live] /= 2.0;
            self.weights[dead] = self.weights[live];
        }
    }
}

fn with_copies(graph: &Graph, chain: &[&Node], rounding: &Rounding<'_>) -> Option<Vec<(NodeId, Layer)>> {
    let (makers, input) = (&chain[..chain.len() - 1], (rounding.range)(chain[0].input(0)).with_zero());
    let first = Layer::of(graph, chain[0])?;
    let is_dead = |&output: &usize| {
        let most = |index: usize| (first.weights[index] * input.min).max(first.weights[index] * input.max);
        first.bias[output] + first.layout.of_output(output).map(most).sum::<f32>() <= 0.0
    };
    let (dead, live): (Vec<_>, Vec<_>) = (0..first.layout.outputs).partition(is_dead);
    (!dead.is_empty() && !live.is_empty()).then_some(())?;

    let steps = makers.iter().map(|maker| (rounding.range)(maker.output()).width() / 255.0).collect_vec();
    let mut costs = vec![0.0; first.layout.outputs];
    for (maker, step) in makers.iter().zip(&steps) {
        costs
            .iter_mut()
            .zip((rounding.amplifications)(maker.output()))
            .for_each(|(cost, amplification)| *cost += amplification * step * step);
    }
    let costly =
        live.into_iter().filter(|&channel| costs[channel] > 0.0).sorted_by(|&a, &b| costs[b].total_cmp(&costs[a]));

    let mut layers = chain.iter().map(|node| Layer::of(graph, node)).collect::<Option<Vec<_>>>()?;
    for (live, dead) in costly.zip(dead) {
        let mut constant = 0.0;
        layers[0].copy_output(live, dead, steps[0] / 4.0);
        if let [_, depthwise, _] = &mut layers[..] {
            let (min, max) = chain[1].op.activation().unwrap_or_default().bounds();
            constant = depthwise.bias[dead].clamp(min, max);
            let passed_on =
                depthwise.layout.of_output(live).map(|index| depthwise.weights[index]).sum::<f32>() * steps[0];
            depthwise.copy_output(live, dead, (steps[1] - passed_on) / 4.0);
        }
        layers.last_mut()?.share_input(live, dead, constant);
    }
    Some(chain.iter().map(|node| node.id).zip(layers).collect())
}
