//! The parts of scaled dot-product attention.

use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Tensor, ValueId, shape};

use super::{compare_number, number_binary, pick, select};
use crate::import::builder::Builder;

/// Added to a score, it leaves no weight after softmax.
const MASKED: f64 = -1e9;

/// Keys or values `[.., shared heads, steps, size]`, each repeated for its group of the query's `heads`.
pub(crate) fn for_each_head(b: &mut Builder, x: ValueId, heads: usize) -> Result<ValueId> {
    let axis = shape::axis(-3, b.rank_of(x))?;
    let shared = b.shape_of(x)[axis];
    if heads == 0 || !heads.is_multiple_of(shared) {
        return Err(Error::model(format!("{heads} query heads cannot share {shared} key heads")));
    }
    pick(b, x, axis, heads, |head| (head / (heads / shared)) as i64)
}

fn is_all_true(b: &Builder, x: ValueId) -> bool {
    // A large mask is not folded, so at an open size only a single truth says the same at every size.
    let is_sure = |known: &&Tensor| !b.has_open_sizes() || known.elements() == 1;
    b.constant_of(x).filter(is_sure).is_some_and(|known| known.splat() == Some(1.0))
}

/// The softmax of `scores` over the keys that are `allowed` by position and by `mask`, which has booleans or terms to add.
/// A query that may see no key at all gets weights of zero.
pub(crate) fn masked_softmax(
    b: &mut Builder,
    scores: ValueId,
    mut allowed: ValueId,
    mask: Option<ValueId>,
) -> Result<ValueId> {
    let addend = mask.filter(|&mask| b.dtype_of(mask) != DType::Bool);
    if let Some(mask) = mask {
        let mask = addend.map_or(Ok(mask), |mask| compare_number(b, Comparison::Greater, mask, f64::NEG_INFINITY))?;
        allowed = if is_all_true(b, allowed) { mask } else { b.binary(Binary::LogicalAnd, allowed, mask)? };
    }
    let sees_any = b.reduce(Reduction::Any, allowed, &[b.rank_of(allowed).saturating_sub(1)], true)?;
    let bias = match addend {
        _ if is_all_true(b, allowed) => addend,
        Some(addend) => {
            let [never, zero] = [f64::NEG_INFINITY, 0.0].map(|number| b.number(number, addend));
            Some(select(b, sees_any, never, zero).and_then(|hidden| select(b, allowed, addend, hidden))?)
        }
        None => {
            let hidden = b.cast(allowed, DType::F32).and_then(|allowed| number_binary(b, Binary::Sub, 1.0, allowed))?;
            Some(b.binary_number(Binary::Mul, hidden, MASKED)?)
        }
    };
    let scores = bias.map_or(Ok(scores), |bias| b.binary(Binary::Add, scores, bias))?;
    let weights = b.add(Op::Softmax { beta: 1.0 }, &[scores])?;
    if is_all_true(b, sees_any) {
        return Ok(weights);
    }
    b.cast(sees_any, DType::F32).and_then(|sees_any| b.binary(Binary::Mul, weights, sees_any))
}
