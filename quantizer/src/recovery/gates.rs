//! Lets equalization pass through the swishes where it pays most.
//!
//! In `x · gate(x)` the gate needs `x` in its own units, which locks every channel. A 1×1 depthwise convolution
//! before the gate can undo any gain. It takes time, so only a few swishes get one.

use std::collections::HashSet;

use itertools::Itertools;
use quantize_graph::{
    Activation, Binary, Build, Graph, Node, Op, Padding, Result, Rewrite, Rule, Tensor, Unary, ValueId, Window, rewrite,
};

use super::balance::rounding_variance;
use super::{Form, Recovery};
use crate::calibration::is_activation;
use crate::cost::{ELEMENT_COST, node_cost};
use crate::range::Range;
use crate::samples::some_of;
use crate::selectors::Overrides;
use crate::sensitivity::Sensitivity;

const SAMPLES: usize = 8;

/// The share of the model's running time that may be spent.
const BUDGET: f64 = 0.04;

/// The share of the rounding noise that a convolution must remove.
const LEAST_BENEFIT: f32 = 0.01;

/// A form with the same function and more channels to equalize, if there is one.
pub(super) fn free_gates(form: &Form, recovery: &Recovery<'_>, overrides: &Overrides) -> Result<Option<Form>> {
    let graph = &*form.graph;
    let gates = graph
        .nodes()
        .filter(|node| !overrides.pins(graph, node) && !overrides.names_op(graph, node))
        .filter_map(|node| Gate::of(graph, node))
        .collect_vec();
    if gates.is_empty() {
        return Ok(None);
    }
    let Some(sensitivity) = form.sensitivity_on(recovery, &some_of(&recovery.partition.fitting, SAMPLES))? else {
        return Ok(None);
    };

    let rounded = graph.nodes().filter(|node| !node.op.only_picks()).map(Node::output);
    let unavoidable: f32 = rounded.map(|value| noise(&sensitivity, value)[1]).sum();
    let benefit = |gate: &Gate<'_>| {
        [gate.x, gate.product].map(|value| noise(&sensitivity, value)).iter().map(|[now, then]| now - then).sum::<f32>()
    };
    let cost = |gate: &Gate<'_>| graph.ty(gate.x).elements() as f64 * ELEMENT_COST;
    let worthwhile =
        gates.iter().map(|gate| (gate, benefit(gate))).filter(|(_, benefit)| *benefit > LEAST_BENEFIT * unavoidable);
    let worth = |(gate, benefit): &(&Gate<'_>, f32)| f64::from(*benefit) / cost(gate);
    let mut left = BUDGET * graph.nodes().map(|node| node_cost(graph, node)).sum::<f64>();
    let mut chosen = HashSet::new();
    for (gate, _) in worthwhile.sorted_by(|a, b| worth(b).total_cmp(&worth(a))) {
        if cost(gate) <= left {
            left -= cost(gate);
            chosen.insert(gate.node.id);
        }
    }
    if chosen.is_empty() {
        return Ok(None);
    }
    let mut freed = graph.clone();
    rewrite(&mut freed, "free gates", &[Rule::new(unscale_before_gate).only_if(|_, node| chosen.contains(&node.id))])?;
    let mut observed = form.observed.carried(graph, &freed);
    // Until channels get their gains, a new convolution only copies its operand.
    for node in freed.nodes().filter(|node| is_activation(&freed, node.output())) {
        if observed.of(node.output()).is_none() {
            observed.0[node.output().index()] = observed.of(node.input(0)).cloned();
        }
    }
    Ok(Some(Form::spelled_by(form.steps.clone(), freed, observed)))
}

/// What rounding `value` costs with one range for all channels, and with one for each.
fn noise(sensitivity: &Sensitivity, value: ValueId) -> [f32; 2] {
    let channels = &sensitivity.extent(value).channels;
    let whole = channels.iter().copied().fold(Range::ZERO, Range::hull);
    sensitivity.amplifications(value).zip(channels).fold([0.0; 2], |[shared, own], (amplification, range)| {
        [
            shared + amplification * rounding_variance(whole.width()),
            own + amplification * rounding_variance(range.width()),
        ]
    })
}

/// The `sigmoid(x)` of a swish, or the `relu6(x + 3)` of a hard one.
struct Gate<'g> {
    node: &'g Node,
    x: ValueId,
    product: ValueId,
    /// Of a hard gate.
    shift: Option<f32>,
}

impl<'g> Gate<'g> {
    fn of(graph: &Graph, node: &'g Node) -> Option<Self> {
        let shift = match node.op {
            Op::Unary(Unary::Logistic) => None,
            Op::Binary { kind: Binary::Add, activation: Activation::Relu6 } => {
                Some(graph.constant(node.input(1))?.splat()?)
            }
            _ => return None,
        };
        let (x, mul) = (node.input(0), graph.sole_user(node.output())?);
        let is_swish = matches!(mul.op, Op::Binary { kind: Binary::Mul, .. }) && mul.inputs.contains(&x);
        let follows_layer =
            !graph.is_output(x) && graph.producer(x).is_some_and(|maker| maker.op.weight_axis().is_some());
        let is_image = graph.shape(x).len() == 4 && graph.shape(x) == graph.shape(node.output());
        (is_swish && follows_layer && is_image).then_some(Self { node, x, product: mul.output(), shift })
    }
}

/// A hard gate becomes that convolution; a sigmoid comes after it.
fn unscale_before_gate(graph: &Graph, node: &Node) -> Rewrite {
    let Gate { x, shift, .. } = Gate::of(graph, node)?;
    let (channels, activation) = (graph.shape(x)[3], node.op.activation().unwrap_or_default());
    graph.replace(&[node], |patch| {
        let ones = patch.literal(Tensor::new([1, 1, 1, channels], vec![1.0f32; channels]));
        let shifts = patch.literal(Tensor::vector(vec![shift.unwrap_or(0.0); channels]));
        let op = Op::DepthwiseConv2d { window: Window::new([1, 1], Padding::Valid), activation };
        let unscaled = patch.add(op, &[x, ones, shifts])?;
        if shift.is_some() { Ok(unscaled) } else { patch.unary(Unary::Logistic, unscaled) }
    })
}
