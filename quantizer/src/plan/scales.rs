//! Gives each group of tensors its scale and zero point.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use quantize_graph::{
    Binary, DType, Error, Graph, Node, Op, Quantization, Result, State, Tensor, TensorType, ValueId, Warning,
};

use super::Assignment;
use super::fragile::index_ports;
use super::groups::{GroupId, Groups, Slots};
use super::limits::{least_input_scale, least_output_scale, least_weight_scale};
use super::sequences::{place_lstm, place_steering, type_between};
use super::states::{LikelyState, likely_states};
use super::weights::largest_magnitude;
use crate::calibration::is_activation;
use crate::range::Range;
use crate::ranges::Ranges;
use crate::{Precision, Settings};

pub(super) struct Solved {
    /// The operand and result types of each node. Weights and biases are still float.
    pub nodes: Vec<(Vec<TensorType>, Vec<TensorType>)>,
    pub inputs: Vec<TensorType>,
    pub outputs: Vec<TensorType>,
    pub warnings: Vec<Warning>,
}

pub(super) fn solve(graph: &Graph, assignment: &Assignment, ranges: &Ranges, settings: &Settings) -> Result<Solved> {
    let mut groups = Groups::new(graph, ranges, assignment.pinned.clone());
    let exempt = settings.io.map(|io| index_ports(graph, ranges, io)).unwrap_or_default();
    let reads_float = |node: &Node| settings.io.is_none() || exempt.contains(&node.input(0));
    let mut place = |node: &Node| match assignment.precisions[node.id.index()].integer_type() {
        _ if node.op.steers() => place_steering(graph, &mut groups, &assignment.precisions, node),
        Some(_) if matches!(node.op, Op::Lstm { .. }) => place_lstm(&mut groups, ranges, node),
        Some(dtype) if reads_float(node) && cuts_narrow_part_of_input(graph, ranges, node) => {
            let own = vec![Some(groups.of(node.output(), dtype))];
            Slots { operands: own.clone(), results: own }
        }
        Some(dtype) => groups.place(node, dtype),
        None => Slots { operands: vec![None; node.inputs.len()], results: vec![None; node.outputs.len()] },
    };
    let mut slots: Vec<_> = graph.nodes().map(&mut place).collect();
    let mut ports = interface_groups(graph, &mut groups, settings, &exempt);
    for state in graph.kept_states() {
        let group = variable_group(graph, &mut groups, &assignment.precisions, state);
        (ports.operands[state.input], ports.results[state.output]) = (group, group);
    }
    for slots in slots.iter_mut().chain([&mut ports]) {
        slots.operands.iter_mut().chain(&mut slots.results).flatten().for_each(|id| *id = groups.leader(*id));
    }

    let used: BTreeSet<GroupId> = slots
        .iter()
        .chain([&ports])
        .flat_map(|slots| slots.operands.iter().chain(&slots.results))
        .flatten()
        .copied()
        .collect();
    if settings.target.prefers_symmetric_right_factors() {
        centre_right_factors(graph, &slots, &mut groups);
    }

    let mut parameters = vec![(DType::I8, (1.0, 0)); groups.count()];
    let (mut unknown, mut calibrated, mut dead) = (Vec::new(), Vec::new(), Vec::new());
    for &id in &used {
        let group = groups.get(id);
        let Some(range) = group.range else {
            unknown.push(graph.label(group.first));
            continue;
        };
        parameters[id] = (group.dtype, group.fixed.unwrap_or(range.parameters(group.dtype, 0.0)));
        if group.fixed.is_none() && is_activation(graph, group.first) {
            calibrated.push(group.first);
            let is_zero = ranges.observed(group.first).is_some_and(|seen| seen.width() == 0.0);
            dead.extend((is_zero && !is_times_zero(graph, group.first)).then(|| graph.label(group.first)));
        }
    }
    let has_learned_scales = graph.nodes().any(|node| matches!(node.op, Op::FakeQuant(_)));
    if !unknown.is_empty() {
        return Err(needs_samples(unknown, has_learned_scales));
    }
    widen_to_limits(graph, &slots, &mut groups, &mut parameters);

    let typed = |(value, group): (ValueId, &Option<GroupId>)| match group.map(|id| parameters[id]) {
        Some((dtype, (scale, zero))) => {
            TensorType::quantized(dtype, graph.shape(value), Quantization::per_tensor(scale, zero))
        }
        None => graph.ty(value).clone(),
    };
    let types =
        |values: &[ValueId], groups: &[Option<GroupId>]| values.iter().copied().zip(groups).map(typed).collect_vec();
    let port_types = |ports: &[quantize_graph::Port], visible: usize, groups| {
        let types = types(&ports.iter().map(|port| port.value).collect_vec(), groups).into_iter().enumerate();
        types
            .map(|(place, ty)| if settings.io == Some(DType::U8) && place < visible { unsigned(ty) } else { ty })
            .collect()
    };
    let nodes = graph
        .nodes()
        .zip(&slots)
        .map(|(node, slots)| (types(&node.inputs, &slots.operands), types(&node.outputs, &slots.results)))
        .collect_vec();

    let mut warnings = Vec::from_iter(crowded_concatenations(graph, ranges, &nodes));
    warnings.extend(exemption_warning(graph, &exempt));
    if !dead.is_empty() {
        let warning = Warning::new("some tensors were zero on every sample, so their ranges are guesses").listing(dead);
        warnings.push(warning.help("if they are not dead, calibrate on samples that exercise them"));
    }
    if has_learned_scales && !calibrated.is_empty() {
        let labels = calibrated.iter().map(|&value| graph.label(value));
        warnings.push(
            Warning::new("the model's learned scales were kept, and these tensors, which had none, were calibrated")
                .listing(labels),
        );
    }
    Ok(Solved {
        nodes,
        inputs: port_types(graph.inputs(), graph.visible_inputs().len(), &ports.operands),
        outputs: port_types(graph.outputs(), graph.visible_outputs().len(), &ports.results),
        warnings,
    })
}

/// Widens the range of each matrix product's right operand to where its zero point is 0.
fn centre_right_factors(graph: &Graph, slots: &[Slots], groups: &mut Groups<'_>) {
    let products = graph.nodes().zip(slots).filter(|(node, _)| matches!(node.op, Op::BatchMatMul { .. }));
    for id in products.filter_map(|(_, slots)| slots.operands[1]) {
        let group = groups.get(id);
        if group.dtype == DType::I8 && group.fixed.is_none() {
            let step = |range: Range| (range.max / 127.0).max(-range.min / 128.0);
            group.range = group.range.map(|range| Range::spanned(DType::I8, (step(range), 0)));
        }
    }
}

fn exemption_warning(graph: &Graph, exempt: &[ValueId]) -> Option<Warning> {
    let ports = graph.inputs().iter().chain(graph.outputs()).filter(|port| exempt.contains(&port.value));
    let warning =
        Warning::new("these hold ids, indices or the results of a custom op, which a scale would change, so they stay float32 despite --io")
            .listing(ports.map(|port| port.name.clone()))
            .help("for an interface without floats, make them int32 in the source model");
    (!exempt.is_empty()).then_some(warning)
}

/// Such as an LSTM's output, packed beside its far larger cell. The float input is quantized again for its sake,
/// at a scale that clips only what the slice drops.
fn cuts_narrow_part_of_input(graph: &Graph, ranges: &Ranges, node: &Node) -> bool {
    const FAR_NARROWER: f32 = 4.0;
    const MOST_CUTS: usize = 8;
    let width = |value| ranges.observed(value).map_or(0.0, Range::width);
    let is_input = |whole| graph.producer(whole).is_none() && graph.users(whole).len() <= MOST_CUTS;
    matches!(node.op, Op::Slice { .. })
        && is_input(node.input(0))
        && (f32::MIN_POSITIVE..width(node.input(0)) / FAR_NARROWER).contains(&width(node.output()))
}

/// Such as what an LSTM's first step keeps of an empty state.
fn is_times_zero(graph: &Graph, value: ValueId) -> bool {
    let product = graph.producer(value).filter(|maker| matches!(maker.op, Op::Binary { kind: Binary::Mul, .. }));
    product
        .iter()
        .flat_map(|mul| &mul.inputs)
        .any(|&factor| graph.constant(factor).and_then(Tensor::splat) == Some(0.0))
}

/// The groups of the model's inputs, as operands, and of its outputs, as results. `exempt` ones stay floats.
fn interface_groups(graph: &Graph, groups: &mut Groups<'_>, settings: &Settings, exempt: &[ValueId]) -> Slots {
    let dtype = settings.io.map(|io| if io == DType::U8 { DType::I8 } else { io });
    let mut group = |value| {
        let is_quantized = graph.ty(value).dtype == DType::F32 && !exempt.contains(&value);
        if is_quantized { Some(groups.of(value, dtype?)) } else { None }
    };
    let mut operands = graph.visible_inputs().iter().map(|port| group(port.value)).collect_vec();
    let mut results = graph.visible_outputs().iter().map(|port| group(port.value)).collect_vec();
    operands.resize(graph.inputs().len(), None);
    results.resize(graph.outputs().len(), None);

    // With one scale for a state's input and output, the integers of one call can be fed to the next.
    for state in graph.states() {
        if let Some(group) = operands[state.input].filter(|_| results[state.output].is_some()) {
            groups.admit(group, graph.outputs()[state.output].value);
            results[state.output] = Some(group);
        }
    }
    for LikelyState { input, output, is_plain } in dtype.map(|_| likely_states(graph)).unwrap_or_default() {
        let (Some(state), Some(next)) = (operands[input], results[output]) else { continue };
        let [going_in, coming_out] = [state, next].map(|group| groups.get(group).range.map_or(0.0, Range::width));
        let is_state = is_plain || going_in == 0.0 || (0.25..=4.0).contains(&(going_in / coming_out));
        if is_state && !groups.join_if_free(state, next) && going_in >= coming_out {
            results[output] = Some(state);
        }
    }
    Slots { operands, results }
}

/// A variable has the type of the ops around it. The state of a fused LSTM is no variable, and floats hold it exactly.
fn variable_group(graph: &Graph, groups: &mut Groups<'_>, precisions: &[Precision], state: &State) -> Option<GroupId> {
    let (current, next) = (graph.inputs()[state.input].value, graph.outputs()[state.output].value);
    if graph.users(current).any(|user| matches!(user.op, Op::Lstm { keeps_state: true, .. })) {
        return None;
    }
    let dtype = type_between(graph, precisions, current, graph.users(current).chain(graph.producer(next)))?;
    let group = groups.of(current, dtype);
    groups.admit(group, next);
    Some(group)
}

/// Coarsens the tensors that are too fine for their kernels, as a nearly constant one can be.
fn widen_to_limits(graph: &Graph, slots: &[Slots], groups: &mut Groups<'_>, parameters: &mut [(DType, (f32, i32))]) {
    // One round suffices unless a widened group also feeds an earlier node.
    const ROUNDS: usize = 8;
    let mut largest = HashMap::new();
    let mut largest = |value| {
        *largest
            .entry(value)
            .or_insert_with(|| graph.constant(value).map_or(0.0, |tensor| largest_magnitude(&tensor.to_f32())))
    };
    for _ in 0..ROUNDS {
        let mut is_settled = true;
        for (node, slots) in graph.nodes().zip(slots) {
            let Some(output) = slots.results[0].filter(|_| !node.op.steers()) else { continue };
            let (dtype, _) = parameters[output];
            let mut scales = slots.operands.iter().flatten().map(|&id| parameters[id].1.0).collect_vec();
            if node.op.weight_axis().is_some() {
                // As coarse as 4-bit weights would be.
                scales.push((largest(node.input(1)) / 7.0).max(least_weight_scale(
                    [dtype, DType::I4],
                    largest(node.input(2)),
                    scales[0],
                    0.0,
                )));
            }
            let of_input = slots.operands[0].map(|input| (input, least_input_scale(&node.op, dtype)));
            for (id, least) in of_input.into_iter().chain([(output, least_output_scale(&node.op, dtype, &scales))]) {
                let (group, (_, (scale, _))) = (groups.get(id), parameters[id]);
                if let (true, None, Some(range)) = (scale < least, group.fixed, group.range) {
                    parameters[id].1 = range.parameters(dtype, least);
                    is_settled = false;
                }
            }
        }
        if is_settled {
            break;
        }
    }
}

fn unsigned(ty: TensorType) -> TensorType {
    match ty.scale_and_zero() {
        Some((scale, zero)) => TensorType::quantized(DType::U8, ty.shape, Quantization::per_tensor(scale, zero + 128)),
        None => ty,
    }
}

fn needs_samples(unknown: Vec<String>, has_learned_scales: bool) -> Error {
    let help = "give a few hundred typical inputs with --data, or use --scheme dynamic, which needs none";
    if !has_learned_scales {
        return Error::data("quantizing activations needs samples to calibrate on").help(help);
    }
    let Warning { details, .. } = Warning::new("").listing(unknown);
    Error {
        details,
        ..Error::data("these tensors have no learned scale, so they need samples to calibrate on").help(help)
    }
}

/// Warns of parts of an output that are left with only a few of the levels that they share.
fn crowded_concatenations(
    graph: &Graph,
    ranges: &Ranges,
    types: &[(Vec<TensorType>, Vec<TensorType>)],
) -> Option<Warning> {
    const FEW_LEVELS: f32 = 16.0;
    let is_answer = crate::ranges::answers(graph);
    let joins = graph.nodes().filter(|node| matches!(node.op, Op::Concat { .. }) && is_answer[node.output().index()]);
    let crowded = |node: &Node| {
        let (scale, _) = types[node.id.index()].1[0].scale_and_zero()?;
        let parts = node.inputs.iter().filter_map(|&part| Some((ranges.observed(part)?.width() / scale, part)));
        let (levels, part) = parts
            .filter(|(levels, _)| (f32::MIN_POSITIVE..FEW_LEVELS).contains(levels))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        let levels = levels.round() as usize + 1;
        Some(format!(
            "{}: {levels} level{} left to {}",
            node.trace.label(),
            if levels == 1 { "" } else { "s" },
            graph.label(part)
        ))
    };
    let lines = joins.filter_map(crowded).collect_vec();
    let warning = Warning::new("a concatenation gives one scale to values of very different ranges");
    (!lines.is_empty())
        .then(|| warning.listing(lines).help("use --io float32, or make the parts separate outputs with --output"))
}
