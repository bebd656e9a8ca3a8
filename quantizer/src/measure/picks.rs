//! Where a model picks: an arg-max, a top-k, or a threshold whose answer is an output.
//!
//! The size of an error in a class's number means nothing, and a near tie may fall either way in a sound model. So
//! the scores are judged, and each pick by its *regret*: how much worse the source scores it than its own pick. The
//! converted model then goes on from the source's picks, so that rows gathered in another order count as no error.
//!
//! Likewise where boxes are suppressed, noise is drawn or a custom op runs: what goes in is judged, and what comes out given.

use itertools::Itertools;
use quantize_graph::{Binary, Graph, Node, NodeId, Op, Port, Result, Structure, Tensor, Unary, ValueId};

use super::decibels;
use super::figure::{Fault, Figure};
use super::parts::{is_probability, is_real};
use super::subject::Comparison;

pub(super) struct Pick {
    node: NodeId,
    kind: Kind,
    pub scores: ValueId,
    pub result: ValueId,
    /// The graph's outputs that depend on it.
    pub outputs: Vec<usize>,
    shape: Vec<usize>,
    is_of_probabilities: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Largest { axis: usize, count: usize },
    Smallest { axis: usize },
    Threshold,
    Given,
}

/// In the order of execution.
pub(super) fn find(graph: &Graph) -> Vec<Pick> {
    let is_answer = answers(graph);
    // One inside a loop or a branch is not made once in each run.
    let structure = Structure::of(graph);
    let made_once = graph.nodes().filter(|node| structure.as_ref().is_ok_and(|structure| !structure.is_in_body(node)));
    made_once.flat_map(|node| Pick::of(graph, node, &is_answer).into_iter().chain(Pick::given(graph, node))).collect()
}

/// By value index: whether its truth values reach an output as they are.
fn answers(graph: &Graph) -> Vec<bool> {
    let mut is_answer = graph.value_ids().map(|value| graph.is_output(value)).collect_vec();
    for node in graph.nodes().rev() {
        let hands_on = match node.op {
            Op::Select => false,
            Op::Cast(_) | Op::Quantize | Op::Dequantize | Op::Unary(Unary::LogicalNot) => true,
            Op::Binary { kind: Binary::LogicalAnd | Binary::LogicalOr, .. } => true,
            _ => node.op.only_moves(),
        };
        if hands_on && node.outputs.iter().any(|output| is_answer[output.index()]) {
            node.inputs.iter().for_each(|input| is_answer[input.index()] = true);
        }
    }
    is_answer
}

fn dependent_outputs(graph: &Graph, values: &[ValueId]) -> Vec<usize> {
    let mut depends = vec![false; graph.value_count()];
    values.iter().for_each(|value| depends[value.index()] = true);
    for node in graph.nodes() {
        if node.inputs.iter().any(|input| depends[input.index()]) {
            node.outputs.iter().for_each(|output| depends[output.index()] = true);
        }
    }
    graph.visible_outputs().iter().positions(|port| depends[port.value.index()]).collect()
}

/// Whether `value` is a constant, perhaps widened on its way.
fn is_fixed(graph: &Graph, value: ValueId) -> bool {
    let widening = graph.producer(value).filter(|node| node.op == Op::Dequantize);
    graph.constant(widening.map_or(value, |node| node.input(0))).is_some()
}

impl Pick {
    fn of(graph: &Graph, node: &Node, is_answer: &[bool]) -> Option<Self> {
        let scores = node.inputs.iter().copied().find(|&input| is_real(graph, input) && !is_fixed(graph, input))?;
        let (result, shape) = (*node.outputs.last()?, graph.shape(scores));
        let kind = match node.op {
            Op::ArgMax { axis, .. } => Kind::Largest { axis, count: 1 },
            Op::ArgMin { axis, .. } => Kind::Smallest { axis },
            Op::TopK { k } => Kind::Largest { axis: shape.len().checked_sub(1)?, count: k },
            Op::Compare(_) if is_answer[result.index()] && graph.shape(result) == shape => Kind::Threshold,
            _ => return None,
        };
        let outputs = dependent_outputs(graph, &[result]);
        let is_of_probabilities = is_probability(graph, scores);
        let counts = !outputs.is_empty() && graph.ty(result).elements() > 0;
        counts.then(|| Self { node: node.id, kind, scores, result, outputs, shape: shape.into(), is_of_probabilities })
    }

    /// As many as it takes to cover each variable operand and each result.
    fn given(graph: &Graph, node: &Node) -> Vec<Self> {
        let operands = node.inputs.iter().copied().filter(|&input| !is_fixed(graph, input)).collect_vec();
        if operands.is_empty()
            || !matches!(node.op, Op::NonMaxSuppression { .. } | Op::Detect(_) | Op::Custom(_) | Op::Random { .. })
        {
            return Vec::new();
        }
        let outputs = dependent_outputs(graph, &node.outputs);
        let pick = |place: usize| {
            let [scores, result] = [&operands, &node.outputs].map(|values| values[place % values.len()]);
            let (shape, is_of_probabilities) = (graph.shape(scores).into(), is_probability(graph, scores));
            Self {
                node: node.id,
                kind: Kind::Given,
                scores,
                result,
                outputs: outputs.clone(),
                shape,
                is_of_probabilities,
            }
        };
        (0..operands.len().max(node.outputs.len())).map(pick).collect()
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.kind == other.kind && self.shape == other.shape && self.is_of_probabilities == other.is_of_probabilities
    }

    /// The axis along which scores compete.
    pub fn axis(&self) -> Option<usize> {
        match self.kind {
            Kind::Largest { axis, .. } | Kind::Smallest { axis } => Some(axis),
            Kind::Threshold | Kind::Given => None,
        }
    }

    /// How many scores compete.
    pub fn rivals(&self) -> usize {
        self.axis().map_or(1, |axis| self.shape[axis])
    }

    /// How many of them are picked.
    pub fn picked(&self) -> usize {
        match self.kind {
            Kind::Largest { count, .. } => count,
            Kind::Smallest { .. } | Kind::Threshold => 1,
            Kind::Given => 0,
        }
    }

    pub fn figure(&self, scores: &Comparison<'_>, result: &Comparison<'_>) -> Figure {
        let mut figure = scores.figure();
        if (1..self.rivals()).contains(&self.picked()) {
            let name = scores.subject.parts.first().and_then(|part| part.name.as_deref());
            figure.lower(self.regret(scores, result), Fault::Picks, name);
        }
        figure
    }

    /// The lead of the source's picks over its best loser, against what the converted model's picks fall short by.
    fn regret(&self, scores: &Comparison<'_>, result: &Comparison<'_>) -> f64 {
        let sign = if matches!(self.kind, Kind::Smallest { .. }) { -1.0 } else { 1.0 };
        let best_first = |scores: Vec<f64>| scores.into_iter().sorted_by(|a, b| b.total_cmp(a)).collect_vec();
        let lines = scores.wanted.iter().flat_map(|row| row.chunks(self.rivals()));
        let picks = result.got.iter().flat_map(|row| row.chunks(self.picked()));
        let (mut leads, mut regrets) = (0.0, 0.0);
        for (line, picks) in lines.zip(picks) {
            let score = |rival: usize| sign * f64::from(line[rival.min(line.len() - 1)]);
            let ranked = best_first((0..line.len()).map(score).collect());
            let taken = best_first(picks.iter().map(|&pick| score(pick as usize)).collect());
            for (best, taken) in ranked.iter().zip(taken) {
                let (lead, regret) = (best - ranked[picks.len()], best - taken);
                if lead.is_finite() && regret.is_finite() {
                    leads += lead * lead;
                    regrets += regret * regret;
                }
            }
        }
        decibels(leads, regrets)
    }
}

/// `graph`, giving the scores and the result of each pick, and going on from a further input in that result's place.
pub(super) fn probed(graph: &Graph, picks: &[Pick]) -> Result<Graph> {
    let mut probed = Graph::new();
    let mut copies = std::collections::HashMap::new();
    for value in graph.value_ids() {
        copies.extend(graph.constant(value).map(|constant| (value, probed.add_constant(constant.clone()))));
    }
    for port in graph.inputs() {
        copies.insert(port.value, probed.add_input(&port.name, graph.ty(port.value).clone())?);
    }
    let mut taps = Vec::new();
    let mut picks = picks.iter().peekable();
    for node in graph.nodes() {
        let inputs = node.inputs.iter().map(|input| copies[input]).collect_vec();
        let types = graph.types(&node.outputs).into_iter().cloned().collect();
        let results = probed.add_typed_node(node.op.clone(), &inputs, types, node.trace.clone())?;
        copies.extend(node.outputs.iter().copied().zip(results));
        while let Some(pick) = picks.next_if(|pick| pick.node == node.id) {
            taps.extend([copies[&pick.scores], copies[&pick.result]]);
            copies.insert(pick.result, probed.add_input("", graph.ty(pick.result).clone())?);
        }
    }
    graph.visible_outputs().iter().for_each(|port| probed.add_output(&port.name, copies[&port.value]));
    taps.into_iter().for_each(|tap| probed.add_output("", tap));
    probed.prune().map(|()| probed)
}

/// The source's `picks`, as the last inputs of the `probed` converted graph take them.
pub fn given_picks(probed: &Graph, picks: &[Tensor]) -> Vec<Tensor> {
    let ports = &probed.inputs()[probed.inputs().len() - picks.len()..];
    let as_taken = |(port, pick): (&Port, &Tensor)| match probed.ty(port.value) {
        ty if ty == pick.ty() => pick.clone(),
        ty => Tensor::from_i64(ty.clone(), pick.to_i64()),
    };
    ports.iter().zip(picks).map(as_taken).collect()
}
