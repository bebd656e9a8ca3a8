//! From sums of products to output levels.

use rten_simd::ops::{BitOps, IntOps, NarrowSaturate, NumOps};

use super::fixed::Multiplier;
use super::{Output, is_wide};
use crate::simd::{Lanes, Processor, Vectorized};
use crate::vector::Level;

/// Parameters are repeated to at least this many, so that few channels still fill vectors.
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
    /// Whether [`Shrink`] applies.
    shrinks: bool,
}

impl Rescale {
    pub fn new(processor: Processor, rounding: Rounding, ratios: &[f64], output: Output) -> Self {
        let times = PERIOD.div_ceil(ratios.len()).next_power_of_two();
        let multipliers = ratios.iter().map(|&ratio| Multiplier::new(ratio));
        let (mantissas, exponents): (Vec<_>, Vec<_>) = multipliers.map(|each| (each.mantissa, each.exponent)).unzip();
        let (ratios, mantissas, exponents) = (ratios.repeat(times), mantissas.repeat(times), exponents.repeat(times));
        let shrinks = rounding == Rounding::Double && exponents.iter().all(|&exponent| exponent < 0);
        Self { processor, rounding, output, ratios, mantissas, exponents, shrinks }
    }

    /// `sums` are whole pixels.
    pub fn run<T: Level>(&self, sums: &[i32], levels: &mut [T]) {
        let whole = if self.shrinks { sums.len() / self.ratios.len() * self.ratios.len() } else { 0 };
        self.processor.run(Shrink { rescale: self, sums: &sums[..whole], levels: &mut levels[..whole] });
        self.run_each(&sums[whole..], &mut levels[whole..]);
    }

    /// The same for any rounding, left to the compiler to vectorize.
    pub fn run_each<S: Sum, T: Level>(&self, sums: &[S], levels: &mut [T]) {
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

/// [`Multiplier::apply`] for the usual case, ratios below one half, over whole periods.
struct Shrink<'a, T> {
    rescale: &'a Rescale,
    sums: &'a [i32],
    levels: &'a mut [T],
}

impl<T: Level> Vectorized for Shrink<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        let Rescale { mantissas, exponents, output, .. } = self.rescale;
        let (words, halves, bytes) = (simd.i32(), simd.i16(), simd.u8());
        let (period, block, one) = (mantissas.len(), 4 * S::LANES, words.splat(1));
        let (least, greatest) = (halves.splat(output.bounds.0 as i16), halves.splat(output.bounds.1 as i16));
        // Only unsigned bytes can be packed, so they pass through that range.
        let zero = halves.splat(output.affine.zero as i16 + if is_wide::<T>() { 0 } else { 128 });
        for (sums, levels) in self.sums.chunks_exact(period).zip(self.levels.chunks_exact_mut(period)) {
            for index in 0..period.div_ceil(block) {
                let at = crate::simd::vector_start(index, block, period);
                let (sums, mantissas, exponents) =
                    (&sums[at..][..block], &mantissas[at..][..block], &exponents[at..][..block]);
                let mut steps = [one; 4];
                for (vector, steps) in steps.iter_mut().enumerate() {
                    let lane = vector * S::LANES;
                    let product = simd.multiply_fractions(words.load(&sums[lane..]), words.load(&mantissas[lane..]));
                    // All but the last bit is shifted out first, so that rounding cannot overflow.
                    let nudged = words.add(product, words.shift_right::<31>(product));
                    let doubled = simd.shift_right_by(nudged, words.not(words.load(&exponents[lane..])));
                    *steps = words.shift_right::<1>(words.add(doubled, one));
                }
                let low = halves.add(halves.clamp(words.narrow_saturate(steps[0], steps[1]), least, greatest), zero);
                let high = halves.add(halves.clamp(words.narrow_saturate(steps[2], steps[3]), least, greatest), zero);
                let levels = &mut levels[at..][..block];
                if is_wide::<T>() {
                    halves.store(low, bytemuck::cast_slice_mut(levels));
                    halves.store(high, bytemuck::cast_slice_mut(&mut levels[block / 2..]));
                } else {
                    let signed = bytes.xor(halves.narrow_saturate(low, high), bytes.splat(128));
                    bytes.store(signed, bytemuck::cast_slice_mut(levels));
                }
            }
        }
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
