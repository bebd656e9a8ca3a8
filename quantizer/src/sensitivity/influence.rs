//! What is kept of the sensitivities, in the units of the equalized graph, to foresee the noise of any plan for it.

use itertools::{Itertools, izip};
use quantize_graph::{Graph, Node, Op, Tensor, TensorType, ValueId};

use super::Sensitivity;
use crate::range::Range;

/// By value index, and then by channel.
pub(crate) struct Influence(Vec<Vec<Weight>>);

struct Weight {
    /// The error at the outputs, as a share of their signal, from noise of variance one.
    amplification: f32,
    mean: f32,
    variance: f32,
    extent: Range,
}

impl Influence {
    /// `gain` is that of a tensor's channel.
    pub fn new(sensitivity: &Sensitivity, graph: &Graph, gain: impl Fn(ValueId, usize) -> f32) -> Self {
        let weights = |value: ValueId| {
            let means = sensitivity.channels[value.index()].iter().map(|it| it.moments[0] / sensitivity.counts[0]);
            let extents = &sensitivity.extent(value).channels;
            let channels = izip!(sensitivity.amplifications(value), means, sensitivity.variances(value), extents);
            let weight = |(channel, (amplification, mean, variance, extent)): (usize, (f32, f32, f32, &Range))| {
                let gain = gain(value, channel);
                Weight {
                    amplification: amplification / (gain * gain),
                    mean: mean * gain,
                    variance: variance * gain * gain,
                    extent: extent.scaled(gain),
                }
            };
            channels.enumerate().map(weight).collect()
        };
        Self(graph.value_ids().map(weights).collect())
    }

    fn of(&self, value: ValueId) -> &[Weight] {
        self.0.get(value.index()).map_or(&[], Vec::as_slice)
    }

    /// Of holding `value` in `ty`. This and the next two are shares of the outputs' signal.
    pub fn rounding_noise(&self, value: ValueId, ty: &TensorType) -> f64 {
        ty.scale_and_zero().map_or(0.0, |(step, _)| self.noise_of_steps(value, step))
    }

    /// Of rounding the weights of `layer`, as they are in `rounded`. The bias takes up what they make of the input's mean.
    pub fn weight_noise(&self, layer: &Node, rounded: &Tensor) -> f64 {
        let (inputs, outputs) = (self.of(layer.input(0)), self.of(layer.output()));
        let Some(quantization) = rounded.ty().quantization.as_ref().filter(|_| !outputs.is_empty()) else { return 0.0 };
        let mean_square =
            |steps: &[f32]| steps.iter().map(|&step| f64::from(step).powi(2)).sum::<f64>() / steps.len() as f64;
        let steps = quantization.scales.chunks((quantization.scales.len() / outputs.len()).max(1)).map(mean_square);
        let weighed = outputs.iter().zip(steps.collect_vec().into_iter().cycle());
        let of_outputs: f64 = weighed.map(|(output, square)| f64::from(output.amplification) * square / 12.0).sum();
        let variance = inputs.iter().map(|input| f64::from(input.variance)).sum::<f64>() / inputs.len().max(1) as f64;
        of_outputs * variance * (rounded.elements() / outputs.len()) as f64
    }

    /// Of rounding the input of `layer` as it runs: each row between its own extremes, or each image.
    pub fn dynamic_noise(&self, layer: &Node) -> f64 {
        /// A channel's extreme in one row, in standard deviations, and an image's as a share of that of all samples.
        const IN_A_ROW: f32 = 2.5;
        const IN_AN_IMAGE: f32 = 0.7;
        let span = |it: &Weight| match layer.op {
            Op::FullyConnected { .. } => {
                let reach = IN_A_ROW * it.variance.sqrt();
                Range::new(it.mean - reach, it.mean + reach).clamped(it.extent)
            }
            Op::Conv2d { .. } | Op::TransposeConv { .. } => it.extent.scaled(IN_AN_IMAGE),
            _ => Range::ZERO,
        };
        let whole = self.of(layer.input(0)).iter().map(span).fold(Range::ZERO, Range::hull);
        self.noise_of_steps(layer.input(0), whole.width() / 255.0)
    }

    fn noise_of_steps(&self, value: ValueId, step: f32) -> f64 {
        let amplification: f64 = self.of(value).iter().map(|it| f64::from(it.amplification)).sum();
        amplification * f64::from(step).powi(2) / 12.0
    }
}
