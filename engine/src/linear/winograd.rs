//! 3×3 float convolutions with a quarter of the multiplications: Winograd's F(4×4, 3×3).
//!
//! A 6×6 patch of input and a filter are both evaluated at 36 points, where convolving is multiplying. That makes
//! 36 dense layers, from whose results a 4×4 tile of output is interpolated. The error stays near a millionth of
//! the tile's largest value, but a NaN spreads over the whole tile.

use quantize_graph::{Activation, Op, Result};
use rten_simd::ops::{BitOps, NumOps};

use super::panels::Panels;
use super::product::Product;
use super::staging::Staging;
use crate::buffer::{Buffer, cast, cast_mut, with_scratch};
use crate::kernel::Task;
use crate::simd::{Lanes, Processor, Vectorized, vector_start};
use crate::walk::{Walk, four};

const TILE: usize = 4;
const PATCH: usize = 6;
const POINTS: usize = PATCH * PATCH;

/// Along each axis the points are 0, ±A, ±B and infinity. These round less than the usual 1 and 2.
const A: f32 = 0.625;
const B: f32 = 1.5;

/// With fewer tiles, reading four times the weights takes longer than the multiplications saved.
const LEAST_TILES: usize = 12;
/// With fewer channels on either side, the transforms do. It is also the widest vector.
const LEAST_CHANNELS: usize = 16;
const LEAST_CHANNEL_PAIRS: usize = 1024;
/// Tiles that pass through the dense layers together.
const MOST_IN_BLOCK: usize = 54;

pub(crate) struct Winograd {
    processor: Processor,
    staging: Staging,
    /// Batch, height, width and channels.
    output: [usize; 4],
    /// In one block.
    tiles: usize,
    product: Product,
    /// The weights of each point in turn.
    packed: Buffer,
    bias: Vec<f32>,
    bounds: (f32, f32),
}

impl Winograd {
    /// Gives nothing unless the op is such a convolution, and large enough to gain.
    pub fn new(task: &Task, weights: &[f32], bias: &[f32]) -> Result<Option<Self>> {
        let Op::Conv2d { window, activation } = task.op else { return Ok(None) };
        let [x, [units, rows, columns, depth], output] =
            [task.input(0), task.input(1), task.output()].map(|ty| four(&ty.shape));
        let applies = [window.stride, window.dilation, [rows, columns]] == [[1, 1], [1, 1], [3, 3]] && depth == x[3];
        let is_wide = depth.min(units) >= LEAST_CHANNELS && depth * units >= LEAST_CHANNEL_PAIRS;
        let all = tile_count(output);
        if !applies || !is_wide || all < LEAST_TILES || output[1].min(output[2]) < TILE {
            return Ok(None);
        }
        let padding = window.amounts([x[1], x[2]], [3, 3]);
        let margins = [0, 1].map(|axis| {
            let padded = output[axis + 1].next_multiple_of(TILE) + PATCH - TILE;
            [padding[axis][0], padded - padding[axis][0] - x[axis + 1]]
        });

        let (processor, tiles) = (task.processor, all.div_ceil(all.div_ceil(MOST_IN_BLOCK)));
        let panels = Panels::new(processor, tiles, depth, units);
        let mut packed = Buffer::zeroed(POINTS * panels.words() * size_of::<f32>())?;
        with_scratch(POINTS * plane(units, depth), |planes| {
            processor.run(Filters { weights, depth, planes });
            let targets = cast_mut(packed.bytes_mut()).chunks_exact_mut(panels.words());
            planes.chunks_exact(plane(units, depth)).zip(targets).for_each(|(from, to)| panels.pack(from, &[], to));
            Ok(())
        })?;
        let rows = Walk::new(&[tiles], [0, 0], [&[depth as isize], &[units as isize]]);
        Ok(Some(Self {
            processor,
            staging: Staging { shape: x, margins, depth, padded_depth: depth },
            output,
            tiles,
            product: Product::new(rows, vec![0], depth, Activation::None.bounds(), panels),
            packed,
            bias: bias.to_vec(),
            bounds: activation.bounds(),
        }))
    }

    pub fn run(&self, x: &[f32], output: &mut [f32]) -> Result<()> {
        let [from, to] = [self.staging.depth, self.output[3]].map(|channels| plane(self.tiles, channels));
        with_scratch(POINTS * (from + to) + self.staging.terms(), |scratch: &mut [f32]| {
            let (patches, rest) = scratch.split_at_mut(POINTS * from);
            let (sums, image) = rest.split_at_mut(POINTS * to);
            self.staging.fill(self.processor, x, std::convert::identity, 0.0, image);
            let all = tile_count(self.output);
            for first in (0..all.div_ceil(self.tiles)).map(|block| vector_start(block, self.tiles, all)) {
                self.processor.run(Patches { layer: self, first, image, planes: patches });
                let weights = cast::<f32>(self.packed.as_ref()).chunks_exact(self.product.panels.words());
                for ((patches, weights), sums) in patches.chunks_exact(from).zip(weights).zip(sums.chunks_exact_mut(to))
                {
                    self.product.run(patches, weights, sums);
                }
                self.processor.run(Results { layer: self, first, planes: sums, output });
            }
            Ok(())
        })
    }

    /// The image, row and column of a tile's first pixel.
    #[inline(always)]
    fn corner(&self, tile: usize) -> [usize; 3] {
        let (down, across) = (self.output[1].div_ceil(TILE), self.output[2].div_ceil(TILE));
        [tile / (down * across), tile / across % down * TILE, tile % across * TILE]
    }
}

fn tile_count([batch, height, width, _]: [usize; 4]) -> usize {
    batch * height.div_ceil(TILE) * width.div_ceil(TILE)
}

/// The room for one point's matrix. An odd number of cache lines keeps the 36 from evicting each other.
fn plane(rows: usize, channels: usize) -> usize {
    ((rows * channels).div_ceil(16) | 1) * 16
}

/// Applies `$transform` down the columns of a square that `$load` gives, then along its rows.
macro_rules! both_ways {
    ($simd:ident, $transform:ident, $from:expr => $to:expr, |$y:ident, $x:ident| $load:expr, |$value:ident| $store:expr) => {{
        let zero = $simd.f32().splat(0.0);
        let (mut line, mut halfway) = ([zero; $from], [[zero; $to]; $from]);
        for $x in 0..$from {
            for $y in 0..$from {
                line[$y] = $load;
            }
            halfway[$x] = $transform($simd, line);
        }
        for $y in 0..$to {
            for $x in 0..$from {
                line[$x] = halfway[$x][$y];
            }
            let row = $transform($simd, line);
            for $x in 0..$to {
                let $value = row[$x];
                $store;
            }
        }
    }};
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
                both_ways!(simd, evaluate_filter, 3 => PATCH, |y, x| ops.load(&filter[(y * 3 + x) * depth + at..]), |value| {
                    ops.store(value, &mut planes[(y * PATCH + x) * plane + unit * depth + at..])
                });
            }
        }
    }
}

/// The patches of the block whose first tile is `first`.
struct Patches<'a> {
    layer: &'a Winograd,
    first: usize,
    image: &'a [f32],
    planes: &'a mut [f32],
}

impl Vectorized for Patches<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        let (Self { layer, first, image, planes }, ops) = (self, simd.f32());
        let ([_, height, width, depth], plane) = (layer.staging.padded_shape(), planes.len() / POINTS);
        for tile in 0..layer.tiles {
            let [batch, top, left] = layer.corner(first + tile);
            for vector in 0..depth.div_ceil(S::LANES) {
                let at = vector_start(vector, S::LANES, depth);
                let patch = &image[((batch * height + top) * width + left) * depth + at..];
                both_ways!(simd, evaluate_patch, PATCH => PATCH, |y, x| ops.load(&patch[(y * width + x) * depth..]), |value| {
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
        let ([_, height, width, units], plane) = (layer.output, planes.len() / POINTS);
        let (min, max) = (ops.splat(layer.bounds.0), ops.splat(layer.bounds.1));
        for tile in 0..layer.tiles {
            let [batch, top, left] = layer.corner(first + tile);
            for vector in 0..units.div_ceil(S::LANES) {
                let at = vector_start(vector, S::LANES, units);
                let (sums, bias) = (&planes[tile * units + at..], ops.load(&layer.bias[at..]));
                let pixels = &mut output[((batch * height + top) * width + left) * units + at..];
                both_ways!(simd, interpolate, PATCH => TILE, |y, x| ops.load(&sums[(y * PATCH + x) * plane..]), |value| {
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
