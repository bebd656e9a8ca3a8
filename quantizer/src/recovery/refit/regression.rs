//! The ridge regression that moves a layer's weights towards its targets.

use faer::{ColRef, Mat, MatRef, Scale, unzip, zip};
use rayon::prelude::*;

use super::Problem;
use crate::algebra::{accumulate, by_pieces, cholesky, columns, gram, product, solve};

/// Ridge strengths, relative to the inputs' mean variance.
pub(super) const DAMPINGS: [f32; 4] = [0.003, 0.03, 0.3, 3.0];

/// A ridge weaker than this has to beat the others, and doing nothing, by the factor below. A narrow win is often that
/// of one unusual sample, and can cost the model decibels.
const WEAK_BELOW: f32 = 0.1;
const HANDICAP: f32 = 1.1;

/// How many outputs it takes to tell which damping is best.
const TRIAL_OUTPUTS: usize = 64;

const ROWS_AT_ONCE: usize = 256;

/// A slope beyond these means that the inputs are mostly noise.
const SLOPES: (f32, f32) = (0.8, 1.2);

/// Some of the weights of one group's outputs.
pub(super) struct Block {
    pub first_input: usize,
    pub first_output: usize,
    pub weights: Mat<f32>,
    pub gram: Mat<f32>,
}

impl Block {
    /// The fewer rows were fitted, the less the covariance can be trusted.
    pub fn rounding_damping(&self, fitted: usize) -> f32 {
        mean_variance(self.gram.as_ref()) * (0.01 + 0.3 * self.gram.nrows() as f32 / fitted as f32)
    }
}

pub(super) fn mean_variance(gram: MatRef<'_, f32>) -> f32 {
    (gram.diagonal().column_vector().iter().sum::<f32>() / gram.nrows() as f32).max(1e-30)
}

/// What comes with the least error of `trials`, if that is less than what was `unexplained` before.
pub(super) fn best_trial<T>(trials: impl IntoIterator<Item = (f32, T)>, unexplained: f32) -> Option<T> {
    let helpful = trials.into_iter().filter(|(error, _)| *error < unexplained);
    helpful.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, best)| best)
}

impl Problem<'_> {
    /// Corrects the slope, and then solves for one block of inputs after another, each on what is still unexplained.
    pub(super) fn regress_group(&self, group: usize, most: usize) -> Vec<Block> {
        let (layout, unknowns, fitted) = (self.rows.layout, self.weights.nrows(), self.rows.fitted);
        let (outputs, whole) = (layout.outputs_per_group(), if layout.taps <= most { layout.taps } else { 1 });
        let size = unknowns.div_ceil(unknowns.div_ceil(most)).next_multiple_of(whole);
        let patches = columns(&self.patches, self.rows.patch_size()).subrows(group * unknowns, unknowns);
        let compact = (layout.groups > 1).then(|| patches.to_owned());
        let patches = compact.as_ref().map_or(patches, Mat::as_ref);
        let float = self.weights.subcols(group * outputs, outputs);
        let targets = columns(&self.targets, layout.outputs).subrows(group * outputs, outputs);
        let mut residuals = product(float.transpose(), patches);
        let slope = slope(residuals.subcols(0, fitted), targets.subcols(0, fitted));
        by_pieces(residuals.as_mut(), ROWS_AT_ONCE, |first, piece| {
            let targets = targets.subcols(first, piece.ncols());
            zip!(piece, targets).for_each(|unzip!(output, target)| *output = target - slope * *output);
        });
        // With more unknowns than rows, a ridge finds nothing that holds on other rows.
        let is_determined = unknowns <= fitted;
        let block = |first_input: usize| {
            let size = size.min(unknowns - first_input);
            let x = patches.subrows(first_input, size);
            let (gram, mut weights) = (gram(x.subcols(0, fitted)), Scale(slope) * float.subrows(first_input, size));
            if is_determined && let Some(change) = best_change(x, gram.as_ref(), residuals.as_ref(), fitted) {
                if first_input + size < unknowns {
                    accumulate(residuals.as_mut(), change.transpose(), x, -1.0);
                }
                weights += change;
            }
            Block { first_input, first_output: group * outputs, weights, gram }
        };
        (0..unknowns).step_by(size).map(block).collect()
    }
}

/// The factor that makes `outputs` follow `targets` one to one. Noise and clipping shrink a signal layer after layer, and
/// least squares would shrink it further, so the targets are their own instrument.
fn slope(outputs: MatRef<'_, f32>, targets: MatRef<'_, f32>) -> f32 {
    let inner = |(output, target): (ColRef<'_, f32>, ColRef<'_, f32>)| f64::from(output.transpose() * target);
    let slope = targets.squared_norm_l2() / outputs.col_iter().zip(targets.col_iter()).map(inner).sum::<f64>() as f32;
    if slope > 0.0 { slope.clamp(SLOPES.0, SLOPES.1) } else { 1.0 }
}

/// The weights that explain `residuals` by `x` on the first `fitted` rows, if the other rows confirm them.
fn best_change(
    x: MatRef<'_, f32>,
    gram: MatRef<'_, f32>,
    residuals: MatRef<'_, f32>,
    fitted: usize,
) -> Option<Mat<f32>> {
    let ((x_fitted, x_left_out), variance) = (x.split_at_col(fitted), mean_variance(gram));
    let (tried, left_out, others, _) = residuals.split_at(residuals.nrows().min(TRIAL_OUTPUTS), fitted);
    let mut cross = Mat::zeros(x.nrows(), residuals.nrows());
    let (mut of_tried, of_others) = cross.split_at_col_mut(tried.nrows());
    accumulate(of_tried.as_mut(), x_fitted, tried.transpose(), 1.0);
    let try_damping = |&damping: &f32| {
        let l = cholesky(gram, damping * variance)?;
        let mut left = left_out.to_owned();
        accumulate(left.as_mut(), solve(l.as_ref(), of_tried.as_ref()).transpose(), x_left_out, -1.0);
        Some((left.squared_norm_l2() * if damping < WEAK_BELOW { HANDICAP } else { 1.0 }, l))
    };
    let trials: Vec<_> = DAMPINGS.par_iter().filter_map(try_damping).collect();
    let l = best_trial(trials, left_out.squared_norm_l2())?;
    accumulate(of_others, x_fitted, others.transpose(), 1.0);
    Some(solve(l.as_ref(), cross.as_ref()))
}
