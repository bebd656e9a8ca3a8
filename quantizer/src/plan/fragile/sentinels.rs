//! Values that stand for "none": masks such as −1e9, infinities and NaN. No scale spans both them and the data, and
//! QUANTIZE overflows on them, so they stay floats until an op absorbs them.

use itertools::Itertools;
use quantize_graph::{Binary, Graph, Node, Op, PadMode, ValueId};

use super::{Sparing, activations_of, is_float_constant, is_layer};
use crate::Precision;
use quantize_targets::masks::{LEAST_MASK, MASKED_BELOW, pads_maximum};

/// A constant of this size is a sentinel, whatever it is joined to.
const SENTINEL: f32 = 1e6;

/// So is any value of this size. Calibration notes infinities and NaN as the largest floats.
const ENDLESS: f32 = 1e20;

/// An operand that spans less than this share of a range has no more than eight of its levels.
const SWAMPED: f32 = 1.0 / 32.0;

pub(super) fn spare_sentinels(sparing: &mut Sparing<'_>) {
    let graph = sparing.graph;
    let mut holds_sentinel = vec![false; graph.value_count()];
    for node in graph.nodes().filter(|node| !pads_maximum(graph, node)) {
        let reads = activations_of(graph, node).any(|input| holds_sentinel[input.index()]);
        let overflows = node.outputs.iter().any(|&output| sparing.magnitude(output) >= ENDLESS);
        let constant = largest_joined_constant(sparing, node);
        let makes = overflows || constant >= SENTINEL || swamps_operand(sparing, node) || masks_by_bias(sparing, node);
        if !reads && !makes {
            continue;
        }
        sparing.keep_in_float(node);
        for &output in &node.outputs {
            holds_sentinel[output.index()] = match sparing.extremes(output) {
                _ if constant >= ENDLESS => true,
                // What a layer makes of large values is only large.
                Some(_) => is_mask_sized(sparing, output) && (makes || !is_layer(graph, node)),
                None => joins(&node.op) || node.op.only_moves(),
            };
        }
    }
}

/// A moderate mask counts only where its readers would not let it saturate.
fn is_mask_sized(sparing: &Sparing<'_>, value: ValueId) -> bool {
    sparing.magnitude(value) >= LEAST_MASK || sparing.rounded(value).min < MASKED_BELOW
}

/// Whether the values of all operands reach the result at their own size.
fn joins(op: &Op) -> bool {
    matches!(op, Op::Binary { kind: Binary::Add | Binary::Sub, .. } | Op::Select | Op::Pad { .. })
}

fn largest_joined_constant(sparing: &Sparing<'_>, node: &Node) -> f32 {
    let constants = node.inputs.iter().copied().filter(|&input| is_float_constant(sparing.graph, input));
    match node.op {
        Op::Pad { mode: PadMode::Constant(filler), .. } => filler.abs(),
        // A table may be too large to search, so what was taken from it speaks for it.
        Op::Gather { .. } | Op::GatherNd => constants.map(|_| sparing.magnitude(node.output())).fold(0.0, f32::max),
        _ if joins(&node.op) || matches!(node.op, Op::Concat { .. }) => {
            constants.map(|constant| sparing.magnitude(constant)).fold(0.0, f32::max)
        }
        _ => 0.0,
    }
}

/// Whether `node` gives an operand one scale with values so large that it is left only a few levels.
fn swamps_operand(sparing: &Sparing<'_>, node: &Node) -> bool {
    let operands = activations_of(sparing.graph, node);
    if operands.clone().all(|operand| comes_from_layer(sparing.graph, operand)) {
        return false;
    }
    // So is a transformer's stream, whose few huge values int16 is there to hold.
    if sparing.precision(node) == Precision::Int16 && node.inputs.iter().all(|&input| sparing.depth(input) > 0) {
        return false;
    }
    let widest = match node.op {
        Op::Binary { kind: Binary::Maximum | Binary::Minimum, .. } => {
            let sharing = operands.clone().chain([node.output()]);
            sharing.max_by(|&a, &b| sparing.width(a).total_cmp(&sparing.width(b)))
        }
        _ => Some(node.output()).filter(|_| joins(&node.op)),
    };
    let Some(widest) = widest.filter(|&widest| is_mask_sized(sparing, widest)) else { return false };
    let swamped = f32::MIN_POSITIVE..SWAMPED * sparing.width(widest);
    operands.into_iter().any(|operand| swamped.contains(&sparing.width(operand)))
}

/// What a layer computes is data, however large.
fn comes_from_layer(graph: &Graph, value: ValueId) -> bool {
    let mut makers = std::iter::successors(graph.producer(value), |node| graph.producer(node.input(0)));
    makers.find(|node| !node.op.only_moves()).is_some_and(|node| is_layer(graph, node))
}

/// A mask for some channels is folded into the bias of the layer before it.
fn masks_by_bias(sparing: &Sparing<'_>, node: &Node) -> bool {
    let bias = node.op.weight_axis().and_then(|_| sparing.graph.constant(node.input(2))?.values::<f32>());
    let (Some(bias), rounded) = (bias, sparing.rounded(node.output())) else { return false };
    let swamps_others = rounded.min <= -LEAST_MASK && rounded.max.abs() < -SWAMPED * rounded.min;
    swamps_others && bias.iter().any(|&term| term <= -LEAST_MASK)
}

/// In `where(x > 1, 1 / x, 0)` the range of a branch is that of the elements that are not chosen.
pub(super) fn spare_discarded_branches(sparing: &mut Sparing<'_>) {
    const FAR_WIDER: f32 = 4.0;
    let graph = sparing.graph;
    for select in graph.nodes().filter(|node| node.op == Op::Select) {
        let chosen = sparing.width(select.output());
        let is_oversized = |branch: &_| chosen > 0.0 && sparing.width(*branch) > FAR_WIDER * chosen;
        let mut pending: Vec<_> = activations_of(graph, select).filter(is_oversized).collect();
        if pending.is_empty() {
            continue;
        }
        sparing.keep_in_float(select);
        while let Some(value) = pending.pop() {
            if let Some(maker) = graph.sole_producer(value).filter(|maker| !is_layer(graph, maker)) {
                sparing.keep_in_float(maker);
                pending.extend(activations_of(graph, maker).unique());
            }
        }
    }
}
