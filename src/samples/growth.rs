//! Refuses to run a model that one damaged size has blown up, or that the memory cannot hold.
//!
//! Size alone does not tell damage from real work: attention makes a gigabyte of a few kilobytes of tokens. But real
//! tensors grow large as products of lengths that the model has elsewhere, and a damaged number is an op's attribute
//! that nothing else agrees with. So only what follows from such an *unbacked* length is held to a proportion.

use std::collections::HashSet;

use quantize_graph::{Error, Graph, Node, Op, Origin, Result, ValueId, shape};

/// An op may lengthen an axis this many times by its own attributes, as the boldest upsampling does.
const MAX_STRETCH: usize = 32;
/// The largest vocabularies have this many tokens.
const MAX_CLASSES: usize = 1 << 18;

/// A tensor that follows from an unbacked length may be as large as these multiples of the model's inputs and weights
/// together, or else this many bytes.
const MAX_INPUT_GROWTH: usize = 1024;
const MAX_WEIGHT_GROWTH: usize = 64;
const ALWAYS_ALLOWED_BYTES: usize = 64 << 20;

/// The check of the rewrites runs at least this many samples side by side.
const SAMPLES_AT_ONCE: usize = 2;

const WITHOUT_SAMPLES: &str =
    "give smaller shapes with --input, or convert it without samples, as --scheme dynamic can";

/// An op that gives an axis a length which nothing else in the model accounts for.
#[derive(Clone, Copy)]
struct Unbacked<'g> {
    node: &'g Node,
    length: usize,
}

pub(super) fn check_growth(graph: &Graph) -> Result<()> {
    check_proportions(graph)?;
    check_memory(graph)
}

fn check_proportions(graph: &Graph) -> Result<()> {
    let given = graph.value_ids().filter(|&value| graph.producer(value).is_none());
    let mut backed: HashSet<usize> = given.flat_map(|value| graph.shape(value)).copied().collect();
    // A mask may be made before the tensor that it fits, so a first round only learns the lengths.
    follow_lengths(graph, &mut backed);
    let causes = follow_lengths(graph, &mut backed);
    let limit = proportionate_bytes(graph);
    for value in graph.value_ids().filter(|&value| graph.ty(value).bytes() > limit) {
        if let Some(cause) = causes[value.index()] {
            return Err(out_of_proportion(graph, cause, value, limit));
        }
    }
    Ok(())
}

/// By value index, the unbacked length that it follows from. The lengths of all other tensors are added to `backed`.
fn follow_lengths<'g>(graph: &'g Graph, backed: &mut HashSet<usize>) -> Vec<Option<Unbacked<'g>>> {
    let mut causes = vec![None; graph.value_count()];
    for node in graph.nodes() {
        let inherited = node.inputs.iter().find_map(|input| causes[input.index()]);
        let cause = inherited.or_else(|| unbacked_length(graph, node, backed));
        for &output in &node.outputs {
            causes[output.index()] = cause;
            if cause.is_none() {
                backed.extend(graph.shape(output));
            }
        }
    }
    causes
}

fn proportionate_bytes(graph: &Graph) -> usize {
    let allowance = |value| match graph.value(value).origin {
        Origin::Input => graph.ty(value).bytes() * MAX_INPUT_GROWTH,
        Origin::Constant(_) => graph.ty(value).bytes() * MAX_WEIGHT_GROWTH,
        Origin::Node(_) => 0,
    };
    graph.value_ids().map(allowance).fold(0, usize::saturating_add).max(ALWAYS_ALLOWED_BYTES)
}

fn unbacked_length<'g>(graph: &Graph, node: &'g Node, backed: &HashSet<usize>) -> Option<Unbacked<'g>> {
    let result = graph.shape(node.output());
    let stretch = match node.op {
        Op::OneHot { depth, .. } => {
            return (depth > MAX_CLASSES && !backed.contains(&depth)).then_some(Unbacked { node, length: depth });
        }
        // Its kernel accounts for as many pixels as it has.
        Op::TransposeConv { .. } => graph.shape(node.input(1))[1..3].iter().copied().fold(MAX_STRETCH, usize::max),
        Op::Pad { .. } | Op::Tile { .. } | Op::BroadcastTo { .. } | Op::Resize { .. } => MAX_STRETCH,
        Op::ScatterNd { .. } | Op::SpaceToBatch { .. } => MAX_STRETCH,
        // The lengths of any other op's result follow from those of its operands.
        _ => return None,
    };
    let operand = shape::with_rank(graph.shape(node.input(0)), result.len());
    let mut axes = result.iter().zip(operand);
    let (&length, _) = axes.find(|&(after, before)| *after > before * stretch && !backed.contains(after))?;
    Some(Unbacked { node, length })
}

fn out_of_proportion(graph: &Graph, cause: Unbacked<'_>, large: ValueId, limit: usize) -> Error {
    let (op, length, ty) = (cause.node.op.name(), cause.length, graph.ty(large));
    Error::model(format!("{op} makes an axis of {length}, out of all proportion to the model's inputs and weights"))
        .detail(format!("it leads to {ty}, of {} bytes; the limit for this model is {limit} bytes", ty.bytes()))
        .at(&cause.node.trace)
        .help(format!("if the file is not damaged, {WITHOUT_SAMPLES}"))
}

/// An allocation that fails in the middle of a run would abort it, so the largest op's memory is asked for up front.
fn check_memory(graph: &Graph) -> Result<()> {
    let Some(node) = graph.nodes().max_by_key(|node| working_bytes(graph, node)) else { return Ok(()) };
    let bytes = working_bytes(graph, node).saturating_mul(SAMPLES_AT_ONCE);
    let mut reserved = Vec::<u8>::new();
    let is_granted = reserved.try_reserve_exact(bytes).is_ok();
    // An allocation that is never used could be optimized away.
    std::hint::black_box(&reserved);
    if is_granted {
        return Ok(());
    }
    let (op, ty, gib) = (node.op.name(), graph.ty(node.output()), bytes as f64 / f64::from(1 << 30));
    Err(Error::model(format!("{op} gives {ty}: running it takes {gib:.1} GiB of memory, which the system refuses"))
        .at(&node.trace)
        .help(format!("use a machine with more memory, {WITHOUT_SAMPLES}")))
}

fn working_bytes(graph: &Graph, node: &Node) -> usize {
    let computed = node.inputs.iter().chain(&node.outputs).filter(|&&value| graph.constant(value).is_none());
    computed.map(|&value| graph.ty(value).bytes()).fold(0, usize::saturating_add)
}
