//! Raw readings, such as a pressure of 101,300 beside a voltage of 3.3, stay floats until the model has normalized them.
//!
//! The width of the range whose rounding a tensor inherits is followed from the inputs, through the arithmetic before
//! the first layer. Where an op would magnify that far beyond its own result's, it and all before it stay in float.

use quantize_graph::{Activation, Binary, DType, Node, Op, Unary, ValueId};

use super::{Sparing, activations_of, scales_channels};
use crate::Precision;
use crate::ranges::Range;

/// Two of eight bits may be lost.
const TOLERABLE_GAIN: f32 = 4.0;

/// How many steps of int16 make one of int8.
const INT16_STEPS: f32 = 256.0;

pub(super) fn spare_raw_readings(sparing: &mut Sparing<'_>) {
    let graph = sparing.graph;
    let mut inherited = vec![0.0; graph.value_count()];
    if !is_rounded_by_caller(sparing) {
        graph.inputs().iter().for_each(|port| inherited[port.value.index()] = rounded_width(sparing, port.value));
    }
    for node in graph.nodes() {
        if sparing.depth(node.output()) > 0 {
            continue;
        }
        let from_operand = |input: ValueId| inherited[input.index()] * slope(sparing, node, input);
        let carried = activations_of(graph, node).map(from_operand).fold(0.0, f32::max);
        let steps = if sparing.precision(node) == Precision::Int16 { INT16_STEPS } else { 1.0 };
        let own = sparing.width(node.output());
        if !node.op.only_picks() && own > 0.0 && carried > TOLERABLE_GAIN * steps * own {
            sparing.keep_upstream_in_float(node.output());
        }
        let is_raw = carried > 0.0 || matches!(node.op, Op::Cast(_));
        for &output in node.outputs.iter().filter(|_| is_raw) {
            inherited[output.index()] = carried.max(rounded_width(sparing, output));
        }
    }
}

/// Floats cannot win back what an integer input has lost, unless it has more bits than the activations.
fn is_rounded_by_caller(sparing: &Sparing<'_>) -> bool {
    match sparing.settings.io {
        Some(DType::I16) => sparing.settings.scheme.precision() == Precision::Int16,
        io => io.is_some(),
    }
}

fn rounded_width(sparing: &Sparing<'_>, value: ValueId) -> f32 {
    sparing.ranges.of(value, DType::I8).map_or(0.0, Range::width)
}

/// The most by which `node` multiplies an error of `input`. Zero for the ops that are no part of a normalization.
fn slope(sparing: &Sparing<'_>, node: &Node, input: ValueId) -> f32 {
    let graph = sparing.graph;
    let is_factor = |other: &&ValueId| {
        graph.constant(**other).is_some() || graph.ty(**other).elements() < graph.ty(input).elements()
    };
    match node.op {
        _ if node.op.activation().is_some_and(|activation| activation != Activation::None) => 0.0,
        Op::Binary { kind: Binary::Add | Binary::Sub, .. } | Op::Unary(Unary::Sin | Unary::Cos) => 1.0,
        Op::Binary { kind: Binary::Mul, .. } => {
            node.inputs.iter().find(is_factor).map_or(0.0, |&factor| sparing.magnitude(factor))
        }
        Op::Binary { kind: Binary::Div, .. } if input == node.input(0) => {
            let divisors = sparing.extremes(node.input(1)).filter(|divisors| divisors.min > 0.0);
            divisors.map_or(0.0, |divisors| divisors.min.recip())
        }
        _ if scales_channels(graph, node) => sparing.magnitude(node.input(1)),
        _ if node.op.only_picks() => 1.0,
        _ => 0.0,
    }
}
