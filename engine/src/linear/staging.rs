//! The copy of an input that a product reads: converted to terms, with zeros around the image.

use crate::simd::{Processor, map};

pub(super) struct Staging {
    /// Batch, height, width and channels of the input.
    pub shape: [usize; 4],
    /// Rows and columns of zeros before and after the image.
    pub margins: [[usize; 2]; 2],
    /// The channels of one group.
    pub depth: usize,
    /// The same, rounded up to whole words.
    pub padded_depth: usize,
}

impl Staging {
    pub fn padded_shape(&self) -> [usize; 4] {
        let ([batch, height, width, channels], [[top, bottom], [left, right]]) = (self.shape, self.margins);
        [batch, top + height + bottom, left + width + right, channels / self.depth * self.padded_depth]
    }

    pub fn terms(&self) -> usize {
        self.padded_shape().into_iter().fold(1, usize::saturating_mul)
    }

    pub fn is_dense(&self) -> bool {
        self.padded_shape() == self.shape
    }

    /// `margin` is the term that stands for zero.
    pub fn fill<T: Copy, U: Copy + Default>(
        &self,
        processor: Processor,
        x: &[T],
        convert: impl Fn(T) -> U + Copy,
        margin: U,
        staged: &mut [U],
    ) {
        if self.is_dense() {
            return processor.map(x, staged, convert);
        }
        let ([_, height, width, channels], [_, rows, columns, padded]) = (self.shape, self.padded_shape());
        let [[top, _], [left, _]] = self.margins;
        let mut lines = x.chunks_exact(width * channels);
        for (row, staged) in (0..rows).cycle().zip(staged.chunks_exact_mut(columns * padded)) {
            let Some(line) = (top..top + height).contains(&row).then(|| lines.next()).flatten() else {
                staged.fill(margin);
                continue;
            };
            let (before, rest) = staged.split_at_mut(left * padded);
            let (staged, after) = rest.split_at_mut(width * padded);
            before.fill(margin);
            after.fill(margin);
            match self.depth {
                depth if depth == self.padded_depth => processor.map(line, staged, convert),
                // Known lengths unroll, and these are the lengths of grey and colour pixels.
                1 => pad_runs(line, 1, convert, staged),
                3 => pad_runs(line, 3, convert, staged),
                depth => pad_runs(line, depth, convert, staged),
            }
        }
    }
}

/// Converts runs of `depth` elements, and puts a zero after each.
#[inline(always)]
pub(super) fn pad_runs<T: Copy, U: Default>(x: &[T], depth: usize, convert: impl Fn(T) -> U + Copy, padded: &mut [U]) {
    for (run, padded) in x.chunks_exact(depth).zip(padded.chunks_exact_mut(depth + 1)) {
        map(run, padded, convert);
        padded[depth] = U::default();
    }
}
