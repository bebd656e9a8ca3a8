//! Values that stand for "none": masks such as −1e9, infinities and NaN. No scale spans both them and the data, and
//! QUANTIZE overflows on them, so they stay floats until an op absorbs them.

use itertools::Itertools;
use quantize_graph::{Binary, Node, Op, PadMode};

use super::{Sparing, activations_of, is_layer};
use crate::prepare::{HUGE, pads_maximum};

/// A constant of this size is a sentinel, whatever it is joined to.
const SENTINEL: f32 = 1e6;

/// So is any value of this size. Calibration notes infinities and NaN as the largest floats.
const ENDLESS: f32 = 1e20;

/// The levels of int8.
const LEVELS: f32 = 256.0;

pub(super) fn spare_sentinels(sparing: &mut Sparing<'_>) {
    let graph = sparing.graph;
    let mut holds_sentinel = vec![false; graph.value_count()];
    for node in graph.nodes().filter(|node| !pads_maximum(graph, node)) {
        let reads = activations_of(graph, node).any(|input| holds_sentinel[input.index()]);
        let makes = node.outputs.iter().any(|&output| sparing.magnitude(output) >= ENDLESS);
        let constant = largest_joined_constant(sparing, node);
        if !(reads || makes || constant >= SENTINEL || swamps_operand(sparing, node)) {
            continue;
        }
        sparing.keep_in_float(node);
        let least = if is_layer(graph, node) { ENDLESS } else { HUGE };
        for &output in &node.outputs {
            let is_large = match sparing.extremes(output) {
                Some(seen) => seen.magnitude() >= least,
                None => joins(&node.op) || node.op.only_moves(),
            };
            holds_sentinel[output.index()] = is_large || constant >= ENDLESS;
        }
    }
}

/// Whether the values of all operands reach the result at their own size.
fn joins(op: &Op) -> bool {
    matches!(op, Op::Binary { kind: Binary::Add | Binary::Sub, .. } | Op::Select | Op::Pad { .. })
}

fn largest_joined_constant(sparing: &Sparing<'_>, node: &Node) -> f32 {
    match node.op {
        Op::Pad { mode: PadMode::Constant(filler), .. } => filler.abs(),
        _ if joins(&node.op) || matches!(node.op, Op::Concat { .. }) => {
            let constants = node.inputs.iter().filter(|&&input| sparing.graph.constant(input).is_some());
            constants.map(|&constant| sparing.magnitude(constant)).fold(0.0, f32::max)
        }
        _ => 0.0,
    }
}

/// Whether `node` joins an operand to values so large that all of it would lie within one step of the result.
fn swamps_operand(sparing: &Sparing<'_>, node: &Node) -> bool {
    let step = sparing.width(node.output()) / LEVELS;
    joins(&node.op)
        && sparing.magnitude(node.output()) >= HUGE
        && activations_of(sparing.graph, node).any(|input| (f32::MIN_POSITIVE..step).contains(&sparing.width(input)))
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
