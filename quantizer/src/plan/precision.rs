//! Which arithmetic each node uses.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{DType, Graph, Node, Op, ValueId, Warning};
use quantize_targets::Floats;

use super::fragile::spare_fragile_ops;
use super::groups::TOLERABLE_COARSENING;
use super::sequences::{spare_lstm_cells, spare_unseen_branches};
use crate::calibration::is_activation;
use crate::measure::only_assembles;
use crate::range::Range;
use crate::ranges::Ranges;
use crate::selectors::Overrides;
use crate::{Precision, Scheme, Settings};

/// The precisions of one graph's nodes, and the ranges that are not ours to choose.
pub(crate) struct Assignment {
    /// By node index: what a selector asks for, or a transformer needs.
    pub selected: Vec<Option<Precision>>,
    /// By node index: that or the scheme's, as far as the target has kernels for it and integers can hold the values.
    pub precisions: Vec<Precision>,
    /// By node index: whether its integer weights are to have four bits.
    pub has_four_bits: Vec<bool>,
    pub pinned: HashMap<ValueId, Range>,
}

impl Assignment {
    /// `is_wide` is by node index, and says which nodes need int16 where the scheme has int8. It may be empty.
    pub fn new(graph: &Graph, overrides: &Overrides, is_wide: &[bool], ranges: &Ranges, settings: &Settings) -> Self {
        let widened = |node: &Node| {
            let is_wide = settings.scheme == Scheme::Int8 && is_wide.get(node.id.index()) == Some(&true);
            (is_wide && runs_on_integers(graph, node, Precision::Int16, settings)).then_some(Precision::Int16)
        };
        let selected =
            graph.nodes().map(|node| overrides.precision_of(graph, node).or_else(|| widened(node))).collect_vec();
        let has_four_bits = |node: &Node| overrides.has_four_bits(graph, node).unwrap_or(settings.four_bit_weights);
        let has_four_bits = graph.nodes().map(has_four_bits).collect();
        let pinned = graph.value_ids().filter_map(|value| Some((value, overrides.range_of(graph, value)?))).collect();
        Self { precisions: assign_precisions(graph, &selected, ranges, settings), selected, has_four_bits, pinned }
    }

    pub fn float(graph: &Graph) -> Self {
        let count = graph.node_count();
        Self {
            selected: vec![None; count],
            precisions: vec![Precision::Float32; count],
            has_four_bits: vec![false; count],
            pinned: HashMap::new(),
        }
    }
}

fn assign_precisions(
    graph: &Graph,
    selected: &[Option<Precision>],
    ranges: &Ranges,
    settings: &Settings,
) -> Vec<Precision> {
    let wanted = wanted_precisions(selected, settings);
    let possible = |node: &Node| match wanted[node.id.index()] {
        _ if matches!(node.op, Op::FakeQuant(_)) => Precision::Int8,
        Precision::Dynamic if settings.target.is_gpu() && needs_late_version_for_integer_weights(&node.op) => {
            Precision::Float16
        }
        Precision::Dynamic if settings.target.is_too_old_for_hybrid(&node.op) => Precision::WeightOnly,
        wanted if wanted.integer_type().is_none() => wanted,
        wanted if runs_on_integers(graph, node, wanted, settings) => wanted,
        // Where int16 has no kernel, float keeps its accuracy, but would leave an NPU.
        _ if settings.target.floats == Floats::Unaccelerated
            && runs_on_integers(graph, node, Precision::Int8, settings) =>
        {
            Precision::Int8
        }
        _ => Precision::Float32,
    };
    let mut precisions: Vec<_> = graph.nodes().map(possible).collect();
    spare_unseen_branches(graph, ranges, &mut precisions);
    spare_fragile_ops(graph, ranges, settings, &mut precisions);
    spare_lstm_cells(graph, &mut precisions);
    if settings.io.is_none() {
        join_outputs_in_float(graph, ranges, &mut precisions);
    }
    move_data_as_it_comes(graph, settings, &mut precisions);
    precisions
}

/// Of a layer that computes in float. A GPU has only early versions.
fn needs_late_version_for_integer_weights(op: &Op) -> bool {
    matches!(op, Op::DepthwiseConv2d { .. } | Op::TransposeConv { .. })
}

fn wanted_precisions(selected: &[Option<Precision>], settings: &Settings) -> Vec<Precision> {
    selected.iter().map(|selected| selected.unwrap_or(settings.scheme.precision())).collect()
}

fn runs_on_integers(graph: &Graph, node: &Node, precision: Precision, settings: &Settings) -> bool {
    let Some(dtype) = precision.integer_type() else { return false };
    let has_fit_operands =
        node.op.weight_axis().is_none() || node.inputs[1..].iter().all(|&input| graph.constant(input).is_some());
    (reads_floats(graph, node) || node.op.steers())
        && has_fit_operands
        && settings.target.has_integer_kernel(graph, node, dtype)
}

fn reads_floats(graph: &Graph, node: &Node) -> bool {
    node.inputs.iter().any(|&input| graph.ty(input).dtype == DType::F32)
}

/// Boxes in pixels and scores below 1 cannot share a scale. If joining them is the last thing that
/// the model does, it can wait until they are floats.
fn join_outputs_in_float(graph: &Graph, ranges: &Ranges, precisions: &mut [Precision]) {
    let mut is_last = vec![false; graph.node_count()];
    for node in graph.nodes().rev().filter(|node| only_assembles(&node.op)) {
        is_last[node.id.index()] = graph.users(node.output()).all(|user| is_last[user.id.index()]);
    }
    let mut is_float = vec![false; graph.node_count()];
    for node in graph.nodes().filter(|node| is_last[node.id.index()]) {
        let widths = || node.inputs.iter().filter_map(|&input| ranges.observed(input)).map(|range| range.width());
        let whole = ranges.observed(node.output()).map_or(0.0, |range| range.width());
        let is_mixed = widths().any(|width| width * TOLERABLE_COARSENING < whole);
        let follows_float =
            node.inputs.iter().filter_map(|&input| graph.producer(input)).any(|maker| is_float[maker.id.index()]);
        if (is_mixed || follows_float) && precisions[node.id.index()].integer_type().is_some() {
            (is_float[node.id.index()], precisions[node.id.index()]) = (true, Precision::Float32);
        }
    }
}

/// Moving data between two more precise ops must not round it, and cost two conversions besides.
fn move_data_as_it_comes(graph: &Graph, settings: &Settings, precisions: &mut [Precision]) {
    let activations =
        |precision: Precision| if precision.integer_type().is_some() { precision } else { Precision::Float32 };
    let moves = |node: &&Node| node.op.only_moves() && reads_floats(graph, node);
    // The least precise arithmetic upstream and downstream, looking through other moves. A float
    // input or output does none.
    let mut before: Vec<_> = precisions.iter().map(|&precision| Some(activations(precision))).collect();
    let mut after = before.clone();
    for node in graph.nodes().filter(moves) {
        let own = Some(precisions[node.id.index()]);
        let source = |&input: &ValueId| match graph.producer(input) {
            Some(maker) => before[maker.id.index()],
            None => own.filter(|_| settings.io.is_some()),
        };
        let sources = node.inputs.iter().filter(|&&input| is_activation(graph, input)).collect_vec();
        before[node.id.index()] = if sources.is_empty() { own } else { sources.into_iter().filter_map(source).min() };
    }
    for node in graph.nodes().rev().filter(moves) {
        let (index, users) = (node.id.index(), node.outputs.iter().flat_map(|&output| graph.users(output)));
        after[index] = users.filter_map(|user| after[user.id.index()]).min();
        let has_kernel = |around: &Precision| {
            around.integer_type().is_none_or(|dtype| settings.target.has_integer_kernel(graph, node, dtype))
        };
        if let Some(around) = before[index].into_iter().chain(after[index]).min().filter(has_kernel) {
            precisions[index] = precisions[index].max(around);
        }
    }
}

/// Names the ops that were meant to compute on integers and cannot, each with the reason.
pub(crate) fn float_warning(graph: &Graph, assignment: &Assignment, settings: &Settings) -> Option<Warning> {
    let wanted = wanted_precisions(&assignment.selected, settings);
    let is_stuck = |node: &&Node| {
        let (wanted, given) = (wanted[node.id.index()], assignment.precisions[node.id.index()]);
        let is_by_choice = node.op.only_moves()
            && wanted.integer_type().is_some_and(|dtype| settings.target.has_integer_kernel(graph, node, dtype));
        wanted.integer_type().is_some()
            && given.integer_type().is_none()
            && reads_floats(graph, node)
            && !is_by_choice
            && !node.op.steers()
    };
    let line = |node: &Node| {
        let has_kernel = runs_on_integers(graph, node, wanted[node.id.index()], settings);
        let reason = if has_kernel { "integers would lose its values" } else { "it has no usable integer kernel" };
        format!("{}  {}  {reason}", node.op.name(), node.trace.label())
    };
    let stuck = graph.nodes().filter(is_stuck).map(line).collect_vec();
    let message = match stuck.len() {
        0 => return None,
        1 => "1 op stays in float".to_owned(),
        count => format!("{count} ops stay in float"),
    };
    Some(Warning::new(message).listing(stuck).help("the model needs a runtime with float kernels for them"))
}
