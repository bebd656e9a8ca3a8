//! A streaming histogram whose bins are fixed in advance, so that two of them merge exactly.

use itertools::Itertools;

/// Bins are the leading bits of the float: 32 to each power of two, from 2⁻²⁴ to 2²⁴, for each sign.
const MANTISSA_BITS: u32 = 5;
const SHIFT: u32 = 23 - MANTISSA_BITS;
const FIRST: u32 = (127 - 24) << MANTISSA_BITS;
const PER_SIGN: usize = 48 << MANTISSA_BITS;

/// Counting is slower than inference, so larger tensors are sampled.
const MOST_PER_TENSOR: usize = 8192;

/// Repacking visits every bin, so it waits for this many values.
const MOST_PENDING: usize = 512;

/// A count for every bin: positive bins by growing magnitude, then negative ones likewise. The first of each is unused.
type Counts = [u64; 2 * PER_SIGN];

/// Counts of the nonzero values. Zero is left out, since every scale holds it exactly.
///
/// An unrolled model has tens of thousands of small tensors, so a histogram takes only about two bytes for each bin
/// that is in use.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// For each bin that is not empty, as LEB128 numbers: its distance from the one before, and its count.
    packed: Box<[u8]>,
    /// The bins of the values that are not in `packed` yet.
    pending: Vec<u16>,
}

impl PartialEq for Histogram {
    fn eq(&self, other: &Self) -> bool {
        self.counts().eq(other.counts())
    }
}

impl Histogram {
    /// From the pairs that [`Histogram::counts`] gives; `None` if a bin does not exist.
    pub fn from_counts(pairs: &[(usize, u64)]) -> Option<Self> {
        let mut counts = [0; 2 * PER_SIGN];
        for &(bin, count) in pairs {
            *counts.get_mut(bin)? = count;
        }
        Some(Self::pack(&counts))
    }

    /// The number and count of each bin that is not empty.
    pub fn counts(&self) -> impl Iterator<Item = (usize, u64)> + use<> {
        Vec::from_iter(bins_in_use(&self.unpack())).into_iter()
    }

    fn pack(counts: &Counts) -> Self {
        let (mut packed, mut previous) = (Vec::new(), 0);
        for (bin, count) in bins_in_use(counts) {
            for number in [(bin - previous) as u64, count] {
                leb128::write::unsigned(&mut packed, number).expect("a vector takes any bytes");
            }
            previous = bin;
        }
        Self { packed: packed[..].into(), pending: Vec::new() }
    }

    fn unpack(&self) -> Counts {
        let mut counts = [0; 2 * PER_SIGN];
        let (mut packed, mut bin) = (&self.packed[..], 0);
        let numbers = std::iter::from_fn(|| leb128::read::unsigned(&mut packed).ok());
        for (distance, count) in numbers.tuples() {
            bin += distance as usize;
            counts[bin] = count;
        }
        self.pending.iter().for_each(|&bin| counts[usize::from(bin)] += 1);
        counts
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
        let bins = data.iter().step_by(stride).map(|&value| bin_of(value));
        if self.pending.len() + bins.len() <= MOST_PENDING {
            self.pending.extend(bins);
            return;
        }
        let mut counts = self.unpack();
        bins.for_each(|bin| counts[usize::from(bin)] += 1);
        *self = Self::pack(&counts);
    }

    /// The same counts, in the least room.
    pub(super) fn settled(self) -> Self {
        Self::pack(&self.unpack())
    }

    pub(super) fn merged(self, other: &Self) -> Self {
        let mut counts = self.unpack();
        other.counts().for_each(|(bin, count)| counts[bin] = counts[bin].saturating_add(count));
        Self::pack(&counts)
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

fn bin_of(value: f32) -> u16 {
    let magnitude = (value.abs().to_bits() >> SHIFT).saturating_sub(FIRST) as usize;
    (magnitude.min(PER_SIGN - 1) + usize::from(value.is_sign_negative()) * PER_SIGN) as u16
}

fn bins_in_use(counts: &Counts) -> impl Iterator<Item = (usize, u64)> {
    counts.iter().copied().enumerate().filter(|&(bin, count)| count > 0 && bin % PER_SIGN > 0)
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

    #[test]
    fn counts_do_not_depend_on_how_the_values_are_grouped() {
        let values = (0..5000).map(|index| (index as f32).sin() * 100.0).collect_vec();
        let (mut at_once, mut piecemeal) = (Histogram::default(), Histogram::default());
        at_once.add(&values);
        values.chunks(7).for_each(|piece| piecemeal.add(piece));
        assert_eq!(at_once, piecemeal);
        assert_eq!(piecemeal.counts().map(|(_, count)| count).sum::<u64>(), 4999);
    }

    #[test]
    fn any_count_survives_packing() {
        let pairs = [(1, u64::MAX), (200, 1), (2 * PER_SIGN - 1, 128)];
        assert!(Histogram::from_counts(&pairs).unwrap().counts().eq(pairs));
        assert_eq!(Histogram::from_counts(&[(2 * PER_SIGN, 1)]), None);
    }
}
