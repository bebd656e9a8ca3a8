//! The kernel under every convolution and matrix multiplication.

#![expect(unsafe_code, reason = "bounds are checked once, outside the loops")]

use rten_simd::Simd;
use rten_simd::ops::BitOps;

use super::panels::{Group, Panels};
use crate::simd::{Lanes, Processor, Vectorized, Word, vector_start};
use crate::walk::Walk;

/// How many words ahead weights are fetched: the first rows to meet them find them in main memory.
const LOOKAHEAD: usize = 512;

/// Rows of a matrix that lie scattered over the input, times packed weights.
pub(super) struct Product {
    /// Where each row starts in the input and in the output. No step is negative.
    rows: Walk<2>,
    /// A row is made of runs at these offsets from its start.
    taps: Vec<usize>,
    run: usize,
    bounds: (f32, f32),
    pub panels: Panels,
    /// The lengths that input and output must have.
    reach: [usize; 2],
}

impl Product {
    pub fn new(rows: Walk<2>, taps: Vec<usize>, run: usize, bounds: (f32, f32), panels: Panels) -> Self {
        assert!(taps.len() * run == panels.depth && rows.count() > 0);
        let [input, output] = rows.last();
        let reach = [taps.iter().max().map_or(0, |tap| input + tap + run), output + panels.columns];
        Self { rows, taps, run, bounds, panels, reach }
    }

    pub fn run<W: Word>(&self, input: &[W], packed: &[W], output: &mut [W]) {
        self.run_on::<W, false>(input, packed, output);
    }

    /// With `BYTES`, each word of input and weights is four bytes, and the processor must have dot products.
    pub fn run_on<W: Word, const BYTES: bool>(&self, input: &[W], packed: &[W], output: &mut [W]) {
        assert!(input.len() >= self.reach[0] && output.len() >= self.reach[1] && packed.len() >= self.panels.words());
        let Panels { processor, is_for_one_row, .. } = self.panels;
        for group in &self.panels.groups {
            let packed = &packed[self.panels.offset(group.first_vector)..];
            let work = Work { product: self, group, input, packed, output: &mut *output };
            // As many rows as leave registers for one row of the panel and for a broadcast input.
            match (group.width, processor.is_roomy) {
                (4, _) if is_for_one_row => Tiles::<W, 1, 4, BYTES>(work).run_on(processor),
                (4, _) => Tiles::<W, 6, 4, BYTES>(work).run_on(processor),
                (3, true) => Tiles::<W, 8, 3, BYTES>(work).run_on(processor),
                (3, false) => Tiles::<W, 4, 3, BYTES>(work).run_on(processor),
                (2, true) => Tiles::<W, 8, 2, BYTES>(work).run_on(processor),
                (2, false) => Tiles::<W, 6, 2, BYTES>(work).run_on(processor),
                _ => Tiles::<W, 8, 1, BYTES>(work).run_on(processor),
            }
        }
    }
}

struct Work<'a, W> {
    product: &'a Product,
    group: &'a Group,
    input: &'a [W],
    packed: &'a [W],
    output: &'a mut [W],
}

/// Computes a group's columns in tiles of `ROWS` by `WIDTH` vectors.
struct Tiles<'a, W, const ROWS: usize, const WIDTH: usize, const BYTES: bool>(Work<'a, W>);

impl<W: Word, const ROWS: usize, const WIDTH: usize, const BYTES: bool> Tiles<'_, W, ROWS, WIDTH, BYTES> {
    fn run_on(self, processor: Processor) {
        if BYTES { processor.run_with_dot_products(self) } else { processor.run(self) }
    }
}

impl<W: Word, const ROWS: usize, const WIDTH: usize, const BYTES: bool> Vectorized
    for Tiles<'_, W, ROWS, WIDTH, BYTES>
{
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        let Work { product, group, input, packed, output } = self.0;
        let (ops, columns, bounds) = (W::num_ops(simd), product.panels.columns, product.bounds);
        let narrow = ops.first_n_mask(columns.min(S::LANES));
        let mut rows = product.rows.elements();
        while let Some(tile) = rows.next_tile::<ROWS>() {
            let starts = tile.map(|[from, _]| input.as_ptr().wrapping_add(from));
            let mut weights = packed.as_ptr();
            for panel in 0..group.panels {
                // SAFETY: `Product::run` checked that every tap of every row, and every panel, is in bounds.
                // `run_on` checked the processor.
                let sums = unsafe { sum_tile::<S, W, ROWS, WIDTH, BYTES>(simd, product, &starts, &mut weights) };
                let first = group.first_vector + panel * WIDTH;
                for row in 0..ROWS {
                    for (vector, &sum) in sums[row].iter().enumerate() {
                        let value = W::activate(simd, sum, bounds);
                        let at = tile[row][1] + vector_start(first + vector, S::LANES, columns);
                        // SAFETY: it also checked that every row has room for all columns, and no more are written.
                        unsafe {
                            if WIDTH == 1 && columns < S::LANES {
                                ops.store_ptr_mask(value, output.as_mut_ptr().add(at), narrow);
                            } else {
                                ops.store_ptr(value, output.as_mut_ptr().add(at));
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Multiplies the rows at `starts` by the panel at `weights`, and leaves `weights` at the next panel.
///
/// # Safety
///
/// The panel and each row's taps must be readable. With `BYTES`, the processor must have dot products.
#[inline(always)]
unsafe fn sum_tile<S: Lanes, W: Word, const ROWS: usize, const WIDTH: usize, const BYTES: bool>(
    simd: S,
    product: &Product,
    starts: &[*const W; ROWS],
    weights: &mut *const W,
) -> [[W::Simd<S>; WIDTH]; ROWS] {
    let ops = W::num_ops(simd);
    // SAFETY: all that is read is the panel, in order, and the taps.
    unsafe {
        let mut sums = [next_row::<S, W, WIDTH>(simd, weights); ROWS];
        for &tap in &product.taps {
            for at in tap..tap + product.run {
                ops.prefetch(weights.wrapping_add(LOOKAHEAD));
                let factors = next_row::<S, W, WIDTH>(simd, weights);
                for row in 0..ROWS {
                    let term = ops.splat(*starts[row].add(at));
                    for vector in 0..WIDTH {
                        let sum = match BYTES {
                            true => W::add_byte_products(simd, sums[row][vector], term, factors[vector]),
                            false => W::add_products(simd, sums[row][vector], term, factors[vector]),
                        };
                        sums[row][vector] = Simd::from_bits(simd.pin(sum.to_bits()));
                    }
                }
            }
        }
        sums
    }
}

/// # Safety
///
/// `WIDTH` vectors at `weights` must be readable.
#[inline(always)]
unsafe fn next_row<S: Lanes, W: Word, const WIDTH: usize>(simd: S, weights: &mut *const W) -> [W::Simd<S>; WIDTH] {
    let ops = W::num_ops(simd);
    let mut row = [ops.splat(W::default()); WIDTH];
    for vector in &mut row {
        // SAFETY: the caller's promise.
        unsafe {
            *vector = ops.load_ptr(*weights);
            *weights = weights.add(S::LANES);
        }
    }
    row
}
