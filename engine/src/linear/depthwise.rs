//! Depthwise convolution, as a sliding fold.

use std::marker::PhantomData;

use quantize_graph::{Result, Window};

use super::sliding::{Fold, Sliding, Vector};
use crate::buffer::{Buffer, cast, cast_mut, with_scratch};
use crate::kernel::Task;
use crate::simd::{Lanes, Word, map};
use crate::walk::four;

pub(crate) struct Depthwise<W> {
    sliding: Sliding,
    /// The bias, then the weights of each tap.
    weights: Buffer,
    /// How many output channels each input channel has.
    multiplier: usize,
    sum: WeightedSum<W>,
}

impl<W: Word> Depthwise<W> {
    pub fn new(
        task: &Task,
        window: &Window,
        weights: &[W::Term],
        bias: &[W],
        bounds: (f32, f32),
    ) -> Result<Option<Self>> {
        let ([batch, height, width, channels], [_, rows, columns, filters]) =
            (four(&task.input(0).shape), four(&task.input(1).shape));
        let Some(sliding) = Sliding::new(task.processor, [batch, height, width, filters], [rows, columns], window)
        else {
            return Ok(None);
        };
        let mut packed = Buffer::zeroed((filters + weights.len()) * size_of::<W>())?;
        let (head, taps) = cast_mut::<W>(packed.bytes_mut()).split_at_mut(filters);
        head.copy_from_slice(bias);
        map(weights, taps, W::single);
        let sum = WeightedSum { bounds, word: PhantomData };
        Ok(Some(Self { sliding, weights: packed, multiplier: filters / channels, sum }))
    }

    pub fn reads_in_place(&self) -> bool {
        self.multiplier == 1
    }

    pub fn run<T: Copy>(&self, x: &[T], convert: impl Fn(T) -> W::Term + Copy, output: &mut [W]) -> Result<()> {
        with_scratch(x.len() * self.multiplier, |staged: &mut [W]| {
            if self.multiplier == 1 {
                self.sliding.processor.map(x, staged, move |value| W::single(convert(value)));
            } else {
                staged
                    .chunks_exact_mut(self.multiplier)
                    .zip(x)
                    .for_each(|(run, &value)| run.fill(W::single(convert(value))));
            }
            self.run_staged(staged, output);
            Ok(())
        })
    }

    pub fn run_staged(&self, staged: &[W], output: &mut [W]) {
        self.sliding.run(self.sum, staged, cast(self.weights.as_ref()), output);
    }
}

#[derive(Clone, Copy)]
struct WeightedSum<W> {
    bounds: (f32, f32),
    word: PhantomData<W>,
}

impl<W: Word> Fold for WeightedSum<W> {
    type Word = W;
    const IS_WEIGHTED: bool = true;

    #[inline(always)]
    fn step<S: Lanes>(simd: S, sum: Vector<Self, S>, x: Vector<Self, S>, weight: Vector<Self, S>) -> Vector<Self, S> {
        W::add_products(simd, sum, x, weight)
    }

    #[inline(always)]
    fn finish<S: Lanes>(self, simd: S, sum: Vector<Self, S>, _: usize) -> Vector<Self, S> {
        W::activate(simd, sum, self.bounds)
    }
}
