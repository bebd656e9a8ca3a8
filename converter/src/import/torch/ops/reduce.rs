//! Reductions, running sums and searches along axes.

use quantize_graph::{Binary, Build, DType, Error, Op, Reduction, Result, Unary, ValueId};

use super::Translation::{Many, One};
use super::movement::along_dim_or_flat;
use super::{Table, arithmetic};
use crate::import::builder::Builder;
use crate::import::compose::{cumulative_product, expand_dims, l2_normalize, log_sum_exp, sizes, top_k};
use crate::import::torch::call::{Call, axes, unsupported_mode};

pub(super) const OPS: Table = &[
    ("all", One(|b, call| of_truths(b, call, Reduction::All))),
    ("amax", One(|b, call| plain(b, call, Reduction::Max))),
    ("amin", One(|b, call| plain(b, call, Reduction::Min))),
    ("any", One(|b, call| of_truths(b, call, Reduction::Any))),
    ("argmax", One(|b, call| search(b, call, Reduction::Max))),
    ("argmin", One(|b, call| search(b, call, Reduction::Min))),
    ("argsort", One(|b, call| sort(b, call).map(|sorted| sorted[1]))),
    ("cosine_similarity", One(cosine_similarity)),
    ("count_nonzero", One(count_nonzero)),
    (
        "cumprod",
        One(|b, call| call.promoted(b, 0).and_then(|x| cumulative_product(b, x, call.axis(b, 0)?, false, false))),
    ),
    ("cumsum", One(cumulative_sum)),
    ("linalg_norm", One(vector_or_frobenius_norm)),
    ("linalg_vector_norm", One(norm)),
    (
        "logsumexp",
        One(|b, call| call.promoted(b, 0).and_then(|x| log_sum_exp(b, x, &reduced_axes(b, call)?, keeps(call)?))),
    ),
    ("max", Many(|b, call| extreme(b, call, Reduction::Max, Binary::Maximum))),
    ("mean", One(|b, call| plain(b, call, Reduction::Mean))),
    ("min", Many(|b, call| extreme(b, call, Reduction::Min, Binary::Minimum))),
    ("norm", One(norm)),
    ("prod", One(|b, call| plain(b, call, Reduction::Product))),
    ("sort", Many(sort)),
    ("std", Many(deviation_and_mean)),
    ("std_mean", Many(deviation_and_mean)),
    ("sum", One(|b, call| plain(b, call, Reduction::Sum))),
    ("topk", Many(greatest)),
    ("var", Many(variance_and_mean)),
    ("var_mean", Many(variance_and_mean)),
];

/// No axes at all mean every axis.
fn reduced_axes(b: &Builder, call: &Call<'_>) -> Result<Vec<usize>> {
    let rank = b.rank_of(call.x()?);
    match &call.ints("dim")?.unwrap_or_default()[..] {
        stated if stated.is_empty() || rank == 0 => Ok((0..rank).collect()),
        stated => axes(stated, rank),
    }
}

fn keeps(call: &Call<'_>) -> Result<bool> {
    call.flag("keepdim", false)
}

fn reduce(b: &mut Builder, call: &Call<'_>, kind: Reduction, x: ValueId) -> Result<ValueId> {
    if b.type_of(x).elements() == 0 && b.constant_of(x).is_none() {
        return Err(Error::unsupported(format!("its operand of shape {:?} is empty", b.shape_of(x))));
    }
    let kind = match (kind, b.dtype_of(x)) {
        (Reduction::Max, DType::Bool) => Reduction::Any,
        (Reduction::Min, DType::Bool) => Reduction::All,
        _ => kind,
    };
    b.reduce(kind, x, &reduced_axes(b, call)?, keeps(call)?)
}

fn plain(b: &mut Builder, call: &Call<'_>, kind: Reduction) -> Result<ValueId> {
    call.promoted(b, 0).and_then(|x| reduce(b, call, kind, x))
}

fn of_truths(b: &mut Builder, call: &Call<'_>, kind: Reduction) -> Result<ValueId> {
    let truth = b.cast(call.x()?, DType::Bool).and_then(|truths| reduce(b, call, kind, truths))?;
    b.cast(truth, call.dtype()?)
}

fn count_nonzero(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let ones = b.cast(call.x()?, DType::Bool).and_then(|truths| b.cast(truths, DType::I64))?;
    reduce(b, call, Reduction::Sum, ones)
}

/// Of two tensors, of all elements, or along an axis and with its places.
fn extreme(b: &mut Builder, call: &Call<'_>, kind: Reduction, of_two: Binary) -> Result<Vec<ValueId>> {
    if call.has("other") {
        return Ok(vec![arithmetic::binary(b, call, of_two)?]);
    }
    let mut results = vec![plain(b, call, kind)?];
    results.extend(call.has("dim").then(|| search(b, call, kind)).transpose()?);
    Ok(results)
}

fn search(b: &mut Builder, call: &Call<'_>, kind: Reduction) -> Result<ValueId> {
    let ((x, axis), dtype) = (along_dim_or_flat(b, call)?, DType::I64);
    let found =
        b.add(if kind == Reduction::Max { Op::ArgMax { axis, dtype } } else { Op::ArgMin { axis, dtype } }, &[x])?;
    match (keeps(call)?, call.has("dim")) {
        (false, _) => Ok(found),
        (true, true) => expand_dims(b, found, axis as i64),
        (true, false) => b.reshape(found, &vec![1; b.rank_of(call.x()?)]),
    }
}

fn greatest(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    // Sorted results also serve where any order would.
    call.named("sorted");
    top_k(b, call.x()?, call.axis(b, -1)?, sizes(&[call.required_int("k")?], "k")?[0], call.flag("largest", true)?)
}

fn sort(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    // Equal elements keep their order in any case.
    call.named("stable");
    let (x, axis) = (call.x()?, call.axis(b, -1)?);
    top_k(b, x, axis, b.shape_of(x)[axis], call.flag("descending", false)?)
}

fn cumulative_sum(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.promoted(b, 0)?;
    b.add(Op::Cumsum { axis: call.axis(b, 0)?, exclusive: false, reverse: false }, &[x])
}

fn variance_and_mean(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let (x, axes) = (call.x()?, reduced_axes(b, call)?);
    let correction = call.float("correction|unbiased")?.unwrap_or(1.0);
    let mean = b.reduce(Reduction::Mean, x, &axes, true)?;
    let centred = b.binary(Binary::Sub, x, mean)?;
    let mut variance =
        b.binary(Binary::Mul, centred, centred).and_then(|squares| reduce(b, call, Reduction::Mean, squares))?;
    if correction != 0.0 {
        // As a quotient of whole numbers, it can follow an open size.
        let count = b.number(axes.iter().map(|&axis| b.shape_of(x)[axis] as f64).product(), x);
        let factor =
            b.binary_number(Binary::Sub, count, correction).and_then(|free| b.binary(Binary::Div, count, free))?;
        variance = b.binary(Binary::Mul, variance, factor)?;
    }
    Ok(vec![variance, b.reshape(mean, &b.shape_of(variance))?])
}

fn deviation_and_mean(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let both = variance_and_mean(b, call)?;
    Ok(vec![b.unary(Unary::Sqrt, both[0])?, both[1]])
}

fn norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, order) = (call.promoted(b, 0)?, call.float_or("ord|p", 2.0)?);
    if order == 2.0 {
        let sum = b.binary(Binary::Mul, x, x).and_then(|squares| reduce(b, call, Reduction::Sum, squares))?;
        return b.unary(Unary::Sqrt, sum);
    }
    let magnitudes = b.unary(Unary::Abs, x)?;
    match order {
        f64::INFINITY => reduce(b, call, Reduction::Max, magnitudes),
        f64::NEG_INFINITY => reduce(b, call, Reduction::Min, magnitudes),
        0.0 => b.unary(Unary::Sign, magnitudes).and_then(|ones| reduce(b, call, Reduction::Sum, ones)),
        _ => {
            let sum = b
                .binary_number(Binary::Pow, magnitudes, order)
                .and_then(|powers| reduce(b, call, Reduction::Sum, powers))?;
            b.binary_number(Binary::Pow, sum, order.recip())
        }
    }
}

/// With an order, a norm over two axes is that of a matrix.
fn vector_or_frobenius_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    if call.has("ord") && reduced_axes(b, call)?.len() > 1 {
        return Err(unsupported_mode("ord", "of a matrix"));
    }
    norm(b, call)
}

fn cosine_similarity(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let pair = super::movement::broadcast_together(b, &[call.tensor_at(0)?, call.tensor_at(1)?])?;
    let (axis, least_norm) =
        (axes(&[call.int("dim")?.unwrap_or(1)], b.rank_of(pair[0]))?, call.float_or("eps", 1e-8)? as f32);
    let (first, second) = (l2_normalize(b, pair[0], &axis, least_norm)?, l2_normalize(b, pair[1], &axis, least_norm)?);
    b.binary(Binary::Mul, first, second).and_then(|terms| b.reduce(Reduction::Sum, terms, &axis, false))
}
