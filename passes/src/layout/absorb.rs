//! Hides transposes in the weights of dense layers and in the flags of matrix products.

use quantize_graph::shape::{inverse, permuted};
use quantize_graph::{Build, Graph, Node, Op, Patch, Result, Rewrite, ValueId};

use super::shuffle::Shuffle;
use super::{moves_data, permutation};
use crate::Rules;
use crate::matching::{is_reshape, require, with_operand};

pub(super) fn rules() -> Rules {
    rules![permute_dense_inputs, permute_dense_outputs, set_matmul_flag]
}

fn is_dense(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::FullyConnected { .. })
        && node.inputs[1..].iter().all(|&input| graph.constant(input).is_some())
}

/// Sees `axis` of `x` as the axes of `view`, and transposes those by `order`.
fn shuffle_axis(patch: &mut Patch<'_>, x: ValueId, axis: usize, view: &[usize], order: &[usize]) -> Result<ValueId> {
    let shape = patch.shape_of(x);
    let split = [&shape[..axis], view, &shape[axis + 1..]].concat();
    let whole_order: Vec<_> =
        (0..axis).chain(order.iter().map(|inner| axis + inner)).chain(axis + view.len()..split.len()).collect();
    let shuffled = patch.reshape(x, &split).and_then(|x| patch.transpose(x, &whole_order))?;
    patch.reshape(shuffled, &shape)
}

/// `dense(flatten(transpose(x)))` is a dense layer with its columns in another order.
fn permute_dense_inputs(graph: &Graph, dense: &Node) -> Rewrite {
    require!(is_dense(graph, dense));
    let flatten = graph.producer(dense.input(0)).filter(|node| is_reshape(node))?;
    let transpose = graph.producer(flatten.input(0))?;
    let (x, shape) = (transpose.input(0), graph.shape(dense.input(0)));
    let (view, order) =
        Shuffle::of(graph.shape(x), permutation(transpose)?)?.within_rows(*shape.last()?)?.as_transpose();
    graph.replace(&[transpose, flatten, dense], |patch| {
        let rows = patch.tracing(&flatten.trace).reshape(x, shape)?;
        let weights = shuffle_axis(patch, dense.input(1), 1, &permuted(&view, &order), &inverse(&order))?;
        patch.tracing(&dense.trace).add(dense.op.clone(), &[rows, weights, dense.input(2)])
    })
}

/// `transpose(reshape(dense(x)))` is a dense layer with its rows in another order, reshaped.
fn permute_dense_outputs(graph: &Graph, transpose: &Node) -> Rewrite {
    let shuffle = Shuffle::of(graph.shape(transpose.input(0)), permutation(transpose)?)?;
    let reshape = graph.sole_producer(transpose.input(0)).filter(|node| is_reshape(node))?;
    let dense = graph.sole_producer(reshape.input(0)).filter(|node| is_dense(graph, node))?;
    let (view, order) = shuffle.within_rows(*graph.shape(dense.output()).last()?)?.as_transpose();
    graph.replace(&[dense, reshape, transpose], |patch| {
        let weights = shuffle_axis(patch.tracing(&dense.trace), dense.input(1), 0, &view, &order)?;
        let bias = shuffle_axis(patch, dense.input(2), 0, &view, &order)?;
        let y = patch.add(dense.op.clone(), &[dense.input(0), weights, bias])?;
        patch.tracing(&reshape.trace).reshape(y, graph.shape(transpose.output()))
    })
}

/// A matrix product swaps the last two axes of an operand by itself.
fn set_matmul_flag(graph: &Graph, matmul: &Node) -> Rewrite {
    let Op::BatchMatMul { transpose_a, transpose_b } = matmul.op else { return None };
    let (index, transpose, rest) = (0..2).find_map(|index| {
        let transpose = graph.producer(matmul.input(index))?;
        let mut rest = permutation(transpose)?.to_vec();
        let (shape, rank) = (graph.shape(transpose.input(0)), rest.len());
        require!(moves_data(shape, &rest));
        rest.swap(rank - 2, rank - 1);
        (!moves_data(shape, &rest)).then_some((index, transpose, rest))
    })?;
    let op = Op::BatchMatMul { transpose_a: transpose_a != (index == 0), transpose_b: transpose_b != (index == 1) };
    graph.replace(&[transpose, matmul], |patch| {
        let x = transpose.input(0);
        let operand = patch.tracing(&transpose.trace).reshape(x, &permuted(graph.shape(x), &rest))?;
        patch.tracing(&matmul.trace).add(op, &with_operand(matmul, index, operand))
    })
}
