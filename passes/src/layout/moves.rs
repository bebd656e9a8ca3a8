//! Moves transposes downstream and merges them, where a region ends.

use itertools::Itertools;
use quantize_graph::shape::{inverse, permuted};
use quantize_graph::{Build, Graph, Node, Op, Patch, Result, Rewrite, ValueId};

use super::shuffle::Shuffle;
use super::{moves_data, permutation};
use crate::Rules;
use crate::matching::{is_reshape, long_axes, reapply, require, works_on_rows};

/// Every kernel has a fast path up to here.
const USUAL_RANK: usize = 4;
/// The most that XNNPACK takes.
const MAX_RANK: usize = 6;

pub(super) fn rules() -> Rules {
    rules![
        reshape_for_idle_transpose,
        merge_across_reshape,
        merge_axes_that_move_together,
        sink_past_reshape,
        sink_past_rows,
        sink_past_arg_extreme,
    ]
}

/// The transpose that only `node` reads, its operand and its permutation.
fn transpose_before<'g>(graph: &'g Graph, node: &Node) -> Option<(&'g Node, ValueId, &'g [usize])> {
    let transpose = graph.sole_producer(node.input(0))?;
    Some((transpose, transpose.input(0), permutation(transpose)?))
}

fn add_shuffle(patch: &mut Patch<'_>, x: ValueId, shuffle: &Shuffle, shape: &[usize]) -> Result<ValueId> {
    let (view, order) = shuffle.as_transpose();
    let x = patch.reshape(x, &view).and_then(|x| patch.transpose(x, &order))?;
    patch.reshape(x, shape)
}

/// A transpose that only moves axes of size one is a reshape.
fn reshape_for_idle_transpose(graph: &Graph, node: &Node) -> Rewrite {
    require!(!moves_data(graph.shape(node.input(0)), permutation(node)?));
    graph.replace(&[node], |patch| patch.reshape(node.input(0), graph.shape(node.output())))
}

/// The one transpose that does the work of `first` on `shape`, a reshape to `between`, and `second`.
pub(super) fn merged(shape: &[usize], first: &[usize], between: &[usize], second: &[usize]) -> Option<Shuffle> {
    Shuffle::of(shape, first)?.then(between, second).filter(|shuffle| shuffle.rank() <= MAX_RANK)
}

/// Two transposes with a reshape between them, as in a channel shuffle, are one.
fn merge_across_reshape(graph: &Graph, outer: &Node) -> Rewrite {
    let second = permutation(outer)?;
    let reshape = graph.producer(outer.input(0)).filter(|node| is_reshape(node))?;
    let inner = graph.producer(reshape.input(0))?;
    let x = inner.input(0);
    let shuffle = merged(graph.shape(x), permutation(inner)?, graph.shape(outer.input(0)), second)?;
    graph.replace(&[inner, reshape, outer], |patch| add_shuffle(patch, x, &shuffle, graph.shape(outer.output())))
}

/// A transpose of many axes treats those that stay side by side as one.
fn merge_axes_that_move_together(graph: &Graph, node: &Node) -> Rewrite {
    let (x, order) = (node.input(0), permutation(node)?);
    let shuffle = Shuffle::of(graph.shape(x), order)?;
    require!(order.len() > USUAL_RANK.max(shuffle.rank()));
    graph.replace(&[node], |patch| add_shuffle(patch, x, &shuffle, graph.shape(node.output())))
}

/// A transpose moves past a reshape that only splits axes, or merges ones that were neighbours before.
fn sink_past_reshape(graph: &Graph, reshape: &Node) -> Rewrite {
    let Op::Reshape { shape } = &reshape.op else { return None };
    let (transpose, x, order) = transpose_before(graph, reshape)?;
    let axes = Shuffle::of(graph.shape(x), order)?.along(shape)?;
    require!(axes.iter().all(|axis| axis.rank() <= 1) && shape.len() <= USUAL_RANK.max(order.len()));
    // Axes of size one stay where they are.
    let (mut undo, long) = ((0..shape.len()).collect_vec(), long_axes(shape));
    for (&place, &axis) in long.iter().zip(long.iter().sorted_by_key(|&&axis| axes[axis].stride()).rev()) {
        undo[place] = axis;
    }
    graph.replace(&[transpose, reshape], |patch| {
        let reshaped = patch.tracing(&reshape.trace).reshape(x, &permuted(shape, &undo))?;
        patch.tracing(&transpose.trace).transpose(reshaped, &inverse(&undo))
    })
}

/// A transpose that leaves the last axis alone moves past an op that works along that axis.
fn sink_past_rows(graph: &Graph, node: &Node) -> Rewrite {
    require!(works_on_rows(&node.op));
    let (transpose, x, order) = transpose_before(graph, node)?;
    require!(order.last()? + 1 == order.len());
    graph.replace(&[transpose, node], |patch| reapply(patch, node, x).and_then(|y| reapply(patch, transpose, y)))
}

/// A transpose moves past an arg-max or arg-min, and vanishes if it only moved the axis that is dropped.
fn sink_past_arg_extreme(graph: &Graph, node: &Node) -> Rewrite {
    let (transpose, x, order) = transpose_before(graph, node)?;
    let mut op = node.op.clone();
    let (Op::ArgMax { axis, .. } | Op::ArgMin { axis, .. }) = &mut op else { return None };
    *axis = order[*axis];
    let dropped = *axis;
    let rest =
        order.iter().filter(|&&axis| axis != dropped).map(|&axis| axis - usize::from(axis > dropped)).collect_vec();
    graph.replace(&[transpose, node], |patch| {
        let indices = patch.tracing(&node.trace).add(op, &[x])?;
        patch.tracing(&transpose.trace).transpose(indices, &rest)
    })
}
