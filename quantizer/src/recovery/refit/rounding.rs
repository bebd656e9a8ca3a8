//! Rounds weights one input at a time, moving each error onto the inputs that are left (GPTQ, in the
//! form of Babai's nearest plane algorithm).

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par};

use crate::algebra::{by_pieces, cholesky};
use crate::plan::nearest;

/// Inputs whose errors are passed on one by one, between matrix products.
const STRETCH: usize = 32;
const OUTPUTS_AT_ONCE: usize = 128;

/// `weights` and their `scales` have a row for each input and a column for each output, and `gram` is
/// the inputs' covariance. Returns the levels.
pub fn round_compensating(
    weights: MatRef<'_, f32>,
    scales: MatRef<'_, f32>,
    gram: MatRef<'_, f32>,
    damping: f32,
    (least, greatest): (f32, f32),
) -> Mat<f32> {
    // The last input is rounded first, and has the most others to make up for it: let it be the strongest.
    let inputs = weights.nrows();
    let mut order: Vec<_> = (0..inputs).collect();
    order.sort_by(|&a, &b| gram[(a, a)].total_cmp(&gram[(b, b)]));
    let sorted = Mat::from_fn(inputs, inputs, |a, b| gram[(order[a].max(order[b]), order[a].min(order[b]))]);
    let l = cholesky(sorted.as_ref(), damping).unwrap_or_else(|| Mat::identity(inputs, inputs));

    let mut levels = Mat::zeros(inputs, weights.ncols());
    by_pieces(levels.as_mut(), OUTPUTS_AT_ONCE, |first, mut levels| {
        let outputs = levels.ncols();
        let gathered = |matrix: MatRef<'_, f32>| {
            Mat::from_fn(outputs, inputs, |output, input| matrix[(order[input], first + output)])
        };
        let (mut values, scales) = (gathered(weights), gathered(scales));
        let (mut errors, mut owed) = (Mat::<f32>::zeros(outputs, inputs), Mat::<f32>::zeros(outputs, STRETCH));
        for start in (0..inputs).step_by(STRETCH).rev() {
            let end = (start + STRETCH).min(inputs);
            let (done, coupling) =
                (errors.subcols(end, inputs - end), l.submatrix(end, start, inputs - end, end - start));
            matmul(owed.subcols_mut(0, end - start), Accum::Replace, done, coupling, 1.0, Par::Seq);
            for input in (start..end).rev() {
                let pivot = l[(input, input)];
                let results = values.col_as_slice_mut(input).iter_mut().zip(errors.col_as_slice_mut(input));
                for ((value, error), (owed, scale)) in
                    results.zip(owed.col_as_slice(input - start).iter().zip(scales.col_as_slice(input)))
                {
                    let level = nearest(((*value - owed / pivot) / scale).clamp(least, greatest));
                    (*error, *value) = (level * scale - *value, level);
                }
                for earlier in start..input {
                    let coupling = l[(input, earlier)];
                    owed.col_as_slice_mut(earlier - start)
                        .iter_mut()
                        .zip(errors.col_as_slice(input))
                        .for_each(|(owed, error)| *owed += coupling * error);
                }
            }
        }
        for output in 0..outputs {
            (0..inputs).for_each(|input| levels[(order[input], output)] = values[(output, input)]);
        }
    });
    levels
}
