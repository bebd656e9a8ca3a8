//! A streaming histogram whose bins are fixed in advance, so that two of them merge exactly.

/// Bins are the leading bits of the float: 32 to each power of two, from 2⁻²⁴ to 2²⁴, for each sign.
const MANTISSA_BITS: u32 = 5;
const SHIFT: u32 = 23 - MANTISSA_BITS;
const FIRST: u32 = (127 - 24) << MANTISSA_BITS;
const PER_SIGN: usize = 48 << MANTISSA_BITS;

/// Counting is slower than inference, so larger tensors are sampled.
const MOST_PER_TENSOR: usize = 8192;

/// Counts of the nonzero values. Zero is left out, since every scale holds it exactly.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    /// Positive bins by growing magnitude, then negative ones likewise. The first of each is unused.
    counts: Vec<u64>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: vec![0; 2 * PER_SIGN] }
    }
}

impl Histogram {
    /// From the pairs that [`Histogram::counts`] gives; `None` if a bin does not exist.
    pub fn from_counts(counts: impl IntoIterator<Item = (usize, u64)>) -> Option<Self> {
        let mut histogram = Self::default();
        for (bin, count) in counts {
            *histogram.counts.get_mut(bin)? = count;
        }
        Some(histogram)
    }

    /// The number and count of each bin that is not empty.
    pub fn counts(&self) -> impl Iterator<Item = (usize, u64)> {
        self.counts.iter().copied().enumerate().filter(|&(bin, count)| count > 0 && bin % PER_SIGN > 0)
    }

    /// About what share of a tensor of this size is counted.
    pub(crate) fn coverage(elements: usize) -> f64 {
        (MOST_PER_TENSOR as f64 / elements as f64).min(1.0)
    }

    pub(super) fn add(&mut self, data: &[f32]) {
        // A stride that shares no factor with the size visits every channel and column alike.
        let is_coprime = |stride: &usize| {
            (2..=*stride).all(|factor| !stride.is_multiple_of(factor) || !data.len().is_multiple_of(factor))
        };
        let stride = (data.len().div_ceil(MOST_PER_TENSOR).max(1)..).find(is_coprime).unwrap_or(1);
        for value in data.iter().step_by(stride) {
            let magnitude = (value.abs().to_bits() >> SHIFT).saturating_sub(FIRST) as usize;
            self.counts[magnitude.min(PER_SIGN - 1) + usize::from(value.is_sign_negative()) * PER_SIGN] += 1;
        }
        (self.counts[0], self.counts[PER_SIGN]) = (0, 0);
    }

    pub(super) fn merged(mut self, other: &Self) -> Self {
        self.counts.iter_mut().zip(&other.counts).for_each(|(mine, theirs)| *mine = mine.saturating_add(*theirs));
        self
    }

    /// The middle and the count of each bin that is not empty, in ascending order.
    pub(crate) fn bins(&self) -> Vec<(f32, f64)> {
        let middle = |bin: usize| {
            let magnitude = f32::from_bits(((bin % PER_SIGN) as u32 + FIRST) << SHIFT | 1 << (SHIFT - 1));
            if bin < PER_SIGN { magnitude } else { -magnitude }
        };
        let mut bins: Vec<_> = self.counts().map(|(bin, count)| (middle(bin), count as f64)).collect();
        bins.sort_by(|a, b| a.0.total_cmp(&b.0));
        bins
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_are_within_two_percent_and_leave_zero_out() {
        let mut histogram = Histogram::default();
        histogram.add(&[0.0, 3.3, -0.007, 3.3, -0.0]);
        let [(low, 1.0), (high, 2.0)] = histogram.bins()[..] else { panic!("{:?}", histogram.bins()) };
        assert!((low / -0.007 - 1.0).abs() < 0.02 && (high / 3.3 - 1.0).abs() < 0.02);
    }
}
