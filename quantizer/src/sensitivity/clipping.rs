//! What clipping one end of a channel is expected to cost, on samples seen and unseen.

use super::channel::{STEPS, Tail};

/// Clipping is no small change: what it cuts off also counts for this much where its own gradient is zero.
const BEYOND_GRADIENTS: f32 = 0.3;

/// What the peaks of unseen samples count for.
const UNSEEN: f32 = 0.7;

pub(crate) struct ClippingCost {
    /// The extreme that calibration saw.
    reach: f32,
    /// The roots of the costs that were measured, which are nearly linear in the limit.
    roots: [f32; STEPS + 1],
    /// The peaks of other samples are taken to fall off exponentially, with this scale.
    scale: f32,
    /// How many scales below `reach` that holds.
    depth: f32,
    /// What those peaks cost if the limit is `reach`.
    overshoot: f32,
}

impl ClippingCost {
    /// `reach` is the extreme of `seen` samples, of which `measured` went into `tail`. `typical` is the channel's
    /// mean squared gradient, and `weight` multiplies the cost.
    pub(super) fn new(tail: &Tail, reach: f32, typical: f32, [measured, seen]: [f32; 2], weight: f32) -> Self {
        let mut roots = [0.0; STEPS + 1];
        for step in (0..STEPS).rev() {
            let cost = weight * (tail.effects[step] + BEYOND_GRADIENTS * typical * tail.excesses[step]) / measured;
            roots[step] = cost.sqrt().max(roots[step + 1]);
        }
        // The largest of n such peaks lies about ln n scales above their mean.
        let depth = (tail.reached * seen / measured).ln().max(1.0);
        let scale = ((reach - tail.peaks / (tail.reached + 1.0)) / depth).max(0.01 * reach);
        let amplification = (tail.peak_amplification / tail.reached.max(1.0)).max(typical);
        Self { reach, roots, scale, depth, overshoot: weight * UNSEEN * amplification * 2.0 * scale * scale / seen }
    }

    /// How much the cost falls as the logarithm of `limit` grows.
    pub fn relief(&self, limit: f32) -> f32 {
        if self.reach <= 0.0 {
            return 0.0;
        }
        let scales = ((self.reach - limit) / self.scale).clamp(-30.0, self.depth);
        let (unseen, place) = (self.overshoot * scales.exp() * limit / self.scale, limit / self.reach * STEPS as f32);
        match self.roots.get(place as usize..).and_then(<[f32]>::first_chunk) {
            Some(&[from, to]) => unseen + 2.0 * (from + (to - from) * place.fract()) * (from - to) * place,
            None => unseen,
        }
    }
}
