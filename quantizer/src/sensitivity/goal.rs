//! Where gradients start.

use itertools::Itertools;
use quantize_graph::{Graph, ValueId};

/// A tensor whose error counts.
#[derive(Clone, Copy)]
pub(crate) struct Goal {
    pub value: ValueId,
    /// The sum of squares that its squared error is a share of. Each sample's own, if absent.
    pub signal: Option<f32>,
    /// Whether only its softmax matters.
    pub is_logits: bool,
}

impl Goal {
    /// The gradient of a sum of `values` with random signs.
    pub(super) fn seed(&self, graph: &Graph, values: &[f32], random: &mut fastrand::Rng) -> Vec<f32> {
        let own = || values.iter().filter(|value| value.is_finite()).map(|value| value * value).sum();
        let size = Some(self.signal.unwrap_or_else(own))
            .filter(|&signal| signal > 1e-20)
            .map_or(0.0, |signal| signal.sqrt().recip());
        let mut seed = values.iter().map(|_| if random.bool() { size } else { -size }).collect_vec();
        if self.is_logits {
            let width = graph.shape(self.value).last().map_or(1, |&width| width.max(1));
            seed.chunks_mut(width).zip(values.chunks(width)).for_each(|(seed, logits)| through_softmax(seed, logits));
        }
        seed
    }
}

/// A softened one, which also moves on the samples that the model is sure of.
fn through_softmax(seed: &mut [f32], logits: &[f32]) {
    const TEMPERATURE: f32 = 2.0;
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let mut shares = logits.iter().map(|logit| ((logit - peak) / TEMPERATURE).max(-12.0).exp()).collect_vec();
    let total: f32 = shares.iter().sum();
    shares.iter_mut().for_each(|share| *share /= total);
    let along: f32 = seed.iter().zip(&shares).map(|(seed, share)| seed * share).sum();
    seed.iter_mut().zip(shares).for_each(|(seed, share)| *seed = share * (*seed - along));
}
