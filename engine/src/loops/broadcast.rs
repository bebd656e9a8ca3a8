//! A function of two operands that broadcast.

use bytemuck::Pod;

use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::simd::map;
use crate::walk::{Axis, Walk};

/// A short operand, such as one value a channel, is repeated up to this length so that vectors are full.
const LINE: usize = 512;

/// Sets each output to `combine` of its operands, which must be marked `#[inline(always)]` unless it is tiny.
pub(crate) fn pairwise<T: Pod, U: Pod>(
    task: &Task,
    combine: impl Fn(T, T) -> U + Copy + Send + Sync + 'static,
) -> Routine {
    let processor = task.processor;
    let lines = Lines::new(Walk::broadcast(&task.output().shape, [&task.input(0).shape, &task.input(1).shape]));
    routine(move |inputs, outputs| {
        lines.run([cast(inputs[0]), cast(inputs[1])], cast_mut(outputs[0]), &|[a, b], output| {
            processor.vectorize(
                #[inline(always)]
                move || combine_line(a, b, output, combine),
            );
        });
        Ok(())
    })
}

#[inline(always)]
fn combine_line<T: Copy, U>(a: &[T], b: &[T], output: &mut [U], combine: impl Fn(T, T) -> U) {
    match (a, b) {
        (_, &[b]) => map(
            a,
            output,
            #[inline(always)]
            |a| combine(a, b),
        ),
        (&[a], _) => map(
            b,
            output,
            #[inline(always)]
            |b| combine(a, b),
        ),
        _ => {
            for ((output, &a), &b) in output.iter_mut().zip(a).zip(b) {
                *output = combine(a, b);
            }
        }
    }
}

/// Fills a line of the output from two operands, each as long as it or a single element.
type CombineLine<'a, T, U> = &'a dyn Fn([&[T]; 2], &mut [U]);

struct Lines {
    walk: Walk<2>,
    /// The axis along which one operand repeats a short run while the other goes on.
    repeats: Option<Axis<2>>,
}

impl Lines {
    fn new(mut walk: Walk<2>) -> Self {
        let Axis { size, steps } = walk.inner;
        let is_short = steps == [1, 1] && size <= LINE / 2;
        let repeats =
            walk.outer.pop_if(|axis| is_short && [[0, size as isize], [size as isize, 0]].contains(&axis.steps));
        Self { walk, repeats }
    }

    fn run<T: Pod, U>(&self, operands: [&[T]; 2], output: &mut [U], combine: CombineLine<T, U>) {
        let Axis { size, steps } = self.walk.inner;
        let Some(repeats) = self.repeats else {
            for (starts, output) in self.walk.runs().zip(output.chunks_exact_mut(size)) {
                combine(
                    [0, 1].map(|side| &operands[side][starts[side]..][..if steps[side] == 0 { 1 } else { size }]),
                    output,
                );
            }
            return;
        };
        let short = usize::from(repeats.steps[1] == 0);
        let repeated = &mut [T::zeroed(); LINE][..size * (LINE / size).min(repeats.size)];
        for (starts, output) in self.walk.runs().zip(output.chunks_exact_mut(size * repeats.size)) {
            repeated
                .chunks_exact_mut(size)
                .for_each(|run| run.copy_from_slice(&operands[short][starts[short]..][..size]));
            let lines = operands[1 - short][starts[1 - short]..].chunks(repeated.len());
            for (line, output) in lines.zip(output.chunks_mut(repeated.len())) {
                let mut pair = [&line[..output.len()]; 2];
                pair[short] = &repeated[..output.len()];
                combine(pair, output);
            }
        }
    }
}
