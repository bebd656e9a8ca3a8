//! The types around loops, branches and the fused LSTM.

use itertools::Itertools;
use quantize_graph::{
    Carried, DType, Error, Graph, Loop, Node, Op, Quantization, Result, Structure, Tensor, TensorType, ValueId,
    Warning, lstm,
};

use super::groups::{GroupId, Groups, Slots};
use super::weights::{LEAST_SCALE, largest_magnitude, quantize_bias};
use super::{NodePlan, Operand};
use crate::ranges::Ranges;
use crate::{Precision, Settings};

/// The scale of the fused LSTM's cell is a power of two. These reach 8 and 64, and LiteRT takes none that is coarser.
const CELL_SCALES: [f32; 2] = [1.0 / 4096.0, 1.0 / 512.0];

/// The type in which a tensor passes between `nodes`: the most precise of theirs, unless that is float.
pub(super) fn type_between<'g>(
    graph: &Graph,
    precisions: &[Precision],
    value: ValueId,
    nodes: impl Iterator<Item = &'g Node>,
) -> Option<DType> {
    let most_precise = nodes.map(|node| precisions[node.id.index()]).max();
    most_precise?.integer_type().filter(|_| graph.ty(value).dtype == DType::F32)
}

/// A carried value has one scale, going in and coming out. So have the two sides of a branch.
pub(super) fn place_steering(graph: &Graph, groups: &mut Groups<'_>, precisions: &[Precision], node: &Node) -> Slots {
    let Some(found) = [node]
        .into_iter()
        .chain(graph.users(node.output()))
        .find_map(|end| Loop::ending_in(graph, end))
        .filter(|_| node.op != Op::If)
    else {
        return place_branch(graph, groups, precisions, node);
    };
    let mut carried = |it: &Carried| {
        let around = graph.users(it.current).chain(graph.producer(it.next)).chain([found.end]);
        let group = groups.of(it.current, type_between(graph, precisions, it.current, around)?);
        if node.op == Op::LoopStart {
            groups.admit(group, it.initial);
            return Some(group);
        }
        groups.admit(group, it.next);
        Some(groups.enrol(it.last, group))
    };
    let mut results = found.carried.iter().map(&mut carried).collect_vec();
    if node.op == Op::LoopStart {
        results.insert(0, None);
        return Slots { operands: results.clone(), results };
    }
    for it in &found.gathered {
        let dtype = type_between(graph, precisions, it.row, graph.producer(it.row).into_iter().chain([node]));
        let group = dtype.map(|dtype| groups.of(it.row, dtype));
        results.push(group.map(|group| groups.enrol(it.stacked, group)));
    }
    Slots { operands: [&[None, None], &results[..]].concat(), results }
}

fn place_branch(graph: &Graph, groups: &mut Groups<'_>, precisions: &[Precision], node: &Node) -> Slots {
    let (if_true, if_false) = node.inputs[1..].split_at(node.outputs.len());
    let result = |(&output, &yes, &no): (&ValueId, &ValueId, &ValueId)| {
        let around = [yes, no].into_iter().filter_map(|side| graph.producer(side)).chain([node]);
        let group = groups.of(output, type_between(graph, precisions, output, around)?);
        [yes, no].into_iter().for_each(|side| groups.admit(group, side));
        Some(group)
    };
    let results = itertools::izip!(&node.outputs, if_true, if_false).map(result).collect_vec();
    Slots { operands: [&[None], &results[..], &results[..]].concat(), results }
}

/// Its result is its next state too, and so may be clipped for no reader's sake.
pub(super) fn place_lstm(groups: &mut Groups<'_>, ranges: &Ranges, node: &Node) -> Slots {
    let (sequence, cells) = (node.outputs[0], node.outputs[1]);
    let hidden = groups.of(sequence, DType::I8);
    groups.widen(hidden, ranges.observed(sequence));
    // One bit is left for cells that grow beyond those of the samples.
    let reach = 2.0 * ranges.observed(cells).map_or(0.0, |seen| seen.magnitude());
    let scale = (reach / f32::from(i16::MAX)).clamp(CELL_SCALES[0], CELL_SCALES[1]).log2().ceil().exp2();
    let cell = groups.add(cells, DType::I16, None, Some((scale, 0)));

    let mut operands: Vec<Option<GroupId>> = vec![None; lstm::OPERANDS];
    (operands[0], operands[lstm::HIDDEN], operands[lstm::CELL]) =
        (Some(groups.of(node.input(0), DType::I8)), Some(hidden), Some(cell));
    Slots { operands, results: vec![Some(hidden), Some(cell)] }
}

/// Each matrix has one scale. A bias is added to the products of the input, and so has their scale.
pub(super) fn round_lstm_weights(graph: &Graph, node: &Node, step: &mut NodePlan) -> Result<()> {
    const MOST_BIAS: f32 = (1 << 29) as f32;
    let x = step.operands[0].ty().clone();
    let Some((input_scale, _)) = x.scale_and_zero() else { return Ok(()) };
    let constant = |operand: usize| {
        let finite = graph.constant(node.input(operand)).filter(|constant| constant.is_finite());
        finite.ok_or_else(|| {
            Error::model("a weight of an LSTM is infinite or NaN").at(&node.trace).help("export the model again")
        })
    };
    let rounded = |weights: &Tensor, least_scale: f32| {
        let scale = (largest_magnitude(&weights.to_f32()) / 127.0).max(least_scale).max(LEAST_SCALE);
        Tensor::quantize(
            TensorType::quantized(DType::I8, weights.shape(), Quantization::per_tensor(scale, 0)),
            &weights.to_f32(),
        )
    };
    for (of_input, of_state, bias) in itertools::izip!(lstm::INPUT_WEIGHTS, lstm::STATE_WEIGHTS, lstm::BIASES) {
        let biases = constant(bias)?.to_f32();
        let weights = rounded(constant(of_input)?, largest_magnitude(&biases) / MOST_BIAS / input_scale);
        step.operands[bias] = Operand::Constant(quantize_bias(&biases, &x, weights.ty()));
        step.operands[of_input] = Operand::Constant(weights);
        step.operands[of_state] = Operand::Constant(rounded(constant(of_state)?, 0.0));
    }
    Ok(())
}

/// The fused LSTM has no int16 form. The ops that take the state out of its cells are in no file, so they must not round it.
pub(super) fn spare_lstm_cells(graph: &Graph, precisions: &mut [Precision]) {
    for node in graph.nodes().filter(|node| matches!(node.op, Op::Lstm { .. })) {
        if precisions[node.id.index()] == Precision::Int16 {
            precisions[node.id.index()] = Precision::Float32;
        }
        let mut pending = vec![node.outputs[1]];
        while let Some(cells) = pending.pop() {
            for reader in graph.users(cells) {
                precisions[reader.id.index()] = Precision::Float32;
                pending.extend(&reader.outputs);
            }
        }
    }
}

/// The branches of which calibration never took one side.
fn half_seen_branches<'g>(graph: &'g Graph, ranges: &Ranges) -> Vec<&'g Node> {
    let Some(structure) = graph.has_control_flow().then(|| Structure::of(graph).ok()).flatten() else {
        return Vec::new();
    };
    let has_unseen_body = |node: &Node| {
        let inside = structure.bodies_of(node).iter().flat_map(|body| &body.nodes);
        inside.flat_map(|&inner| &graph.node(inner).outputs).any(|&value| ranges.is_unseen(value))
    };
    let gives_unseen_constant = |node: &Node| {
        let sides = node.inputs[1..].iter().zip(node.outputs.iter().cycle()).filter(|_| node.op == Op::If);
        let mut constants =
            sides.filter_map(|(&side, &output)| Some((graph.constant(side)?.to_f32(), ranges.observed(output)?)));
        constants.any(|(values, seen)| values.iter().any(|value| !(seen.min..=seen.max).contains(value)))
    };
    graph.nodes().filter(|node| has_unseen_body(node) || gives_unseen_constant(node)).collect()
}

/// A side that no sample takes has no ranges, and those of all that follows from it are not to be trusted.
pub(super) fn spare_unseen_branches(graph: &Graph, ranges: &Ranges, precisions: &mut [Precision]) {
    let mut pending = half_seen_branches(graph, ranges);
    if pending.is_empty() {
        return;
    }
    pending.extend(graph.nodes().filter(|node| node.outputs.iter().any(|&output| ranges.is_unseen(output))));
    let mut is_done = vec![false; graph.node_count()];
    while let Some(node) = pending.pop() {
        if !std::mem::replace(&mut is_done[node.id.index()], true) {
            let precision = &mut precisions[node.id.index()];
            *precision = if precision.integer_type().is_some() { Precision::Float32 } else { *precision };
            pending.extend(node.outputs.iter().flat_map(|&output| graph.users(output)));
            pending.extend(Loop::ending_in(graph, node).map(|found| found.start));
        }
    }
}

/// Names those branches. An integer output after one would have no range, so that is refused.
pub(super) fn unseen_branch_warning(graph: &Graph, ranges: &Ranges, settings: &Settings) -> Result<Option<Warning>> {
    let branches = half_seen_branches(graph, ranges);
    match branches.first() {
        Some(branch) if settings.io.is_some() => {
            Err(Error::data("no sample takes one side of a branch, so the outputs have no ranges for it")
                .at(&branch.trace)
                .help("add samples that take it, fix the input that decides with --value, or use --io float32"))
        }
        Some(_) => Ok(Some(
            Warning::new("no sample takes one side of these branches, so that side and all after it stay in float")
                .listing(branches.iter().map(|branch| branch.trace.label()))
                .help("add samples that take it, or fix the input that decides with --value"),
        )),
        None => Ok(None),
    }
}
