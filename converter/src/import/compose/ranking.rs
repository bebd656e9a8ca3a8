//! The greatest or least elements along an axis.

use quantize_graph::{Binary, Build, DType, Op, Result, Unary, ValueId, shape};

use super::number_binary;
use crate::import::builder::Builder;

/// The elements, sorted, and their int64 indices.
pub(crate) fn top_k(b: &mut Builder, x: ValueId, axis: usize, k: usize, largest: bool) -> Result<Vec<ValueId>> {
    // Narrow integers would wrap when their order is reversed.
    let wide = if b.dtype_of(x).size() < 4 { DType::I32 } else { b.dtype_of(x) };
    let signed = |b: &mut Builder, x| if largest { Ok(x) } else { reverse_order(b, x) };
    let order: Vec<_> = (0..b.rank_of(x)).filter(|&other| other != axis).chain([axis]).collect();
    let rows = b.cast(x, wide).and_then(|x| signed(b, x)).and_then(|x| b.transpose(x, &order))?;
    let found = b.add_multi(Op::TopK { k }, &[rows])?;
    let values = signed(b, found[0]).and_then(|values| b.cast(values, b.dtype_of(x)))?;
    let results = [values, b.cast(found[1], DType::I64)?];
    results.into_iter().map(|result| b.transpose(result, &shape::inverse(&order))).collect()
}

/// Its own inverse. The least integer has no negation, so integers are mirrored about −½.
fn reverse_order(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if b.dtype_of(x).is_float() { b.unary(Unary::Neg, x) } else { number_binary(b, Binary::Sub, -1.0, x) }
}
