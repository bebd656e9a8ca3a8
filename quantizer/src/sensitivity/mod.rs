//! How much an error in each channel of each tensor matters to the outputs.
//!
//! For each sample, the outputs are summed with random signs, and that sum is differentiated. The square of an
//! error's effect on the sum is then, on average, its squared effect on all outputs (Hutchinson's estimate).

mod backward;
mod channel;
mod clipping;
mod effects;
mod goal;
mod influence;
pub(crate) mod outputs;

use backward::{Activations, Backward};
use channel::Channel;
pub(crate) use clipping::ClippingCost;
pub use effects::effects_on_outputs;
pub(crate) use goal::Goal;
pub(crate) use influence::Influence;
use itertools::Itertools;
use quantize_engine::{Kernels, Program};
use quantize_graph::{Graph, Result, ValueId};
use rayon::prelude::*;

use crate::calibration::{Observed, is_activation};
use crate::range::Range;
use crate::ranges::{Ranges, Saturation, clamp_of};
use crate::{Progress, Samples};

/// Each thread holds all activations of a run. There are only as many threads as fit in this, but at least one.
const USUAL_BYTES: usize = 256 << 20;
/// There are two all the same if they fit in this.
const BYTES_FOR_TWO: usize = 3 << 29;
/// A model that needs more than this for one run is not measured.
const MOST_BYTES: usize = 4 << 30;

/// For clipping, the least share of its tensor's mean importance that a channel counts for.
const LEAST_IMPORTANCE: f32 = 0.5;

/// What a tensor's channels span, within the bounds at which it is clamped or saturates.
pub(crate) struct Extent {
    pub channels: Vec<Range>,
    pub bounds: Range,
}

pub(crate) struct Sensitivity {
    /// How many samples were measured, and how many the extents are of.
    counts: [f32; 2],
    /// These two are by value index. A tensor that no gradient reaches has no channels.
    extents: Vec<Extent>,
    channels: Vec<Vec<Channel>>,
}

impl Sensitivity {
    /// Of the samples at `indices`. `observed` is of `seen` samples, those included.
    pub fn measure(
        graph: &Graph,
        mut goals: Vec<Goal>,
        (observed, seen): (&Observed, usize),
        (samples, indices): (&dyn Samples, &[usize]),
        progress: &dyn Progress,
    ) -> Result<Option<Self>> {
        let bytes = bytes_per_thread(graph);
        if bytes + packed_bytes(graph) > MOST_BYTES {
            return Ok(None);
        }
        progress.begin("tracing errors to the outputs", indices.len());
        let (program, backward) = rayon::join(|| Program::new(graph, Kernels::Reference), || Backward::new(graph));
        let (program, extents) = (program?, extents(graph, observed));
        // What no gradient can reach from the outputs at least answers for its own error.
        let dead_ends =
            backward.dead_ends().filter(|&value| goals.iter().all(|goal| goal.value != value)).collect_vec();
        goals.extend(dead_ends.into_iter().map(|value| Goal { value, signal: None, is_logits: false }));

        let affordable = (USUAL_BYTES / bytes.max(1)).max(if 2 * bytes <= BYTES_FOR_TWO { 2 } else { 1 });
        let threads = rayon::current_num_threads().min(affordable);
        let mut workers = (0..threads).map(|_| (program.session(), Activations::new(graph))).collect_vec();
        let mut totals = vec![Vec::new(); graph.value_count()];
        for indices in indices.chunks(threads) {
            let runs = workers.par_iter_mut().zip(indices).map(|((session, activations), &index)| {
                activations.record_run(session, &samples.get(index)?)?;
                let (mut random, mut found) = (fastrand::Rng::with_seed(index as u64), Vec::new());
                let seeds =
                    goals.iter().map(|goal| (goal.value, goal.seed(graph, activations.of(goal.value), &mut random)));
                backward.run(activations, seeds.collect(), |value, gradient| {
                    found.push((value, Channel::of_tensor(activations.of(value), gradient, &extents[value.index()])));
                })?;
                progress.advance().map(|()| found)
            });
            // Added in order, so that the sums do not depend on the threads.
            for (value, channels) in runs.collect::<Result<Vec<_>>>()?.into_iter().flatten() {
                let totals = &mut totals[value.index()];
                totals.resize(channels.len(), Channel::default());
                totals.iter_mut().zip(&channels).for_each(|(total, channel)| total.add(channel));
            }
        }
        Ok(Some(Self { counts: [indices.len() as f32, seen as f32], extents, channels: totals }))
    }

    pub fn extent(&self, value: ValueId) -> &Extent {
        &self.extents[value.index()]
    }

    /// For each channel: the error at the outputs, as a share of their signal, from rounding noise of variance one.
    pub fn amplifications(&self, value: ValueId) -> impl Iterator<Item = f32> {
        self.channels[value.index()].iter().map(|channel| channel.amplification / self.counts[0])
    }

    pub fn variances(&self, value: ValueId) -> impl Iterator<Item = f32> {
        let moments =
            self.channels[value.index()].iter().map(|channel| channel.moments.map(|sum| sum / self.counts[0]));
        moments.map(|[mean, square]| (square - mean * mean).max(0.0))
    }

    /// For each channel, above zero and below, times `weight`.
    pub fn clipping(&self, value: ValueId, weight: f32) -> Vec<[ClippingCost; 2]> {
        let channels = self.channels[value.index()].iter().zip(&self.extent(value).channels);
        // A gradient knows nothing of the units that clipping would wake, so no channel counts for much less than most.
        let importance = |(channel, range): (&Channel, &Range)| channel.typical * range.width().powi(2);
        let least = LEAST_IMPORTANCE * channels.clone().map(importance).sum::<f32>() / channels.len() as f32;
        let costs = |(channel, range): (&Channel, &Range)| {
            let typical = channel.typical.max(least / range.width().powi(2).max(1e-12)) / self.counts[0];
            let cost =
                |side: usize, reach| ClippingCost::new(&channel.tails[side], reach, typical, self.counts, weight);
            [cost(0, range.max), cost(1, -range.min)]
        };
        channels.map(costs).collect()
    }
}

fn bytes_per_thread(graph: &Graph) -> usize {
    let channels = |value| graph.shape(value).last().copied().unwrap_or(1);
    let activations = graph.value_ids().filter(|&value| is_activation(graph, value));
    activations.map(|value| graph.ty(value).bytes() + channels(value) * size_of::<Channel>()).sum()
}

/// Each layer packs its weights for both directions, even those that the steps of an unrolled loop share.
fn packed_bytes(graph: &Graph) -> usize {
    graph.nodes().filter(|node| node.op.weight_axis().is_some()).map(|layer| 2 * graph.ty(layer.input(1)).bytes()).sum()
}

fn extents(graph: &Graph, observed: &Observed) -> Vec<Extent> {
    let ranges = Ranges::new(graph, observed, Saturation::Smooth);
    let extent = |value| {
        let bounds = ranges.needed(value, quantize_graph::DType::I8).clamped(clamp_of(graph, value));
        let ends = observed.of(value).into_iter().flat_map(|seen| seen.min.iter().zip(&seen.max));
        Extent { channels: ends.map(|(&min, &max)| Range::new(min, max).clamped(bounds)).collect(), bounds }
    };
    graph.value_ids().map(extent).collect()
}
