//! Pools and bilinear resizing.

use std::convert::identity;

use quantize_graph::{Activation, Pool, Window};
use rten_simd::ops::{BitOps, FloatOps, NumOps};

use super::on_floats;
use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::linear::sliding::{Fold, Sliding};
use crate::loops::Bilinear;
use crate::plain::neighbours;
use crate::simd::{Lanes, Word};
use crate::walk::four;

pub(super) fn pool(
    task: &Task,
    kind: Pool,
    size: [usize; 2],
    window: &Window,
    activation: Activation,
) -> Option<Routine> {
    let (sliding, bounds) =
        (Sliding::new(task.processor, four(&task.input(0).shape), size, window)?, activation.bounds());
    Some(match kind {
        Pool::Max => on_floats(move |x, output| sliding.run(Greatest(bounds), x, &[], output)),
        Pool::Average => on_floats(move |x, output| sliding.run(Average(bounds), x, &[], output)),
    })
}

#[derive(Clone, Copy)]
struct Greatest((f32, f32));

impl Fold for Greatest {
    type Word = f32;

    fn identity(self) -> f32 {
        f32::NEG_INFINITY
    }

    #[inline(always)]
    fn step<S: Lanes>(simd: S, greatest: S::F32, x: S::F32, _: S::F32) -> S::F32 {
        simd.greater(greatest, x)
    }

    #[inline(always)]
    fn finish<S: Lanes>(self, simd: S, greatest: S::F32, _: usize) -> S::F32 {
        f32::activate(simd, greatest, self.0)
    }
}

#[derive(Clone, Copy)]
struct Average((f32, f32));

impl Fold for Average {
    type Word = f32;

    #[inline(always)]
    fn step<S: Lanes>(simd: S, sum: S::F32, x: S::F32, _: S::F32) -> S::F32 {
        simd.f32().add(sum, x)
    }

    #[inline(always)]
    fn finish<S: Lanes>(self, simd: S, sum: S::F32, taps: usize) -> S::F32 {
        f32::activate(simd, simd.f32().div(sum, simd.f32().splat(taps as f32)), self.0)
    }
}

pub(super) fn resize(task: &Task, size: [usize; 2], align_corners: bool, half_pixel_centers: bool) -> Routine {
    let shape = four(&task.input(0).shape);
    let [rows, columns] = [0, 1].map(|axis| neighbours(shape[axis + 1], size[axis], align_corners, half_pixel_centers));
    let bilinear = Bilinear { processor: task.processor, shape, rows, columns };
    routine(move |inputs, outputs| {
        bilinear.run(cast(inputs[0]), cast_mut(outputs[0]), |a, b, distance| a + (b - a) * distance, identity::<f32>)
    })
}
