//! Products of two matrices.

use quantize_engine::Operand;
use quantize_graph::{Op, infer};

use super::moves::Origins;
use super::{Adjoint, Edge, FloatKernel, adjoint};

/// Each operand's gradient is a product of the result's with the other operand.
pub(super) fn matrices(Edge { graph, node, operand, x, y }: Edge<'_>) -> Option<Adjoint> {
    let Op::BatchMatMul { transpose_a: a, transpose_b: b } = node.op else { return None };
    let (is_other_first, transpose_a, transpose_b) = match (operand, a, b) {
        (0, false, _) => (false, false, !b),
        (0, true, _) => (true, b, true),
        (_, _, false) => (true, !a, false),
        (_, _, true) => (false, true, a),
    };
    let (op, other) = (Op::BatchMatMul { transpose_a, transpose_b }, node.input(1 - operand));
    let types = graph.types(&if is_other_first { [other, y] } else { [y, other] });
    let result = infer(&op, &types).ok()?.remove(0);
    let kernel = FloatKernel::new(&op, &[Operand::Variable(types[0]), Operand::Variable(types[1])], &result)?;
    let origins = Origins::of_broadcast(graph.shape(x), &result.shape)?;
    adjoint(move |activations, dy, dx| {
        let other = activations.of(other);
        origins.back(&kernel.run(&if is_other_first { [other, dy] } else { [dy, other] })?, dx);
        Ok(())
    })
}
