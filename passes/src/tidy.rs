//! Removes ops that do nothing, and merges those that stack. Every pass does this as it goes.

use std::iter::successors;

use itertools::izip;
use quantize_graph::shape::{broadcast, permuted};
use quantize_graph::{Activation, Binary, Build, DType, Graph, Node, Op, PadMode, Rewrite, Tensor, ValueId};

use super::Rules;
use super::matching::{
    either_order, is_reshape, keeps_shape, operands, reapply, replace_outputs, require, with_operand, works_on_rows,
};
use crate::fold::fold;

pub(super) fn rules() -> Rules {
    rules![
        fold_constants,
        remove_empty_results,
        remove_empty_parts,
        remove_identity,
        remove_neutral_operand,
        remove_explicit_broadcast,
        merge_reshapes,
        merge_reshapes_around_rows,
        merge_transposes,
        merge_slices,
        merge_pads,
        merge_concats,
        merge_casts,
        slice_one_part,
        seed_without_transpose,
    ]
}

/// An op on constants is a constant.
fn fold_constants(graph: &Graph, node: &Node) -> Rewrite {
    let constants: Vec<_> = node.inputs.iter().map(|&input| graph.constant(input)).collect::<Option<_>>()?;
    let results = fold(&node.op, &constants).transpose()?;
    graph.replace_many(&[node], |patch| {
        let results = results?.into_iter().map(|tensor| patch.literal(tensor)).collect();
        replace_outputs(patch, node, results);
        Ok(())
    })
}

fn is_empty(graph: &Graph, value: ValueId) -> bool {
    graph.ty(value).elements() == 0
}

/// A tensor without elements is a constant.
fn remove_empty_results(graph: &Graph, node: &Node) -> Rewrite {
    let is_read = |value| graph.users(value).len() > 0 || graph.is_output(value);
    let is_computed_nothing =
        |&value: &ValueId| is_empty(graph, value) && graph.constant(value).is_none() && is_read(value);
    let empty = node.inputs.iter().chain(&node.outputs).copied().find(is_computed_nothing)?;
    graph.replace_many(&[], |patch| {
        let nothing = patch.literal(Tensor::zeros(graph.ty(empty).clone()));
        patch.replace(empty, nothing);
        Ok(())
    })
}

/// A concatenation does without its empty parts.
fn remove_empty_parts(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Concat { axis } = node.op else { return None };
    let parts: Vec<_> = node.inputs.iter().copied().filter(|&part| !is_empty(graph, part)).collect();
    require!((1..node.inputs.len()).contains(&parts.len()));
    graph.replace(&[node], |patch| patch.concat(&parts, axis))
}

/// An op that gives back its operand goes.
fn remove_identity(graph: &Graph, node: &Node) -> Rewrite {
    let x = node.input(0);
    require!(graph.ty(x) == graph.ty(node.output()));
    require!(match &node.op {
        Op::Reshape { .. } | Op::Slice { .. } | Op::Pad { .. } | Op::Tile { .. } | Op::BroadcastTo { .. } => true,
        Op::Cast(_) | Op::Resize { .. } | Op::Reduce { .. } | Op::DepthToSpace { .. } | Op::SpaceToDepth { .. } => true,
        Op::Concat { .. } | Op::Split { .. } => node.inputs.len() == 1 && node.outputs.len() == 1,
        Op::Transpose { permutation } => permutation.is_sorted(),
        Op::Reverse { axis } => graph.shape(x)[*axis] == 1,
        Op::Pool { size, activation, .. } => *size == [1, 1] && *activation == Activation::None,
        Op::Clamp { min: f32::NEG_INFINITY, max: f32::INFINITY } => true,
        Op::FakeQuant(_) => graph.producer(x).is_some_and(|inner| inner.op == node.op),
        _ => false,
    });
    graph.replace(&[node], |_| Ok(x))
}

/// `x + 0`, `x − 0`, `x · 1`, `x / 1`, `max(x, −∞)` and `min(x, ∞)` are `x`, unless they broadcast it.
fn remove_neutral_operand(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Binary { kind, .. } = node.op else { return None };
    let (neutral, orders) = match kind {
        Binary::Add => (0.0, 2),
        Binary::Sub => (0.0, 1),
        Binary::Mul => (1.0, 2),
        Binary::Div | Binary::Pow => (1.0, 1),
        Binary::Maximum => (f32::NEG_INFINITY, 2),
        Binary::Minimum => (f32::INFINITY, 2),
        _ => return None,
    };
    let is_neutral = |value| graph.constant(value).and_then(Tensor::splat) == Some(neutral);
    let mut pairs = either_order(operands(node, kind)?).into_iter().take(orders);
    let [x, _] = pairs.find(|&[x, other]| keeps_shape(graph, node, x) && is_neutral(other))?;
    graph.replace(&[node], |_| Ok(x))
}

/// Arithmetic broadcasts by itself.
fn remove_explicit_broadcast(graph: &Graph, node: &Node) -> Rewrite {
    /// Above this rank some kernels do not broadcast.
    const MAX_RANK: usize = 4;
    require!(matches!(node.op, Op::Binary { kind, .. } if !matches!(kind, Binary::PRelu | Binary::Atan2)));
    let shape = graph.shape(node.output());
    let (index, inner) = (0..2).find_map(|index| {
        let inner = graph.producer(node.input(index)).filter(|inner| matches!(inner.op, Op::BroadcastTo { .. }))?;
        let without = broadcast(graph.shape(inner.input(0)), graph.shape(node.input(1 - index))).ok()?;
        (without == shape && shape.len() <= MAX_RANK).then_some((index, inner))
    })?;
    graph.replace(&[inner, node], |patch| patch.add(node.op.clone(), &with_operand(node, index, inner.input(0))))
}

fn merge_reshapes(graph: &Graph, outer: &Node) -> Rewrite {
    let inner = graph.producer(outer.input(0))?;
    let (Op::Reshape { .. }, Op::Reshape { shape }) = (&inner.op, &outer.op) else { return None };
    graph.replace(&[inner, outer], |patch| patch.reshape(inner.input(0), shape))
}

/// Activations work on any shape, and dense layers on any that keeps the last axis. So two reshapes around a chain
/// of them are one after it.
fn merge_reshapes_around_rows(graph: &Graph, outer: &Node) -> Rewrite {
    const MAX_CHAIN: usize = 6;
    let Op::Reshape { shape } = &outer.op else { return None };
    let is_free = |node: &&Node| matches!(node.op, Op::Unary(_) | Op::Clamp { .. }) || works_on_rows(&node.op);
    let before = |node: &Node| graph.sole_producer(node.input(0)).filter(is_free);
    let mut chain: Vec<_> = successors(before(outer), |node| before(node)).take(MAX_CHAIN).collect();
    chain.reverse();
    let inner = graph.producer(chain.first()?.input(0)).filter(|node| is_reshape(node))?;
    let (from, to) = (graph.shape(inner.input(0)), graph.shape(inner.output()));
    require!((from.len() <= 4 && from.last() == to.last()) || !chain.iter().any(|node| works_on_rows(&node.op)));
    graph.replace(&[&[inner], &chain[..], &[outer]].concat(), |patch| {
        let y = chain.iter().try_fold(inner.input(0), |x, node| reapply(patch, node, x))?;
        patch.tracing(&outer.trace).reshape(y, shape)
    })
}

fn merge_transposes(graph: &Graph, outer: &Node) -> Rewrite {
    let inner = graph.producer(outer.input(0))?;
    let (Op::Transpose { permutation: first }, Op::Transpose { permutation: second }) = (&inner.op, &outer.op) else {
        return None;
    };
    graph.replace(&[inner, outer], |patch| patch.transpose(inner.input(0), &permuted(first, second)))
}

fn merge_slices(graph: &Graph, outer: &Node) -> Rewrite {
    let inner = graph.producer(outer.input(0))?;
    let (Op::Slice { begin: origin, step: stride, .. }, Op::Slice { begin, size, step }) = (&inner.op, &outer.op)
    else {
        return None;
    };
    let begin = izip!(origin, stride, begin).map(|(origin, stride, begin)| origin + stride * begin).collect();
    let step =
        izip!(stride, step, size).map(|(stride, step, &size)| if size > 1 { stride * step } else { 1 }).collect();
    graph.replace(&[inner, outer], |patch| patch.add(Op::Slice { begin, size: size.clone(), step }, &inner.inputs))
}

/// Pads with the same constant add up.
fn merge_pads(graph: &Graph, outer: &Node) -> Rewrite {
    let Op::Pad { amounts: second, mode: mode @ PadMode::Constant(_) } = &outer.op else { return None };
    let inner = graph.producer(outer.input(0))?;
    let Op::Pad { amounts: first, mode: inner_mode } = &inner.op else { return None };
    require!(inner_mode == mode);
    let amounts: Vec<_> = first.iter().zip(second).map(|(a, b)| [a[0] + b[0], a[1] + b[1]]).collect();
    graph.replace(&[inner, outer], |patch| patch.pad(inner.input(0), &amounts, *mode))
}

/// A concatenation takes in the parts of another along the same axis.
fn merge_concats(graph: &Graph, outer: &Node) -> Rewrite {
    /// As many as TFLite Micro joins at once.
    const MAX_PARTS: usize = 10;
    let Op::Concat { axis } = outer.op else { return None };
    require!(outer.inputs.len() < MAX_PARTS);
    let fits = |inner: &&Node| inner.op == outer.op && inner.inputs.len() + outer.inputs.len() - 1 <= MAX_PARTS;
    let (index, inner) = (0..outer.inputs.len())
        .find_map(|index| Some((index, graph.sole_producer(outer.input(index)).filter(fits)?)))?;
    let parts = [&outer.inputs[..index], &inner.inputs, &outer.inputs[index + 1..]].concat();
    graph.replace(&[inner, outer], |patch| patch.concat(&parts, axis))
}

/// A cast that loses nothing need not come before another.
fn merge_casts(graph: &Graph, outer: &Node) -> Rewrite {
    let inner = graph.producer(outer.input(0))?;
    let (&Op::Cast(through), &Op::Cast(to)) = (&inner.op, &outer.op) else { return None };
    let from = graph.ty(inner.input(0)).dtype;
    let widens = through.is_integer() && through.limits().0 <= from.limits().0 && from.limits().1 <= through.limits().1;
    require!(from == DType::Bool || (from.is_integer() && widens));
    graph.replace(&[inner, outer], |patch| patch.cast(inner.input(0), to))
}

/// A slice that lies within one part of a concatenation is a slice of that part.
fn slice_one_part(graph: &Graph, slice: &Node) -> Rewrite {
    let concat = graph.producer(slice.input(0))?;
    let (&Op::Concat { axis }, Op::Slice { begin, size, step }) = (&concat.op, &slice.op) else { return None };
    let mut begin = begin.clone();
    let mut parts = concat.inputs.iter().copied();
    let mut part = parts.next()?;
    while begin[axis] >= graph.shape(part)[axis] {
        begin[axis] -= graph.shape(part)[axis];
        part = parts.next()?;
    }
    require!(begin[axis] + size[axis].saturating_sub(1) * step[axis] < graph.shape(part)[axis]);
    graph.replace(&[slice], |patch| patch.add(Op::Slice { begin, size: size.clone(), step: step.clone() }, &[part]))
}

/// A file does not read what seeds noise, and the engine reads it in any order.
fn seed_without_transpose(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Random { .. }));
    let transpose = graph.producer(node.input(0)).filter(|maker| matches!(maker.op, Op::Transpose { .. }))?;
    graph.replace(&[node], |patch| reapply(patch, node, transpose.input(0)))
}
