//! The errors of activations: rounding and clipping.

use itertools::izip;
use quantize_graph::ValueId;

use super::{Ends, Problem, Pull};
use crate::sensitivity::ClippingCost;

/// Of 256 levels over a range of this width.
pub(in crate::recovery) fn rounding_variance(width: f32) -> f32 {
    (width / 255.0).powi(2) / 12.0
}

/// A tensor that is rounded where it is made, and whose errors reach an output.
pub(super) struct RoundedTensor {
    pub value: ValueId,
    /// These two are by channel.
    amplifications: Vec<f32>,
    clipping: Vec<[ClippingCost; 2]>,
}

impl RoundedTensor {
    pub fn new(problem: &Problem<'_>, value: ValueId) -> Option<Self> {
        let Problem { graph, sensitivity, is_int8, caution, .. } = *problem;
        let is_rounded = match graph.producer(value).filter(|maker| is_int8(maker)) {
            Some(maker) => !maker.op.only_picks(),
            None => graph.users(value).any(is_int8),
        };
        let amplifications: Vec<_> = sensitivity.amplifications(value).collect();
        (is_rounded && amplifications.iter().any(|&amplification| amplification > 0.0)).then(|| Self {
            value,
            amplifications,
            clipping: sensitivity.clipping(value, caution.clipping),
        })
    }

    pub fn pull(
        &self,
        classes: &[usize],
        (gains, on_gains): (&[f32], &mut [Pull]),
        (ends, on_ends): (Ends, &mut [Pull; 2]),
    ) {
        let (width, mut noise) = (ends[0] + ends[1], 0.0);
        for (&class, amplification, clipping) in izip!(classes, &self.amplifications, &self.clipping) {
            let rounding = amplification * rounding_variance(width / gains[class]);
            noise += rounding;
            on_gains[class].up += 2.0 * rounding;
            for side in 0..2 {
                let relief = clipping[side].relief(ends[side] / gains[class]);
                on_gains[class].down += relief;
                on_ends[side].up += relief;
            }
        }
        (0..2).for_each(|side| on_ends[side].down += 2.0 * noise * ends[side] / width);
    }
}
