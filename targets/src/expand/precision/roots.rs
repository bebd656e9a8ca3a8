//! Square roots, whose integer kernels fail on a negative operand.

use quantize_graph::{Activation, Build, Graph, Node, Op, Rewrite, Unary};

/// The op before a root clamps its result at zero, below which only rounding could have taken it.
pub(super) fn keep_roots_real(graph: &Graph, root: &Node) -> Rewrite {
    let radicand = matches!(root.op, Op::Unary(Unary::Sqrt | Unary::Rsqrt)).then(|| root.input(0))?;
    // A model that tests the root for NaN counts on getting it.
    if graph.users(root.output()).any(|user| matches!(user.op, Op::Compare(_))) {
        return None;
    }
    let maker = graph.sole_producer(radicand).filter(|maker| maker.op.activation() == Some(Activation::None))?;
    let clamping = maker.op.with_activation(Activation::Relu)?;
    graph.replace(&[maker], |patch| patch.add(clamping, &maker.inputs))
}
