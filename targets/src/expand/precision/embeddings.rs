//! Embedding tables, for layers with float activations.

use quantize_graph::{Build, DType, Graph, Node, Op, Rewrite};

use crate::WORTH_SHRINKING;

/// Gathering rows of a large table becomes EMBEDDING_LOOKUP, which can give each row its own scale,
/// and dequantizes only the rows that are asked for.
pub(super) fn look_up_embeddings(graph: &Graph, gather: &Node) -> Rewrite {
    let (Op::Gather { axis: 0, batch_dims: 0 }, &[table, indices]) = (&gather.op, &gather.inputs[..]) else {
        return None;
    };
    graph.constant(table).filter(|table| {
        table.dtype() == DType::F32 && table.shape().len() == 2 && table.elements() >= WORTH_SHRINKING
    })?;
    graph.replace(&[gather], |patch| {
        let indices = patch.cast(indices, DType::I32)?;
        let indices = patch.reshape(indices, &[patch.type_of(indices).elements()])?;
        let rows = patch.add(Op::EmbeddingLookup, &[indices, table])?;
        patch.reshape(rows, graph.shape(gather.output()))
    })
}
