//! The sums of products in convolutions and matrix multiplications, for floats and for integers.

use std::iter::Sum;
use std::ops::{Add, Mul};

use itertools::iproduct;
use quantize_graph::{Op, Window};

use crate::walk::{Walk, four};

pub(crate) trait Term: Copy + Add<Output = Self> + Mul<Output = Self> + Sum {}

impl<T: Copy + Add<Output = T> + Mul<Output = T> + Sum> Term for T {}

/// The output of `op` before its activation. `shapes` are those of the first two `operands`.
pub(crate) fn sums<T: Term>(op: &Op, operands: &[Vec<T>], shapes: [&[usize]; 2], output: &[usize]) -> Vec<T> {
    let (x, weights) = (&operands[0][..], &operands[1][..]);
    let sums = match op {
        Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } | Op::TransposeConv { window, .. } => {
            convolve(op, window, [x, weights], shapes, output)
        }
        Op::BatchMatMul { transpose_a, transpose_b } => {
            return multiply([x, weights], shapes, [*transpose_a, *transpose_b], output);
        }
        _ => {
            let (units, depth) = (shapes[1][0], shapes[1][1]);
            let pairs = iproduct!(0..output[..output.len() - 1].iter().product(), 0..units);
            pairs.map(|(row, unit)| dot(&x[row * depth..][..depth], &weights[unit * depth..])).collect()
        }
    };
    sums.into_iter().zip(operands[2].iter().cycle()).map(|(sum, &bias)| sum + bias).collect()
}

fn dot<T: Term>(a: &[T], b: &[T]) -> T {
    a.iter().zip(b).map(|(&a, &b)| a * b).sum()
}

fn convolve<T: Term>(
    op: &Op,
    window: &Window,
    [x, weights]: [&[T]; 2],
    shapes: [&[usize]; 2],
    output: &[usize],
) -> Vec<T> {
    let ([batch, height, width, channels], [_, rows, columns, depth]) = (four(shapes[0]), four(shapes[1]));
    let (image, filters, is_transposed) = ([height, width], output[3], matches!(op, Op::TransposeConv { .. }));
    let padding = window.amounts(if is_transposed { [output[1], output[2]] } else { image }, [rows, columns]);
    // The input pixel that reaches output pixel `at` through `tap`, along one axis.
    let source = |axis: usize, at: usize, tap: usize| {
        let (stride, before) = (window.stride[axis], padding[axis][0]);
        let pixel = match is_transposed {
            true => (at + before).checked_sub(tap).filter(|offset| offset % stride == 0).map(|offset| offset / stride),
            false => (at * stride + tap * window.dilation[axis]).checked_sub(before),
        };
        pixel.filter(|&pixel| pixel < image[axis])
    };
    let mut sums = Vec::with_capacity(output.iter().product());
    for (item, y, x_at) in iproduct!(0..batch, 0..output[1], 0..output[2]) {
        let taps = iproduct!(0..rows, 0..columns).filter_map(|(row, column)| {
            let pixel = (item * height + source(0, y, row)?) * width + source(1, x_at, column)?;
            Some((&x[pixel * channels..][..channels], row * columns + column))
        });
        let taps: Vec<_> = taps.collect();
        sums.extend((0..filters).map(|filter| {
            let product = |&(pixel, tap): &(&[T], usize)| match op {
                Op::DepthwiseConv2d { .. } => pixel[filter / (filters / channels)] * weights[tap * filters + filter],
                _ => {
                    let group = filter / (filters / (channels / depth));
                    dot(&pixel[group * depth..][..depth], &weights[(filter * rows * columns + tap) * depth..])
                }
            };
            taps.iter().map(product).sum::<T>()
        }));
    }
    sums
}

/// Which matrix of each operand every matrix of the output is the product of.
pub(crate) fn matrix_pairs(shapes: [&[usize]; 2], output: &[usize]) -> Walk<2> {
    Walk::broadcast(&output[..output.len() - 2], shapes.map(|shape| &shape[..shape.len() - 2]))
}

fn multiply<T: Term>([a, b]: [&[T]; 2], shapes: [&[usize]; 2], transposed: [bool; 2], output: &[usize]) -> Vec<T> {
    let (m, n) = (output[output.len() - 2], output[output.len() - 1]);
    let k = shapes[0][shapes[0].len() - 1 - usize::from(transposed[0])];
    let mut sums = Vec::with_capacity(output.iter().product());
    for [left, right] in matrix_pairs(shapes, output).elements() {
        sums.extend(iproduct!(0..m, 0..n).map(|(row, column)| {
            let a = |at| a[left * m * k + if transposed[0] { at * m + row } else { row * k + at }];
            let b = |at| b[right * k * n + if transposed[1] { column * k + at } else { at * n + column }];
            (0..k).map(|at| a(at) * b(at)).sum::<T>()
        }));
    }
    sums
}
