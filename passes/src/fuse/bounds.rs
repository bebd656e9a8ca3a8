//! What a tensor's values are known to lie between, whatever the input.

use quantize_graph::{Activation, Binary, Graph, Op, PadMode, Reduction, Unary, ValueId};

const UNBOUNDED: (f32, f32) = (f32::NEG_INFINITY, f32::INFINITY);

/// A lower and an upper bound of `value`.
pub(super) fn bounds(graph: &Graph, value: ValueId) -> (f32, f32) {
    const NODES_CONSULTED: usize = 32;
    search(graph, value, &mut { NODES_CONSULTED })
}

fn search(graph: &Graph, value: ValueId, budget: &mut usize) -> (f32, f32) {
    let Some(node) = graph.producer(value).filter(|_| *budget > 0) else { return UNBOUNDED };
    *budget -= 1;
    let mut operand = |index| search(graph, node.input(index), budget);
    let hull = |a: (f32, f32), b: (f32, f32)| (a.0.min(b.0), a.1.max(b.1));
    let (low, high) = match node.op {
        Op::Unary(Unary::Logistic) | Op::Softmax { .. } => (0.0, 1.0),
        Op::Unary(Unary::Tanh) => (-1.0, 1.0),
        Op::Unary(Unary::Abs | Unary::Square | Unary::Exp) => (0.0, f32::INFINITY),
        Op::Binary { kind: Binary::Add | Binary::Mul, .. } if operand(0).0 >= 0.0 && operand(1).0 >= 0.0 => {
            (0.0, f32::INFINITY)
        }
        Op::Concat { .. } => (0..node.inputs.len()).map(operand).reduce(hull).unwrap_or(UNBOUNDED),
        Op::Pad { mode: PadMode::Constant(fill), .. } => hull(operand(0), (fill, fill)),
        // This grid has no level below zero.
        Op::FakeQuant(ref grid) if grid.quantization.zero_points.iter().all(|&zero| zero <= grid.levels.0) => {
            (0.0, f32::INFINITY)
        }
        Op::Clamp { .. } | Op::Pool { .. } | Op::Resize { .. } | Op::Pad { .. } | Op::Split { .. } => operand(0),
        Op::Reduce { kind: Reduction::Mean, .. } => operand(0),
        ref op if super::commute::only_selects(op) => operand(0),
        _ => UNBOUNDED,
    };
    let (min, max) = match node.op {
        Op::Clamp { min, max } => (min, max),
        ref op => op.activation().map_or(UNBOUNDED, Activation::bounds),
    };
    (low.clamp(min, max), high.clamp(min, max))
}
