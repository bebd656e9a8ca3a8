//! Gives each op the operands that the GPU wants: whole, distinct, and with one scale for a dense layer's weights.

use itertools::Itertools;
use quantize_graph::shape::with_rank;
use quantize_graph::{
    Activation, Binary, Build, DType, Graph, Node, Op, Patch, Quantization, Result, Rewrite, Tensor, TensorType, Unary,
    ValueId,
};
use quantize_passes::matching::{is_float, operands, require, with_operand};

use super::axes::reshaped;
use crate::boards::has_many_scales;
use crate::expand::runtime_faults::add_like;
use crate::gpu::{AXES, pools_padding, read_twice};

/// A dense layer of floats with a scale for each channel is too new. With the largest for all, a product makes up the rest.
pub(super) fn scale_channels_apart(graph: &Graph, dense: &Node) -> Rewrite {
    let Op::FullyConnected { activation } = dense.op else { return None };
    let weights = graph.constant(dense.input(1)).filter(|it| is_float(graph, dense) && has_many_scales(it.ty()))?;
    let scales = &weights.ty().quantization.as_ref()?.scales;
    require!(weights.dtype() == DType::I8 && scales.len() == weights.shape()[0]);
    // A row of zeros has any scale.
    let rows = weights.bytes().chunks(weights.shape()[1]).zip(scales);
    let largest =
        rows.filter(|(row, _)| row.iter().any(|&level| level != 0)).map(|(_, &scale)| scale).reduce(f32::max)?;
    graph.replace(&[dense], |patch| {
        let ty = TensorType::quantized(DType::I8, weights.shape(), Quantization::per_tensor(largest, 0));
        let (levels, zeros) =
            (patch.literal(Tensor::from_bytes(ty, weights.bytes().clone())?), patch.zero_bias(scales.len()));
        let sums = add_like(
            patch,
            dense,
            Op::FullyConnected { activation: Activation::None },
            &[dense.input(0), levels, zeros],
        )?;
        let shares = patch.literal(Tensor::vector(scales.iter().map(|scale| (scale / largest).min(1.0)).collect()));
        let scaled = patch.binary(Binary::Mul, sums, shares)?;
        patch.add(Op::Binary { kind: Binary::Add, activation }, &[scaled, dense.input(2)])
    })
}

fn tiled(patch: &mut Patch<'_>, x: ValueId, shape: &[usize]) -> Result<ValueId> {
    let from = with_rank(&patch.shape_of(x), shape.len());
    let (x, op) = (
        reshaped(patch, x, &from)?,
        Op::Tile { multiples: shape.iter().zip(&from).map(|(to, from)| to / from.max(&1)).collect() },
    );
    match patch.constant_of(x) {
        _ if from == shape => Ok(x),
        Some(constant) => {
            let whole =
                quantize_engine::evaluate(&op, &[constant], &[&constant.ty().with_shape(shape)])?.swap_remove(0);
            Ok(patch.literal(whole))
        }
        None => patch.add(op, &[x]),
    }
}

pub(super) fn tile_for_broadcast(graph: &Graph, node: &Node) -> Rewrite {
    let Op::BroadcastTo { shape } = &node.op else { return None };
    graph.replace(&[node], |patch| tiled(patch, node.input(0), shape))
}

/// A select broadcasts only constant numbers, and a matrix product nothing.
pub(super) fn broadcast_beforehand(graph: &Graph, node: &Node) -> Rewrite {
    let result = graph.shape(node.output());
    let wanted = |(place, &operand): (usize, &ValueId)| match (&node.op, graph.shape(operand)) {
        (Op::Select, []) if place > 0 => Some(Vec::new()),
        (Op::Select, _) => Some(result.to_vec()),
        (Op::BatchMatMul { .. }, &[_, _, rows, columns]) => Some(vec![result[0], result[1], rows, columns]),
        _ => None,
    };
    require!(result.len() == AXES);
    let shapes: Vec<_> = node.inputs.iter().enumerate().map(wanted).collect::<Option<_>>()?;
    require!(node.inputs.iter().zip(&shapes).any(|(&operand, shape)| graph.shape(operand) != shape));
    graph.replace(&[node], |patch| {
        let whole: Vec<_> =
            node.inputs.iter().zip(&shapes).map(|(&operand, shape)| tiled(patch, operand, shape)).try_collect()?;
        add_like(patch, node, node.op.clone(), &whole)
    })
}

pub(super) fn tile_truths_as_floats(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Tile { .. }) && graph.ty(node.output()).dtype == DType::Bool);
    graph.replace(&[node], |patch| {
        let tiled = patch.cast(node.input(0), DType::F32).and_then(|numbers| patch.add(node.op.clone(), &[numbers]))?;
        patch.cast(tiled, DType::Bool)
    })
}

pub(super) fn copy_second_reading(graph: &Graph, node: &Node) -> Rewrite {
    let place = read_twice(graph, node).filter(|_| !node.op.steers())?;
    let (x, is_plain) = (node.input(place), graph.ty(node.output()).dtype == DType::F32);
    graph.replace(&[node], |patch| match node.op {
        _ if is_plain && operands(node, Binary::Mul).is_some() => patch.unary(Unary::Square, x),
        Op::Binary { kind: Binary::Add, activation } if is_plain => {
            let two = patch.number(2.0, x);
            patch.add(Op::Binary { kind: Binary::Mul, activation }, &[x, two])
        }
        _ => {
            copy(patch, x).and_then(|copied| add_like(patch, node, node.op.clone(), &with_operand(node, place, copied)))
        }
    })
}

pub(super) fn copy_between_padding_and_pool(graph: &Graph, pool: &Node) -> Rewrite {
    require!(pools_padding(graph, pool));
    graph.replace(&[pool], |patch| {
        copy(patch, pool.input(0)).and_then(|copied| add_like(patch, pool, pool.op.clone(), &[copied]))
    })
}

/// The GPU drops a reshape or a slice that changes nothing.
fn copy(patch: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let ty = patch.type_of(x).clone();
    if ty.is_quantized() {
        return Ok(patch.add_typed(Op::Quantize, &[x], vec![ty])?[0]);
    }
    let inversion = if ty.dtype == DType::Bool { Unary::LogicalNot } else { Unary::Neg };
    patch.unary(inversion, x).and_then(|inverse| patch.unary(inversion, inverse))
}
