//! Interval arithmetic: the range of a tensor that was never observed, from those of its operands.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{Binary, DType, Graph, Node, Op, Reduction, ScaleRule, Tensor, TensorType, ValueId, shape};

use super::TensorStatistics;
use super::statistics::channel_count;
use crate::range::Range;
use quantize_targets::masks::pads_maximum;

/// At how many points between its operand's extremes a function is evaluated, since it need not be monotonic.
const STEPS: usize = 64;

/// How near a bound is to what calibration would have seen, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    ByChannel,
    /// Near for the whole tensor, but a channel's may be that of another.
    Overall,
    /// Its operands may cancel, so it may be too wide to leave int8 any levels.
    Loose,
}

pub(super) struct Bound {
    pub statistics: TensorStatistics,
    pub fit: Fit,
}

type Known = HashMap<ValueId, Bound>;

impl Bound {
    pub fn observed(statistics: TensorStatistics) -> Self {
        Self { statistics, fit: Fit::ByChannel }
    }

    pub fn from_operands(graph: &Graph, value: ValueId, known: &Known) -> Option<Self> {
        let node = graph.producer(value)?;
        let varying =
            node.inputs.iter().copied().filter(|&input| graph.constant(input).is_none()).unique().collect_vec();
        match (&node.op, node.op.scale_rule(DType::I8), &varying[..]) {
            (Op::Unary(_) | Op::Binary { .. } | Op::Clamp { .. }, _, [operand]) => {
                image_of(graph, node, known.get(operand)?)
            }
            (Op::Binary { kind: kind @ (Binary::Add | Binary::Sub), .. }, ..) => {
                let [a, b] = [0, 1].map(|operand| range_of(graph, node.input(operand), known));
                let (a, b) = (a?, if *kind == Binary::Add { b? } else { Range::new(-b?.max, -b?.min) });
                Self::uniform(graph, value, Range::new(a.min + b.min, a.max + b.max), Fit::Loose)
            }
            // By a mask of zeros and ones.
            (Op::Binary { kind: Binary::Mul, .. }, ..) => {
                let gate = range_of(graph, node.input(1), known)?;
                let gated = range_of(graph, node.input(0), known).filter(|_| gate.min >= 0.0 && gate.max == 1.0)?;
                Self::uniform(graph, value, gated.with_zero(), Fit::Overall)
            }
            (_, ScaleRule::Shared, _) | (Op::Reduce { kind: Reduction::Mean, .. }, ..) => {
                if varying.iter().all(|operand| known.contains_key(operand)) && !pads_maximum(graph, node) {
                    return between_extremes(graph, node, value, known);
                }
                let reals = node.inputs.iter().filter(|&&input| graph.ty(input).dtype.is_float());
                let ranges: Vec<_> = reals.map(|&input| range_of(graph, input, known)).collect::<Option<_>>()?;
                Self::uniform(graph, value, ranges.into_iter().reduce(Range::hull)?, Fit::Overall)
            }
            (_, ScaleRule::Fixed(scale, zero), _) => {
                Self::uniform(graph, value, Range::spanned(DType::I8, (scale, zero)), Fit::Overall)
            }
            (_, ScaleRule::Free, _) => None,
        }
    }

    fn uniform(graph: &Graph, value: ValueId, range: Range, fit: Fit) -> Option<Self> {
        let channels = channel_count(graph.shape(value));
        let statistics =
            TensorStatistics { min: vec![range.min; channels], max: vec![range.max; channels], ..blank(graph, value) };
        (range.min.is_finite() && range.max.is_finite()).then_some(Self { statistics, fit })
    }
}

fn blank(graph: &Graph, value: ValueId) -> TensorStatistics {
    TensorStatistics::new(graph.shape(value), false)
}

fn range_of(graph: &Graph, value: ValueId, known: &Known) -> Option<Range> {
    match graph.constant(value) {
        Some(constant) => constant.is_finite().then(|| Range::of(&constant.to_f32())),
        None => Some(known.get(&value)?.statistics.range()),
    }
}

/// For an op whose results never fall when an operand rises: what it makes of the least operands, and of the greatest.
fn between_extremes(graph: &Graph, node: &Node, value: ValueId, known: &Known) -> Option<Bound> {
    let position = node.outputs.iter().position(|&output| output == value)?;
    let mut statistics = blank(graph, value);
    for is_least in [true, false] {
        let operand = |&input: &ValueId| {
            let Some(Bound { statistics, .. }) = known.get(&input) else { return graph.constant(input).cloned() };
            let ends = if is_least { &statistics.min } else { &statistics.max };
            Some(Tensor::new(
                graph.shape(input),
                ends.iter().copied().cycle().take(graph.ty(input).elements()).collect(),
            ))
        };
        let operands: Vec<_> = node.inputs.iter().map(operand).collect::<Option<_>>()?;
        let results = quantize_engine::evaluate(&node.op, &operands.iter().collect_vec(), &graph.types(&node.outputs));
        note(&mut statistics, results.ok()?.get(position)?)?;
    }
    let [from, to] = [node.input(0), value].map(|value| channel_count(graph.shape(value)));
    let keeps_channels = match &node.op {
        Op::Transpose { permutation } => permutation.last().is_none_or(|&last| last + 1 == permutation.len()),
        Op::Slice { .. } | Op::Split { .. } | Op::Concat { .. } | Op::Pad { .. } | Op::Gather { .. } => true,
        _ => to.is_multiple_of(from),
    };
    let worst = node.inputs.iter().filter_map(|input| Some(known.get(input)?.fit)).max()?;
    Some(Bound { statistics, fit: if keeps_channels { worst } else { worst.max(Fit::Overall) } })
}

/// Channel by channel, what an elementwise function of one tensor makes of the range of that `operand`.
fn image_of(graph: &Graph, node: &Node, operand: &Bound) -> Option<Bound> {
    let mut statistics = blank(graph, node.output());
    let extremes = || operand.statistics.min.iter().zip(&operand.statistics.max);
    let between = (0..=STEPS).map(|step| {
        let share = step as f32 / STEPS as f32;
        extremes().map(|(min, max)| min * (1.0 - share) + max * share).collect_vec()
    });
    // Poles and turning points lie at zero.
    let nearest_zero = extremes().map(|(&min, &max)| Range::new(min, max).clamp(0.0)).collect_vec();
    for point in between.chain([nearest_zero]) {
        note(&mut statistics, &evaluate_at(graph, node, &Tensor::vector(point))?)?;
    }
    let fit = if has_uneven_factors(graph, node, operand.fit) { Fit::Loose } else { operand.fit };
    Some(Bound { statistics, fit })
}

/// Whether elements that share one bound get different factors, so that the widest may meet the largest.
fn has_uneven_factors(graph: &Graph, node: &Node, fit: Fit) -> bool {
    let mut constants = node.inputs.iter().filter_map(|&input| graph.constant(input));
    matches!(node.op, Op::Binary { kind: Binary::Mul | Binary::Div, .. })
        && constants.any(|factors| {
            let follows_channels = fit == Fit::ByChannel && factors.elements() == channel_count(factors.shape());
            factors.splat().is_none() && !follows_channels
        })
}

fn evaluate_at(graph: &Graph, node: &Node, point: &Tensor) -> Option<Tensor> {
    let operands = node.inputs.iter().map(|&input| graph.constant(input).unwrap_or(point)).collect_vec();
    let sizes =
        operands.iter().try_fold(Vec::new(), |sizes, operand| shape::broadcast(&sizes, operand.shape()).ok())?;
    quantize_engine::evaluate(&node.op, &operands, &[&TensorType::f32(sizes)]).ok()?.pop()
}

/// `None` if there is no finite bound.
fn note(statistics: &mut TensorStatistics, results: &Tensor) -> Option<()> {
    (results.elements() == 0 || statistics.add(&results.to_f32())).then_some(())
}
