//! Finds how a number follows from the sizes of tensors, given both at several sizes of the model.
//!
//! The simplest formula that fits all of those wins. Whoever asks must check it at further sizes.

use itertools::{Itertools, iproduct};
use quantize_graph::Binary;

/// One number for each size that the model was converted at.
pub(super) type Series = Vec<i64>;

const MAX_DIVISOR: i64 = 64;
const MAX_FACTOR: i64 = 8;
/// Of more sizes, only so many are combined in threes.
const MAX_TRIPLED_SIZES: usize = 24;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Formula {
    Number(i64),
    /// By its place among the known sizes.
    Size(usize),
    Binary(Binary, Box<Formula>, Box<Formula>),
}

impl Formula {
    /// The first `own` of the `sizes` are those of the op's operand, which alone may be padded to a multiple.
    pub fn fit(wanted: &[i64], sizes: &[Series], own: usize) -> Option<Self> {
        if let Ok(&number) = wanted.iter().all_equal_value() {
            return Some(Self::Number(number));
        }
        let singles = (0..sizes.len()).map(Self::Size).collect_vec();
        let pairs = iproduct!([Binary::Mul, Binary::Sub, Binary::Add], &singles, &singles)
            .map(|(kind, a, b)| a.clone().with(kind, b.clone()));
        let few = singles.iter().take(MAX_TRIPLED_SIZES).cloned();
        let triples = few.tuple_combinations().map(|(a, b, c)| a.with(Binary::Mul, b).with(Binary::Mul, c));
        let combined = pairs.chain(triples).collect_vec();
        let first = |terms: &[Self], fit: fn(&Self, &[i64], &[i64]) -> Option<Self>| {
            let values = |term: &Self| (0..wanted.len()).map(|at| term.value(sizes, at)).collect::<Option<Series>>();
            terms.iter().find_map(|term| fit(term, &values(term)?, wanted))
        };
        first(&singles, Self::same)
            .or_else(|| first(&singles, Self::linear))
            .or_else(|| first(&combined, Self::same))
            .or_else(|| first(&singles, Self::clipped))
            .or_else(|| first(&singles[..own], Self::padding))
            .or_else(|| first(&singles, Self::quotient))
            .or_else(|| first(&combined, Self::linear))
            .or_else(|| first(&combined, Self::quotient))
    }

    fn value(&self, sizes: &[Series], at: usize) -> Option<i64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Size(size) => Some(sizes[*size][at]),
            Self::Binary(kind, a, b) => {
                let (a, b) = (a.value(sizes, at)?, b.value(sizes, at)?);
                let value = match kind {
                    Binary::Add => a + b,
                    Binary::Sub => a - b,
                    Binary::Mul => a * b,
                    Binary::Minimum => a.min(b),
                    Binary::Maximum => a.max(b),
                    Binary::FloorDiv => a.div_euclid(b),
                    _ => a.rem_euclid(b),
                };
                i32::try_from(value).ok().map(i64::from)
            }
        }
    }

    fn with(self, kind: Binary, other: Self) -> Self {
        match (kind, &other) {
            (Binary::Add, Self::Number(0)) | (Binary::Mul | Binary::FloorDiv, Self::Number(1)) => self,
            _ => Self::Binary(kind, Box::new(self), Box::new(other)),
        }
    }

    /// `⌊(factor · self + offset) / divisor⌋`.
    fn affine(&self, factor: i64, offset: i64, divisor: i64) -> Self {
        self.clone()
            .with(Binary::Mul, Self::Number(factor))
            .with(Binary::Add, Self::Number(offset))
            .with(Binary::FloorDiv, Self::Number(divisor))
    }

    fn same(&self, values: &[i64], wanted: &[i64]) -> Option<Self> {
        (values == wanted).then(|| self.clone())
    }

    /// The line through all the points, whose slope may be a fraction.
    fn linear(&self, values: &[i64], wanted: &[i64]) -> Option<Self> {
        let other = values.iter().position(|value| *value != values[0])?;
        let (rise, run) = (wanted[other] - wanted[0], values[other] - values[0]);
        let common = greatest_common_divisor(rise, run) * run.signum();
        let (factor, divisor) = (rise / common, run / common);
        let offsets = values.iter().zip(wanted).map(|(value, wanted)| wanted * divisor - factor * value);
        let offset = offsets.into_iter().all_equal_value().ok().filter(|&offset| i32::try_from(offset).is_ok())?;
        // Sizes that are all even would put a rounded half on a line too.
        (divisor == 1 || offset == 0).then(|| self.affine(factor, offset, divisor))
    }

    /// It or its negative plus a constant, up to or from a limit, as in `x[:64]` and `x[-64:]`.
    fn clipped(&self, values: &[i64], wanted: &[i64]) -> Option<Self> {
        let (least, most) = wanted.iter().copied().minmax().into_option()?;
        iproduct!([(Binary::Minimum, most), (Binary::Maximum, least)], [1, -1]).find_map(|((kind, limit), sign)| {
            let offsets = values.iter().zip(wanted).filter(|(_, wanted)| **wanted != limit);
            let offset = offsets.map(|(value, wanted)| wanted - sign * value).all_equal_value().ok()?;
            let clip = if kind == Binary::Minimum { i64::min } else { i64::max };
            let fits = values.iter().zip(wanted).all(|(value, &wanted)| clip(sign * value + offset, limit) == wanted);
            fits.then(|| self.affine(sign, offset, 1).with(kind, Self::Number(limit)))
        })
    }

    /// A rounded fraction of it, or a multiple of one.
    fn quotient(&self, values: &[i64], wanted: &[i64]) -> Option<Self> {
        let step = wanted.iter().fold(0, |step, each| greatest_common_divisor(step, each - wanted[0]));
        let rest = wanted[0].rem_euclid(step);
        let counts = wanted.iter().map(|wanted| (wanted - rest) / step).collect_vec();
        let fractions = iproduct!((1..=MAX_FACTOR).flat_map(|factor| [factor, -factor]), 2..=MAX_DIVISOR);
        fractions.into_iter().find_map(|(factor, divisor)| {
            let lowest = values.iter().zip(&counts).map(|(value, count)| count * divisor - factor * value);
            let (least, most) = lowest.minmax().into_option().map(|(min, max)| (max, min + divisor - 1))?;
            // Where the sizes leave the offset in doubt, only rounding down and rounding up are likely.
            let mut offsets = [0, divisor - 1].into_iter().chain((least == most).then_some(least));
            let offset = offsets.find(|offset| (least..=most).contains(offset))?;
            Some(self.affine(factor, offset, divisor).affine(step, rest, 1))
        })
    }

    /// What it lacks of a multiple or exceeds one by, plus a constant, or half of that.
    fn padding(&self, values: &[i64], wanted: &[i64]) -> Option<Self> {
        iproduct!(2..=MAX_DIVISOR, [1, 2], [-1, 1]).find_map(|(multiple, parts, sign)| {
            let lacking = |value: &i64, phase: i64| (sign * value + phase).rem_euclid(multiple);
            let fits = |&(phase, base): &(i64, i64)| {
                values
                    .iter()
                    .zip(wanted)
                    .all(|(value, &wanted)| (base + lacking(value, phase)).div_euclid(parts) == wanted)
            };
            let bases =
                |phase| (0..parts).map(move |rest| (phase, wanted[0] * parts + rest - lacking(&values[0], phase)));
            let (phase, base) = (0..multiple).flat_map(bases).find(fits)?;
            Some(self.affine(sign, phase, 1).with(Binary::FloorMod, Self::Number(multiple)).affine(1, base, parts))
        })
    }
}

fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fitted_formula_holds_at_sizes_that_it_has_not_seen() {
        let truths: [fn(i64, i64) -> i64; 11] = [
            |h, _| 2 * h - 1,
            |h, w| 3 * h * w,
            |h, w| (h - w).div_euclid(2),
            |_, w| (w + 1) / 2,
            |h, _| h / 4 * 4,
            |h, _| (-h).rem_euclid(7),
            |_, w| (3 + (-w).rem_euclid(2)) / 2,
            |h, _| h * 3 / 4,
            |h, w| h + w + 1,
            |h, _| h.min(200),
            |_, w| (256 - w).max(0),
        ];
        let (heights, widths) =
            (vec![224, 225, 171, 300, 146, 259, 198, 333, 187], vec![224, 161, 318, 203, 290, 149, 256, 175, 232]);
        for (number, truth) in truths.into_iter().enumerate() {
            let wanted = heights.iter().zip(&widths).map(|(&h, &w)| truth(h, w)).collect_vec();
            let formula = Formula::fit(&wanted, &[heights.clone(), widths.clone()], 2).unwrap();
            for (h, w) in iproduct!(1..40, 500..510) {
                assert_eq!(formula.value(&[vec![h], vec![w]], 0), Some(truth(h, w)), "{number}: {formula:?}");
            }
        }
        assert_eq!(Formula::fit(&[5, 91, 2, 40, 7, 7, 63, 18, 1], &[heights, widths], 2), None);
    }
}
