//! Low-rank adaptation. A `.keras` file holds kernels with their adapters merged in; an `.h5` file holds them apart.

use quantize_graph::{Error, Result, Tensor};

/// `kernel + scale · down × up`, where `down` is `[…, rank]` and `up` is `[rank, outputs]`.
pub(super) fn merged(kernel: &Tensor, down: &Tensor, up: &Tensor, scale: f32) -> Result<Tensor> {
    let misfit = || Error::model("its LoRA weights do not fit its kernel");
    let (Some((&outputs, inputs)), Some(&rank)) = (kernel.shape().split_last(), up.shape().first()) else {
        return Err(misfit());
    };
    if rank == 0 || outputs == 0 || up.shape() != [rank, outputs] || down.shape() != [inputs, &[rank]].concat() {
        return Err(misfit());
    }
    let (mut sums, down, up) = (kernel.to_f32().into_owned(), down.to_f32(), up.to_f32());
    for (row, factors) in sums.chunks_exact_mut(outputs).zip(down.chunks_exact(rank)) {
        for (factor, direction) in factors.iter().zip(up.chunks_exact(outputs)) {
            for (sum, step) in row.iter_mut().zip(direction) {
                *sum += scale * factor * step;
            }
        }
    }
    Ok(Tensor::new(kernel.shape(), sums))
}
