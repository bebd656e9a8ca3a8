//! A reduction over axes that are next to each other.

use crate::simd::Processor;

/// Independent partial results: enough for two of the widest vectors.
const PARTS: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct Folding {
    processor: Processor,
    /// The elements that make one result.
    pub count: usize,
    /// How far apart they are.
    step: usize,
}

impl Folding {
    /// Gives nothing if an axis that is kept lies between the reduced ones.
    pub fn new(processor: Processor, shape: &[usize], axes: &[usize]) -> Option<Self> {
        let (first, last) = (*axes.first()?, *axes.last()?);
        let is_solid = (first..last).all(|axis| axes.contains(&axis) || shape[axis] == 1);
        let (count, step) = (shape[first..=last].iter().product(), shape[last + 1..].iter().product());
        is_solid.then_some(Self { processor, count, step })
    }

    /// `combine` must not mind the order of its operands.
    pub fn run<T: Copy + Into<R>, R: Copy>(self, x: &[T], results: &mut [R], identity: R, combine: impl Fn(R, R) -> R) {
        self.processor.vectorize(
            #[inline(always)]
            move || {
                for (block, results) in x.chunks_exact(self.count * self.step).zip(results.chunks_exact_mut(self.step))
                {
                    if self.step > 1 {
                        results.fill(identity);
                        fold_rows(block, results, &combine);
                        continue;
                    }
                    let (rows, rest) = block.split_at(block.len() / PARTS * PARTS);
                    let mut result = identity;
                    if !rows.is_empty() {
                        let mut parts = [identity; PARTS];
                        fold_rows(rows, &mut parts, &combine);
                        let (low, high) = parts.split_at_mut(PARTS / 4);
                        fold_rows::<R, R>(high, low, &combine);
                        result = low.iter().fold(result, |result, &part| combine(result, part));
                    }
                    results[0] = rest.iter().fold(result, |result, &value| combine(result, value.into()));
                }
            },
        );
    }
}

#[inline(always)]
fn fold_rows<T: Copy + Into<R>, R: Copy>(rows: &[T], results: &mut [R], combine: &impl Fn(R, R) -> R) {
    for row in rows.chunks_exact(results.len()) {
        for (result, &value) in results.iter_mut().zip(row) {
            *result = combine(*result, value.into());
        }
    }
}
