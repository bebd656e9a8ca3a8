//! Logarithms, divisions and roots, which tell apart the values near zero that a scale rounds together.
//!
//! Such an op stays in float if its operand spans many octaves, and so does the *statistic* behind that operand: the
//! sums and products of values that are never negative, back to the squares, magnitudes or probabilities that they
//! start from. Before those, values have a sign, and their errors count by size and not by ratio.

use std::collections::HashSet;

use quantize_graph::{Binary, Graph, Node, Op, Tensor, Unary, ValueId};
use quantize_targets::Floats;

use super::{Sparing, activations_of, is_layer};
use crate::Precision;

/// The ratio of the largest operand to the least, past which the least has only a few steps. The int16 kernels are no
/// better, since they interpolate between 256 points.
const WIDE: f32 = 64.0;

/// A root halves the relative error, and does not magnify the absolute one without bound.
const WIDE_FOR_INT8_RSQRT: f32 = 255.0;
const WIDE_FOR_SQRT: f32 = WIDE * WIDE;

/// A norm leaves an NPU only if not even int16 could hold its least variance.
const WIDE_FOR_NPU: f32 = 32768.0;

/// Framing, pre-emphasis, a Fourier transform and a filter bank.
const FRONT_END_LAYERS: usize = 4;

/// Bounds the search, which long chains of sums would make quadratic.
const MOST_STATISTIC_OPS: usize = 64;

pub(super) fn spare_poles(sparing: &mut Sparing<'_>) {
    for node in sparing.graph.nodes() {
        if let Some(operand) = operand_at_pole(sparing.graph, node) {
            spare_pole(sparing, node, operand);
        }
    }
}

fn operand_at_pole(graph: &Graph, node: &Node) -> Option<ValueId> {
    let operand = match node.op {
        Op::Unary(Unary::Log | Unary::Rsqrt | Unary::Sqrt) => node.input(0),
        Op::Binary { kind: Binary::Div, .. } => node.input(1),
        Op::Binary { kind: Binary::Pow, .. } if exponent(graph, node).is_none_or(|power| power < 1.0) => node.input(0),
        _ => return None,
    };
    activations_of(graph, node).find(|&input| input == operand)
}

/// The least one, if they are constants.
fn exponent(graph: &Graph, power: &Node) -> Option<f32> {
    graph.constant(power.input(1))?.to_f32().iter().copied().reduce(f32::min)
}

fn spare_pole(sparing: &mut Sparing<'_>, pole: &Node, operand: ValueId) {
    let graph = sparing.graph;
    let statistic = statistic_behind(sparing, operand);
    let is_rectified = statistic.iter().any(|node| rectifies(node));
    let is_wide = spread(sparing, operand) > tolerable_spread(sparing, pole);
    let is_fragile = match pole.op {
        // The integer kernels stop the model at a negative operand, which the select is there to allow.
        Op::Unary(Unary::Sqrt | Unary::Rsqrt) if graph.users(pole.output()).any(|user| user.op == Op::Select) => true,
        Op::Unary(Unary::Sqrt) => {
            let is_negative = sparing.extremes(operand).is_some_and(|seen| seen.min < 0.0);
            is_negative || (is_wide && is_rectified && sparing.settings.target.floats != Floats::Unaccelerated)
        }
        // An integer kernel saturates at zero. A float one gives infinity, on the first input that is silent.
        _ if sparing.precision(pole).integer_type().is_none() => {
            is_wide || statistic.iter().any(|node| has_tiny_epsilon(sparing, node))
        }
        _ => is_wide,
    };
    if !is_fragile {
        return;
    }
    statistic.into_iter().chain([pole]).for_each(|node| sparing.keep_in_float(node));

    // What compresses a spectrum lifts faint signals, which an integer transform, or input, would have lost already.
    let compresses = matches!(pole.op, Op::Unary(Unary::Log | Unary::Sqrt) | Op::Binary { kind: Binary::Pow, .. });
    let depth = sparing.depth(operand);
    if depth == 0 || (compresses && is_rectified && depth <= FRONT_END_LAYERS) {
        sparing.keep_upstream_in_float(operand);
    }
    if is_wide && gives_reciprocal(graph, pole) {
        spare_products(sparing, pole);
    }
}

/// The ratio of the largest magnitude to the least. Infinite if the values reach zero.
fn spread(sparing: &Sparing<'_>, value: ValueId) -> f32 {
    match sparing.extremes(value) {
        None => 1.0,
        Some(seen) if seen.min > 0.0 => seen.max / seen.min,
        Some(seen) if seen.max < 0.0 => seen.min / seen.max,
        Some(_) => f32::INFINITY,
    }
}

fn tolerable_spread(sparing: &Sparing<'_>, pole: &Node) -> f32 {
    match pole.op {
        Op::Unary(Unary::Sqrt) => WIDE_FOR_SQRT,
        Op::Unary(Unary::Rsqrt) if sparing.settings.target.floats == Floats::Unaccelerated => WIDE_FOR_NPU,
        Op::Unary(Unary::Rsqrt) if sparing.precision(pole) == Precision::Int8 => WIDE_FOR_INT8_RSQRT,
        _ => WIDE,
    }
}

fn statistic_behind<'g>(sparing: &Sparing<'g>, operand: ValueId) -> Vec<&'g Node> {
    let graph = sparing.graph;
    let is_never_negative = |value: ValueId| sparing.extremes(value).is_some_and(|seen| seen.min >= 0.0);
    let (mut pending, mut statistic, mut seen) = (vec![operand], Vec::new(), HashSet::new());
    while let Some(value) = pending.pop().filter(|_| statistic.len() < MOST_STATISTIC_OPS) {
        let Some(node) = graph.producer(value).filter(|node| seen.insert(node.id)) else { continue };
        let operands = activations_of(graph, node);
        let belongs = match node.op {
            Op::FakeQuant(_) => false,
            // A filter bank has no negative weights.
            _ if is_layer(graph, node) => node.inputs[..2].iter().all(|&factor| is_never_negative(factor)),
            // A residual sum is part of the network.
            Op::Binary { kind: Binary::Add, .. } if operands.clone().count() == 2 => {
                value == operand || operands.clone().all(is_never_negative)
            }
            _ => true,
        };
        if !belongs {
            continue;
        }
        statistic.push(node);
        if !rectifies(node) && !squashes(&node.op) {
            pending.extend(operands.filter(|&input| node.op.only_moves() || is_never_negative(input)));
        }
    }
    statistic
}

fn rectifies(node: &Node) -> bool {
    match node.op {
        Op::Binary { kind: Binary::Mul, .. } => node.input(0) == node.input(1),
        Op::Binary { kind: Binary::SquaredDifference, .. } | Op::Unary(Unary::Abs) => true,
        _ => false,
    }
}

fn squashes(op: &Op) -> bool {
    matches!(op, Op::Unary(Unary::Exp | Unary::Logistic | Unary::Tanh) | Op::Softmax { .. })
}

/// Whether `node` keeps its result off zero by less than a few steps.
fn has_tiny_epsilon(sparing: &Sparing<'_>, node: &Node) -> bool {
    let terms = match node.op {
        Op::Binary { kind: Binary::Add | Binary::Maximum, .. } => &node.inputs[..],
        _ if node.op.weight_axis().is_some() => &node.inputs[2..],
        _ => return false,
    };
    let tiny = f32::MIN_POSITIVE..sparing.width(node.output()) / WIDE;
    let mut constants = terms.iter().filter_map(|&term| sparing.graph.constant(term)).map(Tensor::to_f32);
    constants.any(|values| values.iter().any(|value| tiny.contains(value)))
}

fn gives_reciprocal(graph: &Graph, pole: &Node) -> bool {
    match pole.op {
        Op::Unary(Unary::Rsqrt) => true,
        Op::Binary { kind: Binary::Div, .. } => graph.constant(pole.input(0)).is_some(),
        Op::Binary { kind: Binary::Pow, .. } => exponent(graph, pole).is_some_and(|power| power < 0.0),
        _ => false,
    }
}

/// A reciprocal spans as many octaves as its operand, until it meets the tensor that it normalizes.
fn spare_products(sparing: &mut Sparing<'_>, pole: &Node) {
    let graph = sparing.graph;
    let mut pending = vec![pole];
    while let Some(node) = pending.pop() {
        for user in node.outputs.iter().flat_map(|&output| graph.users(output)) {
            let passes_on = user.op.only_picks() || matches!(user.op, Op::Clamp { .. });
            if !passes_on && !matches!(user.op, Op::Binary { kind: Binary::Mul, .. }) {
                continue;
            }
            sparing.keep_in_float(user);
            if activations_of(graph, user).count() == 1 {
                pending.push(user);
            }
        }
    }
}
