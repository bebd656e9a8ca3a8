//! F(4×4, 3×3) for floats, with a quarter of the multiplications. The error stays near a millionth of the tile's largest
//! value, but a NaN spreads over the whole tile.

use std::convert::identity;

use quantize_graph::{Activation, Result};
use rten_simd::ops::{BitOps, NumOps};

use super::Tiling;
use crate::buffer::Buffer;
use crate::kernel::Task;
use crate::simd::{Lanes, Vectorized, vector_start};

const TILE: usize = 4;
const PATCH: usize = 6;
const POINTS: usize = PATCH * PATCH;

/// Along each axis the points are 0, ±A, ±B and infinity. These round less than the usual 1 and 2.
const A: f32 = 0.625;
const B: f32 = 1.5;

pub(crate) struct Winograd {
    tiling: Tiling,
    packed: Buffer,
    bias: Vec<f32>,
    bounds: (f32, f32),
}

impl Winograd {
    /// Gives nothing unless the op gains by it.
    pub fn new(task: &Task, weights: &[f32], bias: &[f32]) -> Result<Option<Self>> {
        let Some(tiling) = Tiling::new::<f32>(task, TILE) else { return Ok(None) };
        let depth = tiling.staging.depth;
        let packed = tiling.pack(|planes| tiling.processor.run(Filters { weights, depth, planes }))?;
        let bounds = task.op.activation().unwrap_or(Activation::None).bounds();
        Ok(Some(Self { tiling, packed, bias: bias.to_vec(), bounds }))
    }

    pub fn run(&self, x: &[f32], output: &mut [f32]) -> Result<()> {
        let Self { tiling, packed, .. } = self;
        tiling.run(
            (x, identity),
            packed,
            |first, image, planes| tiling.processor.run(Patches { tiling, first, image, planes }),
            |first, planes| tiling.processor.run(Results { layer: self, first, planes, output }),
        )
    }
}

struct Filters<'a> {
    weights: &'a [f32],
    depth: usize,
    planes: &'a mut [f32],
}

impl Vectorized for Filters<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        let (Self { weights, depth, planes }, ops) = (self, simd.f32());
        let plane = planes.len() / POINTS;
        for (unit, filter) in weights.chunks_exact(9 * depth).enumerate() {
            for vector in 0..depth.div_ceil(S::LANES) {
                let at = vector_start(vector, S::LANES, depth);
                both_ways!(evaluate_filter(simd), ops.splat(0.0), 3 => PATCH, |y, x| ops.load(&filter[(y * 3 + x) * depth + at..]), |value| {
                    ops.store(value, &mut planes[(y * PATCH + x) * plane + unit * depth + at..])
                });
            }
        }
    }
}

/// The patches of the block whose first tile is `first`.
struct Patches<'a> {
    tiling: &'a Tiling,
    first: usize,
    image: &'a [f32],
    planes: &'a mut [f32],
}

impl Vectorized for Patches<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        let (Self { tiling, first, image, planes }, ops) = (self, simd.f32());
        let ([_, height, width, depth], plane) = (tiling.staging.padded_shape(), planes.len() / POINTS);
        for tile in 0..tiling.tiles {
            let [batch, top, left] = tiling.corner(first + tile);
            for vector in 0..depth.div_ceil(S::LANES) {
                let at = vector_start(vector, S::LANES, depth);
                let patch = &image[((batch * height + top) * width + left) * depth + at..];
                both_ways!(evaluate_patch(simd), ops.splat(0.0), PATCH => PATCH, |y, x| ops.load(&patch[(y * width + x) * depth..]), |value| {
                    ops.store(value, &mut planes[(y * PATCH + x) * plane + tile * depth + at..])
                });
            }
        }
    }
}

/// The output tiles of a block.
struct Results<'a> {
    layer: &'a Winograd,
    first: usize,
    planes: &'a [f32],
    output: &'a mut [f32],
}

impl Vectorized for Results<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        let (Self { layer, first, planes, output }, ops) = (self, simd.f32());
        let ([_, height, width, units], plane) = (layer.tiling.output, planes.len() / POINTS);
        let (min, max) = (ops.splat(layer.bounds.0), ops.splat(layer.bounds.1));
        for tile in 0..layer.tiling.tiles {
            let [batch, top, left] = layer.tiling.corner(first + tile);
            for vector in 0..units.div_ceil(S::LANES) {
                let at = vector_start(vector, S::LANES, units);
                let (sums, bias) = (&planes[tile * units + at..], ops.load(&layer.bias[at..]));
                let pixels = &mut output[((batch * height + top) * width + left) * units + at..];
                both_ways!(interpolate(simd), ops.splat(0.0), PATCH => TILE, |y, x| ops.load(&sums[(y * PATCH + x) * plane..]), |value| {
                    if top + y < height && left + x < width {
                        ops.store(simd.clamp(ops.add(value, bias), min, max), &mut pixels[(y * width + x) * units..]);
                    }
                });
            }
        }
    }
}

/// `factor · x + sum`.
#[inline(always)]
fn plus<S: Lanes>(simd: S, factor: f32, x: S::F32, sum: S::F32) -> S::F32 {
    simd.f32().mul_add(simd.f32().splat(factor), x, sum)
}

#[inline(always)]
fn times<S: Lanes>(simd: S, factor: f32, x: S::F32) -> S::F32 {
    simd.f32().mul(simd.f32().splat(factor), x)
}

/// The filter as a polynomial at each point, divided by the distances to the other points.
#[inline(always)]
fn evaluate_filter<S: Lanes>(simd: S, g: [S::F32; 3]) -> [S::F32; PATCH] {
    let (near, far) = (0.5 / (A * A * (A * A - B * B)), 0.5 / (B * B * (B * B - A * A)));
    let (even_near, even_far) = (plus(simd, A * A, g[2], g[0]), plus(simd, B * B, g[2], g[0]));
    [
        times(simd, 1.0 / (A * A * B * B), g[0]),
        times(simd, near, plus(simd, A, g[1], even_near)),
        times(simd, near, plus(simd, -A, g[1], even_near)),
        times(simd, far, plus(simd, B, g[1], even_far)),
        times(simd, far, plus(simd, -B, g[1], even_far)),
        g[2],
    ]
}

#[inline(always)]
fn evaluate_patch<S: Lanes>(simd: S, d: [S::F32; PATCH]) -> [S::F32; PATCH] {
    let (even_near, odd_near) = (plus(simd, -B * B, d[2], d[4]), plus(simd, -B * B, d[1], d[3]));
    let (even_far, odd_far) = (plus(simd, -A * A, d[2], d[4]), plus(simd, -A * A, d[1], d[3]));
    [
        plus(simd, -A * A, plus(simd, -B * B, d[0], d[2]), even_near),
        plus(simd, A, odd_near, even_near),
        plus(simd, -A, odd_near, even_near),
        plus(simd, B, odd_far, even_far),
        plus(simd, -B, odd_far, even_far),
        plus(simd, -A * A, odd_near, plus(simd, -B * B, d[3], d[5])),
    ]
}

#[inline(always)]
fn interpolate<S: Lanes>(simd: S, m: [S::F32; PATCH]) -> [S::F32; TILE] {
    let ops = simd.f32();
    let (even_near, odd_near) = (ops.add(m[1], m[2]), ops.sub(m[1], m[2]));
    let (even_far, odd_far) = (ops.add(m[3], m[4]), ops.sub(m[3], m[4]));
    [
        ops.add(m[0], ops.add(even_near, even_far)),
        plus(simd, A, odd_near, times(simd, B, odd_far)),
        plus(simd, A * A, even_near, times(simd, B * B, even_far)),
        plus(simd, A * A * A, odd_near, plus(simd, B * B * B, odd_far, m[5])),
    ]
}
