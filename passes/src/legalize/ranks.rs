//! Merges axes where a tensor has more than a kernel takes.

use itertools::Itertools;
use quantize_graph::shape::with_rank;
use quantize_graph::{Binary, Build, Graph, Node, Op, Patch, Result, Rewrite, ValueId};

use crate::Rules;
use crate::matching::require;

pub(super) fn rules() -> Rules {
    let by_axis = axis_by_axis().into_iter().map(|rule| rule.only_if(has_too_many_axes));
    rules![merge_broadcast_axes, merge_batch_axes, merge_rows].into_iter().chain(by_axis).collect()
}

/// Rules that bring an op down to four axes, however many it has.
pub fn axis_by_axis() -> Rules {
    rules![work_axis_by_axis, transpose_axis_by_axis]
}

/// Whether `node` has more axes than its kernels take.
fn has_too_many_axes(graph: &Graph, node: &Node) -> bool {
    let limit = match node.op {
        // Older releases abort where they broadcast over more than four.
        Op::Binary { kind: Binary::Add | Binary::Sub | Binary::Mul, .. } if !broadcasts(graph, node) => 6,
        Op::Transpose { .. } => 6,
        Op::Reverse { .. } | Op::Reduce { keep_dims: true, .. } => 8,
        Op::Slice { .. } | Op::Pad { .. } => 5,
        Op::BatchMatMul { .. } => 4,
        Op::Binary { .. } | Op::Compare(_) | Op::Select | Op::L2Normalize | Op::LocalResponseNorm { .. } => 4,
        _ => return false,
    };
    graph.shape(node.output()).len() > limit
}

fn broadcasts(graph: &Graph, node: &Node) -> bool {
    !node.inputs.iter().map(|&input| graph.shape(input)).all_equal()
}

/// Neighbouring axes that every operand broadcasts alike become one.
fn merge_broadcast_axes(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Binary { .. } | Op::Compare(_) | Op::Select) && has_too_many_axes(graph, node));
    merge_leading_axes(graph, node, 0)
}

/// So do the batch axes of a matrix product.
fn merge_batch_axes(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::BatchMatMul { .. }) && has_too_many_axes(graph, node));
    merge_leading_axes(graph, node, 2)
}

/// Brings `node` down to four axes, of which the last `kept` stay as they are. Where merging like axes is not enough,
/// unlike ones merge too, and an operand that has only one of them is broadcast along the other beforehand.
fn merge_leading_axes(graph: &Graph, node: &Node, kept: usize) -> Rewrite {
    const MAX_RANK: usize = 4;
    let shape = graph.shape(node.output());
    let leading = shape.len() - kept;
    let shapes: Vec<_> = node.inputs.iter().map(|&input| with_rank(graph.shape(input), shape.len())).collect();
    let stretched = |&axis: &usize| shapes.iter().map(|operand| operand[axis] == 1).collect_vec();
    let groups = (0..leading).filter(|&axis| shape[axis] != 1).chunk_by(stretched);
    let mut groups: Vec<Vec<usize>> = groups.into_iter().map(|(_, axes)| axes.collect()).collect();
    while groups.len() + kept > MAX_RANK {
        let joined =
            |first: usize| [&groups[..first], &[groups[first..=first + 1].concat()], &groups[first + 2..]].concat();
        let elements = |groups: &Vec<Vec<usize>>| -> usize {
            shapes.iter().map(|own| filled_out(own, shape, groups).iter().product::<usize>()).sum()
        };
        groups = (0..groups.len() - 1).map(joined).min_by_key(elements)?;
    }
    graph.replace(&[node], |patch| {
        let merge = |(&input, own): (&ValueId, &Vec<usize>)| {
            let filled = filled_out(own, shape, &groups);
            let input = if filled == *own { input } else { patch.broadcast_to(input, &filled)? };
            let merged = groups.iter().map(|axes| axes.iter().map(|&axis| filled[axis]).product());
            patch.reshape(input, &merged.chain(own[leading..].iter().copied()).collect_vec())
        };
        let inputs: Vec<_> = node.inputs.iter().zip(&shapes).map(merge).collect::<Result<_>>()?;
        patch.add(node.op.clone(), &inputs).and_then(|y| patch.reshape(y, shape))
    })
}

/// An operand's `own` shape, with the `whole` length on every axis of each group that it has any axis of.
fn filled_out(own: &[usize], whole: &[usize], groups: &[Vec<usize>]) -> Vec<usize> {
    let mut filled = own.to_vec();
    for &axis in groups.iter().filter(|axes| axes.iter().any(|&axis| own[axis] != 1)).flatten() {
        filled[axis] = whole[axis];
    }
    filled
}

/// An op along the last axis sees its operand as an image of one column.
fn merge_rows(graph: &Graph, node: &Node) -> Rewrite {
    let shape = graph.shape(node.output());
    let needs_image = matches!(node.op, Op::LocalResponseNorm { .. }) && shape.len() != 4;
    require!(needs_image || (node.op == Op::L2Normalize && has_too_many_axes(graph, node)));
    let (&depth, rows) = shape.split_last()?;
    graph.replace(&[node], |patch| {
        let image = patch.reshape(node.input(0), &[1, rows.iter().product(), 1, depth])?;
        patch.add(node.op.clone(), &[image]).and_then(|y| patch.reshape(y, shape))
    })
}

/// An op that treats each axis by itself takes them in turn, each as the middle one of three.
fn work_axis_by_axis(graph: &Graph, node: &Node) -> Rewrite {
    let mut shape = graph.shape(node.input(0)).to_vec();
    let step_along = |axis: usize, [before, after]: [usize; 2]| match &node.op {
        Op::Slice { begin, size, step } => Some(Op::Slice {
            begin: vec![0, begin[axis], 0],
            size: vec![before, size[axis], after],
            step: vec![1, step[axis], 1],
        }),
        Op::Pad { amounts, mode } => Some(Op::Pad { amounts: vec![[0, 0], amounts[axis], [0, 0]], mode: *mode }),
        Op::Reverse { axis: reversed } => (axis == *reversed).then_some(Op::Reverse { axis: 1 }),
        Op::Reduce { kind, axes, .. } => {
            axes.contains(&axis).then(|| Op::Reduce { kind: *kind, axes: vec![1], keep_dims: true })
        }
        _ => None,
    };
    require!(matches!(node.op, Op::Slice { .. } | Op::Pad { .. } | Op::Reverse { .. } | Op::Reduce { .. }));
    graph.replace(&[node], |patch| {
        let mut x = node.input(0);
        for axis in 0..shape.len() {
            let [before, after] = [&shape[..axis], &shape[axis + 1..]].map(|sizes| sizes.iter().product());
            if let Some(op) = step_along(axis, [before, after]) {
                x = patch.reshape(x, &[before, shape[axis], after]).and_then(|x| patch.add(op, &[x]))?;
                shape[axis] = patch.shape_of(x)[1];
            }
        }
        patch.reshape(x, &shape)
    })
}

/// A transpose of too many axes brings them to their places one at a time.
fn transpose_axis_by_axis(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Transpose { permutation } = &node.op else { return None };
    let shape = graph.shape(node.input(0));
    graph.replace(&[node], |patch| {
        let (mut x, mut order) = (node.input(0), (0..shape.len()).collect_vec());
        for (to, axis) in permutation.iter().enumerate() {
            let from = order.iter().position(|other| other == axis).unwrap_or(to);
            let parts = [&order[..to], &order[to..from], &order[from..=from], &order[from + 1..]];
            x = swap_middle(patch, x, parts.map(|axes| axes.iter().map(|&axis| shape[axis]).product()))?;
            order[to..=from].rotate_right(1);
        }
        patch.reshape(x, graph.shape(node.output()))
    })
}

fn swap_middle(patch: &mut Patch<'_>, x: ValueId, shape: [usize; 4]) -> Result<ValueId> {
    if shape[1] == 1 || shape[2] == 1 {
        return Ok(x);
    }
    patch.reshape(x, &shape).and_then(|x| patch.transpose(x, &[0, 2, 1, 3]))
}
