//! How each op follows a transpose of its tensors.

use super::Layout;
use crate::shape::{inverse, permuted};
use crate::{Granularity, Op};

impl Op {
    /// What does its work on tensors that were transposed by `permutation`, unless it needs its own layout.
    ///
    /// That means its data alone, and holds only if any indices are a vector.
    pub fn permuted(&self, permutation: &[usize]) -> Option<Op> {
        match self.facts().layout {
            Layout::Any => Some(self.clone()),
            Layout::Axes => self.with_axes_renumbered(permutation),
            Layout::Own => None,
        }
    }

    fn with_axes_renumbered(&self, permutation: &[usize]) -> Option<Op> {
        let (mut op, new_place) = (self.clone(), inverse(permutation));
        match &mut op {
            Op::Concat { axis }
            | Op::Split { axis, .. }
            | Op::Reverse { axis }
            | Op::Cumsum { axis, .. }
            | Op::Gather { axis, batch_dims: 0 } => *axis = new_place[*axis],
            Op::ReverseSequence { axis, batch_axis } => {
                [*axis, *batch_axis] = [new_place[*axis], new_place[*batch_axis]]
            }
            Op::Reduce { axes, keep_dims: true, .. } => {
                *axes = (0..permutation.len()).filter(|&axis| axes.contains(&permutation[axis])).collect();
            }
            Op::Slice { begin, size, step } => {
                [*begin, *size, *step] = [&*begin, &*size, &*step].map(|list| permuted(list, permutation));
            }
            Op::Tile { multiples: list } | Op::BroadcastTo { shape: list } => *list = permuted(list, permutation),
            Op::Pad { amounts, .. } => *amounts = permuted(amounts, permutation),
            Op::FakeQuant(grid) => match &mut grid.quantization.granularity {
                Granularity::Tensor => {}
                Granularity::Channel(axis) => *axis = new_place[*axis],
                Granularity::Block(_) => return None,
            },
            _ => return None,
        }
        Some(op)
    }
}
