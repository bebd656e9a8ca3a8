//! A histogram that needs no bounds in advance: when values outgrow it, its bins double in width.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const MAX_BINS: f64 = 128.0;

/// How many values fell into each of some equal bins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Histogram {
    /// Where the first bin starts.
    pub start: f64,
    /// The width of each bin.
    pub width: f64,
    /// One for each bin.
    pub counts: Vec<u64>,
}

/// Bin `i` starts at `i · width`, and the width is a power of two.
#[derive(Default)]
pub(super) struct Bins {
    width: f64,
    counts: BTreeMap<i64, u64>,
}

impl Bins {
    /// `span` holds zero, and every finite value of this call and of those before it.
    pub fn add(&mut self, values: &[f32], span: (f32, f32)) {
        let (low, high) = (f64::from(span.0), f64::from(span.1));
        let width = ((high - low).max(f32::MIN_POSITIVE.into()) / MAX_BINS).log2().ceil().exp2();
        for (bin, count) in std::mem::take(&mut self.counts) {
            *self.counts.entry((bin as f64 * self.width / width).floor() as i64).or_default() += count;
        }
        self.width = width;

        let first = (low / width).floor();
        let mut counts = vec![0; MAX_BINS as usize + 2];
        for &value in values.iter().filter(|value| value.is_finite()) {
            counts[(f64::from(value) / width - first) as usize] += 1;
        }
        for (bin, count) in (first as i64..).zip(counts).filter(|(_, count)| *count > 0) {
            *self.counts.entry(bin).or_default() += count;
        }
    }

    pub fn histogram(&self) -> Histogram {
        let (Some(&first), Some(&last)) = (self.counts.keys().next(), self.counts.keys().next_back()) else {
            return Histogram::default();
        };
        let counts = (first..=last).map(|bin| self.counts.get(&bin).copied().unwrap_or(0)).collect();
        Histogram { start: first as f64 * self.width, width: self.width, counts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_bins_as_the_histogram_widens() {
        let mut bins = Bins::default();
        bins.add(&[0.0], (0.0, 0.0));
        bins.add(&[-0.1, 0.5, f32::NAN], (-0.1, 0.5));
        bins.add(&[200.0], (-0.1, 200.0));
        let Histogram { start, width, counts } = bins.histogram();
        assert_eq!((start, width, counts.len()), (-2.0, 2.0, 102));
        assert_eq!([counts[0], counts[1], counts[101], counts.iter().sum()], [1, 2, 1, 4]);
    }
}
