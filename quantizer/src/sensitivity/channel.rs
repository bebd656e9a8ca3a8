//! What is gathered of one channel of a tensor, from its values and their gradients.

use itertools::{Itertools, izip};
use quantize_engine::vector::vectorize;

use super::Extent;
use crate::range::Range;

/// Clipping is tried at so many even steps from zero to a channel's extreme.
pub(super) const STEPS: usize = 12;

/// Of a channel with many pixels, the bulk within two deviations is counted at only one pixel in so many.
const THINNING: usize = 11;
const MANY_PIXELS: usize = 400;

/// Sums over samples.
#[derive(Clone, Default)]
pub(super) struct Channel {
    /// The squared gradients of the elements that rounding moves.
    pub amplification: f32,
    /// The mean squared gradient of all its elements, which says what a dormant channel would matter.
    pub typical: f32,
    /// The mean and the mean square of its elements.
    pub moments: [f32; 2],
    /// Above zero, and below.
    pub tails: [Tail; 2],
}

/// The elements on one side of zero, beyond the first step.
#[derive(Clone, Default)]
pub(super) struct Tail {
    /// For each step, the squared effect on the outputs of clipping there.
    pub effects: [f32; STEPS],
    /// And the squares of what is clipped off.
    pub excesses: [f32; STEPS],
    /// How many samples have such elements, the largest of each, and its squared gradient.
    pub reached: f32,
    pub peaks: f32,
    pub peak_amplification: f32,
}

impl Channel {
    /// For each channel, from one sample.
    pub fn of_tensor(values: &[f32], gradient: &[f32], extent: &Extent) -> Vec<Self> {
        let (count, bounds) = (extent.channels.len(), extent.bounds);
        let [amplifications, typicals, means, squares] = vectorize(
            #[inline(always)]
            || sums(values, gradient, count, bounds),
        );
        let step_of = |end: f32| (end / STEPS as f32).max(1e-30);
        let first_steps: Limits =
            extent.channels.iter().map(|range| (step_of(range.max), -step_of(-range.min))).unzip();
        let outer = |channel: usize| {
            let spread = 2.0 * (squares[channel] - means[channel] * means[channel]).max(0.0).sqrt();
            (
                (means[channel] + spread).max(first_steps.0[channel]),
                (means[channel] - spread).min(first_steps.1[channel]),
            )
        };
        let bulk: Limits = (0..count).map(outer).unzip();
        let thinning = if values.len() / count >= MANY_PIXELS { THINNING } else { 1 };

        let mut tallies = vec![[Tally::default(); 2]; count];
        let steps_per_unit =
            izip!(&first_steps.0, &first_steps.1).map(|(up, down)| [up.recip(), down.recip()]).collect_vec();
        let pixels = values.chunks_exact(count).zip(gradient.chunks_exact(count));
        vectorize(
            #[inline(always)]
            || {
                for ((values, gradient), phase) in pixels.zip((0..thinning).cycle()) {
                    each_outside(
                        values,
                        if phase == 0 { &first_steps } else { &bulk },
                        #[inline(always)]
                        |channel| {
                            let (value, side) = (values[channel], usize::from(values[channel] < 0.0));
                            let is_outer = (value > bulk.0[channel]) | (value < bulk.1[channel]);
                            let (value, stands_for) =
                                (bounds.clamp(value), [thinning as f32, 1.0][usize::from(is_outer)]);
                            // The minimum of floats takes no branch.
                            let step = (value * steps_per_unit[channel][side]).min((STEPS - 1) as f32) as u8;
                            tallies[channel][side].note(step.into(), value.abs(), gradient[channel], stands_for);
                        },
                    );
                }
            },
        );
        let channel = |channel: usize| Self {
            amplification: amplifications[channel],
            typical: typicals[channel],
            moments: [means[channel], squares[channel]],
            tails: [
                tallies[channel][0].tail(first_steps.0[channel]),
                tallies[channel][1].tail(-first_steps.1[channel]),
            ],
        };
        (0..count).map(channel).collect()
    }

    pub fn add(&mut self, other: &Self) {
        self.amplification += other.amplification;
        self.typical += other.typical;
        self.moments = [0, 1].map(|index| self.moments[index] + other.moments[index]);
        for (mine, theirs) in self.tails.iter_mut().zip(&other.tails) {
            mine.effects.iter_mut().zip(theirs.effects).for_each(|(mine, theirs)| *mine += theirs);
            mine.excesses.iter_mut().zip(theirs.excesses).for_each(|(mine, theirs)| *mine += theirs);
            mine.reached += theirs.reached;
            mine.peaks += theirs.peaks;
            mine.peak_amplification += theirs.peak_amplification;
        }
    }
}

/// For each channel: its amplification, its typical squared gradient, its mean and its mean square.
#[inline(always)]
fn sums(values: &[f32], gradient: &[f32], count: usize, bounds: Range) -> [Vec<f32>; 4] {
    let [mut amplifications, mut typicals, mut means, mut squares] = [(); 4].map(|()| vec![0.0f32; count]);
    for (values, gradient) in values.chunks_exact(count).zip(gradient.chunks_exact(count)) {
        for (amplification, typical, sum, square, &value, slope) in
            izip!(&mut amplifications, &mut typicals, &mut means, &mut squares, values, gradient)
        {
            let is_rounded = (value != 0.0) & (value > bounds.min) & (value < bounds.max);
            let (value, squared_slope) = (bounds.clamp(value), slope * slope);
            *amplification += if is_rounded { squared_slope } else { 0.0 };
            (*typical, *sum, *square) = (*typical + squared_slope, *sum + value, *square + value * value);
        }
    }
    typicals.iter_mut().chain(&mut means).chain(&mut squares).for_each(|sum| *sum /= (values.len() / count) as f32);
    [amplifications, typicals, means, squares]
}

/// The upper and the lower limit of each channel.
type Limits = (Vec<f32>, Vec<f32>);

/// Calls `visit` with each channel whose value is outside its limits. A branch for each would be mispredicted.
#[inline(always)]
fn each_outside(values: &[f32], (upper, lower): &Limits, mut visit: impl FnMut(usize)) {
    const BLOCK: usize = u64::BITS as usize;
    for (block, (values, upper, lower)) in
        izip!(values.chunks(BLOCK), upper.chunks(BLOCK), lower.chunks(BLOCK)).enumerate()
    {
        let [(values, last_values), (upper, last_upper), (lower, last_lower)] =
            [values.as_chunks::<8>(), upper.as_chunks(), lower.as_chunks()];
        let mut flags = outside(last_values, last_upper, last_lower);
        for (values, upper, lower) in izip!(values, upper, lower).rev() {
            flags = flags << 8 | outside(values, upper, lower);
        }
        while flags != 0 {
            visit(block * BLOCK + flags.trailing_zeros() as usize);
            flags &= flags - 1;
        }
    }
}

/// A bit for each of up to eight values.
#[inline(always)]
fn outside(values: &[f32], upper: &[f32], lower: &[f32]) -> u64 {
    let flags = izip!(values, upper, lower).map(|(value, upper, lower)| u32::from((value > upper) | (value < lower)));
    flags.enumerate().fold(0, |bits, (place, flag)| bits | flag << place).into()
}

/// A tail of one sample, while it is counted.
#[derive(Clone, Copy, Default)]
struct Tally {
    steps: [Sums; STEPS],
    /// The largest value, and its gradient.
    peak: f32,
    peak_slope: f32,
}

/// Over some elements.
#[derive(Clone, Copy, Default)]
struct Sums {
    slopes: f32,
    slopes_times_values: f32,
    count: f32,
    values: f32,
}

impl Sums {
    fn add(&mut self, other: Self) {
        self.slopes += other.slopes;
        self.slopes_times_values += other.slopes_times_values;
        self.count += other.count;
        self.values += other.values;
    }
}

impl Tally {
    fn note(&mut self, step: usize, value: f32, slope: f32, count: f32) {
        let sums =
            Sums { slopes: count * slope, slopes_times_values: count * (slope * value), count, values: count * value };
        self.steps[step].add(sums);
        if value > self.peak {
            (self.peak, self.peak_slope) = (value, slope);
        }
    }

    fn tail(&self, step_size: f32) -> Tail {
        if self.peak == 0.0 {
            return Tail::default();
        }
        let peak_amplification = self.peak_slope * self.peak_slope;
        let mut tail = Tail { reached: 1.0, peaks: self.peak, peak_amplification, ..Tail::default() };
        let (mut beyond, mut squares) = (Sums::default(), 0.0);
        for (step, &within) in self.steps.iter().enumerate().rev() {
            beyond.add(within);
            // The values of one step are nearly equal, so each is taken to be their mean.
            squares += within.values * within.values / within.count.max(1.0);
            let limit = step_size * step as f32;
            tail.effects[step] = (beyond.slopes_times_values - limit * beyond.slopes).powi(2);
            tail.excesses[step] = (squares - 2.0 * limit * beyond.values + limit * limit * beyond.count).max(0.0);
        }
        tail
    }
}
