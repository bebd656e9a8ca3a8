//! The memory that TFLite Micro needs to run a graph.
//!
//! The arena holds activations and scratch space, which Micro packs greedily by size, and records
//! that last for the interpreter's life. Their sizes are those of a 64-bit build with the portable
//! kernels; pointers make them smaller on a 32-bit chip.

use std::cmp::Reverse;

use quantize_graph::{DType, Graph, Node, Op, Reduction};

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

pub fn arena_bytes(graph: &Graph) -> usize {
    let ports = graph.inputs().len() + graph.outputs().len();
    let nodes: usize = graph.nodes().map(|node| lasting_bytes(graph, node)).sum();
    let records = INTERPRETER_BYTES + TENSOR_BYTES * graph.value_count() + PORT_BYTES * ports + nodes;
    // These three take turns in the same space.
    let preparing = graph.nodes().map(|node| preparing_bytes(graph, node)).max().unwrap_or(0);
    let planning = PLANNING_BYTES * graph.value_count();
    (records + packed_size(buffers(graph)).max(preparing).max(planning)).next_multiple_of(ALIGNMENT)
}

fn lasting_bytes(graph: &Graph, node: &Node) -> usize {
    let copy = |operand: usize, is_copied: bool| {
        if is_copied { PORT_BYTES + graph.ty(node.input(operand)).bytes() } else { 0 }
    };
    let own = match node.op {
        Op::Softmax { .. } if graph.ty(node.input(0)).dtype == DType::I16 => 2 * TABLE_BYTES,
        // Operands that are not laid out as the kernel wants are transposed, each into a buffer of its own.
        Op::BatchMatMul { transpose_a, transpose_b } => copy(0, transpose_a) + copy(1, !transpose_b),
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
    scales.map(|count| 2 * PORT_BYTES + count * size_of::<i32>()).sum()
}

fn rescaled_channels(graph: &Graph, node: &Node) -> usize {
    let Some(axis) = node.op.weight_axis() else { return 0 };
    let weights = graph.ty(node.input(1));
    let is_dense = matches!(node.op, Op::FullyConnected { .. });
    if is_dense && (!weights.is_quantized() || weights.scale_and_zero().is_some()) { 0 } else { weights.shape[axis] }
}

/// Step 0 is before the first node.
fn buffers(graph: &Graph) -> Vec<Buffer> {
    let step = |node: &Node| node.id.index() + 1;
    let activations = graph.value_ids().filter(|&value| graph.constant(value).is_none()).map(|value| {
        let first = graph.producer(value).map_or(0, step);
        let last = if graph.is_output(value) { Some(graph.node_count()) } else { graph.users(value).map(step).max() };
        Buffer { bytes: graph.ty(value).bytes(), first, last: last.unwrap_or(first) }
    });
    let scratch =
        graph.nodes().map(|node| Buffer { bytes: scratch_bytes(graph, node), first: step(node), last: step(node) });
    let aligned = |buffer: Buffer| Buffer { bytes: buffer.bytes.next_multiple_of(ALIGNMENT), ..buffer };
    activations.chain(scratch).filter(|buffer| buffer.bytes > 0).map(aligned).collect()
}

fn scratch_bytes(graph: &Graph, node: &Node) -> usize {
    let (inputs, output) = (graph.types(&node.inputs), graph.ty(node.output()));
    match node.op {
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
