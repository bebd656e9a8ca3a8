//! From the values of two models to one figure in decibels.

use itertools::Itertools;

use super::subject::{Comparison, Part};
use super::{BEST_DECIBELS, decibels, noise_share};

/// Every real model has some offset, and some samples that are harder than others. These figures may be so many
/// decibels under the plain SQNR before they count.
const OFFSET_ALLOWANCE: f64 = 3.0;
const MEDIAN_ALLOWANCE: f64 = 3.0;
const MEDIAN_OFFSET_ALLOWANCE: f64 = 9.0;
/// An offset that is this many decibels over the variation is no part of the answer, and gets no allowance.
const DOMINANT_OFFSET: f64 = 15.0;

/// A source that varies by less than this share of its size is constant, but for float32's own rounding.
const LEAST_VARIATION: f64 = 2e-6;
/// The size against which an absolute error is taken: of a probability, or of a source that is zero.
const ABSOLUTE_SIZE: f64 = 0.1;
/// A probability that spans less than this is constant for any use.
const LEAST_PROBABILITY_SPAN: f32 = 1e-3;
/// At or below this, a value only says "not this one".
const MASKED: f32 = -1e8;

/// More parts than this are the steps of a sequence or the like, and those of a size are judged together.
const MOST_PARTS: usize = 16;
/// Up to this many channels, each may be a quantity of its own. Of more, only a large share can be.
const FEW_CHANNELS: usize = 16;
/// Channels that vary so many times less than the widest are judged apart: among few, and among many.
const FAINT_RATIOS: (f64, f64) = (16.0, 64.0);

/// How one output fares.
#[derive(Clone, Debug, PartialEq)]
pub struct Figure {
    /// The lowest of all that was looked at.
    pub decibels: f64,
    /// What gave it.
    pub fault: Fault,
    /// The part of the output that gave it, unless the whole did.
    pub part: Option<String>,
    /// The pooled figure of each part, which is steadier, and so is what the searches steer by.
    pooled: Vec<f64>,
}

/// Which way of looking at an output gave its figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Plain SQNR.
    Noise,
    /// SQNR about the source's mean over the samples.
    Offset,
    /// SQNR of the median sample.
    MedianSample,
    /// The regret of an arg-max or a top-k.
    Picks,
    /// The same answer to every sample, where the source's varies.
    Constant,
    /// NaN or infinity, where the source has a number.
    NotANumber,
}

impl Figure {
    fn exact() -> Self {
        Self { decibels: BEST_DECIBELS, fault: Fault::Noise, part: None, pooled: Vec::new() }
    }

    /// The mean over its parts.
    pub(crate) fn mean(&self) -> f64 {
        let inexact = self.pooled.iter().filter(|&&part| part < BEST_DECIBELS).collect_vec();
        if inexact.is_empty() { BEST_DECIBELS } else { inexact.iter().copied().sum::<f64>() / inexact.len() as f64 }
    }

    /// The noise of its worst part, as a share of that part's signal.
    pub(crate) fn noise(&self) -> f64 {
        noise_share(self.decibels)
    }

    pub(super) fn lower(&mut self, decibels: f64, fault: Fault, part: Option<&str>) {
        if decibels < self.decibels {
            (self.decibels, self.fault, self.part) = (decibels, fault, part.map(str::to_owned));
        }
    }

    pub(super) fn include(&mut self, other: &Self) {
        self.lower(other.decibels, other.fault, other.part.as_deref());
        self.pooled.extend(&other.pooled);
    }
}

/// The signal that counts, from the sums of squares about zero and about the mean.
pub(crate) fn signal_with_offset(about_zero: f64, about_mean: f64) -> f64 {
    if about_mean <= LEAST_VARIATION.powi(2) * about_zero {
        about_zero
    } else if decibels(about_zero, about_mean) > DOMINANT_OFFSET {
        about_mean
    } else {
        about_zero.min(about_mean / noise_share(OFFSET_ALLOWANCE))
    }
}

/// What the source gives in one column, over the samples.
#[derive(Clone, Copy, Default)]
struct Centre {
    mean: f64,
    median: f64,
    variance: f64,
}

/// Columns that are judged together.
struct Group {
    name: Option<String>,
    is_probability: bool,
    columns: Vec<usize>,
}

/// Sums of squares over a group.
#[derive(Clone, Copy, Default)]
struct Sums {
    about_zero: f64,
    about_mean: f64,
    about_median: f64,
    noise: f64,
}

impl Comparison<'_> {
    pub fn figure(&self) -> Figure {
        let mut figure = Figure::exact();
        if self.wanted.is_empty() {
            return figure;
        }
        let centres = (0..self.subject.positions.len()).map(|column| self.centre(column)).collect_vec();
        let mut whole = Sums::default();
        for group in self.groups(&centres) {
            let samples = (0..self.wanted.len()).map(|sample| self.sums(sample, &group, &centres)).collect_vec();
            let pooled = samples.iter().fold(Sums::default(), Sums::plus);
            whole = whole.plus(&pooled);
            let name = group.name.as_deref();
            let (signal, fault) = self.pooled_signal(&group, &pooled);
            figure.pooled.push(decibels(signal, pooled.noise));
            if self.is_made_constant(&group, &pooled) {
                figure.lower(decibels(signal, pooled.noise).min(0.0), Fault::Constant, name);
            }
            figure.lower(decibels(signal, pooled.noise), fault, name);
            // Most samples leave a probability where it was, so its median sample tells nothing.
            if !group.is_probability {
                figure.lower(Sums::median(&samples).median_decibels(), Fault::MedianSample, name);
            }
        }
        if whole.about_zero > 0.0 {
            figure.lower(decibels(whole.about_zero, whole.noise), Fault::Noise, None);
        }
        if self.has_new_nan || self.has_new_infinity() {
            (figure.decibels, figure.fault, figure.part) = (-BEST_DECIBELS, Fault::NotANumber, None);
        }
        figure
    }

    fn pooled_signal(&self, group: &Group, pooled: &Sums) -> (f64, Fault) {
        let samples = self.wanted.len() as f64;
        let absolute = samples * ABSOLUTE_SIZE.powi(2);
        if pooled.about_zero == 0.0 {
            return (absolute * group.columns.len() as f64, Fault::Noise);
        }
        // The mean was taken from these very samples (Bessel's correction).
        let about_mean = pooled.about_mean * samples / (samples - 1.0).max(1.0);
        let signal = signal_with_offset(pooled.about_zero, about_mean);
        let fault = if signal < pooled.about_zero { Fault::Offset } else { Fault::Noise };
        (if group.is_probability { signal.max(absolute) } else { signal }, fault)
    }

    fn is_made_constant(&self, group: &Group, pooled: &Sums) -> bool {
        let moves = |rows: &[&[f32]], by: f32| {
            rows.iter().any(|row| group.columns.iter().any(|&column| (row[column] - rows[0][column]).abs() > by))
        };
        let varies = if group.is_probability {
            moves(&self.wanted, LEAST_PROBABILITY_SPAN)
        } else {
            pooled.about_mean > LEAST_VARIATION.powi(2) * pooled.about_zero
        };
        varies && !moves(&self.got, 0.0)
    }

    fn has_new_infinity(&self) -> bool {
        let mut pairs = self.wanted.iter().zip(&self.got).flat_map(|(wanted, got)| wanted.iter().zip(*got));
        pairs.any(|(&wanted, &got)| is_number(wanted) && !got.is_finite())
    }

    fn centre(&self, column: usize) -> Centre {
        let numbers = self.wanted.iter().map(|row| row[column]).filter(|&value| is_number(value));
        let mut numbers = numbers.map(f64::from).collect_vec();
        if numbers.is_empty() {
            return Centre::default();
        }
        let count = numbers.len() as f64;
        let mean = numbers.iter().sum::<f64>() / count;
        let variance = numbers.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
        Centre { mean, median: median(&mut numbers), variance }
    }

    fn sums(&self, sample: usize, group: &Group, centres: &[Centre]) -> Sums {
        let (wanted, got) = (self.wanted[sample], self.got[sample]);
        let numbers = group.columns.iter().map(|&column| wanted[column]).filter(|&value| is_number(value));
        let lowest = numbers.reduce(f32::min);
        let mut sums = Sums::default();
        for &column in &group.columns {
            let value = f64::from(wanted[column]);
            let got = if got[column].is_nan() { f64::from(f32::MAX) } else { f64::from(got[column]) };
            let got = got.clamp(f32::MIN.into(), f32::MAX.into());
            if is_number(wanted[column]) || (lowest.is_none() && value.is_finite()) {
                sums.about_zero += value.powi(2);
                sums.about_mean += (value - centres[column].mean).powi(2);
                sums.about_median += (value - centres[column].median).powi(2);
                sums.noise += (value - got).powi(2);
            } else if let Some(lowest) = lowest.filter(|_| wanted[column] <= MASKED) {
                // A mask need only stay under the numbers beside it.
                sums.noise += (got - f64::from(lowest)).max(0.0).powi(2);
            }
        }
        sums
    }

    fn groups(&self, centres: &[Centre]) -> Vec<Group> {
        let parts = &self.subject.parts;
        if parts.len() <= MOST_PARTS {
            return parts.iter().flat_map(|part| self.by_channel_size(part, centres)).collect();
        }
        let variance = |part: &Part| mean_variance(centres, part.columns.clone());
        let widest = parts.iter().map(variance).fold(0.0, f64::max);
        let kind = |part: &&Part| (part.is_probability, size_class(variance(part), widest, FAINT_RATIOS.0));
        let kinds = parts.iter().sorted_by_key(kind).chunk_by(kind);
        let together = |((is_probability, _), parts)| {
            let parts: Vec<&Part> = Vec::from_iter(parts);
            let columns = parts.iter().flat_map(|part| part.columns.clone()).collect();
            Group { name: parts[0].name.clone(), is_probability, columns }
        };
        kinds.into_iter().map(together).collect()
    }

    /// One layer can also give pixels beside scores, or pascals beside degrees. Only the sizes tell.
    fn by_channel_size(&self, part: &Part, centres: &[Centre]) -> Vec<Group> {
        let group = |name, columns| Group { name, is_probability: part.is_probability, columns };
        let Some(width) = self.subject.channels.filter(|_| !part.is_probability && self.wanted.len() > 1) else {
            return vec![group(part.name.clone(), part.columns.clone().collect())];
        };
        let channels = part.columns.clone().into_group_map_by(|&column| self.subject.positions[column] % width);
        let channels = channels.into_iter().sorted().collect_vec();
        let variances = channels.iter().map(|(_, columns)| mean_variance(centres, columns.iter().copied()));
        let variances = variances.collect_vec();
        let widest = variances.iter().copied().fold(0.0, f64::max);
        let is_few = channels.len() <= FEW_CHANNELS;
        let ratio = if is_few { FAINT_RATIOS.0 } else { FAINT_RATIOS.1 };
        // A rectified unit that is seldom awake is faint, and no quantity of its own.
        let sleeps = |columns: &[usize]| self.wanted.iter().any(|row| columns.iter().any(|&column| row[column] == 0.0));
        let mut classes = channels
            .iter()
            .zip(variances)
            .map(|((_, columns), variance)| if sleeps(columns) { 0 } else { size_class(variance, widest, ratio) })
            .collect_vec();
        if !is_few && 4 * classes.iter().filter(|&&class| class > 0).count() < classes.len() {
            classes.fill(0);
        }
        let of_class = |class: u32| {
            let members = channels.iter().zip(&classes).filter(|(_, own)| **own == class).map(|(channel, _)| channel);
            let members = members.collect_vec();
            let name =
                if class == 0 { part.name.clone() } else { Some(name_channels(members.iter().map(|member| member.0))) };
            group(name, members.into_iter().flat_map(|(_, columns)| columns).copied().collect())
        };
        classes.iter().copied().sorted().dedup().map(of_class).collect()
    }
}

impl Sums {
    fn plus(self, other: &Self) -> Self {
        Self {
            about_zero: self.about_zero + other.about_zero,
            about_mean: self.about_mean + other.about_mean,
            about_median: self.about_median + other.about_median,
            noise: self.noise + other.noise,
        }
    }

    fn median(samples: &[Self]) -> Self {
        let of = |sum: fn(&Self) -> f64| median(&mut samples.iter().map(sum).collect_vec());
        Self {
            about_zero: of(|sums| sums.about_zero),
            about_mean: of(|sums| sums.about_mean),
            about_median: of(|sums| sums.about_median),
            noise: of(|sums| sums.noise),
        }
    }

    /// The figure of a median sample. One that is zero, or the same as most others, has no signal to judge by.
    fn median_decibels(&self) -> f64 {
        let varies = self.about_median > LEAST_VARIATION.powi(2) * self.about_zero;
        if self.about_zero == 0.0 || !varies {
            return BEST_DECIBELS;
        }
        let about_zero = decibels(self.about_zero, self.noise) + MEDIAN_ALLOWANCE;
        about_zero.min(decibels(self.about_median, self.noise) + MEDIAN_OFFSET_ALLOWANCE)
    }
}

fn is_number(value: f32) -> bool {
    value > MASKED && value.is_finite()
}

/// The upper one of an even count.
fn median(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() / 2, f64::total_cmp).1
}

fn mean_variance(centres: &[Centre], columns: impl ExactSizeIterator<Item = usize>) -> f64 {
    let count = columns.len() as f64;
    columns.map(|column| centres[column].variance).sum::<f64>() / count
}

/// How many times the deviation falls by `ratio` on the way from the widest. A constant goes with the widest, and so
/// does one that has only float32's rounding on it, such as the last imaginary part of a real signal's spectrum.
fn size_class(variance: f64, widest: f64, ratio: f64) -> u32 {
    if variance > LEAST_VARIATION.powi(2) * widest { (widest / variance).sqrt().log(ratio) as u32 } else { 0 }
}

fn name_channels(channels: impl ExactSizeIterator<Item = usize>) -> String {
    const SHOWN: usize = 4;
    match (channels.len(), channels.take(SHOWN).join(", ")) {
        (1, listed) => format!("channel {listed}"),
        (..=SHOWN, listed) => format!("channels {listed}"),
        (count, listed) => format!("channels {listed} and {} more", count - SHOWN),
    }
}
