//! Results whose length the running model decides: ranges, the places of a mask, and the boxes that survive suppression.

use itertools::Itertools;
use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Tensor, Unary, ValueId, shape};

use super::{compare_number, count_along, flattened, number_binary, range, select, stack};
use crate::import::builder::Builder;

/// The length at which such a result is calibrated and checked, unless it cannot be so long.
const USUAL_LENGTH: usize = 128;

/// `[start, limit, step]`. `usual` is a likely length, if they are computed.
pub(crate) fn range_between(b: &mut Builder, bounds: [ValueId; 3], usual: Option<usize>) -> Result<ValueId> {
    if let [Some(start), Some(limit), Some(step)] = bounds.map(|bound| b.constant_of(bound).cloned()) {
        return range(b, &start, &limit, &step);
    }
    let [start, limit, step] = [b.reshape(bounds[0], &[])?, b.reshape(bounds[1], &[])?, b.reshape(bounds[2], &[])?];
    let is_plain = [start, step].map(|bound| b.constant_of(bound).and_then(Tensor::splat)) == [Some(0.0), Some(1.0)];
    if is_plain && b.dtype_of(limit) == DType::I32 && is_never_negative(b, bounds[1]) {
        return b.count_to(limit, limit, usual.unwrap_or(USUAL_LENGTH));
    }
    let span = b.binary(Binary::Sub, limit, start).and_then(|span| b.cast(span, DType::F32))?;
    let steps = b.cast(step, DType::F32).and_then(|step| b.binary(Binary::Div, span, step))?;
    let steps = b.unary(Unary::Ceil, steps).and_then(|steps| b.cast(steps, DType::I32))?;
    // LiteRT stops on a limit below the start.
    let steps = b.binary_number(Binary::Maximum, steps, 0.0)?;
    let numbers = b.count_to(steps, steps, usual.unwrap_or(USUAL_LENGTH))?;
    let rises = b.cast(numbers, b.dtype_of(start)).and_then(|numbers| b.binary(Binary::Mul, numbers, step))?;
    b.binary(Binary::Add, rises, start)
}

/// As are the limits that we write.
fn is_never_negative(b: &Builder, limit: ValueId) -> bool {
    b.graph().producer(limit).is_some_and(|maker| match maker.op {
        Op::Binary { kind: Binary::Maximum, .. } => {
            maker.inputs.iter().any(|&x| b.constant_of(x).and_then(Tensor::splat) == Some(0.0))
        }
        _ => matches!(maker.op, Op::NonMaxSuppression { .. }),
    })
}

/// Some of a list's places, in int32. Only the first `count` are meant, and the others are valid all the same.
#[derive(Clone, Copy)]
pub(crate) struct Survivors {
    pub places: ValueId,
    pub count: ValueId,
}

impl Survivors {
    /// Those where `mask` is true, in row-major order.
    pub fn of_mask(b: &mut Builder, mask: ValueId) -> Result<Self> {
        let ones =
            b.cast(mask, DType::Bool).and_then(|mask| flattened(b, mask)).and_then(|mask| b.cast(mask, DType::I32))?;
        // Equal elements keep their order.
        let places = b.add_multi(Op::TopK { k: b.type_of(ones).elements() }, &[ones])?[1];
        Ok(Self { places, count: b.reduce(Reduction::Sum, ones, &[0], false)? })
    }

    /// As TensorFlow and ONNX suppress: a box goes if it overlaps a better one by more than `most_overlap`.
    pub fn of_boxes(
        b: &mut Builder,
        [boxes, scores]: [ValueId; 2],
        count: usize,
        [most_overlap, score_to_exceed]: [ValueId; 2],
    ) -> Result<Self> {
        const NUDGE: f64 = f32::EPSILON as f64;
        let least = b.reshape(most_overlap, &[]).and_then(|most| b.binary_number(Binary::Add, most, NUDGE))?;
        let score_to_exceed = b.reshape(score_to_exceed, &[])?;
        let results = b.add_multi(Op::NonMaxSuppression { count }, &[boxes, scores, least, score_to_exceed])?;
        Ok(Self { places: results[0], count: results[1] })
    }

    /// For each of the places, whether it is meant.
    pub fn are_meant(self, b: &mut Builder) -> Result<ValueId> {
        let numbers = count_along(b, b.type_of(self.places).elements(), 0, 1)?;
        b.add(Op::Compare(Comparison::Less), &[numbers, self.count])
    }

    /// The rows of `table` at the places that are meant, and then zeros.
    pub fn rows_of(self, b: &mut Builder, table: ValueId) -> Result<ValueId> {
        let (rows, mut shape) =
            (b.add(Op::Gather { axis: 0, batch_dims: 0 }, &[table, self.places])?, vec![1; b.rank_of(table)]);
        shape[0] = b.type_of(self.places).elements();
        let (are_meant, zero) = (self.are_meant(b).and_then(|truths| b.reshape(truths, &shape))?, b.number(0.0, table));
        select(b, are_meant, rows, zero)
    }

    /// Just the places that are meant. Those of one `cause` are equally many.
    pub fn exactly(self, b: &mut Builder, cause: ValueId) -> Result<ValueId> {
        let most = b.type_of(self.places).elements();
        if most == 0 {
            return Ok(self.places);
        }
        let count = b.binary_number(Binary::Maximum, self.count, 0.0)?;
        let numbers = b.count_to(count, cause, most.clamp(2, USUAL_LENGTH))?;
        // The sizes that the model is tried at know nothing of `most`.
        let numbers = b.binary_number(Binary::Minimum, numbers, (most - 1) as f64)?;
        b.add(Op::Gather { axis: 0, batch_dims: 0 }, &[self.places, numbers])
    }

    /// All places, with the first in the stead of those that are not meant.
    pub fn padded_with_first(self, b: &mut Builder) -> Result<ValueId> {
        let (first, are_meant) = (b.narrow(self.places, 0, 0, 1)?, self.are_meant(b)?);
        select(b, are_meant, self.places, first)
    }

    pub fn are_any(self, b: &mut Builder) -> Result<ValueId> {
        compare_number(b, Comparison::Greater, self.count, 0.0)
    }
}

/// The int64 indices at which `mask` is true, with the axes of `mask` along the last axis.
pub(crate) fn indices_of_truths(b: &mut Builder, mask: ValueId) -> Result<ValueId> {
    let is_copy = |maker: &&quantize_graph::Node| {
        matches!(maker.op, Op::Reshape { .. } | Op::BroadcastTo { .. } | Op::Cast(DType::Bool))
            && b.type_of(maker.input(0)).elements() == b.type_of(mask).elements()
    };
    let copies =
        std::iter::successors(Some(mask), |&x| b.graph().producer(x).filter(is_copy).map(|maker| maker.input(0)));
    let original = copies.last().unwrap_or(mask);
    let places = Survivors::of_mask(b, mask)?.exactly(b, original)?;
    unravel(b, places, &b.shape_of(mask))
}

/// Row-major `places` in a tensor of `shape`, as int64 indices along a new last axis.
pub(crate) fn unravel(b: &mut Builder, places: ValueId, shape: &[usize]) -> Result<ValueId> {
    let along = |(&size, stride): (&usize, usize)| {
        let steps = b.binary_number(Binary::FloorDiv, places, stride as f64)?;
        b.binary_number(Binary::FloorMod, steps, size as f64)
    };
    let indices: Vec<_> = shape.iter().zip(shape::strides(shape)).map(along).try_collect()?;
    if indices.is_empty() {
        return Err(Error::unsupported("its mask is a scalar"));
    }
    stack(b, &indices, -1).and_then(|indices| b.cast(indices, DType::I64))
}

/// `[.., 4]` as a centre and a size, to two corners.
pub(crate) fn corners_of(b: &mut Builder, boxes: ValueId) -> Result<ValueId> {
    let last = b.rank_of(boxes).saturating_sub(1);
    let parts = b.split(boxes, last, &[2, 2])?;
    let half = number_binary(b, Binary::Mul, 0.5, parts[1])?;
    let corners = [b.binary(Binary::Sub, parts[0], half)?, b.binary(Binary::Add, parts[0], half)?];
    b.concat(&corners, last)
}

/// Entry `index` of the first axis.
pub(crate) fn entry(b: &mut Builder, x: ValueId, index: usize) -> Result<ValueId> {
    b.narrow(x, 0, index, 1).and_then(|one| b.reshape(one, &b.shape_of(x)[1..]))
}
