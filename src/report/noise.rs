//! Sums from which an error is told in decibels.

/// Float32 itself resolves no more, and JSON has no infinity.
pub(super) const MAX_SQNR: f64 = quantize_quantizer::BEST_DECIBELS;

pub(super) fn bounded(sqnr: f64) -> f64 {
    if sqnr.is_nan() { -MAX_SQNR } else { sqnr.clamp(-MAX_SQNR, MAX_SQNR) }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Noise {
    pub signal: f64,
    pub error: f64,
    pub max_error: f64,
}

impl Noise {
    pub fn between(wanted: &[f32], got: &[f32]) -> Self {
        let mut sums = Self::default();
        for (&wanted, &got) in wanted.iter().zip(got) {
            // A mask of −∞, or a NaN, that both models give is neither signal nor error.
            if wanted.is_finite() || !(wanted == got || wanted.is_nan() && got.is_nan()) {
                let error = (f64::from(wanted) - f64::from(got)).abs().min(f32::MAX.into());
                sums.add(Self { signal: f64::from(wanted).powi(2), error: error * error, max_error: error });
            }
        }
        if !sums.signal.is_finite() {
            sums.signal = 0.0;
        }
        sums
    }

    pub fn add(&mut self, other: Self) {
        self.signal += other.signal;
        self.error += other.error;
        self.max_error = self.max_error.max(other.max_error);
    }

    pub fn sqnr(&self) -> f64 {
        if self.error == 0.0 { MAX_SQNR } else { bounded(10.0 * (self.signal / self.error).log10()) }
    }
}
