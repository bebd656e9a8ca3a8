//! The kernel under ops that slide a window over each channel apart.

#![expect(unsafe_code, reason = "bounds are checked once, outside the loops")]

use std::ops::Range;

use itertools::{Itertools, iproduct};
use quantize_graph::Window;
use rten_simd::ops::{BitOps, GetNumOps, GetSimd};

use crate::simd::{Lanes, Processor, Vectorized, Word, vector_start};
use crate::walk::{Walk, dense_steps};

/// The most taps that are listed, over all regions.
const MAX_TAPS: usize = 1 << 22;
/// The pixels whose results are in registers together.
const TILE: usize = 4;

pub(crate) type Vector<F, S> = <<F as Fold>::Word as GetSimd>::Simd<S>;

/// How the pixels under a window combine.
pub(crate) trait Fold: Copy {
    type Word: Word;
    /// Whether there is a bias to start from, and a weight for each tap.
    const IS_WEIGHTED: bool = false;

    /// What an unweighted result starts from.
    fn identity(self) -> Self::Word {
        Self::Word::default()
    }

    fn step<S: Lanes>(simd: S, result: Vector<Self, S>, x: Vector<Self, S>, weight: Vector<Self, S>)
    -> Vector<Self, S>;

    /// `taps` counts those that were inside the image.
    fn finish<S: Lanes>(self, simd: S, result: Vector<Self, S>, taps: usize) -> Vector<Self, S>;
}

/// Output pixels for which the same taps are inside the image: padding is skipped, never read.
struct Region {
    /// Where each pixel's first tap is in the input, and where it goes in the output.
    pixels: Walk<2>,
    /// Each tap's offset from the first, and the offset of its weights.
    taps: Vec<[usize; 2]>,
}

pub(crate) struct Sliding {
    pub processor: Processor,
    regions: Vec<Region>,
    channels: usize,
    /// The lengths of input, weights and output.
    lengths: [usize; 3],
}

impl Sliding {
    /// Gives nothing for an enormous kernel.
    pub fn new(processor: Processor, shape: [usize; 4], kernel: [usize; 2], window: &Window) -> Option<Self> {
        let [batch, height, width, channels] = shape;
        let (size, padding) = (window.output([height, width], kernel), window.amounts([height, width], kernel));
        let [rows, columns] =
            [0, 1].map(|axis| bands(shape[axis + 1], size[axis], kernel[axis], padding[axis][0], window, axis));
        if [rows.len(), columns.len(), kernel[0], kernel[1]].into_iter().fold(1, usize::saturating_mul) > MAX_TAPS {
            return None;
        }
        let output = [batch, size[0], size[1], channels];
        let (from, to) = (dense_steps(&shape), dense_steps(&output));
        let from = [from[0], from[1] * window.stride[0] as isize, from[2] * window.stride[1] as isize];
        let regions = iproduct!(&rows, &columns).map(|(down, across)| {
            let taps = iproduct!(down.taps.clone().enumerate(), across.taps.clone().enumerate());
            let taps = taps.map(|((y, row), (x, column))| {
                [y * window.dilation[0] * width + x * window.dilation[1], 1 + row * kernel[1] + column]
            });
            let start = [down.pixel * width + across.pixel, down.outputs.start * size[1] + across.outputs.start];
            let counts = [batch, down.outputs.len(), across.outputs.len()];
            Region {
                pixels: Walk::new(&counts, start.map(|pixel| pixel * channels), [&from, &to]),
                taps: taps.map(|offsets| offsets.map(|pixel| pixel * channels)).collect(),
            }
        });
        let lengths = [shape.iter().product(), (1 + kernel[0] * kernel[1]) * channels, output.iter().product()];
        Some(Self { processor: processor.fitting(channels), regions: regions.collect(), channels, lengths })
    }

    /// `weights`, if the fold has any, are the bias and then each tap's weights.
    pub fn run<F: Fold>(&self, fold: F, input: &[F::Word], weights: &[F::Word], output: &mut [F::Word]) {
        let [input_length, weights_length, output_length] = self.lengths;
        assert!(input.len() == input_length && output.len() == output_length);
        assert!(!F::IS_WEIGHTED || weights.len() == weights_length);
        for region in &self.regions {
            let work = Work { fold, region, channels: self.channels, input, weights, output: &mut *output };
            match (region.pixels.count(), self.channels < self.processor.lanes) {
                (_, true) => self.processor.run(Tiles::<F, TILE, true>(work)),
                (1, false) => self.processor.run(Tiles::<F, 1, false>(work)),
                (_, false) => self.processor.run(Tiles::<F, TILE, false>(work)),
            }
        }
    }
}

/// Along one axis, a run of outputs for which the same taps are inside the image.
struct Band {
    outputs: Range<usize>,
    taps: Range<usize>,
    /// The input that the first tap of the first output reads.
    pixel: usize,
}

fn bands(input: usize, output: usize, kernel: usize, padding: usize, window: &Window, axis: usize) -> Vec<Band> {
    let (stride, dilation) = (window.stride[axis], window.dilation[axis]);
    let first_tap_from = |edge: usize, at: usize| edge.saturating_sub(at * stride).div_ceil(dilation).min(kernel);
    let runs = (0..output).chunk_by(|&at| first_tap_from(padding, at)..first_tap_from(padding + input, at));
    let bands = runs.into_iter().scan(0, |first, (taps, run)| {
        let outputs = *first..*first + run.count();
        *first = outputs.end;
        let pixel = if taps.is_empty() { 0 } else { outputs.start * stride + taps.start * dilation - padding };
        Some(Band { outputs, taps, pixel })
    });
    bands.collect()
}

struct Work<'a, F: Fold> {
    fold: F,
    region: &'a Region,
    channels: usize,
    input: &'a [F::Word],
    weights: &'a [F::Word],
    output: &'a mut [F::Word],
}

/// Computes a region, `PIXELS` at a time. It is `NARROW` if the channels do not fill one vector.
struct Tiles<'a, F: Fold, const PIXELS: usize, const NARROW: bool>(Work<'a, F>);

impl<F: Fold, const PIXELS: usize, const NARROW: bool> Vectorized for Tiles<'_, F, PIXELS, NARROW> {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(mut self, simd: S) {
        let channels = self.0.channels;
        let vectors = channels.div_ceil(S::LANES);
        let mut pixels = self.0.region.pixels.elements();
        while let Some(tile) = pixels.next_tile::<PIXELS>() {
            for pair in 0..if NARROW { 0 } else { vectors / 2 } {
                self.compute(simd, &tile, [2 * pair * S::LANES, vector_start(2 * pair + 1, S::LANES, channels)]);
            }
            if vectors % 2 == 1 {
                self.compute(simd, &tile, [vector_start(vectors - 1, S::LANES, channels)]);
            }
        }
    }
}

impl<F: Fold, const PIXELS: usize, const NARROW: bool> Tiles<'_, F, PIXELS, NARROW> {
    /// Computes the vectors that start at the channels `starts`.
    #[inline(always)]
    fn compute<S: Lanes, const WIDTH: usize>(&mut self, simd: S, tile: &[[usize; 2]; PIXELS], starts: [usize; WIDTH]) {
        let Work { fold, region, channels, input, weights, ref mut output } = self.0;
        let ops = F::Word::num_ops(simd);
        let mask = ops.first_n_mask(if NARROW { channels } else { S::LANES });
        let mut factors = [ops.splat(fold.identity()); WIDTH];
        // SAFETY: a region lists only taps inside the image, `Sliding::run` checked the lengths,
        // and each vector lies within one pixel's channels, or is masked to them.
        unsafe {
            macro_rules! load {
                ($data:expr, $at:expr) => {
                    if NARROW {
                        ops.load_ptr_mask($data.as_ptr().add($at), mask)
                    } else {
                        ops.load_ptr($data.as_ptr().add($at))
                    }
                };
            }
            for vector in 0..if F::IS_WEIGHTED { WIDTH } else { 0 } {
                factors[vector] = load!(weights, starts[vector]);
            }
            let mut results = [factors; PIXELS];
            for &[offset, tap] in &region.taps {
                for vector in 0..WIDTH {
                    if F::IS_WEIGHTED {
                        factors[vector] = load!(weights, tap + starts[vector]);
                    }
                    for pixel in 0..PIXELS {
                        let x = load!(input, tile[pixel][0] + offset + starts[vector]);
                        results[pixel][vector] = F::step(simd, results[pixel][vector], x, factors[vector]);
                    }
                }
            }
            for pixel in 0..PIXELS {
                for vector in 0..WIDTH {
                    let value = fold.finish(simd, results[pixel][vector], region.taps.len());
                    let target = output.as_mut_ptr().add(tile[pixel][1] + starts[vector]);
                    if NARROW { ops.store_ptr_mask(value, target, mask) } else { ops.store_ptr(value, target) }
                }
            }
        }
    }
}
