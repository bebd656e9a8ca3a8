//! Batched matrix multiplication, whose second operand is packed on every run.

use quantize_graph::{Activation, Result};

use super::panels::Panels;
use super::product::Product;
use crate::buffer::with_scratch;
use crate::kernel::Task;
use crate::plain::matrix_pairs;
use crate::simd::{Processor, Word};
use crate::walk::Walk;

pub(crate) struct Matrices {
    pairs: Walk<2>,
    /// The lines that are multiplied with each other: rows of the first operand, and columns of the second.
    operands: [Lines; 2],
    product: Product,
}

#[derive(Clone, Copy)]
struct Lines {
    count: usize,
    depth: usize,
    are_contiguous: bool,
}

impl Matrices {
    pub fn new<W: Word>(task: &Task, transpose_a: bool, transpose_b: bool) -> Self {
        let (a, b, output) = (&task.input(0).shape, &task.input(1).shape, &task.output().shape);
        let (rows, columns) = (output[output.len() - 2], output[output.len() - 1]);
        let depth = a[a.len() - 1 - usize::from(transpose_a)];
        let words = depth.div_ceil(W::TERMS);
        let starts = Walk::new(&[rows], [0, 0], [&[words as isize], &[columns as isize]]);
        let panels = Panels::new(task.processor, rows, words, columns);
        Self {
            pairs: matrix_pairs([a, b], output),
            operands: [
                Lines { count: rows, depth, are_contiguous: !transpose_a },
                Lines { count: columns, depth, are_contiguous: transpose_b },
            ],
            product: Product::new(starts, vec![0], words, Activation::None.bounds(), panels),
        }
    }

    /// Each operand comes with the function that makes terms of its elements.
    pub fn run<W: Word, A: Copy, B: Copy>(
        &self,
        (a, convert_a): (&[A], impl Fn(A) -> W::Term + Copy),
        (b, convert_b): (&[B], impl Fn(B) -> W::Term + Copy),
        output: &mut [W],
    ) -> Result<()> {
        let (panels, [rows, columns]) = (&self.product.panels, self.operands);
        with_scratch(panels.words() + (rows.count + columns.count) * panels.depth, |scratch: &mut [W]| {
            let (packed, rest) = scratch.split_at_mut(panels.words());
            let (staged_rows, staged_columns) = rest.split_at_mut(rows.count * panels.depth);
            let mut packed_matrix = None;
            let products = output.chunks_exact_mut(rows.count * columns.count);
            for ([left, right], output) in self.pairs.elements().zip(products) {
                if packed_matrix.replace(right) != Some(right) {
                    columns.stage(panels.processor, b, right, convert_b, bytemuck::cast_slice_mut(staged_columns));
                    panels.pack(staged_columns, &[], packed);
                }
                rows.stage(panels.processor, a, left, convert_a, bytemuck::cast_slice_mut(staged_rows));
                self.product.run(staged_rows, packed, output);
            }
            Ok(())
        })
    }
}

impl Lines {
    /// Lays the lines of matrix `index` one after another, each padded with zeros to whole words.
    fn stage<T: Copy, U: Copy + Default>(
        self,
        processor: Processor,
        matrices: &[T],
        index: usize,
        convert: impl Fn(T) -> U + Copy,
        staged: &mut [U],
    ) {
        let matrix = &matrices[index * self.count * self.depth..][..self.count * self.depth];
        if self.are_contiguous && staged.len() == matrix.len() {
            return processor.map(matrix, staged, convert);
        }
        let (next_line, next_term) = if self.are_contiguous { (self.depth, 1) } else { (1, self.count) };
        for (line, staged) in staged.chunks_exact_mut(staged.len() / self.count).enumerate() {
            let (terms, padding) = staged.split_at_mut(self.depth);
            for (at, term) in terms.iter_mut().enumerate() {
                *term = convert(matrix[line * next_line + at * next_term]);
            }
            padding.fill(U::default());
        }
    }
}
