//! Noise that is the same for the same sample.

use std::f64::consts::TAU;

use quantize_graph::{Tensor, TensorType};

pub(super) fn draw(sample: &Tensor, stream: usize, is_normal: bool, ty: &TensorType) -> Tensor {
    // A sum is the same in any layout.
    let seed = sample.to_f32().iter().map(|value| u64::from(value.to_bits())).fold(stream as u64, u64::wrapping_add);
    let mut random = fastrand::Rng::with_seed(seed);
    // Box and Muller's transform.
    let mut next = || {
        if is_normal { (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos() } else { random.f64() }
    };
    Tensor::from_f64(ty.dtype, ty.shape.clone(), (0..ty.elements()).map(|_| next()))
}
