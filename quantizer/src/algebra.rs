//! Dense algebra whose results do not depend on the number of threads: work is cut into pieces of a
//! fixed size, and each piece is computed by one thread.

use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::{Accum, ColRef, Mat, MatMut, MatRef, Par, Side};
use rayon::prelude::*;

/// Columns in a piece.
const PIECE: usize = 128;

/// Calls `work` with each piece of `matrix` and the index of its first column.
pub(crate) fn by_pieces(matrix: MatMut<'_, f32>, width: usize, work: impl Fn(usize, MatMut<'_, f32>) + Sync) {
    let (mut pieces, mut rest) = (Vec::new(), matrix);
    while rest.ncols() > 0 {
        let taken = rest.ncols().min(width);
        let (piece, after) = rest.split_at_col_mut(taken);
        pieces.push(piece);
        rest = after;
    }
    pieces.into_par_iter().enumerate().for_each(|(index, piece)| work(index * width, piece));
}

/// `sum += factor · a · b`. It is cut into a power of two of pieces, which threads share evenly.
pub fn accumulate(sum: MatMut<'_, f32>, a: MatRef<'_, f32>, b: MatRef<'_, f32>, factor: f32) {
    const LEAST_SIDE: usize = 96;
    const MOST_PIECES: usize = 8;
    let pieces = (sum.nrows().max(sum.ncols()) / LEAST_SIDE).clamp(1, MOST_PIECES);
    accumulate_in_halves(sum, a, b, factor, pieces.ilog2());
}

fn accumulate_in_halves(sum: MatMut<'_, f32>, a: MatRef<'_, f32>, b: MatRef<'_, f32>, factor: f32, halvings: u32) {
    let Some(further) = halvings.checked_sub(1) else { return matmul(sum, Accum::Add, a, b, factor, Par::Seq) };
    let half = (sum.nrows().max(sum.ncols()) / 2).next_multiple_of(8);
    let (sums, a, b) = match sum.nrows() > sum.ncols() {
        true => (sum.split_at_row_mut(half), a.split_at_row(half), (b, b)),
        false => (sum.split_at_col_mut(half), (a, a), b.split_at_col(half)),
    };
    rayon::join(
        || accumulate_in_halves(sums.0, a.0, b.0, factor, further),
        || accumulate_in_halves(sums.1, a.1, b.1, factor, further),
    );
}

pub fn product(a: MatRef<'_, f32>, b: MatRef<'_, f32>) -> Mat<f32> {
    let mut product = Mat::zeros(a.nrows(), b.ncols());
    accumulate(product.as_mut(), a, b, 1.0);
    product
}

/// `x · xᵀ`, of which only the lower triangle is complete.
pub(crate) fn gram(x: MatRef<'_, f32>) -> Mat<f32> {
    let mut gram = Mat::zeros(x.nrows(), x.nrows());
    add_gram(gram.as_mut(), x);
    gram
}

/// Adds that to `sum`.
pub fn add_gram(sum: MatMut<'_, f32>, x: MatRef<'_, f32>) {
    let size = x.nrows();
    by_pieces(sum, PIECE / 2, |first, piece| {
        let (below, across) = (x.subrows(first, size - first), x.subrows(first, piece.ncols()));
        matmul(piece.subrows_mut(first, size - first), Accum::Add, below, across.transpose(), 1.0, Par::Seq);
    });
}

/// The lower triangular `l` with `l · lᵀ = gram + damping · I`; `None` if rounding left it indefinite.
pub fn cholesky(gram: MatRef<'_, f32>, damping: f32) -> Option<Mat<f32>> {
    let mut damped = gram.to_owned();
    (0..gram.nrows()).for_each(|index| damped[(index, index)] += damping);
    Some(damped.llt(Side::Lower).ok()?.L().to_owned())
}

/// Solves `l · lᵀ · x = right`.
pub fn solve(l: MatRef<'_, f32>, right: MatRef<'_, f32>) -> Mat<f32> {
    let mut x = right.to_owned();
    by_pieces(x.as_mut(), PIECE, |_, mut piece| {
        solve_lower_triangular_in_place(l, piece.as_mut(), Par::Seq);
        solve_upper_triangular_in_place(l.transpose(), piece, Par::Seq);
    });
    x
}

/// Subtracts from every column the mean of the first `count`, and returns that mean.
pub(crate) fn centre(columns: &mut [f32], height: usize, count: usize) -> Vec<f32> {
    /// So few columns add up exactly enough in float32.
    const TOGETHER: usize = 64;
    let add_up = |piece: &[f32]| {
        let mut sums = vec![0.0f32; height];
        for column in piece.chunks_exact(height) {
            sums.iter_mut().zip(column).for_each(|(sum, entry)| *sum += entry);
        }
        sums
    };
    let pieces: Vec<_> = columns[..count * height].par_chunks(TOGETHER * height).map(add_up).collect();
    let mean = |row: usize| (pieces.iter().map(|sums| f64::from(sums[row])).sum::<f64>() / count as f64) as f32;
    let means: Vec<_> = (0..height).map(mean).collect();
    columns.par_chunks_mut(TOGETHER * height).for_each(|piece| {
        for column in piece.chunks_exact_mut(height) {
            column.iter_mut().zip(&means).for_each(|(entry, mean)| *entry -= mean);
        }
    });
    means
}

/// The matrix whose columns lie one after another in `entries`.
pub fn columns(entries: &[f32], height: usize) -> MatRef<'_, f32> {
    MatRef::from_column_major_slice(entries, height, entries.len() / height)
}

pub(crate) fn squared_norm(entries: &[f32]) -> f32 {
    ColRef::from_slice(entries).squared_norm_l2()
}
