//! Gives up a few outliers for finer steps everywhere else.

use super::Range;
use crate::Method;
use crate::calibration::Histogram;

type Bins = [(f32, f64)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Clipping {
    /// Keeps 99.99% of the values at each end.
    Percentile,
    /// Least squared error. Clipping counts `penalty` times, because its errors all point one way
    /// and add up downstream, where rounding errors cancel.
    Mse { penalty: f64 },
    /// Least Kullback-Leibler divergence between the values and their quantized form.
    Entropy,
}

impl Clipping {
    pub fn of(method: Method) -> Option<Self> {
        match method {
            Method::MinMax => None,
            Method::Percentile => Some(Self::Percentile),
            Method::Mse => Some(Self::Mse { penalty: 4.0 }),
            Method::Entropy => Some(Self::Entropy),
        }
    }

    pub(super) fn narrow(self, range: Range, histogram: &Histogram, elements: usize) -> Range {
        let range = range.with_zero();
        // Values beyond the range saturate in the consumer anyway.
        let bins: Vec<_> =
            histogram.bins().into_iter().map(|(value, count)| (value.clamp(range.min, range.max), count)).collect();
        match self {
            _ if bins.is_empty() || range.width() == 0.0 => range,
            Self::Percentile => percentile(range, &bins),
            Self::Mse { penalty } => {
                // The histogram is of a part of the data, and may have missed the extremes.
                let extremes = [range.min, range.max].map(|end| (end, Histogram::coverage(elements) / 4.0));
                let bins = [&bins[..], &extremes].concat();
                search(range, |candidate| squared_error(candidate, &bins, penalty))
            }
            Self::Entropy => search(range, |candidate| divergence(candidate, &bins)),
        }
    }
}

fn percentile(range: Range, bins: &Bins) -> Range {
    let spared = 1e-4 * bins.iter().map(|(_, count)| count).sum::<f64>();
    let end = |bins: &mut dyn Iterator<Item = &(f32, f64)>| {
        let mut passed = 0.0;
        bins.map(|&(value, count)| (value, count)).find(|(_, count)| {
            passed += count;
            passed > spared
        })
    };
    match (end(&mut bins.iter()), end(&mut bins.iter().rev())) {
        // The factor reaches from a bin's middle to its outer edge.
        (Some((min, _)), Some((max, _))) => Range::new(min, max).with_zero().scaled(1.016).clamped(range),
        _ => range,
    }
}

/// Shrinks each end in turn, by up to a factor of 16, to where `cost` is least.
fn search(whole: Range, cost: impl Fn(Range) -> f64) -> Range {
    let factors = (0..=64).map(|step| (-step as f32 / 16.0).exp2());
    let cheapest = |candidates: &mut dyn Iterator<Item = Range>| {
        candidates
            .map(|range| (cost(range), range))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map_or(whole, |(_, range)| range)
    };
    (0..2).fold(whole, |best, _| {
        let best = cheapest(&mut factors.clone().map(|factor| Range::new(best.min, whole.max * factor)));
        cheapest(&mut factors.clone().map(|factor| Range::new(whole.min * factor, best.max)))
    })
}

fn squared_error(range: Range, bins: &Bins, penalty: f64) -> f64 {
    let rounding = (f64::from(range.width()) / 255.0).powi(2) / 12.0;
    let error = |&(value, count): &(f32, f64)| {
        let clipped = f64::from(value - value.clamp(range.min, range.max));
        count * (rounding.min(f64::from(value).powi(2)) + penalty * clipped * clipped)
    };
    bins.iter().map(error).sum()
}

/// The quantized distribution spreads each level's share evenly over its bins' widths, and lacks the
/// clipped values, which the reference piles up in its outermost bins.
fn divergence(range: Range, bins: &Bins) -> f64 {
    let (first, last) = (bins.partition_point(|bin| bin.0 < range.min), bins.partition_point(|bin| bin.0 <= range.max));
    let total = |bins: &Bins| bins.iter().map(|(_, count)| count).sum::<f64>();
    let (inside, all) = (&bins[first..last], total(bins));
    let (kept, below, above) = (total(inside), total(&bins[..first]), total(&bins[last..]));
    if inside.len() < 2 {
        return f64::INFINITY;
    }
    let level = |value: f32| (value * 255.0 / range.width()).round();
    let (mut sum, mut position) = (0.0, 0);
    for merged in inside.chunk_by(|a, b| level(a.0) == level(b.0)) {
        // A bin's width is in proportion to its magnitude.
        let density =
            total(merged) / merged.iter().map(|bin| f64::from(bin.0.abs())).sum::<f64>().max(f64::MIN_POSITIVE);
        for &(value, count) in merged {
            position += 1;
            let piled = if position == 1 {
                below
            } else if position == inside.len() {
                above
            } else {
                0.0
            };
            let (reference, quantized) = ((count + piled) / all, density * f64::from(value.abs()) / kept);
            sum += if value == 0.0 { 0.0 } else { reference * (reference / quantized).ln() };
        }
    }
    sum
}
