//! Passes over whole tensors, in SIMD, for those who observe and round them.

use rten_simd::Simd;
use rten_simd::ops::{BitOps, NumOps};

use crate::plain::clamp;
use crate::simd::{Lanes, Processor, Vectorized, vector_start};

/// Widens the extremes of each channel to cover `data`, whose last axis has `min.len()` channels.
///
/// Returns false if a value is NaN or infinite; the extremes then mean nothing.
pub fn channel_min_max(data: &[f32], min: &mut [f32], max: &mut [f32]) -> bool {
    extremes(Processor::best(), data, min, max)
}

/// Compiles the loops of `work`, which must be marked `#[inline(always)]`, for this processor's widest vectors.
pub fn vectorize<R>(work: impl FnOnce() -> R) -> R {
    Processor::best().vectorize(work)
}

/// Quantizes to the integers from `levels.0` to `levels.1`, and dequantizes. NaN stays NaN.
pub fn fake_quantize(data: &mut [f32], scale: f32, zero: i32, levels: (i32, i32)) {
    let bounds = step_bounds(zero, levels);
    Processor::best().vectorize(
        #[inline(always)]
        move || {
            for value in data {
                *value = steps(*value, scale, bounds) * scale;
            }
        },
    );
}

/// An integer type in which activations are stored.
pub(crate) trait Level: bytemuck::Pod + Ord + Into<i32> + Into<i64> + Send + Sync {
    const LIMITS: (i32, i32);

    #[inline(always)]
    fn widen(self) -> i32 {
        self.into()
    }

    /// Keeps the low bits.
    fn narrow(value: i32) -> Self;
}

macro_rules! levels {
    ($($rust:ty),*) => {$(
        impl Level for $rust {
            const LIMITS: (i32, i32) = (Self::MIN as i32, Self::MAX as i32);

            #[inline(always)]
            fn narrow(value: i32) -> Self {
                value as Self
            }
        }
    )*};
}
levels!(i8, u8, i16);

/// Rounds as QUANTIZE does: ties go away from zero.
pub(crate) fn quantize<T: Level>(processor: Processor, data: &[f32], (scale, zero): (f32, i32), out: &mut [T]) {
    /// Adding this leaves a small integer in the low bits, which vectorizes far better than `as` does.
    const ALIGNER: f32 = 12_582_912.0;
    let bounds = step_bounds(zero, T::LIMITS);
    processor.map(
        data,
        out,
        #[inline(always)]
        move |value| {
            let steps = if value.is_nan() { 0.0 } else { steps(value, scale, bounds) };
            T::narrow((steps + ALIGNER).to_bits().cast_signed().wrapping_add(zero))
        },
    );
}

pub(crate) fn dequantize<T: Level>(processor: Processor, data: &[T], (scale, zero): (f32, i32), out: &mut [f32]) {
    processor.map(data, out, move |level| level.widen().wrapping_sub(zero) as f32 * scale);
}

/// How many steps the least and greatest level are from the zero point.
pub(crate) fn step_bounds(zero: i32, levels: (i32, i32)) -> (f32, f32) {
    (levels.0 as f32 - zero as f32, levels.1 as f32 - zero as f32)
}

/// The whole number of steps of `scale` that is nearest to `value`.
#[inline(always)]
pub(crate) fn steps(value: f32, scale: f32, bounds: (f32, f32)) -> f32 {
    clamp((value / scale).round(), bounds)
}

pub(crate) fn extremes(processor: Processor, data: &[f32], min: &mut [f32], max: &mut [f32]) -> bool {
    /// Fewer channels than this are repeated side by side until they fill a few vectors.
    const WIDE: usize = 64;
    let channels = min.len();
    assert!(max.len() == channels && data.len().is_multiple_of(channels), "the data must be whole rows of channels");
    if channels >= WIDE || channels == 0 {
        return data.is_empty() || processor.run(Extremes { rows: data, min, max });
    }
    let width = WIDE.next_multiple_of(channels);
    let (low, high) = (&mut [f32::INFINITY; 2 * WIDE][..width], &mut [f32::NEG_INFINITY; 2 * WIDE][..width]);
    let (rows, rest) = data.split_at(data.len() / width * width);
    let is_finite = processor.run(Extremes { rows, min: low, max: high }) && rest.iter().all(|value| value.is_finite());
    for (low, high) in
        low.chunks(channels).zip(high.chunks(channels)).chain(rest.chunks(channels).map(|row| (row, row)))
    {
        min.iter_mut().zip(low).for_each(|(min, low)| *min = min.min(*low));
        max.iter_mut().zip(high).for_each(|(max, high)| *max = max.max(*high));
    }
    is_finite
}

/// Of rows that are at least one vector wide.
struct Extremes<'a> {
    rows: &'a [f32],
    min: &'a mut [f32],
    max: &'a mut [f32],
}

impl Vectorized for Extremes<'_> {
    type Output = bool;

    #[inline(always)]
    fn run<S: Lanes>(mut self, simd: S) -> bool {
        /// Rows that are folded in registers between a load and a store of the extremes.
        const BAND: usize = 8;
        let (ops, width) = (simd.f32(), self.min.len());
        let mut flaws = ops.splat(0.0);
        let mut bands = self.rows.chunks_exact(BAND * width);
        for band in &mut bands {
            flaws = ops.or(flaws, self.widen::<S, BAND>(simd, band));
        }
        for row in bands.remainder().chunks_exact(width) {
            flaws = ops.or(flaws, self.widen::<S, 1>(simd, row));
        }
        flaws.to_array().into_iter().all(|flaw| flaw == 0.0)
    }
}

impl Extremes<'_> {
    /// Gives zeros unless a value is not finite: only then is `x - x` NaN.
    #[inline(always)]
    #[expect(unsafe_code, reason = "a bounds check for each load would halve the speed")]
    fn widen<S: Lanes, const ROWS: usize>(&mut self, simd: S, band: &[f32]) -> S::F32 {
        let (ops, width) = (simd.f32(), self.min.len());
        assert!(band.len() == ROWS * width && width >= S::LANES);
        let mut flaws = ops.splat(0.0);
        for vector in 0..width.div_ceil(S::LANES) {
            let start = vector_start(vector, S::LANES, width);
            let (mut low, mut high) = (ops.load(&self.min[start..]), ops.load(&self.max[start..]));
            let mut flawed = ops.splat(0.0);
            for row in 0..ROWS {
                // SAFETY: the vector lies within a row, and the band has `ROWS` of them.
                let x = unsafe { ops.load_ptr(band.as_ptr().add(row * width + start)) };
                (low, high, flawed) = (ops.min(low, x), ops.max(high, x), ops.or(flawed, ops.sub(x, x)));
            }
            ops.store(low, &mut self.min[start..]);
            ops.store(high, &mut self.max[start..]);
            flaws = ops.or(flaws, flawed);
        }
        flaws
    }
}
