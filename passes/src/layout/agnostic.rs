//! The ops that can run in any layout.

use quantize_graph::{Graph, Node, Op, ValueId};

/// The operands that share the layout of the results of `node`, if it can run in any.
pub(super) fn laid_out_operands<'g>(graph: &Graph, node: &'g Node) -> Option<&'g [ValueId]> {
    let operands = match node.op {
        Op::Gather { .. } => (graph.shape(node.input(1)).len() == 1).then(|| &node.inputs[..1])?,
        _ => &node.inputs,
    };
    let unchanged = Vec::from_iter(0..graph.shape(node.output()).len());
    node.op.permuted(&unchanged).map(|_| operands)
}
