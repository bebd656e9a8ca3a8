//! Small probabilities. The integer softmax and log-softmax have fixed scales: steps of 1/256, and a floor of −16.

use std::collections::HashSet;

use quantize_graph::{Binary, DType, Graph, Node, Op, Pool, Reduction, Unary};
use quantize_targets::Floats;

use super::Sparing;
use crate::Precision;

/// Leaves room above the floor, for inputs unlike the samples.
const LEAST_LOG_PROBABILITY: f32 = -12.0;

/// The longest rows whose even share is still two steps of int8, and eight of int16.
pub(crate) const LONGEST_INT8_ROW: usize = 128;
const LONGEST_INT16_ROW: usize = 4096;

/// Past this an even share rounds to zero in int8, and TFLite Micro's kernel aborts on it.
const LONGEST_SAFE_ROW: usize = 511;

/// Sixteen steps of int8.
const LEAST_PEAK: f32 = 1.0 / 16.0;

pub(super) fn spare_small_probabilities(sparing: &mut Sparing<'_>) {
    for node in sparing.graph.nodes() {
        match node.op {
            Op::LogSoftmax if sparing.extremes(node.output()).is_some_and(|seen| seen.min < LEAST_LOG_PROBABILITY) => {
                sparing.keep_in_float(node);
            }
            Op::Softmax { .. } => spare_long_softmax(sparing, node),
            Op::Binary { kind: Binary::Div, .. } => spare_long_shares(sparing, node),
            _ => {}
        }
    }
}

/// Each probability of a long tail rounds to zero, which matters where they are added up, as in a soft arg-max or in
/// attention. A classifier's do not matter, as long as some class stands out.
fn spare_long_softmax(sparing: &mut Sparing<'_>, softmax: &Node) {
    let (graph, settings) = (sparing.graph, sparing.settings);
    let length = graph.shape(softmax.output()).last().copied().unwrap_or(1);
    if length <= longest_row(sparing.precision(softmax)) {
        return;
    }
    let mut fragile = readers_up_to_sums(graph, softmax);
    let is_summed = fragile.iter().any(|reader| adds_up(&reader.op));
    let is_flat = sparing.extremes(softmax.output()).is_some_and(|seen| seen.max < LEAST_PEAK);
    let may_abort = settings.target.may_abort_on_flat_softmax(graph, softmax) && length > LONGEST_SAFE_ROW;
    fragile.push(softmax);
    let would_leave_npu = settings.target.floats == Floats::Unaccelerated
        && fragile.iter().any(|node| !settings.target.would_accelerate(graph, node, DType::I16));
    if !(is_summed || is_flat || may_abort) || (would_leave_npu && length <= LONGEST_SAFE_ROW) {
        return;
    }
    let suits_int16 = settings.target.floats != Floats::Fast && length <= LONGEST_INT16_ROW;
    for node in fragile {
        if suits_int16 && settings.target.has_integer_kernel(graph, node, DType::I16) {
            sparing.raise(node, Precision::Int16);
        } else {
            sparing.keep_in_float(node);
        }
    }
}

/// `x / Σ x` has the same tail, and is what is left of a softmax over several axes.
fn spare_long_shares(sparing: &mut Sparing<'_>, div: &Node) {
    let (graph, terms) = (sparing.graph, div.input(0));
    let is_sum = |maker: &&Node| matches!(maker.op, Op::Reduce { kind: Reduction::Sum, .. }) && maker.input(0) == terms;
    let Some(sum) = graph.producer(div.input(1)).filter(is_sum) else { return };
    let length = graph.ty(terms).elements() / graph.ty(sum.output()).elements().max(1);
    let readers = readers_up_to_sums(graph, div);
    if length > longest_row(sparing.precision(sum)) && readers.iter().any(|reader| adds_up(&reader.op)) {
        let exp = graph.producer(terms).filter(|maker| maker.op == Op::Unary(Unary::Exp));
        readers.into_iter().chain(exp).chain([sum]).for_each(|node| sparing.keep_in_float(node));
    }
}

fn longest_row(precision: Precision) -> usize {
    if precision == Precision::Int16 { LONGEST_INT16_ROW } else { LONGEST_INT8_ROW }
}

/// The ops that move or weigh the probabilities, and the first that add them up.
fn readers_up_to_sums<'g>(graph: &'g Graph, softmax: &'g Node) -> Vec<&'g Node> {
    let (mut pending, mut readers, mut seen) = (vec![softmax], Vec::new(), HashSet::new());
    while let Some(node) = pending.pop() {
        for user in node.outputs.iter().flat_map(|&output| graph.users(output)).filter(|user| seen.insert(user.id)) {
            if user.op.only_moves() || matches!(user.op, Op::Binary { kind: Binary::Mul, .. }) {
                pending.push(user);
                readers.push(user);
            } else if adds_up(&user.op) {
                readers.push(user);
            }
        }
    }
    readers
}

fn adds_up(op: &Op) -> bool {
    op.weight_axis().is_some()
        || matches!(
            op,
            Op::Reduce { kind: Reduction::Sum | Reduction::Mean, .. }
                | Op::Pool { kind: Pool::Average, .. }
                | Op::BatchMatMul { .. }
                | Op::Cumsum { .. }
        )
}
