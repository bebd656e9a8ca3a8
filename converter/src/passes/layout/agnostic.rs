//! The ops that can run in any layout.

use quantize_graph::shape::{inverse, permuted};
use quantize_graph::{Granularity, Graph, Node, Op, ValueId};

/// The operands that share the layout of the results of `node`, if it can run in any.
pub(super) fn laid_out_operands<'g>(graph: &Graph, node: &'g Node) -> Option<&'g [ValueId]> {
    match &node.op {
        Op::Gather { batch_dims: 0, .. } if graph.shape(node.input(1)).len() == 1 => Some(&node.inputs[..1]),
        Op::FakeQuant(grid) if matches!(grid.quantization.granularity, Granularity::Block(_)) => None,
        Op::Unary(_) | Op::Binary { .. } | Op::Compare(_) | Op::Clamp { .. } | Op::Select | Op::Cast(_) => {
            Some(&node.inputs)
        }
        Op::Concat { .. } | Op::Split { .. } | Op::Slice { .. } | Op::Pad { .. } | Op::Tile { .. } => {
            Some(&node.inputs)
        }
        Op::Reduce { keep_dims: true, .. } | Op::Reverse { .. } | Op::Cumsum { .. } => Some(&node.inputs),
        Op::BroadcastTo { .. } | Op::FakeQuant(_) => Some(&node.inputs),
        _ => None,
    }
}

/// What does the work of such an `op` on tensors that were transposed by `permutation`.
pub(super) fn permuted_op(op: &Op, permutation: &[usize]) -> Op {
    let (mut op, new_place) = (op.clone(), inverse(permutation));
    match &mut op {
        Op::Concat { axis }
        | Op::Split { axis, .. }
        | Op::Reverse { axis }
        | Op::Cumsum { axis, .. }
        | Op::Gather { axis, .. } => {
            *axis = new_place[*axis];
        }
        Op::Reduce { axes, .. } => {
            *axes = (0..permutation.len()).filter(|&axis| axes.contains(&permutation[axis])).collect()
        }
        Op::Slice { begin, size, step } => {
            [*begin, *size, *step] = [&*begin, &*size, &*step].map(|list| permuted(list, permutation))
        }
        Op::Tile { multiples: list } | Op::BroadcastTo { shape: list } => *list = permuted(list, permutation),
        Op::Pad { amounts, .. } => *amounts = permuted(amounts, permutation),
        Op::FakeQuant(grid) => {
            if let Granularity::Channel(axis) = &mut grid.quantization.granularity {
                *axis = new_place[*axis];
            }
        }
        _ => {}
    }
    op
}
