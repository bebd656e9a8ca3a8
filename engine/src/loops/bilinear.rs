//! Bilinear resizing: across each input row once, then down between two such rows.

use bytemuck::Pod;
use quantize_graph::Result;

use crate::buffer::with_scratch;
use crate::simd::Processor;

/// The compiler makes one or two vectors of this many channels.
const BLOCK: usize = 8;

/// `N` is the type in which pixels blend.
pub(crate) struct Bilinear<N> {
    pub processor: Processor,
    /// Of the input.
    pub shape: [usize; 4],
    /// For each output row, the two input rows around it and its distance from the first.
    pub rows: Vec<([usize; 2], N)>,
    pub columns: Vec<([usize; 2], N)>,
}

impl<N: Pod> Bilinear<N> {
    /// `blend` takes two values and a distance. `finish` takes a value that was blended twice.
    pub fn run<T: Copy + Into<N>>(
        &self,
        x: &[T],
        output: &mut [T],
        blend: impl Fn(N, N, N) -> N + Copy,
        finish: impl Fn(N) -> T + Copy,
    ) -> Result<()> {
        let [_, height, width, channels] = self.shape;
        let length = self.columns.len() * channels;
        with_scratch(2 * length, |scratch: &mut [N]| {
            let mut held = [usize::MAX; 2];
            let targets = output.chunks_exact_mut(length).zip(self.rows.iter().cycle());
            for (index, (output, &(pair, down))) in targets.enumerate() {
                // Neighbouring rows never have the same parity, so they never evict each other.
                for row in pair {
                    let line = index / self.rows.len() * height + row;
                    if std::mem::replace(&mut held[row % 2], line) != line {
                        self.stretch(&x[line * width * channels..], &mut scratch[row % 2 * length..][..length], blend);
                    }
                }
                let [above, below] = pair.map(|row| &scratch[row % 2 * length..][..length]);
                self.processor.vectorize(
                    #[inline(always)]
                    move || {
                        for ((output, &above), &below) in output.iter_mut().zip(above).zip(below) {
                            *output = finish(blend(above, below, down));
                        }
                    },
                );
            }
            Ok(())
        })
    }

    fn stretch<T: Copy + Into<N>>(&self, line: &[T], stretched: &mut [N], blend: impl Fn(N, N, N) -> N) {
        let channels = self.shape[3];
        self.processor.vectorize(
            #[inline(always)]
            move || {
                for (pixel, &([left, right], across)) in stretched.chunks_exact_mut(channels).zip(&self.columns) {
                    let (left, right) = (&line[left * channels..][..channels], &line[right * channels..][..channels]);
                    if channels < BLOCK {
                        for at in 0..channels {
                            pixel[at] = blend(left[at].into(), right[at].into(), across);
                        }
                        continue;
                    }
                    for block in 0..channels.div_ceil(BLOCK) {
                        let start = crate::simd::vector_start(block, BLOCK, channels);
                        let (left, right) = (&left[start..][..BLOCK], &right[start..][..BLOCK]);
                        let mut blended = [N::zeroed(); BLOCK];
                        for at in 0..BLOCK {
                            blended[at] = blend(left[at].into(), right[at].into(), across);
                        }
                        pixel[start..][..BLOCK].copy_from_slice(&blended);
                    }
                }
            },
        );
    }
}
