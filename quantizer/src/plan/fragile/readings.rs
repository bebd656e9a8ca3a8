//! Raw readings, such as a pressure of 101,300 beside a voltage of 3.3, stay floats until the model has normalized them.
//!
//! The width of the range whose rounding a tensor inherits is followed from the inputs, through the arithmetic before
//! the first layer. Where an op would magnify that far beyond its own result's, it and all before it stay in float.

use quantize_graph::{Activation, Binary, DType, Node, Op, Unary, ValueId};

use super::{Sparing, index_ports, scales_channels};
use crate::Precision;

/// Two of eight bits may be lost.
const TOLERABLE_GAIN: f32 = 4.0;

/// How many steps of int16 make one of int8.
const INT16_STEPS: f32 = 256.0;

pub(super) fn spare_raw_readings(sparing: &mut Sparing<'_>) {
    let graph = sparing.graph;
    // By value index; absent where nothing raw reaches.
    let mut inherited = vec![None; graph.value_count()];
    for input in raw_inputs(sparing) {
        inherited[input.index()] = Some(sparing.rounded(input).width());
    }
    for node in graph.nodes() {
        let from_operand = |&input: &ValueId| Some(inherited[input.index()]? * slope(sparing, node, input));
        let is_before_layers = sparing.depth(node.output()) == 0;
        let Some(carried) = node.inputs.iter().filter(|_| is_before_layers).filter_map(from_operand).reduce(f32::max)
        else {
            continue;
        };
        let steps = if sparing.precision(node) == Precision::Int16 { INT16_STEPS } else { 1.0 };
        let own = sparing.width(node.output());
        let magnifies = !node.op.only_picks() && own > 0.0 && carried > TOLERABLE_GAIN * steps * own;
        // Calibration does not see the norms inside this op, so a faint row may be magnified without bound.
        if magnifies || node.op == Op::L2Normalize {
            sparing.keep_upstream_in_float(node.output());
        }
        for &output in &node.outputs {
            inherited[output.index()] = Some(carried.max(sparing.rounded(output).width()));
        }
    }
}

/// Floats cannot win back what `--io` has rounded away, unless it leaves more bits than the activations have.
fn raw_inputs(sparing: &Sparing<'_>) -> Vec<ValueId> {
    let Sparing { graph, ranges, settings, .. } = *sparing;
    let inputs = graph.inputs().iter().map(|port| port.value);
    match settings.io {
        Some(io) if io != DType::I16 || settings.scheme.precision() == Precision::Int16 => {
            let exempt = index_ports(graph, ranges, io);
            inputs.filter(|input| graph.ty(*input).dtype != DType::F32 || exempt.contains(input)).collect()
        }
        _ => inputs.collect(),
    }
}

/// The most by which `node` multiplies an error of `input`. Zero for the ops that are no part of a normalization.
fn slope(sparing: &Sparing<'_>, node: &Node, input: ValueId) -> f32 {
    let graph = sparing.graph;
    let is_factor = |other: &&ValueId| {
        graph.constant(**other).is_some() || graph.ty(**other).elements() < graph.ty(input).elements()
    };
    match node.op {
        // A hard gate.
        _ if node.op.activation() == Some(Activation::Relu6) => 0.0,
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
