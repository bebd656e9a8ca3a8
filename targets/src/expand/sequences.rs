//! The forms of loops and spectra that suit a target and a precision.

use std::collections::HashSet;

use quantize_graph::{Build, Comparison, DType, Graph, Loop, Node, Op, PadMode, Rewrite};
use quantize_passes::loops::FusedLstm;
use quantize_passes::matching::{is_reshape, replace_outputs, require};

use crate::{Place, Precision, Precisions, Profile};

/// Below this length, the dense layers of a Fourier transform are small, and worth having in integers.
const LONG_TRANSFORM: usize = 256;

/// Whether a loop has to be unrolled: an accelerator runs none, and an old release cannot stack its rows. Or the target lacks an op
/// that takes a counter, which is a constant once the loop is unrolled.
pub(super) fn needs_unrolling(graph: &Graph, end: &Node, target: Profile) -> bool {
    let Some(found) = Loop::ending_in(graph, end) else { return false };
    let is_unreleased = |op: &Op| target.release.is_some_and(|release| !release.has_kernel(op, DType::F32));
    if target.npu.is_some()
        || target.gpu
        || is_unreleased(&end.op)
        || (!found.gathered.is_empty() && is_unreleased(&Op::UpdateSlice))
    {
        return true;
    }
    let mut counters = HashSet::from([found.step]);
    found.body(graph).into_iter().any(|node| {
        if node.inputs.iter().all(|input| counters.contains(input) || graph.constant(*input).is_some()) {
            counters.extend(&node.outputs);
        }
        let is_missing = || is_unreleased(&node.op) || matches!(target.place(graph, node), Place::Missing(_));
        node.inputs.iter().any(|input| counters.contains(input)) && is_missing()
    })
}

/// A loop reads its mask row by row.
pub(super) fn gather_truths_as_floats(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Gather { .. }) && graph.ty(node.input(0)).dtype == DType::Bool);
    graph.replace(&[node], |patch| {
        let numbers = patch.cast(node.input(0), DType::F32)?;
        let gathered = patch.add(node.op.clone(), &[numbers, node.input(1)])?;
        let half = patch.number(0.5, gathered);
        patch.add(Op::Compare(Comparison::Greater), &[gathered, half])
    })
}

/// A name that selects a part of an LSTM selects all of it, whether it is then fused or not.
pub(super) fn select_lstms_whole(graph: &mut Graph) {
    let nodes_of = |end| Some(FusedLstm::of(graph, end)?.nodes(graph).iter().map(|node| node.id).collect());
    let layers: Vec<Vec<_>> = graph.nodes().filter_map(nodes_of).collect();
    layers.iter().for_each(|nodes| graph.share_traces(nodes));
}

/// The fused op has one precision for all of its work: int8, or float.
pub(super) fn fuse_lstm(graph: &Graph, end: &Node, target: Profile, precisions: &Precisions<'_>) -> Rewrite {
    let lstm = FusedLstm::of(graph, end)?;
    let op = Op::Lstm { time_major: false, cell_clip: 0.0, keeps_state: false };
    let precision = (precisions.of)(end);
    require!(lstm.nodes(graph).into_iter().all(|node| node.op.only_moves() || (precisions.of)(node) == precision));
    require!(match precision {
        Precision::Int8 => target.release.is_none_or(|release| release.has_kernel(&op, DType::I8)),
        Precision::Float16 | Precision::Float32 => true,
        Precision::Int16 | Precision::Dynamic | Precision::WeightOnly => false,
    });
    lstm.fuse(graph)
}

pub(super) fn is_short_transform(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Rfft && graph.shape(node.input(0)).last() < Some(&LONG_TRANSFORM)
}

/// Zeros that only fill the signal up get no weights.
pub(super) fn dense_for_transform(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op == Op::Rfft);
    let length = *graph.shape(node.input(0)).last()?;
    let rows =
        graph.producer(node.input(0)).filter(|maker| is_reshape(maker)).map_or(node.input(0), |maker| maker.input(0));
    let rows = if graph.shape(rows).last() == Some(&length) { rows } else { node.input(0) };
    let fills_up = |pad: &&Node| match &pad.op {
        Op::Pad { amounts, mode: PadMode::Constant(0.0) } => {
            amounts.as_flattened().iter().rev().skip(1).all(|&amount| amount == 0)
        }
        _ => false,
    };
    let signal = graph.producer(rows).filter(fills_up).map_or(rows, |pad| pad.input(0));
    graph.replace_many(&[node], |patch| {
        let parts = quantize_passes::spectrum_by_basis(patch, signal, length)?;
        let parts =
            parts.iter().map(|&part| patch.reshape(part, graph.shape(node.output()))).collect::<Result<_, _>>()?;
        replace_outputs(patch, node, parts);
        Ok(())
    })
}
