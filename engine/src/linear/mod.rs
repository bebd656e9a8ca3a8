//! Sums of products in SIMD, shared by the float and the integer kernels.
//!
//! Convolutions of all kinds, dense layers and matrix multiplications come down to [`product`]: weights are packed
//! into [`panels`], and a tile of sums stays in registers while it reads each pixel's taps in place. Only padding and
//! widening copy the input. Depthwise convolutions and pools treat each channel apart, in [`sliding`].

mod convolution;
mod depthwise;
mod matrices;
mod panels;
mod product;
pub(crate) mod sliding;
mod staging;
mod winograd;

use quantize_graph::{Activation, Op, Result};

pub(crate) use convolution::ByteConvolution;
use convolution::Convolution;
use depthwise::Depthwise;
pub(crate) use matrices::Matrices;
pub(crate) use winograd::{IntegerWinograd, Winograd};

use crate::kernel::Task;
use crate::simd::Word;

/// An op that takes `(x, weights, bias)`, with the last two packed.
pub(crate) enum Weighted<W: Word> {
    Convolution(Convolution<W>),
    Depthwise(Depthwise<W>),
}

impl<W: Word> Weighted<W> {
    /// Gives nothing if the geometry is too odd to be worth planning for.
    pub fn new(task: &Task, weights: &[W::Term], bias: &[W]) -> Result<Option<Self>> {
        let bounds = task.op.activation().unwrap_or(Activation::None).bounds();
        Ok(match task.op {
            Op::DepthwiseConv2d { window, .. } => {
                Depthwise::new(task, window, weights, bias, bounds)?.map(Self::Depthwise)
            }
            _ => Convolution::new(task, weights, bias, bounds)?.map(Self::Convolution),
        })
    }

    pub fn run<T: Copy>(&self, x: &[T], convert: impl Fn(T) -> W::Term + Copy, output: &mut [W]) -> Result<()> {
        match self {
            Self::Convolution(convolution) => convolution.run(x, convert, output),
            Self::Depthwise(depthwise) => depthwise.run(x, convert, output),
        }
    }
}

impl Weighted<f32> {
    /// Reads `x` in place wherever it can.
    pub fn run_floats(&self, x: &[f32], output: &mut [f32]) -> Result<()> {
        match self {
            Self::Convolution(convolution) if convolution.reads_in_place() => convolution.run_staged(x, output),
            Self::Depthwise(depthwise) if depthwise.reads_in_place() => depthwise.run_staged(x, output),
            _ => return self.run(x, std::convert::identity, output),
        }
        Ok(())
    }
}
