//! How far each tensor's consumers can tell its values apart. A sigmoid cannot tell −8 from −100.

use quantize_graph::{Activation, Binary, DType, Graph, Node, Op, Unary, ValueId};

use super::Range;
use crate::calibration::Observed;
use quantize_targets::masks::MASKED_BELOW;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Saturation {
    /// Only clamps and masks, which lose nothing at all.
    Exact,
    /// Also curves, from where they are within a fraction of a step of their limit, and terms of a sum, from where
    /// the other term cannot bring it back.
    Smooth,
}

/// By value index, the least and greatest value that the rest of `graph` can tell apart. Clipping to them is no error.
pub fn telling_ranges(graph: &Graph) -> Vec<(f32, f32)> {
    let ranges = needed_ranges(graph, &Observed::default(), DType::I8, Saturation::Smooth);
    ranges.into_iter().map(|range| (range.min, range.max)).collect()
}

/// By value index, found from the outputs backwards.
pub(crate) fn needed_ranges(graph: &Graph, observed: &Observed, dtype: DType, saturation: Saturation) -> Vec<Range> {
    let mut needed: Vec<_> = graph.value_ids().map(|value| graph.is_output(value).then_some(Range::ALL)).collect();
    // e^−tail is a quarter of a step of a probability.
    let tail = if dtype == DType::I16 { 11.8 } else { 6.9 };
    for node in graph.nodes().rev() {
        let outputs = node.outputs.iter().filter_map(|output| needed[output.index()]).reduce(Range::hull);
        let (min, max) = node.op.activation().unwrap_or_default().bounds();
        let results = outputs.unwrap_or(Range::ALL).clamped(Range::new(min, max));
        for &input in &node.inputs {
            let range = match node.op {
                Op::Softmax { .. } if saturation == Saturation::Smooth || is_masked(observed, input) => {
                    softmax(graph, observed, node, tail)
                }
                _ if saturation == Saturation::Exact => {
                    through(graph, node, input, results).or_else(|| beside_mask(observed, node, input, results))
                }
                _ => through(graph, node, input, results)
                    .or_else(|| curve(graph, node, input, tail))
                    .or_else(|| beside(observed, node, input, results)),
            };
            let range = range.unwrap_or(Range::ALL);
            needed[input.index()] = Some(needed[input.index()].map_or(range, |other| other.hull(range)));
        }
    }
    needed.into_iter().map(|range| range.unwrap_or(Range::ALL)).collect()
}

/// Whether some of a softmax's `scores` lie far lower than scores do by themselves. Swin's masks are −100.
fn is_masked(observed: &Observed, scores: ValueId) -> bool {
    const FAR_BELOW: f32 = 64.0;
    observed.of(scores).is_some_and(|seen| {
        let least = seen.range().min;
        least < MASKED_BELOW || seen.lowest_peak.is_some_and(|peak| least < peak - FAR_BELOW)
    })
}

/// For the term of a sum whose other term is a mask, which can only lower it.
fn beside_mask(observed: &Observed, node: &Node, input: ValueId, results: Range) -> Option<Range> {
    let other = node.inputs.iter().find(|&&other| other != input && node.op == Op::binary(Binary::Add))?;
    let added = observed.of(*other)?.range();
    (added.max == 0.0 && added.min < MASKED_BELOW).then_some(Range::new(results.min, f32::INFINITY))
}

/// The inputs that give the `results` that are needed, for ops where that is exact.
fn through(graph: &Graph, node: &Node, input: ValueId, results: Range) -> Option<Range> {
    let other = || {
        let other = node.inputs.iter().find(|&&other| other != input)?;
        Some(Range::with_infinities(graph.constant(*other)?.values()?))
    };
    let finite_other = || other().filter(|other| other.magnitude().is_finite());
    match node.op {
        Op::Clamp { min, max } => Some(results.clamped(Range::new(min, max))),
        Op::Unary(Unary::HardSwish) => Some(Range::new(-3.0, f32::INFINITY)),
        Op::Binary { kind: Binary::Mul, .. } if hard_gate_opens(graph, node, input).is_some() => {
            Some(Range::new(hard_gate_opens(graph, node, input)?, f32::INFINITY))
        }
        Op::DepthwiseConv2d { .. } => before_scaling(graph, node, input, results),
        Op::TopK { .. } => None,
        Op::Quantize | Op::Dequantize => Some(results),
        Op::Binary { kind: Binary::Maximum, .. } if other().is_some() => {
            Some(results.clamped(Range::new(other()?.min, f32::INFINITY)))
        }
        Op::Binary { kind: Binary::Minimum, .. } if other().is_some() => {
            Some(results.clamped(Range::new(f32::NEG_INFINITY, other()?.max)))
        }
        Op::Binary { kind: Binary::Add, .. } => {
            finite_other().map(|added| Range::new(results.min - added.max, results.max - added.min))
        }
        Op::Binary { kind: Binary::Mul, .. } => {
            let factors = finite_other().filter(|factors| factors.min > 0.0)?;
            Some(results.scaled(1.0 / factors.min).hull(results.scaled(1.0 / factors.max)))
        }
        _ => node.op.only_picks().then_some(results),
    }
}

/// If `mul` is a hard swish of `input`, the value below which it gives zero.
fn hard_gate_opens(graph: &Graph, mul: &Node, input: ValueId) -> Option<f32> {
    let mut gates = mul.inputs.iter().filter_map(|&factor| graph.producer(factor));
    let gate = gates.find(|gate| gate.op.activation() == Some(Activation::Relu6) && gate.input(0) == input)?;
    match gate.op {
        Op::Binary { kind: Binary::Add, .. } => Some(-graph.constant(gate.input(1))?.splat()?),
        _ => Some(before_scaling(graph, gate, input, Range::ZERO)?.min),
    }
}

/// The values of `input` that give `results` in some channel, if `layer` only scales and shifts each of its channels.
fn before_scaling(graph: &Graph, layer: &Node, input: ValueId, results: Range) -> Option<Range> {
    (matches!(layer.op, Op::DepthwiseConv2d { window, .. } if window.stride == [1, 1]) && layer.input(0) == input)
        .then_some(())?;
    let [factors, shifts] = [1, 2].map(|operand| graph.constant(layer.input(operand))?.values::<f32>());
    let (factors, shifts) = (factors?, shifts?);
    (factors.len() == shifts.len() && factors.iter().all(|&factor| factor > 0.0)).then_some(())?;
    let unscaled =
        |(factor, shift): (&f32, &f32)| Range::new(results.min - shift, results.max - shift).scaled(factor.recip());
    factors.iter().zip(shifts).map(unscaled).reduce(Range::hull)
}

/// For one term of a sum, with a margin for other terms than those that calibration saw.
fn beside(observed: &Observed, node: &Node, input: ValueId, results: Range) -> Option<Range> {
    const MARGIN: f32 = 1.5;
    let other =
        node.inputs.iter().find(|&&other| other != input && matches!(node.op, Op::Binary { kind: Binary::Add, .. }))?;
    let added = observed.of(*other)?.range().with_zero().scaled(MARGIN);
    Some(Range::new(results.min - added.max, results.max - added.min))
}

fn curve(graph: &Graph, node: &Node, input: ValueId, tail: f32) -> Option<Range> {
    let gate_opens = |&gate: &ValueId| {
        let sigmoid = graph.producer(gate).filter(|gate| gate.op == Op::Unary(Unary::Logistic))?;
        let scaling = || before_scaling(graph, graph.producer(sigmoid.input(0))?, input, Range::new(-tail, -tail));
        if sigmoid.input(0) == input { Some(-tail) } else { Some(scaling()?.min) }
    };
    let above = |min| Some(Range::new(min, f32::INFINITY));
    match node.op {
        Op::Unary(Unary::Logistic) => Some(Range::new(-tail, tail)),
        Op::Unary(Unary::Tanh) => Some(Range::new(-tail / 2.0, tail / 2.0)),
        Op::Unary(Unary::Elu) => above(-tail),
        Op::Unary(Unary::Gelu | Unary::GeluTanh) => above(-1.5 * tail.sqrt()),
        // Swish: where the gate has rounded to zero, so has the product.
        Op::Binary { kind: Binary::Mul, activation: Activation::None } => {
            above(node.inputs.iter().find_map(gate_opens)?)
        }
        _ => None,
    }
}

/// Scores this far below every row's best add up to nothing, however many of them there are.
fn softmax(graph: &Graph, observed: &Observed, node: &Node, tail: f32) -> Option<Range> {
    let Op::Softmax { beta } = node.op else { return None };
    let peak = observed.of(node.input(0))?.lowest_peak.filter(|&peak| beta > 0.0 && peak < f32::MAX)?;
    let width = *graph.shape(node.input(0)).last()? as f32;
    Some(Range::new(peak - (tail + width.ln()) / beta, f32::INFINITY))
}
