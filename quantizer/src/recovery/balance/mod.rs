//! Chooses every channel's gain and every tensor's range together, for the least error at the outputs.
//!
//! More gain means less rounding of a channel, but more clipping, and coarser weights in the layers that read it.
//! A wider range means less clipping, but more rounding. Each gain and each end of a range is moved, round after
//! round, to where what pulls it up equals what pulls it down.

mod layers;
mod limits;
mod tensors;

use itertools::{Itertools, izip};
use layers::RoundedLayer;
use limits::{Limits, scale_groups};
use quantize_graph::{Graph, Node, ValueId};
use rayon::prelude::*;
use tensors::RoundedTensor;
pub(super) use tensors::rounding_variance;

use super::equalize::Classes;
use crate::range::Range;
use crate::sensitivity::Sensitivity;

const ROUNDS: usize = 40;

/// The logarithm of the most that a gain or an end moves in the first round, and in the last.
const FIRST_STEP: f32 = 0.4;
const LAST_STEP: f32 = 0.005;

/// The share of the logarithm of an imbalance that one round takes. Clipping grows so steeply that more would overshoot.
const DAMPING: f32 = 0.15;

/// How far a range reaches above zero, and below.
type Ends = [f32; 2];

/// The error that a variable's growth would remove, and the error that it would add.
#[derive(Clone, Copy, Default)]
struct Pull {
    up: f32,
    down: f32,
}

impl Pull {
    fn factor(self, most: f32) -> f32 {
        let step = DAMPING * (self.up / self.down).ln();
        if step.is_nan() { 1.0 } else { step.clamp(-most, most).exp() }
    }
}

/// What each source of error counts for, beside the rounding of activations.
#[derive(Clone, Copy)]
pub(super) struct Caution {
    pub clipping: f32,
    pub weights: f32,
}

pub(super) struct Problem<'a> {
    pub graph: &'a Graph,
    pub classes: &'a Classes,
    pub sensitivity: &'a Sensitivity,
    pub is_int8: &'a (dyn Fn(&Node) -> bool + Sync),
    pub caution: Caution,
}

pub(super) struct Balance {
    /// By class.
    pub gains: Vec<f32>,
    /// Of the scaled tensors.
    pub ranges: Vec<(ValueId, Range)>,
}

impl Problem<'_> {
    /// Unless it `may_clip`, no channel is scaled past the end of its tensor's range.
    pub fn solve(&self, may_clip: bool) -> Balance {
        let Self { graph, classes, .. } = *self;
        let groups = scale_groups(graph, self.is_int8);
        let tensors = graph.value_ids().filter_map(|value| RoundedTensor::new(self, value)).collect_vec();
        let nodes = graph.nodes().collect_vec();
        let layers: Vec<_> = nodes.into_par_iter().filter_map(|node| RoundedLayer::new(self, node)).collect();
        let limits = Limits::new(self, &groups, tensors.iter().map(|tensor| tensor.value));

        let mut gains = vec![1.0; classes.count()];
        let mut ends = self.spans(&groups, &gains);
        for round in 0..ROUNDS {
            let (mut on_gains, mut on_ends) =
                (vec![Pull::default(); gains.len()], vec![[Pull::default(); 2]; ends.len()]);
            for tensor in &tensors {
                let group = groups[tensor.value.index()];
                tensor.pull(classes.of(tensor.value), (&gains, &mut on_gains), (ends[group], &mut on_ends[group]));
            }
            let pulls: Vec<_> = layers.par_iter().map(|layer| layer.pulls(classes.of(layer.input), &gains)).collect();
            for (&class, pull) in
                layers.iter().zip(pulls).flat_map(|(layer, pulls)| classes.of(layer.input).iter().zip(pulls))
            {
                on_gains[class] = Pull { up: on_gains[class].up + pull.up, down: on_gains[class].down + pull.down };
            }
            let most = FIRST_STEP * (1.0 - round as f32 / ROUNDS as f32).powi(2) + LAST_STEP;
            for (gain, pull, limits) in izip!(&mut gains, on_gains, &limits.gains) {
                *gain = (*gain * pull.factor(most)).min(limits.max).max(limits.min);
            }
            for (ends, pulls, limit) in izip!(&mut ends, on_ends, &limits.ranges) {
                *ends = limit.map_or(*ends, |limit| {
                    [0, 1].map(|side| (ends[side] * pulls[side].factor(most)).min(limit.ends[side]))
                });
            }
        }
        if !may_clip {
            self.hold_back(&groups, &ends, &limits, &mut gains);
            return Balance { gains, ranges: Vec::new() };
        }

        // A tensor that is much narrower than the others of its group stays free to keep a scale of its own.
        let spans = self.spans(&groups, &gains);
        let range = |value: ValueId| {
            let (group, own) = (groups[value.index()], self.span(value, &gains));
            let (limit, ends) = (limits.ranges[group].filter(|_| !classes.of(value).is_empty())?, ends[group]);
            let own = [0, 1].map(|side| (own[side] * (ends[side] / spans[group][side]).max(1.0)).min(ends[side]));
            Some((value, limit.snapped(own)))
        };
        Balance { ranges: graph.value_ids().filter_map(range).collect(), gains }
    }

    /// The ends of each channel of `value`, with its class.
    fn channels(&self, value: ValueId) -> impl Iterator<Item = (Ends, usize)> {
        let ends = self.sensitivity.extent(value).channels.iter().map(|range| [range.max, -range.min]);
        ends.zip(self.classes.of(value).iter().copied())
    }

    fn span(&self, value: ValueId, gains: &[f32]) -> Ends {
        self.channels(value).map(|(ends, class)| ends.map(|end| end * gains[class])).fold([0.0; 2], hull)
    }

    /// By group: the ends that would clip nothing that was seen.
    fn spans(&self, groups: &[usize], gains: &[f32]) -> Vec<Ends> {
        let mut spans = vec![[0.0; 2]; groups.len()];
        for (value, &group) in self.graph.value_ids().zip(groups) {
            spans[group] = hull(spans[group], self.span(value, gains));
        }
        spans
    }

    fn hold_back(&self, groups: &[usize], ends: &[Ends], limits: &Limits, gains: &mut [f32]) {
        for (value, &group) in self.graph.value_ids().zip(groups).filter(|&(_, &group)| limits.ranges[group].is_some())
        {
            for ((own, class), side) in
                self.channels(value).cartesian_product(0..2).filter(|((own, _), side)| own[*side] > 0.0)
            {
                gains[class] = gains[class].min(ends[group][side] / own[side]).max(limits.gains[class].min);
            }
        }
    }
}

fn hull(a: Ends, b: Ends) -> Ends {
    [a[0].max(b[0]), a[1].max(b[1])]
}
