//! One look at every sample, to find the copies and the outliers.

use std::collections::HashSet;

use itertools::Itertools;
use quantize_graph::{Result, Tensor};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::{Progress, Samples};

/// Outliers are at most one sample in so many. More are a kind of sample that the model will meet.
const OUTLIER_RARITY: usize = 20;
/// They are at least so many times as large as the largest of the rest.
const OUTLIER_RATIO: f32 = 4.0;
/// Up to this many channels of an input are watched apart, since features have their own units.
const MOST_FEATURES: usize = 64;

pub(super) struct Survey(Vec<Run>);

struct Run {
    /// Of each sample of the batch.
    hashes: Vec<u64>,
    /// The largest magnitude of each feature of each float input.
    peaks: Vec<f32>,
    /// The [`traits`] of each input.
    traits: Vec<f32>,
}

impl Survey {
    pub fn new(samples: &dyn Samples, progress: &dyn Progress) -> Result<Self> {
        progress.begin("looking at the samples", samples.count());
        let look = |index| {
            let inputs = samples.get(index)?;
            let hashes = (0..samples.batch()).map(|place| hash(&inputs, place, samples.batch())).collect();
            let (peaks, traits) = (inputs.iter().flat_map(peaks).collect(), inputs.iter().flat_map(traits).collect());
            progress.advance().map(|()| Run { hashes, peaks, traits })
        };
        (0..samples.count()).into_par_iter().map(look).collect::<Result<_>>().map(Self)
    }

    /// One for each different sample.
    pub fn hashes(&self) -> HashSet<u64> {
        self.0.iter().flat_map(|run| run.hashes.iter().copied()).collect()
    }

    /// The runs that hold a sample which no earlier one does.
    pub fn distinct(&self) -> Vec<usize> {
        let mut seen = HashSet::new();
        self.0.iter().positions(|run| run.hashes.iter().filter(|&&hash| seen.insert(hash)).count() > 0).collect()
    }

    /// Those of `runs` that have no sample in common with another of them.
    pub fn unshared(&self, runs: &[usize]) -> Vec<usize> {
        let holders = runs.iter().flat_map(|&run| self.0[run].hashes.iter().unique()).counts();
        runs.iter().copied().filter(|&run| self.0[run].hashes.iter().all(|hash| holders[hash] == 1)).collect()
    }

    /// `runs`, starting with a farthest-point traversal of their peaks and traits.
    pub fn most_unusual_first(&self, runs: &[usize]) -> Vec<usize> {
        const TRAVERSED: usize = 64;
        let mut points = runs.iter().map(|&run| [&self.0[run].peaks[..], &self.0[run].traits].concat()).collect_vec();
        standardize(&mut points);
        let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f32>();
        // From each to the nearest that is taken, or to the mean.
        let mut gaps = points.iter().map(|point| distance(point, &vec![0.0; point.len()])).collect_vec();
        let mut order = Vec::new();
        while let Some(next) = gaps.iter().position_max_by(|a, b| a.total_cmp(b))
            && gaps[next] > 0.0
            && order.len() < TRAVERSED
        {
            gaps.iter_mut().zip(&points).for_each(|(gap, point)| *gap = gap.min(distance(point, &points[next])));
            order.push(runs[next]);
        }
        let mut rest = runs.iter().copied().filter(|run| !order.contains(run)).collect_vec();
        fastrand::Rng::with_seed(0).shuffle(&mut rest);
        [order, rest].concat()
    }

    /// The few of `runs` in which some feature is far larger than in all the others.
    pub fn outliers(&self, runs: &[usize]) -> Vec<usize> {
        let most = (runs.len() / OUTLIER_RARITY).max(1);
        let limit = |feature: usize| {
            let largest = runs.iter().map(|&run| self.0[run].peaks[feature]).k_largest_by(most + 1, f32::total_cmp);
            // A feature that is nearly always zero is a rare flag, and no fault.
            largest.last().filter(|&usual| usual > 0.0).map_or(f32::INFINITY, |usual| OUTLIER_RATIO * usual)
        };
        let limits = (0..self.0[0].peaks.len()).map(limit).collect_vec();
        let stands_out = |run: &usize| self.0[*run].peaks.iter().zip(&limits).any(|(peak, limit)| peak > limit);
        let outliers = runs.iter().copied().filter(stands_out).collect_vec();
        if outliers.len() <= 2 * most { outliers } else { Vec::new() }
    }
}

/// Of the sample at `place` in a batch.
fn hash(inputs: &[Tensor], place: usize, batch: usize) -> u64 {
    let mut hasher = Xxh3::new();
    for input in inputs {
        let length = input.bytes().len() / batch;
        hasher.update(&input.bytes()[place * length..][..length]);
    }
    hasher.digest()
}

/// The mean, the root mean square, and that of the difference between neighbours, over a part of the elements.
fn traits(input: &Tensor) -> [f32; 3] {
    const MOST_READ: usize = 4096;
    let values = input.to_f32();
    let apart = input.shape().last().copied().filter(|&size| size <= MOST_FEATURES && size < values.len()).unwrap_or(1);
    let places = crate::spread(values.len(), MOST_READ);
    let mean = |of: &dyn Fn(usize) -> f32| places.iter().map(|&place| of(place)).sum::<f32>() / places.len() as f32;
    let change = |place: usize| values[place] - values[place.saturating_sub(apart)];
    [
        mean(&|place| values[place]),
        mean(&|place| values[place].powi(2)).sqrt(),
        mean(&|place| change(place).powi(2)).sqrt(),
    ]
}

/// Gives each coordinate a mean of zero and a variance of one. One that has no variance becomes zero.
fn standardize(points: &mut [Vec<f32>]) {
    let count = points.len() as f32;
    for axis in 0..points.first().map_or(0, Vec::len) {
        let mean = points.iter().map(|point| point[axis]).sum::<f32>() / count;
        let deviation = (points.iter().map(|point| (point[axis] - mean).powi(2)).sum::<f32>() / count).sqrt();
        let varies = deviation.is_normal() && deviation > 1e-4 * mean.abs();
        points.iter_mut().for_each(|point| point[axis] = if varies { (point[axis] - mean) / deviation } else { 0.0 });
    }
}

fn peaks(input: &Tensor) -> Vec<f32> {
    let Some(values) = input.values::<f32>() else { return Vec::new() };
    let features = input.shape().last().copied().filter(|size| (1..=MOST_FEATURES).contains(size)).unwrap_or(1);
    let (mut least, mut greatest) = (vec![0.0; features], vec![0.0; features]);
    quantize_engine::vector::channel_min_max(values, &mut least, &mut greatest);
    least.iter().zip(greatest).map(|(least, greatest)| greatest.max(-least)).collect()
}
