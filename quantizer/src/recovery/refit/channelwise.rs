//! The regression of a depthwise layer. Each channel's is too small for matrix products, so channels share vectors.

use std::ops::Range;

use faer::{Mat, MatRef};
use itertools::{iproduct, izip};
use quantize_engine::vector::vectorize;
use rayon::prelude::*;

use super::Problem;
use super::regression::{Block, DAMPINGS, best_trial, mean_variance};
use crate::algebra::{cholesky, solve};

/// One entry of each of some neighbouring channels.
type Lanes = [f32; LANES];
const LANES: usize = 8;

/// So many rows are gathered at a time, and stay in the cache.
const ROWS_AT_ONCE: usize = 32;
/// The sums that stay in registers.
const TILE: (usize, usize) = (2, 4);

impl Problem<'_> {
    /// One block for each channel.
    pub(super) fn regress_channels(&self) -> Vec<Block> {
        let (channels, rows) = (self.rows.layout.outputs, self.rows);
        let mut residuals = self.targets.clone();
        subtract_outputs(&mut residuals, self.weights.as_ref(), &self.patches);
        let neighbours = |first: usize| {
            let fitted = self.moments(&residuals, first, 0..rows.fitted);
            let left_out = self.moments(&residuals, first, rows.fitted..rows.count());
            (0..LANES.min(channels - first))
                .map(move |lane| self.regress_channel(first + lane, fitted.of(lane), left_out.of(lane)))
        };
        (0..channels).into_par_iter().step_by(LANES).flat_map_iter(neighbours).collect()
    }

    /// From the moments of its taps and then its residual, on the rows that are fitted and on those left out.
    fn regress_channel(&self, channel: usize, fitted: Mat<f32>, left_out: Mat<f32>) -> Block {
        let taps = self.weights.nrows();
        let (gram, cross, ..) = fitted.split_at(taps, taps);
        let variance = mean_variance(gram);
        let try_damping = |&damping: &f32| {
            let change = solve(cholesky(gram, damping * variance)?.as_ref(), cross);
            let gain = |tap: usize| {
                let explained: f32 = (0..taps).map(|other| left_out[(other, tap)] * change[(other, 0)]).sum();
                change[(tap, 0)] * (2.0 * left_out[(taps, tap)] - explained)
            };
            Some((left_out[(taps, taps)] - (0..taps).map(gain).sum::<f32>(), change))
        };
        let mut weights = self.weights.subcols(channel, 1).to_owned();
        if let Some(change) = best_trial(DAMPINGS.iter().filter_map(try_damping), left_out[(taps, taps)]) {
            weights += change;
        }
        Block { first_input: 0, first_output: channel, weights, gram: gram.to_owned() }
    }

    /// Of the channels from `first` on, over `rows`.
    fn moments(&self, residuals: &[f32], first: usize, rows: Range<usize>) -> Moments {
        let (channels, size) = (self.rows.layout.outputs, self.weights.nrows() + 1);
        let mut moments = Moments::new(size);
        let mut gathered = vec![[[0.0; LANES]; ROWS_AT_ONCE]; moments.stride];
        for start in rows.clone().step_by(ROWS_AT_ONCE) {
            let count = ROWS_AT_ONCE.min(rows.end - start);
            for row in 0..count {
                let patch = &self.patches[(start + row) * self.rows.patch_size()..][..self.rows.patch_size()];
                let residuals = &residuals[(start + row) * channels..][..channels];
                for (entries, pixel) in gathered.iter_mut().zip(patch.chunks_exact(channels).chain([residuals])) {
                    match pixel[first..].first_chunk() {
                        Some(lanes) => entries[row] = *lanes,
                        None => entries[row][..channels - first].copy_from_slice(&pixel[first..]),
                    }
                }
            }
            vectorize(
                #[inline(always)]
                || moments.add(&gathered, count),
            );
        }
        moments
    }
}

/// The sums of the products of each two of `size` variables. Only the lower triangle is complete.
struct Moments {
    size: usize,
    /// The size in whole tiles.
    stride: usize,
    sums: Vec<Lanes>,
}

impl Moments {
    fn new(size: usize) -> Self {
        let stride = size.next_multiple_of(TILE.1);
        Self { size, stride, sums: vec![[0.0; LANES]; stride * stride] }
    }

    /// Adds the first `count` values of each variable.
    #[inline(always)]
    fn add(&mut self, variables: &[[Lanes; ROWS_AT_ONCE]], count: usize) {
        let (downs, acrosses) = (variables.as_chunks::<{ TILE.0 }>().0, variables.as_chunks::<{ TILE.1 }>().0);
        for (top, down) in (0..self.size).step_by(TILE.0).zip(downs) {
            for (left, across) in (0..top + TILE.0).step_by(TILE.1).zip(acrosses) {
                let mut tile = [[[0.0; LANES]; TILE.1]; TILE.0];
                // The minimum spares the bounds checks.
                for row in 0..count.min(ROWS_AT_ONCE) {
                    for (sums, a) in tile.iter_mut().zip(down) {
                        for (sums, b) in sums.iter_mut().zip(across) {
                            *sums = std::array::from_fn(|lane| sums[lane] + a[row][lane] * b[row][lane]);
                        }
                    }
                }
                for (y, x) in iproduct!(0..TILE.0, 0..TILE.1) {
                    let sums = &mut self.sums[(top + y) * self.stride + left + x];
                    *sums = std::array::from_fn(|lane| sums[lane] + tile[y][x][lane]);
                }
            }
        }
    }

    fn of(&self, lane: usize) -> Mat<f32> {
        Mat::from_fn(self.size, self.size, |a, b| self.sums[a.max(b) * self.stride + a.min(b)][lane])
    }
}

/// Subtracts from `sums` what `weights`, which have a column for each channel, make of `patches`.
pub(super) fn subtract_outputs(sums: &mut [f32], weights: MatRef<'_, f32>, patches: &[f32]) {
    let channels = weights.ncols();
    let weights: Vec<f32> = weights.row_iter().flat_map(|tap| tap.iter().copied()).collect();
    let by_row = sums.par_chunks_mut(channels).zip(patches.par_chunks(weights.len()));
    by_row.with_min_len(64).for_each(|(sums, patch)| {
        for (weights, entries) in weights.chunks_exact(channels).zip(patch.chunks_exact(channels)) {
            izip!(&mut *sums, weights, entries).for_each(|(sum, weight, entry)| *sum -= weight * entry);
        }
    });
}
