//! F(2×2, 3×3) for integers, with four ninths of the multiplications. Its points are 0, ±1 and infinity, so with the
//! filter doubled along each axis nothing is rounded.

use std::array::from_fn;

use quantize_graph::Result;

use super::Tiling;
use crate::buffer::Buffer;
use crate::kernel::Task;
use crate::simd::vector_start;

const TILE: usize = 2;
const PATCH: usize = 4;
const POINTS: usize = PATCH * PATCH;

/// The doubled filter makes every sum four times too large.
const EXCESS_BITS: u32 = 2;
/// No term of the input or the weights is larger, so the sums of up to nine that the transforms make fit in int16.
const LARGEST_TERM: i64 = 255;

/// Of some neighbouring channels.
type Terms = [i16; 16];
type Sums = [i32; 8];

pub(crate) struct IntegerWinograd {
    tiling: Tiling,
    packed: Buffer,
    bias: Vec<i32>,
}

impl IntegerWinograd {
    /// Gives nothing unless the op gains by it, and no sum can overflow.
    pub fn new(task: &Task, weights: &[i16], bias: &[i32]) -> Result<Option<Self>> {
        let Some(tiling) = Tiling::new::<i32>(task, TILE) else { return Ok(None) };
        let depth = tiling.staging.depth;
        let reach = |filter: &[i16]| LARGEST_TERM * filter.iter().map(|&weight| i64::from(weight.abs())).sum::<i64>();
        if weights.chunks_exact(9 * depth).any(|filter| reach(filter) << EXCESS_BITS > i32::MAX.into()) {
            return Ok(None);
        }
        let packed = tiling.pack::<i32>(|planes| {
            tiling.processor.vectorize(
                #[inline(always)]
                || evaluate_filters(weights, depth, bytemuck::cast_slice_mut(planes)),
            )
        })?;
        Ok(Some(Self { tiling, packed, bias: bias.to_vec() }))
    }

    pub fn run<T: Copy>(&self, x: &[T], convert: impl Fn(T) -> i16 + Copy, output: &mut [i32]) -> Result<()> {
        let processor = self.tiling.processor;
        let evaluate = |first, image: &[i16], planes: &mut [i32]| {
            processor.vectorize(
                #[inline(always)]
                || self.evaluate_patches(first, image, bytemuck::cast_slice_mut(planes)),
            )
        };
        self.tiling.run((x, convert), &self.packed, evaluate, |first, planes| {
            processor.vectorize(
                #[inline(always)]
                || self.interpolate_tiles(first, planes, output),
            )
        })
    }

    #[inline(always)]
    fn evaluate_patches(&self, first: usize, image: &[i16], planes: &mut [i16]) {
        let ([_, height, width, depth], plane) = (self.tiling.staging.padded_shape(), planes.len() / POINTS);
        for tile in 0..self.tiling.tiles {
            let [batch, top, left] = self.tiling.corner(first + tile);
            for at in starts(Terms::default().len(), depth) {
                let patch = &image[((batch * height + top) * width + left) * depth + at..];
                both_ways!(evaluate_patch, Terms::default(), PATCH => PATCH, |y, x| load(&patch[(y * width + x) * depth..]), |value| {
                    store(value, &mut planes[(y * PATCH + x) * plane + tile * depth + at..])
                });
            }
        }
    }

    #[inline(always)]
    fn interpolate_tiles(&self, first: usize, planes: &[i32], output: &mut [i32]) {
        let ([_, height, width, units], plane) = (self.tiling.output, planes.len() / POINTS);
        for tile in 0..self.tiling.tiles {
            let [batch, top, left] = self.tiling.corner(first + tile);
            for at in starts(Sums::default().len(), units) {
                let (sums, bias): (_, Sums) = (&planes[tile * units + at..], load(&self.bias[at..]));
                let pixels = &mut output[((batch * height + top) * width + left) * units + at..];
                both_ways!(interpolate, Sums::default(), PATCH => TILE, |y, x| load(&sums[(y * PATCH + x) * plane..]), |value| {
                    if top + y < height && left + x < width {
                        let sums = each(value, bias, |sum, bias| (sum >> EXCESS_BITS).wrapping_add(bias));
                        store(sums, &mut pixels[(y * width + x) * units..]);
                    }
                });
            }
        }
    }
}

#[inline(always)]
fn evaluate_filters(weights: &[i16], depth: usize, planes: &mut [i16]) {
    let plane = planes.len() / POINTS;
    for (unit, filter) in weights.chunks_exact(9 * depth).enumerate() {
        for at in starts(Terms::default().len(), depth) {
            both_ways!(evaluate_filter, Terms::default(), 3 => PATCH, |y, x| load(&filter[(y * 3 + x) * depth + at..]), |value| {
                store(value, &mut planes[(y * PATCH + x) * plane + unit * depth + at..])
            });
        }
    }
}

#[inline(always)]
fn evaluate_filter([a, b, c]: [Terms; 3]) -> [Terms; PATCH] {
    let (add, subtract) = (i16::wrapping_add, i16::wrapping_sub);
    let ends = each(a, c, add);
    [each(a, a, add), each(ends, b, add), each(ends, b, subtract), each(c, c, add)]
}

#[inline(always)]
fn evaluate_patch([a, b, c, d]: [Terms; PATCH]) -> [Terms; PATCH] {
    let (add, subtract) = (i16::wrapping_add, i16::wrapping_sub);
    [each(a, c, subtract), each(b, c, add), each(c, b, subtract), each(d, b, subtract)]
}

/// The points' sums may have wrapped, which cancels here.
#[inline(always)]
fn interpolate([a, b, c, d]: [Sums; PATCH]) -> [Sums; TILE] {
    let (add, subtract) = (i32::wrapping_add, i32::wrapping_sub);
    [each(a, each(b, c, add), add), each(d, each(b, c, subtract), add)]
}

/// Where each vector of `lanes` starts among `channels`.
#[inline(always)]
fn starts(lanes: usize, channels: usize) -> impl Iterator<Item = usize> {
    (0..channels.div_ceil(lanes)).map(move |vector| vector_start(vector, lanes, channels))
}

#[inline(always)]
fn each<T: Copy, const LANES: usize>(a: [T; LANES], b: [T; LANES], combine: impl Fn(T, T) -> T) -> [T; LANES] {
    from_fn(|lane| combine(a[lane], b[lane]))
}

#[inline(always)]
fn load<T: Copy, const LANES: usize>(values: &[T]) -> [T; LANES] {
    *values.first_chunk().expect("a vector starts early enough to be whole")
}

#[inline(always)]
fn store<T: Copy, const LANES: usize>(vector: [T; LANES], values: &mut [T]) {
    values[..LANES].copy_from_slice(&vector);
}
