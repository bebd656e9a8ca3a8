//! Pools and bilinear resizing.

use std::ops::Range;

use itertools::iproduct;
use quantize_graph::{DType, Pool, Reduction, Tensor, Window};

use super::Number;
use crate::walk::four;

/// For each output pixel of a pool: its image, and the rows and columns that it covers.
pub(crate) fn pool_windows(
    shape: &[usize],
    size: [usize; 2],
    window: &Window,
) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> + use<> {
    let (image, window) = ([shape[1], shape[2]], *window);
    let (output, padding) = (window.output(image, size), window.amounts(image, size));
    let covered = move |axis: usize, at: usize| {
        let (start, before) = (at * window.stride[axis], padding[axis][0]);
        start.saturating_sub(before)..(start + size[axis] - before).min(image[axis])
    };
    iproduct!(0..shape[0], 0..output[0], 0..output[1]).map(move |(item, y, x)| (item, covered(0, y), covered(1, x)))
}

pub(super) fn pool(kind: Pool, size: [usize; 2], window: &Window, x: &Tensor) -> Vec<f32> {
    let (values, [_, height, width, channels]) = (x.to_f32(), four(x.shape()));
    let reduction = if kind == Pool::Max { Reduction::Max } else { Reduction::Mean };
    let pooled =
        iproduct!(pool_windows(x.shape(), size, window), 0..channels).map(|((item, rows, columns), channel)| {
            let taps =
                iproduct!(rows, columns).map(|(y, x)| values[((item * height + y) * width + x) * channels + channel]);
            f32::reduce(reduction, DType::F32, taps)
        });
    pooled.collect()
}

/// How many of `from` pixels one of `to` pixels spans.
pub(crate) fn resize_scale(from: usize, to: usize, align_corners: bool) -> f32 {
    if align_corners && to > 1 { (from - 1) as f32 / (to - 1) as f32 } else { from as f32 / to as f32 }
}

/// For each of `to` pixels: the two of `from` pixels that it lies between, and how far it is from the first.
pub(crate) fn neighbours(
    from: usize,
    to: usize,
    align_corners: bool,
    half_pixel_centers: bool,
) -> Vec<([usize; 2], f32)> {
    let (scale, offset) = (resize_scale(from, to, align_corners), if half_pixel_centers { 0.5 } else { 0.0 });
    let between = |at: usize| {
        let position = (at as f32 + offset) * scale - offset;
        ([position.floor(), position.ceil()].map(|pixel| (pixel as usize).min(from - 1)), position - position.floor())
    };
    (0..to).map(between).collect()
}

pub(super) fn resize_bilinear(x: &Tensor, size: [usize; 2], align_corners: bool, half_pixel_centers: bool) -> Vec<f32> {
    let (values, [batch, height, width, channels]) = (x.to_f32(), four(x.shape()));
    let rows = neighbours(height, size[0], align_corners, half_pixel_centers);
    let columns = neighbours(width, size[1], align_corners, half_pixel_centers);
    let blend = |[a, b]: [f32; 2], fraction: f32| a + (b - a) * fraction;
    let resized = iproduct!(0..batch, &rows, &columns, 0..channels).map(|(item, (ys, down), (xs, right), channel)| {
        let pixel = |y: usize, x: usize| values[((item * height + y) * width + x) * channels + channel];
        blend(ys.map(|y| blend(xs.map(|x| pixel(y, x)), *right)), *down)
    });
    resized.collect()
}
