//! The errors of weights. A channel's gain shrinks the weights that read it, which pays if they set an output's
//! scale, and lets their rounding errors meet larger values.

use itertools::{Itertools, izip};
use quantize_graph::{Node, ValueId};

use super::{Problem, Pull};
use crate::lanes::sum;
use crate::layout::WeightLayout;
use crate::plan::largest_magnitude;

/// The variance of rounding a weight, if the largest is one.
const ROUNDING: f32 = 1.0 / (127.0 * 127.0 * 12.0);

/// A channel that was dead in calibration may yet wake up: it counts for this share of the mean variance.
const DORMANT: f32 = 0.01;

pub(super) struct RoundedLayer {
    pub input: ValueId,
    layout: WeightLayout,
    /// For each output and input, the largest weight of any tap.
    largest: Vec<f32>,
    /// What a variance of one in the weights of each output costs, for inputs of variance one.
    costs: Vec<f32>,
    /// Of each input channel.
    variances: Vec<f32>,
}

impl RoundedLayer {
    pub fn new(problem: &Problem<'_>, layer: &Node) -> Option<Self> {
        let Problem { graph, sensitivity, is_int8, caution, classes } = *problem;
        let weights =
            graph.constant(*layer.inputs.get(1)?).filter(|_| layer.op.weight_axis().is_some() && is_int8(layer))?;
        let (layout, input) = (WeightLayout::of(graph, layer), layer.input(0));
        let cost = |amplification| amplification * caution.weights * ROUNDING * layout.taps as f32;
        let costs = sensitivity.amplifications(layer.output()).map(cost).collect_vec();
        let mut variances = sensitivity.variances(input).collect_vec();
        // An output's own scale takes up the gain of its only input.
        if layout.inputs == 1 || costs.is_empty() || variances.is_empty() || classes.are_locked(input) {
            return None;
        }
        let dormant = DORMANT * sum(&variances) / variances.len() as f32;
        variances.iter_mut().filter(|variance| **variance == 0.0).for_each(|variance| *variance = dormant);

        let (weights, mut largest) = (weights.to_f32(), vec![0.0f32; layout.outputs * layout.inputs]);
        for (output, largest) in largest.chunks_mut(layout.inputs).enumerate() {
            for tap in 0..layout.taps {
                let row = &weights[layout.index(output, tap, 0)..];
                largest.iter_mut().zip(row).for_each(|(largest, weight)| *largest = largest.max(weight.abs()));
            }
        }
        Some(Self { input, layout, largest, costs, variances })
    }

    /// For each input channel.
    pub fn pulls(&self, classes: &[usize], gains: &[f32]) -> Vec<Pull> {
        let (layout, undo) = (&self.layout, classes.iter().map(|&class| gains[class].recip()).collect_vec());
        let energies = izip!(&self.variances, &undo).map(|(variance, undo)| variance / (undo * undo)).collect_vec();
        let totals = energies.chunks(layout.inputs).map(sum).collect_vec();
        let (mut ups, mut noises) = (vec![0.0; undo.len()], vec![0.0; layout.groups]);
        let mut shares = vec![0.0f32; layout.inputs];
        for (output, (largest, cost)) in self.largest.chunks(layout.inputs).zip(&self.costs).enumerate() {
            let first = layout.first_input(output);
            izip!(&mut shares, largest, &undo[first..]).for_each(|(share, weight, undo)| *share = weight * undo);
            let (peak, group) = (largest_magnitude(&shares).max(1e-30), first / layout.inputs);
            noises[group] += cost * peak * peak;
            // Weights close to the largest share its gradient, so that they do not take turns as the largest.
            let inverse = peak.recip();
            shares.iter_mut().for_each(|share| *share = (*share * inverse).max(0.05).powi(8));
            let gradient = 2.0 * cost * peak * peak * totals[group] / sum(&shares);
            ups[first..].iter_mut().zip(&shares).for_each(|(up, share)| *up += gradient * share);
        }
        let down = |channel: usize| 2.0 * noises[channel / layout.inputs] * energies[channel];
        ups.into_iter().enumerate().map(|(channel, up)| Pull { up, down: down(channel) }).collect()
    }
}
