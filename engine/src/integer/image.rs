//! Pools and bilinear resizing, which work on raw levels.

use quantize_graph::{Pool, Window};

use super::{Output, is_wide};
use crate::buffer::{cast, cast_mut, with_scratch};
use crate::kernel::{Routine, Task, routine};
use crate::loops::Bilinear;
use crate::plain::pool_windows;
use crate::simd::map;
use crate::vector::Level;
use crate::walk::four;

pub(super) fn pool<T: Level>(task: &Task, kind: Pool, size: [usize; 2], window: Window, output: Output) -> Routine {
    let (processor, shape @ [_, height, width, channels]) = (task.processor, four(&task.input(0).shape));
    let (least, greatest) = (output.level::<T>(i32::MIN), output.level::<T>(i32::MAX));
    routine(move |inputs, outputs| {
        let (input, pixels) = (cast::<T>(inputs[0]), cast_mut::<T>(outputs[0]).chunks_exact_mut(channels));
        with_scratch(channels, |sums: &mut [i32]| {
            for ((item, rows, columns), pixel) in pool_windows(&shape, size, &window).zip(pixels) {
                let count = (rows.len() * columns.len()) as i32;
                let lines = rows.map(|row| {
                    &input[((item * height + row) * width + columns.start) * channels..][..columns.len() * channels]
                });
                if kind == Pool::Max {
                    pixel.fill(least);
                    processor.vectorize(
                        #[inline(always)]
                        || fold(lines, pixel, move |max, level| max.max(level).min(greatest)),
                    );
                } else {
                    sums.fill(0);
                    processor.vectorize(
                        #[inline(always)]
                        || fold(lines, sums, |sum, level| sum.wrapping_add(level.into())),
                    );
                    map(sums, pixel, |sum| {
                        output.level(output.affine.steps(sum.wrapping_add(sum.signum() * (count / 2)) / count))
                    });
                }
            }
            Ok(())
        })
    })
}

#[inline(always)]
fn fold<'a, T: Level, R: Copy>(lines: impl Iterator<Item = &'a [T]>, results: &mut [R], combine: impl Fn(R, T) -> R) {
    for line in lines {
        for tap in line.chunks_exact(results.len()) {
            for (result, &level) in results.iter_mut().zip(tap) {
                *result = combine(*result, level);
            }
        }
    }
}

/// The fraction bits of a position.
const BITS: i64 = 10;

pub(super) fn resize<T: Level>(
    task: &Task,
    size: [usize; 2],
    align_corners: bool,
    half_pixel_centers: bool,
) -> Routine {
    // A blend of int16 needs more than 32 bits.
    macro_rules! blending_in {
        ($number:ty) => {{
            let shape = four(&task.input(0).shape);
            let [rows, columns] = [0, 1].map(|axis| {
                let pairs = neighbours(shape[axis + 1] as i64, size[axis] as i64, align_corners, half_pixel_centers);
                pairs.map(|(pair, distance)| (pair, distance as $number)).collect()
            });
            let bilinear = Bilinear::<$number> { processor: task.processor, shape, rows, columns };
            routine(move |inputs, outputs| {
                let blend = |a: $number, b: $number, distance: $number| (a << BITS) + (b - a) * distance;
                let finish = |sum: $number| {
                    T::narrow(((sum + (1 << (2 * BITS - 1)) - <$number>::from(sum < 0)) >> (2 * BITS)) as i32)
                };
                bilinear.run(cast(inputs[0]), cast_mut(outputs[0]), blend, finish)
            })
        }};
    }
    if is_wide::<T>() { blending_in!(i64) } else { blending_in!(i32) }
}

/// For each of `to` pixels: the two of `from` pixels around it, and its distance from the first.
fn neighbours(
    from: i64,
    to: i64,
    align_corners: bool,
    half_pixel_centers: bool,
) -> impl Iterator<Item = ([usize; 2], i64)> {
    let shrink = i64::from(align_corners && to > 1);
    let scale = (((from - shrink) << BITS) + (to - shrink) / 2) / (to - shrink);
    (0..to).map(move |at| {
        let position = at * scale + if half_pixel_centers { scale / 2 - (1 << (BITS - 1)) } else { 0 };
        let position = position.clamp(0, (from - 1) << BITS);
        let distance = position % (1 << BITS);
        ([0, i64::from(distance > 0)].map(|next| ((position >> BITS) + next) as usize), distance)
    })
}
