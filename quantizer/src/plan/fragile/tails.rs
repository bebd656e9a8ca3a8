//! Small probabilities. The integer softmax and log-softmax have fixed scales: steps of 1/256, and a floor of −16.

use std::collections::HashSet;

use quantize_graph::{Binary, DType, Graph, Node, Op, Pool, Reduction};

use super::Sparing;
use crate::Precision;

/// Leaves room above the floor, for inputs unlike the samples.
const LEAST_LOG_PROBABILITY: f32 = -12.0;

/// The longest rows whose even share is still two steps of int8, and eight of int16.
const LONGEST_INT8_ROW: usize = 128;
const LONGEST_INT16_ROW: usize = 4096;

/// An NPU loses more by leaving int8, so it keeps to that until an even share would round to zero.
const LONGEST_NPU_ROW: usize = 511;

/// Sixteen steps of int8.
const LEAST_PEAK: f32 = 1.0 / 16.0;

pub(super) fn spare_small_probabilities(sparing: &mut Sparing<'_>) {
    for node in sparing.graph.nodes() {
        match node.op {
            Op::LogSoftmax if sparing.extremes(node.output()).is_some_and(|seen| seen.min < LEAST_LOG_PROBABILITY) => {
                sparing.keep_in_float(node);
            }
            Op::Softmax { .. } => spare_long_softmax(sparing, node),
            _ => {}
        }
    }
}

/// Each probability of a long tail rounds to zero, which matters where they are added up, as in a soft arg-max or in
/// attention. A classifier's do not matter, as long as some class stands out.
fn spare_long_softmax(sparing: &mut Sparing<'_>, softmax: &Node) {
    let (graph, settings) = (sparing.graph, sparing.settings);
    let length = graph.shape(softmax.output()).last().copied().unwrap_or(1);
    let longest = match sparing.precision(softmax) {
        Precision::Int16 => LONGEST_INT16_ROW,
        _ if settings.target.is_npu() => LONGEST_NPU_ROW,
        _ => LONGEST_INT8_ROW,
    };
    if length <= longest {
        return;
    }
    let readers = readers_up_to_sums(graph, softmax);
    let is_flat = sparing.extremes(softmax.output()).is_some_and(|seen| seen.max < LEAST_PEAK);
    if !is_flat && !readers.iter().any(|reader| adds_up(&reader.op)) {
        return;
    }
    // LiteRT runs float faster than int16.
    let suits_int16 = settings.target.is_microcontroller() && length <= LONGEST_INT16_ROW;
    for node in readers.into_iter().chain([softmax]) {
        let takes_int16 = suits_int16 && settings.has_integer_kernel(&node.op, DType::I16);
        sparing.raise(node, if takes_int16 { Precision::Int16 } else { Precision::Float32 });
    }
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
