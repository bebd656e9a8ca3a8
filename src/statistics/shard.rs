//! One of several equal parts of the samples.

use std::fmt;
use std::str::FromStr;

use quantize_graph::Error;
use serde::{Deserialize, Serialize};

/// Every `count`th sample. As text, `I/N`.
///
/// Shards may be counted from 0 or from 1: `0/4` and `4/4` are the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Shard {
    count: usize,
    remainder: usize,
}

impl Shard {
    /// All of the samples.
    pub const WHOLE: Self = Self { count: 1, remainder: 0 };

    /// Shard `index` of `count`.
    pub fn new(index: usize, count: usize) -> Result<Self, crate::Error> {
        if count == 0 || index > count {
            return Err(no_shard(&format!("{index}/{count}")));
        }
        Ok(Self { count, remainder: index % count })
    }

    /// Its numbers among those below `total`.
    pub(super) fn of(self, total: usize) -> Vec<usize> {
        (self.remainder..total).step_by(self.count).collect()
    }

    pub(super) fn share(self) -> f64 {
        1.0 / self.count as f64
    }

    /// Whether some sample is in both: just when the remainders agree modulo the counts' common divisor.
    pub(super) fn overlaps(self, other: Self) -> bool {
        let (mut divisor, mut rest) = (self.count, other.count);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        self.remainder % divisor == other.remainder % divisor
    }
}

fn no_shard(text: &str) -> crate::Error {
    crate::Error(Error::options(format!("{text} is not a shard")).help("give I/N, with I at most N, as in 2/4"))
}

impl FromStr for Shard {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        numbers.map_or_else(|| Err(no_shard(text)), |(index, count)| Self::new(index, count))
    }
}

impl TryFrom<String> for Shard {
    type Error = crate::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Shard> for String {
    fn from(shard: Shard) -> Self {
        shard.to_string()
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.remainder, self.count)
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn shards_overlap_just_when_they_share_a_sample() {
        let shards = (1..=6).flat_map(|count| (0..=count).map(move |index| Shard::new(index, count).unwrap()));
        for (a, b) in shards.clone().cartesian_product(shards) {
            assert_eq!(a.overlaps(b), a.of(60).iter().any(|sample| b.of(60).contains(sample)), "{a} and {b}");
        }
    }
}
