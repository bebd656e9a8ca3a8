//! The tensors whose errors count, each weighed by its own signal as the measure of error does.

use itertools::Itertools;
use quantize_graph::{Graph, Node, Op, Tensor, ValueId};

use super::Goal;
use crate::calibration::is_activation;
use crate::measure::{is_probability, joined_parts, signal_with_offset};

/// A part of an output.
pub(crate) struct OutputPart {
    pub output: usize,
    pub value: ValueId,
    /// The logits, if the part is a softmax.
    pub logits: Option<ValueId>,
}

pub(crate) fn output_parts(graph: &Graph) -> Vec<OutputPart> {
    // The size of an error in a class's number means nothing, so its scores stand in for it.
    let scores = |part| match graph.producer(part) {
        Some(Node { op: Op::ArgMax { .. } | Op::ArgMin { .. } | Op::Detect(_) | Op::Custom(_), inputs, .. }) => {
            inputs.clone()
        }
        _ => vec![part],
    };
    let mut parts = Vec::new();
    for (output, port) in graph.visible_outputs().iter().enumerate() {
        for value in joined_parts(graph, port.value).into_iter().flat_map(scores) {
            let softmax = graph.producer(value).filter(|maker| maker.op == Op::Softmax { beta: 1.0 });
            let logits = softmax.map(|softmax| softmax.input(0)).filter(|&logits| is_activation(graph, logits));
            parts.extend(is_activation(graph, value).then_some(OutputPart { output, value, logits }));
        }
    }
    parts
}

/// `runs` has, for each sample, the same elements of each part.
pub(crate) fn goals(graph: &Graph, parts: &[OutputPart], runs: &[Vec<Vec<f32>>]) -> Vec<Goal> {
    let siblings = parts.iter().map(|part| part.output).counts();
    let goal = |(place, part): (usize, &OutputPart)| {
        let (about_zero, about_mean) = mean_squares(&runs.iter().map(|run| &run[place][..]).collect_vec());
        let per_element =
            if is_probability(graph, part.value) { about_zero } else { signal_with_offset(about_zero, about_mean) };
        let signal = per_element * (graph.ty(part.value).elements() * siblings[&part.output]) as f64;
        Goal { value: part.logits.unwrap_or(part.value), signal: Some(signal as f32), is_logits: part.logits.is_some() }
    };
    parts.iter().enumerate().map(goal).collect()
}

/// About zero, and about each element's mean over the samples.
fn mean_squares(samples: &[&[f32]]) -> (f64, f64) {
    let (mut about_zero, mut about_mean, mut count) = (0.0, 0.0, 0.0);
    for element in 0..samples.first().map_or(0, |sample| sample.len()) {
        let values = samples.iter().map(|sample| f64::from(sample[element])).filter(|value| value.is_finite());
        let mean = values.clone().sum::<f64>() / values.clone().count() as f64;
        for value in values {
            about_zero += value.powi(2);
            about_mean += (value - mean).powi(2);
            count += 1.0;
        }
    }
    (about_zero / count, about_mean / count)
}

/// Evenly spaced elements of a large tensor, which bounds the memory that a comparison takes.
pub(crate) fn thinned(tensor: &Tensor) -> Vec<f32> {
    const MOST_ELEMENTS: usize = 1 << 18;
    // A prime stride falls in step with no axis.
    let stride = [1, 7, 31, 211, 2003].into_iter().find(|stride| tensor.elements() / stride <= MOST_ELEMENTS);
    tensor.to_f32().iter().copied().step_by(stride.unwrap_or(10_007)).collect()
}
