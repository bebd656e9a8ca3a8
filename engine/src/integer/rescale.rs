//! From sums of products to output levels.

use super::Output;
use super::fixed::Multiplier;
use crate::simd::Processor;
use crate::vector::Level;

/// Parameters are repeated to about this many, so that few channels still fill vectors.
const PERIOD: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    /// [`Multiplier::apply`].
    Double,
    /// [`Multiplier::apply_wide`].
    Wide,
    /// A product of float64, rounded once.
    Float,
}

pub(super) struct Rescale {
    processor: Processor,
    rounding: Rounding,
    output: Output,
    /// Each of these has a whole number of entries for each channel.
    ratios: Vec<f64>,
    mantissas: Vec<i32>,
    exponents: Vec<i32>,
}

impl Rescale {
    pub fn new(processor: Processor, rounding: Rounding, ratios: &[f64], output: Output) -> Self {
        let times = PERIOD.div_ceil(ratios.len()).next_power_of_two();
        let multipliers = ratios.iter().map(|&ratio| Multiplier::new(ratio));
        let (mantissas, exponents): (Vec<_>, Vec<_>) = multipliers.map(|each| (each.mantissa, each.exponent)).unzip();
        let (ratios, mantissas, exponents) = (ratios.repeat(times), mantissas.repeat(times), exponents.repeat(times));
        Self { processor, rounding, output, ratios, mantissas, exponents }
    }

    /// `sums` are whole pixels.
    pub fn run<S: Sum, T: Level>(&self, sums: &[S], levels: &mut [T]) {
        let (period, output) = (self.ratios.len(), self.output);
        self.processor.vectorize(
            #[inline(always)]
            move || {
                for (sums, levels) in sums.chunks(period).zip(levels.chunks_mut(period)) {
                    let pairs = levels.iter_mut().zip(sums);
                    if self.rounding == Rounding::Float {
                        for ((level, sum), ratio) in pairs.zip(&self.ratios) {
                            *level = output.level(round(sum.to_f64() * ratio));
                        }
                    } else if self.rounding == Rounding::Wide {
                        for (((level, &sum), &mantissa), &exponent) in pairs.zip(&self.mantissas).zip(&self.exponents) {
                            *level = output.level(Multiplier { mantissa, exponent }.apply_wide(sum.into()));
                        }
                    } else {
                        for (((level, &sum), &mantissa), &exponent) in pairs.zip(&self.mantissas).zip(&self.exponents) {
                            *level = output.level(Multiplier { mantissa, exponent }.apply(sum.into() as i32));
                        }
                    }
                }
            },
        );
    }
}

pub(super) trait Sum: Copy + Into<i64> {
    #[inline(always)]
    fn to_f64(self) -> f64 {
        self.into() as f64
    }
}

impl Sum for i32 {}

impl Sum for i64 {}

/// Ties go away from zero, and values beyond any level saturate.
#[inline(always)]
fn round(x: f64) -> i32 {
    /// Adding this leaves a small integer in the low bits, which vectorizes far better than `as` does.
    const ALIGNER: f64 = (3_u64 << 51) as f64;
    (x.clamp(-1e6, 1e6).round() + ALIGNER).to_bits() as i32
}
