//! Which channels must be scaled alike for the float function to stay the same.

use petgraph::unionfind::UnionFind;
use quantize_graph::{Activation, Binary, Graph, Node, Op, PadMode, Reduction, Unary, ValueId, has_clustered_weights};

use crate::calibration::is_activation;

/// The class of the channels that cannot be scaled at all.
pub(in crate::recovery) const LOCKED: usize = 0;

/// A class for each channel of each activation. Channels lie along the last axis.
pub(in crate::recovery) struct Classes {
    /// By value index: where its channels start in `leaders`.
    starts: Vec<usize>,
    leaders: Vec<usize>,
}

impl Classes {
    /// `is_free` says which nodes may have scaled operands and results.
    pub fn new(graph: &Graph, is_free: impl Fn(&Node) -> bool) -> Self {
        let mut starts = vec![LOCKED + 1];
        for value in graph.value_ids() {
            starts.push(starts[value.index()] + if is_activation(graph, value) { channels(graph, value) } else { 0 });
        }
        let mut ties = Ties { graph, sets: UnionFind::new(starts[graph.value_count()]), starts };
        graph.inputs().iter().chain(graph.outputs()).for_each(|port| ties.lock(port.value));
        for node in graph.nodes() {
            if !is_free(node) || ties.pass_through(node).is_none() {
                node.inputs.iter().chain(&node.outputs).for_each(|&value| ties.lock(value));
            }
            ties.share_weights(node);
        }
        let locked = ties.sets.find(LOCKED);
        let leaders =
            ties.sets.into_labeling().into_iter().map(|leader| if leader == locked { LOCKED } else { leader });
        Self { starts: ties.starts, leaders: leaders.collect() }
    }

    /// More than any class's number.
    pub fn count(&self) -> usize {
        self.leaders.len()
    }

    pub fn are_locked(&self, value: ValueId) -> bool {
        self.of(value).iter().all(|&class| class == LOCKED)
    }

    /// Empty unless `value` is an activation.
    pub fn of(&self, value: ValueId) -> &[usize] {
        &self.leaders[self.starts[value.index()]..self.starts[value.index() + 1]]
    }
}

fn channels(graph: &Graph, value: ValueId) -> usize {
    graph.shape(value).last().copied().unwrap_or(1)
}

/// Whether a layer can take any scale of its input and output channels into its own weights.
pub(super) fn absorbs_scales(graph: &Graph, node: &Node) -> bool {
    node.op.weight_axis().is_some()
        && graph.constant(node.input(1)).is_some_and(|weights| weights.grid().is_none())
        && graph.same_layer_in_each_signature(node).is_some()
        && graph.constant(node.input(2)).is_some()
        && !has_clustered_weights(graph, node)
}

struct Ties<'g> {
    graph: &'g Graph,
    starts: Vec<usize>,
    sets: UnionFind<usize>,
}

impl Ties<'_> {
    /// Ties the channels that `node` carries from its operands to its results, if scales survive it.
    fn pass_through(&mut self, node: &Node) -> Option<()> {
        let (graph, x, y) = (self.graph, node.input(0), node.output());
        let last = graph.shape(x).len().checked_sub(1)?;
        // A ceiling does not scale, but channels that never reach it can grow until they do.
        if node.op.activation() == Some(Activation::ReluN1To1) || graph.ty(x).elements() == 0 {
            return None;
        }
        match &node.op {
            _ if node.op.weight_axis().is_some() => absorbs_scales(graph, node).then_some(())?,
            Op::Binary { kind: Binary::Add | Binary::Sub, .. } => {
                // A constant that all channels share would have to be stored once for each.
                let would_grow = |&input: &ValueId| {
                    graph
                        .constant(input)
                        .is_some_and(|constant| constant.elements() > 1 && channels(graph, input) < channels(graph, y))
                };
                (!node.inputs.iter().any(would_grow)).then_some(())?;
                let variables = node.inputs.iter().filter(|&&input| graph.constant(input).is_none());
                variables.for_each(|&input| self.repeat(input, y));
            }
            Op::Binary { kind: Binary::Mul, .. } => {
                let (signal, gate) = signal_and_gate(graph, node)?;
                self.repeat(signal, y);
                self.lock(gate);
            }
            Op::Binary { kind: Binary::PRelu, .. } if graph.constant(node.input(1)).is_some() => self.repeat(x, y),
            Op::Clamp { min: 0.0, .. } | Op::Unary(Unary::LeakyRelu(_) | Unary::Abs) => self.repeat(x, y),
            Op::Pool { .. } | Op::Resize { .. } | Op::Reshape { .. } | Op::Tile { .. } | Op::BroadcastTo { .. } => {
                self.repeat(x, y)
            }
            Op::DepthToSpace { .. } | Op::SpaceToDepth { .. } => self.repeat(x, y),
            Op::Transpose { permutation } if permutation[last] == last => self.repeat(x, y),
            Op::Reduce { kind: Reduction::Mean | Reduction::Sum | Reduction::Max | Reduction::Min, axes, .. }
                if !axes.contains(&last) =>
            {
                self.repeat(x, y)
            }
            Op::Pad { amounts, mode: PadMode::Constant(0.0 | f32::NEG_INFINITY) } => {
                self.embed(x, y, amounts[last][0], 1)
            }
            Op::Pad { amounts, mode: PadMode::Reflect | PadMode::Symmetric } if amounts[last] == [0, 0] => {
                self.repeat(x, y)
            }
            Op::Slice { begin, step, .. } => self.embed(y, x, begin[last], step[last]),
            Op::Concat { axis } if node.inputs.iter().all(|&part| is_activation(graph, part)) => {
                self.lay_out(&node.inputs, y, *axis == last)
            }
            Op::Split { axis, .. } => self.lay_out(&node.outputs, x, *axis == last),
            _ => return None,
        }
        Some(())
    }

    /// Weights that several signatures share stay shared only if they are scaled alike in all.
    fn share_weights(&mut self, node: &Node) {
        let same = node.op.weight_axis().and_then(|_| self.graph.same_layer_in_each_signature(node));
        if let Some(&[first, _, ..]) = same.as_deref() {
            self.repeat(node.input(0), first.input(0));
            self.repeat(node.output(), first.output());
        }
    }

    fn range(&self, value: ValueId) -> std::ops::Range<usize> {
        self.starts[value.index()]..self.starts[value.index() + 1]
    }

    fn lock(&mut self, value: ValueId) {
        self.range(value).for_each(|channel| _ = self.sets.union(LOCKED, channel));
    }

    /// Ties the channels that line up when both tensors are read in order, as in a reshape or a broadcast.
    fn repeat(&mut self, a: ValueId, b: ValueId) {
        let (a, b) = (self.range(a), self.range(b));
        let count = if a.is_empty() || b.is_empty() { 0 } else { a.len() + b.len() };
        a.cycle().zip(b.cycle()).take(count).for_each(|(a, b)| _ = self.sets.union(a, b));
    }

    fn embed(&mut self, part: ValueId, whole: ValueId, first: usize, step: usize) {
        let places = self.range(whole).skip(first).step_by(step);
        self.range(part).zip(places).for_each(|(a, b)| _ = self.sets.union(a, b));
    }

    fn lay_out(&mut self, parts: &[ValueId], whole: ValueId, side_by_side: bool) {
        let mut first = 0;
        for &part in parts {
            self.embed(part, whole, first, 1);
            first += if side_by_side { self.range(part).len() } else { 0 };
        }
    }
}

/// The factor of a product that carries the scale, and the one that keeps its own.
fn signal_and_gate(graph: &Graph, mul: &Node) -> Option<(ValueId, ValueId)> {
    let rank = |&factor: &ValueId| {
        let is_squashed = graph.producer(factor).is_some_and(|maker| {
            matches!(maker.op, Op::Unary(Unary::Logistic | Unary::Tanh))
                || maker.op.activation() == Some(Activation::Relu6)
        });
        (is_activation(graph, factor), graph.ty(factor).elements(), !is_squashed)
    };
    let (a, b) = (mul.input(0), mul.input(1));
    (a != b).then(|| if rank(&a) >= rank(&b) { (a, b) } else { (b, a) })
}
