//! The memory that TFLite Micro needs to run a graph.
//!
//! The arena holds activations and scratch space, which Micro packs greedily by size, and records
//! that last for the interpreter's life. Their sizes are those of a 64-bit build with the portable
//! kernels; pointers make them smaller on a 32-bit chip.

use std::cmp::Reverse;

use quantize_graph::{Body, DType, Graph, Loop, Node, Op, Reduction, Result, Structure, ValueId, lstm};

use crate::stored_form;

const ALIGNMENT: usize = 16;
const INTERPRETER_BYTES: usize = 768;
const TENSOR_BYTES: usize = 24;
const PORT_BYTES: usize = 112;
/// A node's record, its options, its constant attributes' tensors and its kernel's state.
const NODE_BYTES: usize = 192;
/// A multiplier and a shift.
const CHANNEL_BYTES: usize = 8;
/// An int16 lookup table of 513 entries.
const TABLE_BYTES: usize = 1040;
/// The scales of its gates, and the two ops that reset its state.
const LSTM_BYTES: usize = 1024;
const SUBGRAPH_BYTES: usize = 256;
/// Its five ops, their tensors, and its share of the subgraph that gives it its first value.
const VARIABLE_BYTES: usize = 1024;
/// What the planner itself needs for each buffer, in space that activations take over later.
const PLANNING_BYTES: usize = 88;
/// Packing takes quadratic time, so only this many of the largest buffers are placed.
const MAX_PACKED: usize = 4096;

/// Memory that is in use from one step to another, inclusive.
#[derive(Clone, Copy)]
struct Buffer {
    bytes: usize,
    first: usize,
    last: usize,
}

pub fn arena_bytes(graph: &Graph) -> Result<usize> {
    let graph = &*stored_form(graph)?;
    let structure = &Structure::of(graph)?;
    let ports = graph.visible_inputs().len() + graph.visible_outputs().len();
    let nodes: usize = graph.nodes().map(|node| lasting_bytes(graph, node)).sum();
    let buffers = buffers(graph, structure);
    let tensors = graph.value_count() + graph.nodes().map(|node| copies(graph, structure, node).len()).sum::<usize>();
    let variables =
        graph.kept_states().map(|state| VARIABLE_BYTES + graph.ty(graph.inputs()[state.input].value).bytes());
    let records = INTERPRETER_BYTES + TENSOR_BYTES * tensors + PORT_BYTES * ports + nodes + variables.sum::<usize>();
    // These three take turns in the same space.
    let preparing = graph.nodes().map(|node| preparing_bytes(graph, node)).max().unwrap_or(0);
    let planning = PLANNING_BYTES * tensors;
    Ok((records + packed_size(buffers).max(preparing).max(planning)).next_multiple_of(ALIGNMENT))
}

fn lasting_bytes(graph: &Graph, node: &Node) -> usize {
    let copy = |operand: usize, is_copied: bool| {
        if is_copied { PORT_BYTES + graph.ty(node.input(operand)).bytes() } else { 0 }
    };
    let own = match node.op {
        Op::Softmax { .. } if graph.ty(node.input(0)).dtype == DType::I16 => 2 * TABLE_BYTES,
        // Operands that are not laid out as the kernel wants are transposed, each into a buffer of its own.
        Op::BatchMatMul { transpose_a, transpose_b } => copy(0, transpose_a) + copy(1, !transpose_b),
        Op::Lstm { .. } => {
            LSTM_BYTES
                + [lstm::HIDDEN, lstm::CELL].map(|state| graph.ty(node.input(state)).bytes()).iter().sum::<usize>()
        }
        _ if node.op.steers() => SUBGRAPH_BYTES,
        _ => 0,
    };
    NODE_BYTES + CHANNEL_BYTES * rescaled_channels(graph, node) + own
}

/// While a kernel is prepared, each of its tensors is unpacked with a zero point for every scale, and its
/// weights twice.
fn preparing_bytes(graph: &Graph, node: &Node) -> usize {
    let weights = node.op.weight_axis().map(|_| &node.inputs[1]);
    let types = node.inputs.iter().chain(&node.outputs).chain(weights).map(|&value| graph.ty(value));
    let scales = types.map(|ty| ty.quantization.as_ref().map_or(0, |quantization| quantization.scales.len()));
    let copies = if matches!(node.op, Op::Lstm { .. }) { 1 } else { 2 };
    scales.map(|count| copies * PORT_BYTES + count * size_of::<i32>()).sum()
}

fn rescaled_channels(graph: &Graph, node: &Node) -> usize {
    let Some(axis) = node.op.weight_axis() else { return 0 };
    let weights = graph.ty(node.input(1));
    let is_dense = matches!(node.op, Op::FullyConnected { .. });
    if is_dense && (!weights.is_quantized() || weights.scale_and_zero().is_some()) { 0 } else { weights.shape[axis] }
}

/// Step 0 is before the first node.
fn buffers(graph: &Graph, structure: &Structure<'_>) -> Vec<Buffer> {
    let mut spans = vec![[0; 2]; graph.node_count()];
    let end = number_steps(graph, structure, structure.main(), 1, &mut spans);
    let during =
        |node: &Node, bytes| Buffer { bytes, first: spans[node.id.index()][0], last: spans[node.id.index()][1] };
    let mut lasts = vec![0; graph.value_count()];
    for node in graph.nodes() {
        let captures = if node.op.steers() { structure.captures(node) } else { Vec::new() };
        for value in node.inputs.iter().chain(&captures).chain(&node.outputs) {
            lasts[value.index()] = lasts[value.index()].max(spans[node.id.index()][1]);
        }
    }
    let is_unwritten = |value| {
        graph.producer(value).is_some_and(|maker| matches!(maker.op, Op::Lstm { .. }) && maker.output() != value)
    };
    let activations =
        graph.value_ids().filter(|&value| graph.constant(value).is_none() && !is_unwritten(value)).map(|value| {
            let first = graph.producer(value).map_or(0, |maker| spans[maker.id.index()][0]);
            Buffer {
                bytes: graph.ty(value).bytes(),
                first,
                last: if graph.is_output(value) { end - 1 } else { lasts[value.index()] },
            }
        });
    let scratch = graph.nodes().flat_map(|node| {
        copies(graph, structure, node)
            .into_iter()
            .chain([scratch_bytes(graph, node)])
            .map(move |bytes| during(node, bytes))
    });
    let aligned = |buffer: Buffer| Buffer { bytes: buffer.bytes.next_multiple_of(ALIGNMENT), ..buffer };
    activations.chain(scratch).filter(|buffer| buffer.bytes > 0).map(aligned).collect()
}

/// Notes each node's first and last step, and returns the next. A loop's start lasts as long as the loop.
fn number_steps(
    graph: &Graph,
    structure: &Structure<'_>,
    body: &Body,
    mut step: usize,
    spans: &mut [[usize; 2]],
) -> usize {
    for node in body.nodes.iter().map(|&node| graph.node(node)) {
        let last = structure
            .bodies_of(node)
            .iter()
            .fold(step, |step, inner| number_steps(graph, structure, inner, step, spans));
        let start = Loop::ending_in(graph, node).map(|found| found.start);
        [node].into_iter().chain(start).for_each(|node| spans[node.id.index()] = [step, last]);
        step = last + 1;
    }
    step
}

/// The sizes of the tensors that a file adds for a loop or a branch: each subgraph has a copy of all that it is given.
fn copies(graph: &Graph, structure: &Structure<'_>, node: &Node) -> Vec<usize> {
    let sizes = |values: &[ValueId]| values.iter().map(|&value| graph.ty(value).bytes()).collect::<Vec<_>>();
    let is_given = |&value: &ValueId| {
        graph.producer(value).is_none_or(|maker| !structure.is_in_body(maker) || maker.op == Op::LoopStart)
    };
    let handed_on = || sizes(&Vec::from_iter(node.inputs[1..].iter().copied().filter(is_given)));
    match node.op {
        Op::LoopEnd { .. } => {
            [sizes(&structure.captures(node)).repeat(3), sizes(&node.outputs), handed_on(), vec![1; 4]].concat()
        }
        Op::If => [sizes(&structure.captures(node)).repeat(2), handed_on()].concat(),
        _ => Vec::new(),
    }
}

fn scratch_bytes(graph: &Graph, node: &Node) -> usize {
    let (inputs, output) = (graph.types(&node.inputs), graph.ty(node.output()));
    match node.op {
        Op::Lstm { .. } => lstm::GATES * inputs[lstm::CELL].bytes().next_multiple_of(ALIGNMENT),
        // Accumulators, four times as wide as the result.
        Op::TransposeConv { .. } if output.is_quantized() => 4 * output.bytes(),
        Op::Reduce { kind: Reduction::Mean | Reduction::Sum, .. } if output.is_quantized() => 4 * output.elements(),
        _ => inputs.iter().filter(|weights| weights.dtype == DType::I4).map(|weights| weights.elements()).sum(),
    }
}

/// Puts each buffer, largest first, in the lowest gap among those that are in use with it. Of equal ones, the later
/// goes first, as in Micro: another order can need more or less.
fn packed_size(mut buffers: Vec<Buffer>) -> usize {
    buffers.reverse();
    buffers.sort_by_key(|buffer| Reverse(buffer.bytes));
    let mut by_offset: Vec<(usize, Buffer)> = Vec::new();
    for &buffer in buffers.iter().take(MAX_PACKED) {
        let mut offset = 0;
        for (start, other) in
            by_offset.iter().filter(|(_, other)| other.first <= buffer.last && buffer.first <= other.last)
        {
            if offset + buffer.bytes <= *start {
                break;
            }
            offset = offset.max(start + other.bytes);
        }
        by_offset.insert(by_offset.partition_point(|(start, _)| *start <= offset), (offset, buffer));
    }
    by_offset.iter().map(|(offset, buffer)| offset + buffer.bytes).max().unwrap_or(0)
}
