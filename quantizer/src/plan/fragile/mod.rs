//! Finds the ops whose integer form would lose the answer, though a kernel for it exists.
//!
//! Each file knows one kind of value that 256 levels cannot hold, by the graph's structure and by the extremes that
//! calibration saw. Nothing is measured, so the rules hold at any effort, and on inputs unlike the samples.

mod cells;
mod faults;
mod indices;
mod poles;
mod readings;
mod sentinels;
mod tails;

pub(super) use indices::index_ports;
use quantize_graph::{Activation, Binary, DType, Graph, Node, Op, Unary, ValueId};
pub(crate) use tails::LONGEST_INT8_ROW;

use crate::calibration::is_activation;
use crate::range::Range;
use crate::ranges::Ranges;
use crate::{Precision, Settings};

/// The depth of what has passed an activation function, or comes from a table.
const DEEP: usize = usize::MAX;

/// Raises them. `precisions` is by node index.
pub(super) fn spare_fragile_ops(graph: &Graph, ranges: &Ranges, settings: &Settings, precisions: &mut [Precision]) {
    if precisions.iter().all(|precision| precision.integer_type().is_none()) {
        return;
    }
    let mut sparing = Sparing {
        graph,
        ranges,
        settings,
        precisions,
        depths: depths(graph),
        is_float_upstream: vec![false; graph.value_count()],
    };
    tails::spare_small_probabilities(&mut sparing);
    sentinels::spare_sentinels(&mut sparing);
    sentinels::spare_discarded_branches(&mut sparing);
    readings::spare_raw_readings(&mut sparing);
    indices::spare_indices(&mut sparing);
    cells::spare_wide_cells(&mut sparing);
    faults::spare_faulty_kernels(&mut sparing);
    poles::spare_poles(&mut sparing);
}

/// What the rules know, and what they have decided so far.
struct Sparing<'a> {
    graph: &'a Graph,
    ranges: &'a Ranges,
    settings: &'a Settings,
    /// By node index.
    precisions: &'a mut [Precision],
    /// By value index: the most linear layers between it and an input, or [`DEEP`].
    depths: Vec<usize>,
    /// By value index: whether everything that leads to it is float already.
    is_float_upstream: Vec<bool>,
}

impl Sparing<'_> {
    fn precision(&self, node: &Node) -> Precision {
        self.precisions[node.id.index()]
    }

    fn depth(&self, value: ValueId) -> usize {
        self.depths[value.index()]
    }

    /// The extremes of a float constant, or those that calibration saw of an activation.
    fn extremes(&self, value: ValueId) -> Option<Range> {
        match self.graph.constant(value) {
            Some(constant) => constant.values().map(Range::with_infinities),
            None => self.ranges.observed(value),
        }
    }

    /// Zero where it is unknown.
    fn width(&self, value: ValueId) -> f32 {
        self.extremes(value).map_or(0.0, Range::width)
    }

    /// Zero where it is unknown.
    fn magnitude(&self, value: ValueId) -> f32 {
        self.extremes(value).map_or(0.0, Range::magnitude)
    }

    /// The range that its integers would cover: the extremes, as far as its readers can tell values apart.
    fn rounded(&self, value: ValueId) -> Range {
        self.ranges.of(value, DType::I8).unwrap_or(Range::ZERO)
    }

    /// A grid that the source learned stays: its rounding is part of the model.
    fn raise(&mut self, node: &Node, precision: Precision) {
        let present = &mut self.precisions[node.id.index()];
        if present.integer_type().is_some() && !matches!(node.op, Op::FakeQuant(_)) {
            *present = precision.max(*present);
        }
    }

    fn keep_in_float(&mut self, node: &Node) {
        // An NPU has a few ops that the processor beside it lacks.
        if self.settings.target.has_plain_kernel(&node.op, DType::F32) {
            self.raise(node, Precision::Float32);
        }
    }

    /// Every op on the way to `value`, from the inputs or from where floats are made of integers.
    fn keep_upstream_in_float(&mut self, value: ValueId) {
        let graph = self.graph;
        let mut pending = vec![value];
        while let Some(value) = pending.pop() {
            if std::mem::replace(&mut self.is_float_upstream[value.index()], true) {
                continue;
            }
            if let Some(maker) = graph.producer(value) {
                self.keep_in_float(maker);
                pending.extend(activations_of(graph, maker));
            }
        }
    }
}

/// The float operands of `node` that are no constants.
fn activations_of<'g>(graph: &'g Graph, node: &'g Node) -> impl Iterator<Item = ValueId> + Clone {
    node.inputs.iter().copied().filter(|&input| is_activation(graph, input))
}

/// Whether `node` is a convolution that only scales and shifts each channel.
pub(crate) fn scales_channels(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::DepthwiseConv2d { .. }) && graph.shape(node.input(1))[1..3] == [1, 1]
}

fn is_layer(graph: &Graph, node: &Node) -> bool {
    (node.op.weight_axis().is_some() && !scales_channels(graph, node)) || matches!(node.op, Op::BatchMatMul { .. })
}

/// Tells the arithmetic that prepares an input (depth 0) and signal processing (a few layers) from the network itself.
fn depths(graph: &Graph) -> Vec<usize> {
    let mut depths = vec![0; graph.value_count()];
    for node in graph.nodes() {
        let deepest = node.inputs.iter().map(|input| depths[input.index()]).max().unwrap_or(0);
        let depth = match node.op {
            Op::Unary(Unary::Logistic | Unary::Tanh | Unary::Elu | Unary::LeakyRelu(_)) => DEEP,
            Op::Unary(Unary::HardSwish | Unary::Gelu | Unary::GeluTanh) => DEEP,
            Op::Binary { kind: Binary::PRelu, .. } | Op::Softmax { .. } | Op::FakeQuant(_) => DEEP,
            Op::EmbeddingLookup => DEEP,
            Op::Gather { .. } | Op::GatherNd if is_float_constant(graph, node.input(0)) => DEEP,
            _ if !is_layer(graph, node) => deepest,
            _ if node.op.activation().is_some_and(|activation| activation != Activation::None) => DEEP,
            _ => deepest.saturating_add(1),
        };
        node.outputs.iter().for_each(|output| depths[output.index()] = depth);
    }
    depths
}

fn is_float_constant(graph: &Graph, value: ValueId) -> bool {
    graph.constant(value).is_some_and(|constant| constant.dtype() == DType::F32)
}
