//! Spells the ops that the GPU lacks, or gets wrong, with others.

use itertools::Itertools;
use quantize_graph::{
    Binary, Build, Graph, Node, Op, PadMode, Patch, Reduction, Result, Rewrite, Tensor, Unary, ValueId,
};
use quantize_passes::matching::{is_float, replace_outputs, require, with_operand};
use quantize_passes::{Rules, rules, split_by_slicing};

use super::norms::{Guard, unit_and_factor};
use crate::expand::npu::joined_with_margins;
use crate::gpu::LANES;

/// The least float16.
const LOWEST: f32 = -65504.0;

pub(super) fn rules() -> Rules {
    rules![
        scale_before_softmax,
        subtract_for_log_softmax,
        divide_for_l2_normalization,
        negate_for_arg_min,
        sum_forwards,
        fill_rows_of_top_k,
        gather_for_reverse,
        gather_for_mirrored_padding,
        concatenate_for_padding,
        repeat_channels_first,
        split_by_slicing,
        add_for_prelu,
        swap_factors,
        multiply_for_dense,
    ]
}

fn last_axis(graph: &Graph, node: &Node) -> Option<usize> {
    graph.shape(node.input(0)).len().checked_sub(1)
}

fn gather(patch: &mut Patch<'_>, x: ValueId, axis: usize, places: impl Iterator<Item = usize>) -> Result<ValueId> {
    let places = patch.literal(Tensor::vector(places.map(|place| place as i32).collect()));
    patch.add(Op::Gather { axis, batch_dims: 0 }, &[x, places])
}

fn scale_before_softmax(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Softmax { beta } = node.op else { return None };
    graph.replace(&[node], |patch| {
        let scaled = patch.binary_number(Binary::Mul, node.input(0), beta.into())?;
        patch.add(Op::Softmax { beta: 1.0 }, &[scaled])
    })
}

fn subtract_for_log_softmax(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op == Op::LogSoftmax);
    let (x, last) = (node.input(0), [last_axis(graph, node)?]);
    graph.replace(&[node], |patch| {
        let shifted =
            patch.reduce(Reduction::Max, x, &last, true).and_then(|greatest| patch.binary(Binary::Sub, x, greatest))?;
        let total =
            patch.unary(Unary::Exp, shifted).and_then(|powers| patch.reduce(Reduction::Sum, powers, &last, true))?;
        patch.unary(Unary::Log, total).and_then(|log| patch.binary(Binary::Sub, shifted, log))
    })
}

fn divide_for_l2_normalization(graph: &Graph, node: &Node) -> Rewrite {
    const BUILTIN: Guard = Guard { kind: Binary::Maximum, epsilon: 1e-12 };
    require!(node.op == Op::L2Normalize);
    let last = [last_axis(graph, node)?];
    graph.replace(&[node], |patch| {
        let [unit, factor] = unit_and_factor(patch, node.input(0), Reduction::Sum, &last, BUILTIN)?;
        patch.binary(Binary::Mul, unit, factor)
    })
}

fn negate_for_arg_min(graph: &Graph, node: &Node) -> Rewrite {
    let Op::ArgMin { axis, dtype } = node.op else { return None };
    require!(graph.ty(node.input(0)).dtype.is_float());
    graph.replace(&[node], |patch| {
        patch.unary(Unary::Neg, node.input(0)).and_then(|x| patch.add(Op::ArgMax { axis, dtype }, &[x]))
    })
}

fn sum_forwards(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Cumsum { axis, exclusive, reverse } = node.op else { return None };
    require!(is_float(graph, node));
    let (x, shape) = (node.input(0), graph.shape(node.input(0)));
    let ordered = |patch: &mut Patch<'_>, x| if reverse { patch.add(Op::Reverse { axis }, &[x]) } else { Ok(x) };
    graph.replace(&[node], |patch| {
        let amounts = (0..shape.len()).map(|other| [usize::from(exclusive && other == axis), 0]).collect_vec();
        let padded = ordered(patch, x).and_then(|x| patch.pad(x, &amounts, PadMode::Constant(0.0)))?;
        let terms = patch.narrow(padded, axis, 0, shape[axis])?;
        patch.add(Op::Cumsum { axis, exclusive: false, reverse: false }, &[terms]).and_then(|sums| ordered(patch, sums))
    })
}

fn fill_rows_of_top_k(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::TopK { .. }) && is_float(graph, node));
    let (shape, last) = (graph.shape(node.input(0)), last_axis(graph, node)?);
    let mut amounts = vec![[0, 0]; shape.len()];
    amounts[last][1] = shape[last].next_multiple_of(LANES) - shape[last];
    graph.replace_many(&[node], |patch| {
        let filled = patch.pad(node.input(0), &amounts, PadMode::Constant(LOWEST))?;
        patch.add_multi(node.op.clone(), &[filled]).map(|results| replace_outputs(patch, node, results))
    })
}

fn gather_for_reverse(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Reverse { axis } = node.op else { return None };
    graph.replace(&[node], |patch| gather(patch, node.input(0), axis, (0..graph.shape(node.output())[axis]).rev()))
}

fn gather_for_mirrored_padding(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Pad { amounts, mode: mode @ (PadMode::Symmetric | PadMode::Reflect) } = &node.op else { return None };
    let edge = usize::from(*mode == PadMode::Reflect);
    let padded =
        amounts.iter().zip(graph.shape(node.input(0))).enumerate().filter(|(_, (amount, _))| **amount != [0, 0]);
    graph.replace(&[node], |patch| {
        padded.into_iter().try_fold(node.input(0), |x, (axis, (&[before, after], &length))| {
            let (first, last) = (edge..before + edge, length - after - edge..length - edge);
            gather(patch, x, axis, first.rev().chain(0..length).chain(last.rev()))
        })
    })
}

fn concatenate_for_padding(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Pad { amounts, mode: PadMode::Constant(filler) } = &node.op else { return None };
    graph.replace(&[node], |patch| joined_with_margins(patch, node.input(0), amounts, filler.max(LOWEST)))
}

/// A depthwise convolution with several filters for each channel reads as many copies of it.
fn repeat_channels_first(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::DepthwiseConv2d { .. }));
    let [channels, filters] = [node.input(0), node.output()].map(|image| graph.shape(image)[3]);
    graph.replace(&[node], |patch| {
        let copies = gather(patch, node.input(0), 3, (0..filters).map(|filter| filter / (filters / channels)))?;
        patch.add(node.op.clone(), &with_operand(node, 0, copies))
    })
}

fn add_for_prelu(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Unary(Unary::LeakyRelu(_)) | Op::Binary { kind: Binary::PRelu, .. }));
    let x = node.input(0);
    graph.replace(&[node], |patch| {
        let slope = if let Op::Unary(Unary::LeakyRelu(slope)) = node.op {
            patch.number(slope.into(), x)
        } else {
            node.input(1)
        };
        let below =
            patch.binary_number(Binary::Minimum, x, 0.0).and_then(|below| patch.binary(Binary::Mul, below, slope))?;
        patch.binary_number(Binary::Maximum, x, 0.0).and_then(|above| patch.binary(Binary::Add, above, below))
    })
}

/// `a · b` is `(bᵀ · aᵀ)ᵀ`.
fn swap_factors(graph: &Graph, node: &Node) -> Rewrite {
    let Op::BatchMatMul { transpose_a, transpose_b } = node.op else { return None };
    let mut order = (0..graph.shape(node.output()).len()).collect_vec();
    order[graph.shape(node.output()).len() - 2..].reverse();
    require!(graph.constant(node.input(1)).is_none());
    graph.replace(&[node], |patch| {
        let op = Op::BatchMatMul { transpose_a: !transpose_b, transpose_b: !transpose_a };
        patch.add(op, &[node.input(1), node.input(0)]).and_then(|product| patch.transpose(product, &order))
    })
}

/// A dense layer whose weights are computed is a matrix product.
fn multiply_for_dense(graph: &Graph, node: &Node) -> Rewrite {
    let Op::FullyConnected { activation } = node.op else { return None };
    let depth = graph.shape(node.input(1))[1];
    graph.replace(&[node], |patch| {
        let rows = patch.reshape(node.input(0), &[graph.ty(node.input(0)).elements() / depth, depth])?;
        let sums = patch.add(Op::BatchMatMul { transpose_a: false, transpose_b: true }, &[rows, node.input(1)])?;
        let sums = patch.add(Op::Binary { kind: Binary::Add, activation }, &[sums, node.input(2)])?;
        patch.reshape(sums, graph.shape(node.output()))
    })
}
