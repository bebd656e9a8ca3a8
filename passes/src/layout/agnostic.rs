//! The ops that can run in any layout.

use quantize_graph::{Graph, Node, ValueId};

use crate::matching::require;

/// The operands that share the layout of the results of `node`, if it can run in any.
pub(super) fn laid_out_operands<'g>(graph: &Graph, node: &'g Node) -> Option<&'g [ValueId]> {
    let (data, indices) = node.inputs.split_at(node.op.data_operands(node.inputs.len()).end);
    // Indices of several axes would add axes of their own.
    require!(indices.iter().all(|&indices| graph.shape(indices).len() == 1));
    let unchanged = Vec::from_iter(0..graph.shape(node.output()).len());
    node.op.permuted(&unchanged).map(|_| data)
}
