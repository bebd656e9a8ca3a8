//! Finds the ops whose integer form would lose the answer, though a kernel for it exists.

use quantize_graph::{Binary, Graph, Node, Op, Reduction, Unary, ValueId};

use crate::Precision;
use crate::prepare::carries_mask;
use crate::ranges::Ranges;

/// Keeps them in float. `precisions` is by node index.
pub(super) fn spare_fragile_ops(graph: &Graph, ranges: &Ranges, precisions: &mut [Precision], keeps_npu_busy: bool) {
    let is_wide = |value: ValueId, factor: f32| {
        ranges.observed(value).is_some_and(|seen| seen.min >= 0.0 && seen.max > factor * seen.min)
    };
    let mut fragile = masked_ops(graph);
    for node in graph.nodes() {
        let is_int16 = precisions[node.id.index()] == Precision::Int16;
        match node.op {
            // Squares need twice the bits of what is squared, and int16 RSQRT interpolates between 256
            // points. Where variances differ widely, as a transformer's do, the small ones would be lost.
            Op::Unary(Unary::Rsqrt) if is_int16 && !keeps_npu_busy && is_wide(node.input(0), 64.0) => {
                fragile.extend(std::iter::once(node).chain(statistic_behind(graph, node.input(0))));
            }
            // A divisor that rounds to zero gives infinity.
            Op::Binary { kind: Binary::Div, .. } if is_wide(node.input(1), 255.0) => {
                fragile.extend(statistic_behind(graph, node.input(1)));
            }
            // The kernels sum in 32 bits.
            Op::Reduce { kind: Reduction::Mean | Reduction::Sum, .. }
                if is_int16 && graph.ty(node.input(0)).elements() > graph.ty(node.output()).elements() << 16 =>
            {
                fragile.push(node);
            }
            _ => {}
        }
    }
    for node in fragile {
        if precisions[node.id.index()].integer_type().is_some() {
            precisions[node.id.index()] = Precision::Float32;
        }
    }
}

/// The chain of ops that makes a norm or a variance, back to where it squares or takes magnitudes.
fn statistic_behind(graph: &Graph, statistic: ValueId) -> impl Iterator<Item = &Node> {
    let is_first = |node: &Node| match node.op {
        Op::Binary { kind: Binary::Mul, .. } => node.input(0) == node.input(1),
        Op::Binary { kind: Binary::SquaredDifference, .. } | Op::Unary(Unary::Abs) => true,
        _ => false,
    };
    let link = move |value: ValueId| {
        let is_on_the_way =
            |node: &&Node| is_first(node) || matches!(node.op.name(), "ADD" | "MEAN" | "SUM" | "SQRT" | "RESHAPE");
        graph.sole_producer(value).filter(is_on_the_way)
    };
    std::iter::successors(link(statistic), move |node| {
        node.inputs.iter().find_map(|&input| link(input)).filter(|_| !is_first(node))
    })
}

/// The ops that see a mask which leads to no softmax, and so is still huge: no scale spans both it and the data.
fn masked_ops(graph: &Graph) -> Vec<&Node> {
    const HUGE: f32 = -1e6;
    let is_mask = |input: ValueId| {
        graph
            .constant(input)
            .and_then(|tensor| tensor.values::<f32>())
            .is_some_and(|values| values.iter().any(|&value| value <= HUGE))
    };
    let mut is_masked = vec![false; graph.value_count()];
    let sees_mask = |node: &&Node| {
        let applies = matches!(node.op, Op::Select | Op::Binary { kind: Binary::Add | Binary::Mul, .. });
        let sees = node.inputs.iter().any(|&input| is_masked[input.index()] || (applies && is_mask(input)));
        node.outputs.iter().for_each(|output| is_masked[output.index()] = sees && (applies || carries_mask(&node.op)));
        sees
    };
    graph.nodes().filter(sees_mask).collect()
}
