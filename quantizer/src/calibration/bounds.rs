//! The range of a tensor that was never observed, from those of its operands.
//!
//! Only where the bound is tight. That of a sum of activations can be so wide that it leaves int8 no levels.

use itertools::Itertools;
use quantize_graph::{DType, Graph, Node, Op, ScaleRule, Tensor, TensorType, ValueId, shape};

use super::migration::Known;
use super::statistics::channel_count;
use super::{Detail, TensorStatistics};
use crate::ranges::Range;

/// At how many points between its operand's extremes a function is evaluated, since it need not be monotonic.
const STEPS: usize = 64;

pub(super) fn from_operands(graph: &Graph, value: ValueId, known: &Known) -> Option<TensorStatistics> {
    let node = graph.producer(value)?;
    let mut varying = node.inputs.iter().copied().filter(|&input| graph.constant(input).is_none()).unique();
    let is_elementwise = matches!(node.op, Op::Unary(_) | Op::Binary { .. } | Op::Clamp { .. });
    if let (true, Some(operand), None) = (is_elementwise, varying.next(), varying.next()) {
        return image_of(graph, node, known.get(&operand)?);
    }
    let range = match node.op.scale_rule(DType::I8) {
        ScaleRule::Shared => hull_of_operands(graph, node, known)?,
        ScaleRule::Fixed(scale, zero) => Range::spanned(DType::I8, (scale, zero)),
        ScaleRule::Free => return None,
    };
    let channels = channel_count(graph.shape(value));
    let blank = TensorStatistics::new(graph.shape(value), false, Detail::Extremes);
    Some(TensorStatistics { min: vec![range.min; channels], max: vec![range.max; channels], ..blank })
}

fn hull_of_operands(graph: &Graph, node: &Node, known: &Known) -> Option<Range> {
    let mut ranges = Vec::new();
    for &input in node.inputs.iter().filter(|&&input| graph.ty(input).dtype.is_float()) {
        ranges.push(match graph.constant(input) {
            Some(constant) => Range::of(&constant.to_f32()),
            None => known.get(&input)?.range(),
        });
    }
    ranges.into_iter().reduce(Range::hull)
}

/// Channel by channel, what an elementwise function of one tensor makes of the range of that `operand`.
fn image_of(graph: &Graph, node: &Node, operand: &TensorStatistics) -> Option<TensorStatistics> {
    let mut image = TensorStatistics::new(graph.shape(node.output()), false, Detail::Extremes);
    let extremes = || operand.min.iter().zip(&operand.max);
    let between = (0..=STEPS).map(|step| {
        let share = step as f32 / STEPS as f32;
        extremes().map(|(min, max)| min * (1.0 - share) + max * share).collect_vec()
    });
    // Poles and turning points lie at zero.
    let nearest_zero = extremes().map(|(&min, &max)| Range::new(min, max).clamp(0.0)).collect_vec();
    for point in between.chain([nearest_zero]) {
        let results = evaluate_at(graph, node, &Tensor::vector(point)).filter(Tensor::is_finite)?;
        if results.elements() > 0 {
            image.add(&results.to_f32());
        }
    }
    Some(image)
}

fn evaluate_at(graph: &Graph, node: &Node, point: &Tensor) -> Option<Tensor> {
    let operands = node.inputs.iter().map(|&input| graph.constant(input).unwrap_or(point)).collect_vec();
    let sizes =
        operands.iter().try_fold(Vec::new(), |sizes, operand| shape::broadcast(&sizes, operand.shape()).ok())?;
    quantize_engine::evaluate(&node.op, &operands, &[&TensorType::f32(sizes)]).ok()?.pop()
}
