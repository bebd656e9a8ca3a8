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
}

impl Survey {
    pub fn new(samples: &dyn Samples, progress: &dyn Progress) -> Result<Self> {
        progress.begin("looking at the samples", samples.count());
        let look = |index| {
            let inputs = samples.get(index)?;
            let hashes = (0..samples.batch()).map(|place| hash(&inputs, place, samples.batch())).collect();
            progress.advance().map(|()| Run { hashes, peaks: inputs.iter().flat_map(peaks).collect() })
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

fn peaks(input: &Tensor) -> Vec<f32> {
    let Some(values) = input.values::<f32>() else { return Vec::new() };
    let features = input.shape().last().copied().filter(|size| (1..=MOST_FEATURES).contains(size)).unwrap_or(1);
    let (mut least, mut greatest) = (vec![0.0; features], vec![0.0; features]);
    quantize_engine::vector::channel_min_max(values, &mut least, &mut greatest);
    least.iter().zip(greatest).map(|(least, greatest)| greatest.max(-least)).collect()
}
