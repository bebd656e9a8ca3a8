//! Visits several strided views of tensors in step.

use quantize_graph::TensorType;
use quantize_graph::shape::{strides, with_rank};

/// Tiling splits each axis in two.
const MAX_AXES: usize = 2 * TensorType::MAX_RANK;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis<const N: usize> {
    pub size: usize,
    /// How many elements each view skips in one step.
    pub steps: [isize; N],
}

impl<const N: usize> Axis<N> {
    pub const UNIT: Self = Self { size: 1, steps: [0; N] };

    /// Where each view is, `count` steps from `offsets`.
    #[inline(always)]
    pub fn advance(&self, mut offsets: [usize; N], count: isize) -> [usize; N] {
        for (offset, step) in offsets.iter_mut().zip(self.steps) {
            *offset = offset.wrapping_add_signed(step * count);
        }
        offsets
    }
}

/// An iteration space with as few axes as its views allow.
#[derive(Clone, Debug)]
pub(crate) struct Walk<const N: usize> {
    pub start: [usize; N],
    pub outer: Vec<Axis<N>>,
    /// Left to the caller's own loop.
    pub inner: Axis<N>,
}

impl<const N: usize> Walk<N> {
    pub fn new(shape: &[usize], start: [usize; N], steps: [&[isize]; N]) -> Self {
        let mut outer: Vec<Axis<N>> = Vec::new();
        for (axis, &size) in shape.iter().enumerate().filter(|(_, size)| **size != 1) {
            let steps = steps.map(|steps| steps[axis]);
            match outer.last_mut() {
                Some(last) if last.steps == steps.map(|step| step * size as isize) => {
                    *last = Axis { size: last.size * size, steps };
                }
                _ => outer.push(Axis { size, steps }),
            }
        }
        let inner = outer.pop().unwrap_or(Axis::UNIT);
        Self { start, outer, inner }
    }

    /// Tensors of the given `shapes`, each broadcast to `shape`.
    pub fn broadcast(shape: &[usize], shapes: [&[usize]; N]) -> Self {
        let steps = shapes.map(|from| broadcast_steps(from, shape.len()));
        Self::new(shape, [0; N], steps.each_ref().map(Vec::as_slice))
    }

    /// Where each run along the inner axis starts, in row-major order.
    #[inline(always)]
    pub fn runs(&self) -> Runs<'_, N> {
        let count = self.outer.iter().map(|axis| axis.size).product();
        let left = if self.inner.size == 0 { 0 } else { count };
        Runs { axes: &self.outer, index: [0; MAX_AXES], offsets: self.start, left }
    }

    /// Where each element is, in row-major order.
    #[inline(always)]
    pub fn elements(&self) -> Elements<'_, N> {
        Elements { runs: self.runs(), inner: self.inner, offsets: self.start, left: 0 }
    }

    pub fn count(&self) -> usize {
        self.outer.iter().map(|axis| axis.size).product::<usize>() * self.inner.size
    }

    /// Where the last element is.
    pub fn last(&self) -> [usize; N] {
        self.outer.iter().chain([&self.inner]).fold(self.start, |at, axis| axis.advance(at, axis.size as isize - 1))
    }
}

pub(crate) struct Elements<'a, const N: usize> {
    runs: Runs<'a, N>,
    inner: Axis<N>,
    offsets: [usize; N],
    left: usize,
}

impl<const N: usize> Elements<'_, N> {
    /// The next `COUNT` elements; the last one repeats if there are too few.
    #[inline(always)]
    pub fn next_tile<const COUNT: usize>(&mut self) -> Option<[[usize; N]; COUNT]> {
        let mut tile = [self.next()?; COUNT];
        for index in 1..COUNT {
            tile[index] = self.next().unwrap_or(tile[index - 1]);
        }
        Some(tile)
    }
}

impl<const N: usize> Iterator for Elements<'_, N> {
    type Item = [usize; N];

    #[inline(always)]
    fn next(&mut self) -> Option<[usize; N]> {
        if self.left == 0 {
            (self.offsets, self.left) = (self.runs.next()?, self.inner.size);
        }
        self.left -= 1;
        let current = self.offsets;
        self.offsets = self.inner.advance(current, 1);
        Some(current)
    }
}

pub(crate) struct Runs<'a, const N: usize> {
    axes: &'a [Axis<N>],
    index: [u32; MAX_AXES],
    offsets: [usize; N],
    left: usize,
}

impl<const N: usize> Iterator for Runs<'_, N> {
    type Item = [usize; N];

    #[inline(always)]
    fn next(&mut self) -> Option<[usize; N]> {
        self.left = self.left.checked_sub(1)?;
        let current = self.offsets;
        for (axis, index) in self.axes.iter().rev().zip(&mut self.index) {
            *index += 1;
            if (*index as usize) < axis.size {
                self.offsets = axis.advance(self.offsets, 1);
                break;
            }
            *index = 0;
            self.offsets = axis.advance(self.offsets, 1 - axis.size as isize);
        }
        Some(current)
    }
}

/// The steps of a row-major tensor.
pub(crate) fn dense_steps(shape: &[usize]) -> Vec<isize> {
    strides(shape).into_iter().map(|stride| stride as isize).collect()
}

/// The steps of a row-major tensor that stands still along its axes of size 1.
pub(crate) fn broadcast_steps(shape: &[usize], rank: usize) -> Vec<isize> {
    let shape = with_rank(shape, rank);
    dense_steps(&shape).into_iter().zip(shape).map(|(step, size)| if size == 1 { 0 } else { step }).collect()
}

/// The number of elements before, along and after `axis`.
pub(crate) fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

/// The four sizes of an image or of a convolution's weights.
pub(crate) fn four(shape: &[usize]) -> [usize; 4] {
    [shape[0], shape[1], shape[2], shape[3]]
}
