//! How a view follows from the tensor that it looks at, and how a write to it gets back there.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Op, Result, TensorType, ValueId, shape};

use crate::import::builder::Builder;
use crate::import::compose::{concat, flattened, pick, scatter_rows, table_size, tabulate, take};

#[derive(Clone)]
pub(super) enum Step {
    Reshape(Vec<usize>),
    Permute(Vec<usize>),
    Broadcast(Vec<usize>),
    Slice(Run),
    /// Windows of `size` along `axis`, `step` apart. Their elements make a new last axis.
    Unfold {
        axis: usize,
        size: usize,
        step: usize,
    },
    /// Any other window on the elements in row-major order.
    Strided {
        shape: Vec<usize>,
        strides: Vec<usize>,
        offset: usize,
    },
}

/// `count` elements along `axis` from `first` on, `step` apart.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub axis: usize,
    pub first: usize,
    pub count: usize,
    pub step: usize,
}

pub(super) fn follow(b: &mut Builder, x: ValueId, steps: &[Step]) -> Result<ValueId> {
    steps.iter().try_fold(x, |x, step| step.apply(b, x))
}

/// `whole`, with `part` in the place of what `steps` see of it.
pub(super) fn put_back(b: &mut Builder, whole: ValueId, steps: &[Step], part: ValueId) -> Result<ValueId> {
    let Some((first, rest)) = steps.split_first() else { return Ok(part) };
    let seen = first.apply(b, whole)?;
    let seen = put_back(b, seen, rest, part)?;
    first.put_back(b, whole, seen)
}

impl Step {
    fn apply(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        match self {
            Self::Reshape(shape) => b.reshape(x, shape),
            Self::Permute(order) => b.transpose(x, order),
            Self::Broadcast(shape) => b.broadcast_to(x, shape),
            Self::Slice(run) => run.of(b, x),
            &Self::Unfold { axis, size, step } => unfold(b, x, axis, size, step),
            Self::Strided { shape, strides, offset } => {
                let places = strided_places(b, shape, strides, *offset)?;
                flattened(b, x).and_then(|flat| take(b, flat, 0, places))
            }
        }
    }

    fn put_back(&self, b: &mut Builder, whole: ValueId, part: ValueId) -> Result<ValueId> {
        match self {
            Self::Reshape(_) | Self::Broadcast(_) if b.type_of(part).elements() == b.type_of(whole).elements() => {
                b.reshape(part, &b.shape_of(whole))
            }
            Self::Permute(order) => b.transpose(part, &shape::inverse(order)),
            Self::Slice(run) => run.put_back(b, whole, part),
            Self::Strided { shape, strides, offset } if !overlaps(shape, strides) => {
                let (places, flat) = (strided_places(b, shape, strides, *offset)?, flattened(b, whole)?);
                scatter_rows(b, flat, places, part, false).and_then(|written| b.reshape(written, &b.shape_of(whole)))
            }
            _ => Err(Error::unsupported(
                "it writes through a view that is expanded, unfolded or overlaps itself; clone that view first",
            )),
        }
    }
}

/// The place of each element of a strided view in its storage.
fn strided_places(b: &mut Builder, shape: &[usize], strides: &[usize], offset: usize) -> Result<ValueId> {
    table_size(shape)?;
    let dense = shape::strides(shape);
    let place = |at: usize| (0..shape.len()).map(|axis| at / dense[axis] % shape[axis] * strides[axis]).sum::<usize>();
    tabulate(b, TensorType::new(DType::I32, shape), |at| (offset + place(at)) as i64)
}

/// Whether two elements may have one place: some stride does not step over all that the shorter ones reach.
fn overlaps(shape: &[usize], strides: &[usize]) -> bool {
    let mut reach = 0usize;
    strides.iter().zip(shape).filter(|(_, size)| **size > 1).sorted().any(|(&stride, &size)| {
        let is_inside = stride <= reach;
        reach = reach.saturating_add(stride.saturating_mul(size - 1));
        is_inside
    })
}

impl Run {
    fn of(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        if self.step == 1 {
            return b.narrow(x, self.axis, self.first, self.count);
        }
        let mut size = b.shape_of(x);
        let (mut begin, mut step) = (vec![0; size.len()], vec![1; size.len()]);
        (begin[self.axis], size[self.axis], step[self.axis]) = (self.first, self.count, self.step);
        b.add(Op::Slice { begin, size, step }, &[x])
    }

    fn put_back(self, b: &mut Builder, whole: ValueId, part: ValueId) -> Result<ValueId> {
        let Self { axis, first, count, step } = self;
        let length = b.shape_of(whole)[axis];
        if step == 1 {
            let (before, after) =
                (b.narrow(whole, axis, 0, first)?, b.narrow(whole, axis, first + count, length - first - count)?);
            return concat(b, &[before, part, after], axis);
        }
        let both = b.concat(&[whole, part], axis)?;
        let written = |at: usize| at.checked_sub(first).filter(|offset| offset % step == 0 && offset / step < count);
        pick(b, both, axis, length, |at| written(at).map_or(at, |offset| length + offset / step) as i64)
    }
}

fn unfold(b: &mut Builder, x: ValueId, axis: usize, size: usize, step: usize) -> Result<ValueId> {
    let mut shape = b.shape_of(x);
    let count = (shape[axis] - size) / step + 1;
    let elements = pick(b, x, axis, table_size(&[count, size])?, |at| (at / size * step + at % size) as i64)?;
    shape.splice(axis..=axis, [count, size]);
    let order = (0..shape.len()).filter(|&other| other != axis + 1).chain([axis + 1]).collect_vec();
    b.reshape(elements, &shape).and_then(|windows| b.transpose(windows, &order))
}
