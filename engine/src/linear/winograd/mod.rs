//! 3×3 convolutions with fewer multiplications, by Winograd's algorithm.
//!
//! A square patch of input and a filter are both evaluated at some points, where convolving is multiplying. That makes a
//! dense layer for each point, from whose results a tile of output is interpolated.

/// Applies `$transform` down the columns of a square that `$load` gives, then along its rows.
macro_rules! both_ways {
    ($transform:ident $(($simd:ident))?, $zero:expr, $from:expr => $to:expr, |$y:ident, $x:ident| $load:expr, |$value:ident| $store:expr) => {{
        let (mut line, mut halfway) = ([$zero; $from], [[$zero; $to]; $from]);
        for $x in 0..$from {
            for $y in 0..$from {
                line[$y] = $load;
            }
            halfway[$x] = $transform($($simd,)? line);
        }
        for $y in 0..$to {
            for $x in 0..$from {
                line[$x] = halfway[$x][$y];
            }
            let row = $transform($($simd,)? line);
            for $x in 0..$to {
                let $value = row[$x];
                $store;
            }
        }
    }};
}

mod float;
mod integer;

pub(crate) use float::Winograd;
pub(crate) use integer::IntegerWinograd;
use itertools::izip;
use quantize_graph::{Activation, Op, Result};

use super::panels::Panels;
use super::product::Product;
use super::staging::Staging;
use crate::buffer::{Buffer, cast, cast_mut, with_scratch};
use crate::kernel::Task;
use crate::simd::{Processor, Word, vector_start};
use crate::walk::{Walk, four};

/// With fewer tiles, reading the larger weights takes longer than the multiplications saved.
const LEAST_TILES: usize = 12;
/// With fewer channels on either side, the transforms do. It is also the widest vector.
const LEAST_CHANNELS: usize = 16;
const LEAST_CHANNEL_PAIRS: usize = 1024;
/// Tiles that pass through the dense layers together.
const MOST_IN_BLOCK: usize = 54;

/// How a convolution is cut into tiles, and those into blocks.
struct Tiling {
    processor: Processor,
    staging: Staging,
    /// Batch, height, width and channels.
    output: [usize; 4],
    /// Of a tile, in pixels.
    side: usize,
    /// In one block.
    tiles: usize,
    /// One point's dense layer, on one block.
    product: Product,
}

impl Tiling {
    /// Gives nothing unless the op is such a convolution, and large enough to gain.
    fn new<W: Word>(task: &Task, side: usize) -> Option<Self> {
        let Op::Conv2d { window, .. } = task.op else { return None };
        let [x, [units, rows, columns, depth], output] =
            [task.input(0), task.input(1), task.output()].map(|ty| four(&ty.shape));
        let applies = [window.stride, window.dilation, [rows, columns]] == [[1, 1], [1, 1], [3, 3]] && depth == x[3];
        let is_wide = depth.min(units) >= LEAST_CHANNELS && depth * units >= LEAST_CHANNEL_PAIRS;
        let all = tile_count(output, side);
        if !applies || !is_wide || depth % W::TERMS != 0 || all < LEAST_TILES || output[1].min(output[2]) < side {
            return None;
        }
        let padding = window.amounts([x[1], x[2]], [3, 3]);
        let margins = [0, 1].map(|axis| {
            let padded = output[axis + 1].next_multiple_of(side) + 2;
            [padding[axis][0], padded - padding[axis][0] - x[axis + 1]]
        });
        let (processor, tiles, words) = (task.processor, all.div_ceil(all.div_ceil(MOST_IN_BLOCK)), depth / W::TERMS);
        let rows = Walk::new(&[tiles], [0, 0], [&[words as isize], &[units as isize]]);
        let panels = Panels::new(processor, tiles, words, units);
        Some(Self {
            processor,
            staging: Staging { shape: x, margins, depth, padded_depth: depth },
            output,
            side,
            tiles,
            product: Product::new(rows, vec![0], words, Activation::None.bounds(), panels),
        })
    }

    fn points(&self) -> usize {
        (self.side + 2).pow(2)
    }

    /// The weights of each point in turn. `evaluate` fills a plane for each.
    fn pack<W: Word>(&self, evaluate: impl FnOnce(&mut [W])) -> Result<Buffer> {
        let panels = &self.product.panels;
        let (mut packed, plane) =
            (Buffer::zeroed(self.points() * panels.words() * size_of::<W>())?, plane(panels.columns, panels.depth));
        with_scratch(self.points() * plane, |planes| {
            evaluate(planes);
            let targets = cast_mut(packed.bytes_mut()).chunks_exact_mut(panels.words());
            planes.chunks_exact(plane).zip(targets).for_each(|(from, to)| panels.pack(from, &[], to));
            Ok(())
        })?;
        Ok(packed)
    }

    /// For each block, by its first tile: `evaluate` fills the planes of patches from the padded image, and `interpolate`
    /// reads the planes of sums.
    fn run<W: Word, T: Copy>(
        &self,
        (x, convert): (&[T], impl Fn(T) -> W::Term + Copy),
        packed: &Buffer,
        evaluate: impl Fn(usize, &[W::Term], &mut [W]),
        mut interpolate: impl FnMut(usize, &[W]),
    ) -> Result<()> {
        let (panels, points) = (&self.product.panels, self.points());
        let [from, to] = [panels.depth, panels.columns].map(|words| plane(self.tiles, words));
        with_scratch(points * (from + to) + self.staging.terms() / W::TERMS, |scratch: &mut [W]| {
            let (patches, rest) = scratch.split_at_mut(points * from);
            let (sums, image) = rest.split_at_mut(points * to);
            let image = bytemuck::cast_slice_mut(image);
            self.staging.fill(self.processor, x, convert, W::Term::default(), image);
            let all = tile_count(self.output, self.side);
            for first in (0..all.div_ceil(self.tiles)).map(|block| vector_start(block, self.tiles, all)) {
                evaluate(first, image, patches);
                let weights = cast::<W>(packed.as_ref()).chunks_exact(panels.words());
                for (patches, weights, sums) in izip!(patches.chunks_exact(from), weights, sums.chunks_exact_mut(to)) {
                    self.product.run(patches, weights, sums);
                }
                interpolate(first, sums);
            }
            Ok(())
        })
    }

    /// The image, row and column of a tile's first pixel.
    #[inline(always)]
    fn corner(&self, tile: usize) -> [usize; 3] {
        let (down, across) = (self.output[1].div_ceil(self.side), self.output[2].div_ceil(self.side));
        [tile / (down * across), tile / across % down * self.side, tile % across * self.side]
    }
}

fn tile_count([batch, height, width, _]: [usize; 4], side: usize) -> usize {
    batch * height.div_ceil(side) * width.div_ceil(side)
}

/// The room for one point's matrix, in words. An odd number of cache lines keeps the planes from evicting each other.
fn plane(rows: usize, words: usize) -> usize {
    ((rows * words).div_ceil(16) | 1) * 16
}
