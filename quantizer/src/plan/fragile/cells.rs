//! The cell of an LSTM that is not fused. It adds up many small steps, and its tanh needs them to be fine.

use quantize_graph::{Binary, DType, Graph, Node, Op, Unary, ValueId};

use super::Sparing;
use crate::Precision;

/// Beyond this, a step of int8 is a sixteenth of the range in which the tanh is nearly linear.
const WIDE_CELL: f32 = 8.0;

/// Gives int16 to `tanh(σ(f) · c + σ(i) · tanh(g))`, from `σ(f) · c` on.
pub(super) fn spare_wide_cells(sparing: &mut Sparing<'_>) {
    let graph = sparing.graph;
    for squashing in graph.nodes().filter(|node| node.op == Op::Unary(Unary::Tanh)) {
        let Some(sum) = made_by(graph, squashing.input(0), Binary::Add) else { continue };
        let [Some(first), Some(second)] = [0, 1].map(|term| gated_product(graph, sum.input(term))) else { continue };
        let is_candidate =
            |&factor: &ValueId| graph.producer(factor).is_some_and(|maker| maker.op == Op::Unary(Unary::Tanh));
        let kept = if first.inputs.iter().any(is_candidate) { second } else { first };
        let cell = [kept, sum, squashing];
        let has_kernels = cell.iter().all(|node| sparing.settings.target.has_integer_kernel(graph, node, DType::I16));
        if has_kernels && sparing.magnitude(sum.output()) > WIDE_CELL {
            cell.into_iter().for_each(|node| sparing.raise(node, Precision::Int16));
        }
    }
}

fn made_by(graph: &Graph, value: ValueId, kind: Binary) -> Option<&Node> {
    graph.producer(value).filter(|maker| maker.op == Op::binary(kind))
}

fn gated_product(graph: &Graph, value: ValueId) -> Option<&Node> {
    let is_gate =
        |&factor: &ValueId| graph.producer(factor).is_some_and(|maker| maker.op == Op::Unary(Unary::Logistic));
    made_by(graph, value, Binary::Mul).filter(|product| product.inputs.iter().any(is_gate))
}
