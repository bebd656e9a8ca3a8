//! The fast Fourier transform, after Cooley and Tukey.

use std::f64::consts::TAU;

use quantize_graph::{Tensor, TensorType};

/// A real and an imaginary part.
type Complex = [f64; 2];

/// Both parts of the first half of each row's spectrum.
pub(super) fn real_transform(x: &Tensor, ty: &TensorType) -> Vec<Tensor> {
    let length = x.shape()[x.shape().len() - 1];
    let root = |turn: usize| (-TAU * turn as f64 / length as f64).sin_cos();
    let roots: Vec<Complex> = (0..length / 2).map(root).map(|(sine, cosine)| [cosine, sine]).collect();
    let mut parts = [Vec::new(), Vec::new()];
    for row in x.to_f32().chunks_exact(length) {
        for bin in &spectrum(row, &roots)[..=length / 2] {
            parts.iter_mut().zip(bin).for_each(|(part, &value)| part.push(value as f32));
        }
    }
    parts.into_iter().map(|part| Tensor::new(ty.shape.clone(), part)).collect()
}

fn spectrum(row: &[f32], roots: &[Complex]) -> Vec<Complex> {
    let bits = row.len().ilog2();
    let mut bins: Vec<Complex> =
        (0..row.len()).map(|at| [row[at.reverse_bits() >> (usize::BITS - bits)].into(), 0.0]).collect();
    for half in (0..bits).map(|level| 1 << level) {
        for block in bins.chunks_exact_mut(2 * half) {
            let (evens, odds) = block.split_at_mut(half);
            for (even, odd, root) in itertools::izip!(evens, odds, roots.iter().step_by(roots.len() / half)) {
                let turned = [odd[0] * root[0] - odd[1] * root[1], odd[0] * root[1] + odd[1] * root[0]];
                (*even, *odd) =
                    ([even[0] + turned[0], even[1] + turned[1]], [even[0] - turned[0], even[1] - turned[1]]);
            }
        }
    }
    bins
}
