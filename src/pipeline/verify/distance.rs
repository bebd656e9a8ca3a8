//! How far one float result is from another, in a way that no large element or common offset can hide.

/// The distance that always passes: 60 dB.
pub(super) const NEGLIGIBLE: f64 = 1e-3;
/// The most that one element counts for, as a NaN does.
pub(super) const FARTHEST: f64 = 1e6;

/// The root mean square of the elements' errors. Each is relative to how far its wanted value lies from the median,
/// or to how far a typical value does if that is more.
pub(super) fn distance(wanted: &[f64], got: &[f64]) -> f64 {
    let finite = || wanted.iter().copied().filter(|value| value.is_finite());
    let centre = median(finite().collect()).unwrap_or(0.0);
    let deviations = finite().map(|value| (value - centre).abs()).filter(|&deviation| deviation > 0.0);
    let typical = median(deviations.collect()).unwrap_or(centre.abs());
    let error = |(&wanted, &got): (&f64, &f64)| {
        // Where the source has no answer, any will do.
        if wanted == got || wanted.is_nan() {
            return 0.0;
        }
        // `min` turns a NaN into the limit.
        ((wanted - got).abs() / (wanted - centre).abs().max(typical)).min(FARTHEST)
    };
    let squares: f64 = wanted.iter().zip(got).map(|pair| error(pair).powi(2)).sum();
    (squares / wanted.len().max(1) as f64).sqrt()
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}
