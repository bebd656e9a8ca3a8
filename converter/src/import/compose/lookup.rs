//! Categories: bins, vocabularies, and their encodings.

use itertools::Itertools;
use quantize_graph::{Binary, Build, Comparison, DType, Op, Reduction, Result, Tensor, TensorType, ValueId};

use super::{expand_dims, select};
use crate::import::builder::Builder;

/// How many of the ascending `boundaries` each element has reached, in int32.
pub(crate) fn bucketize(b: &mut Builder, x: ValueId, boundaries: &[f32]) -> Result<ValueId> {
    let (x, boundaries) = (b.cast(x, DType::F32)?, b.literal(Tensor::vector(boundaries.to_vec())));
    let is_below = expand_dims(b, x, -1).and_then(|x| b.add(Op::Compare(Comparison::Less), &[x, boundaries]))?;
    // A NaN is below none, and so is in the last bin.
    let above = b.cast(is_below, DType::I32).and_then(|ones| b.reduce(Reduction::Sum, ones, &[b.rank_of(x)], false))?;
    super::number_binary(b, Binary::Sub, b.type_of(boundaries).elements() as f64, above)
}

/// The one of `values` whose key each integer of `x` is, or else `fallback`. It is a binary search.
pub(crate) fn look_up(
    b: &mut Builder,
    x: ValueId,
    keys: &[i64],
    values: ValueId,
    fallback: ValueId,
) -> Result<ValueId> {
    let order = (0..keys.len()).sorted_by_key(|&place| keys[place]).collect_vec();
    let Some(&greatest) = order.last() else { return b.broadcast_to(fallback, &b.shape_of(x)) };
    let length = keys.len().next_power_of_two();
    let order = order.into_iter().pad_using(length, |_| greatest).collect_vec();
    let fits = b.dtype_of(x) != DType::I64 && keys.iter().all(|&key| i32::try_from(key).is_ok());
    let dtype = if fits { DType::I32 } else { DType::I64 };
    let sorted = b.literal(Tensor::from_i64(TensorType::new(dtype, [length]), order.iter().map(|&place| keys[place])));
    let order = b.literal(Tensor::vector(order.into_iter().map(|place| place as i32).collect()));
    let take = |b: &mut Builder, table, at| b.add(Op::Gather { axis: 0, batch_dims: 0 }, &[table, at]);

    let (x, first) = (b.cast(x, dtype)?, b.literal(Tensor::scalar(0i32)));
    let mut place = b.broadcast_to(first, &b.shape_of(x))?;
    for bit in (0..length.ilog2()).rev() {
        let further = b.binary_number(Binary::Add, place, f64::from(1u32 << bit))?;
        let is_reached =
            take(b, sorted, further).and_then(|key| b.add(Op::Compare(Comparison::LessEqual), &[key, x]))?;
        place = select(b, is_reached, further, place)?;
    }
    let is_known = take(b, sorted, place).and_then(|key| b.add(Op::Compare(Comparison::Equal), &[key, x]))?;
    let found = take(b, values, order).and_then(|values| take(b, values, place))?;
    select(b, is_known, found, fallback)
}

/// Floats along a new last axis. A category out of range is all zeros.
pub(crate) fn one_hot(b: &mut Builder, categories: ValueId, depth: usize) -> Result<ValueId> {
    let (categories, [on, off]) =
        (b.cast(categories, DType::I32)?, [1f32, 0.0].map(|it| b.literal(Tensor::scalar(it))));
    b.add(Op::OneHot { depth, axis: b.rank_of(categories) }, &[categories, on, off])
}
