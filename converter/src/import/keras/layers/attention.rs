//! Attention layers.

use itertools::{Itertools, iproduct};
use quantize_graph::{Binary, Build, DType, Error, Op, Reduction, Result, Tensor, TensorType, Unary, ValueId};

use super::dense::zero_where_masked;
use crate::import::compose::{dense, expand_dims, matmul};
use crate::import::keras::argument::Argument;
use crate::import::keras::call::{Call, INPUT, Mask, Signal};
use crate::import::keras::kind::Kind;
use crate::import::keras::version::Habit;

pub(super) const KINDS: &[Kind] = &[
    Kind::many(&["MultiHeadAttention"], multi_head)
        .variables(|config| [if config.is_set("use_bias", true) { 8 } else { 4 }, 0]),
    Kind::many(&["Attention"], |call| single_head(call, dot_scores)).variables(scale),
    Kind::many(&["AdditiveAttention"], |call| single_head(call, additive_scores)).variables(scale),
];

/// The score of a pair that may not attend to each other.
const MASKED_SCORE: f64 = -1e9;
/// The most pairs of a query and a key that a causal mask is stored for.
const MAX_CAUSAL_PAIRS: usize = 1 << 28;

fn scale(config: &Argument) -> [usize; 2] {
    [usize::from(config.is_set("use_scale", false)), 0]
}

fn multi_head(call: &mut Call) -> Result<Vec<Signal>> {
    call.ignore("query_shape|key_shape|value_shape|softmax_robust_masking");
    let (query, value) = (call.signal(INPUT)?, call.signal("1|value")?);
    let key = if call.has("2|key") { call.signal("2|key")? } else { Signal::unmasked(value.value) };
    let positions = |signal: Signal| call.shape_of(signal.value).into_iter().dropping_back(1).skip(1).collect_vec();
    let (queries, keys, batch) = (positions(query), positions(key), call.length(query.value, 0)?);
    if call.has("attention_axes") && !call.axes("attention_axes", query.value)?.into_iter().eq(1..=queries.len()) {
        return Err(call.refusal("attention_axes"));
    }
    let (heads, key_size) = (call.size("num_heads")?, call.size("key_dim")?);
    let value_size = call.sizes_or("value_dim", 1, Some(&[key_size]))?[0];

    let query_heads = project(call, query.value, heads, key_size, 1.0 / (key_size as f64).sqrt())?;
    let key_heads = project(call, key.value, heads, key_size, 1.0)?;
    let value_heads = project(call, value.value, heads, value_size, 1.0)?;
    let scores = call.add(Op::BatchMatMul { transpose_a: false, transpose_b: true }, &[query_heads, key_heads])?;

    let given_mask = call.mask_or("query_mask", query)?;
    let query_mask = if call.follows(Habit::AttentionStripsMasks) { query.mask } else { given_mask };
    let masks = [(query_mask, -1), (call.mask_or("value_mask", value)?, -2), (call.mask_or("key_mask", key)?, -2)];
    let allowed = allowed_pairs(call, scores, masks)?;
    if allowed.is_some() && queries.len() != 1 {
        return Err(Error::unsupported("a mask over several attention axes is not supported"));
    }
    let returns_scores = call.flag("return_attention_scores", false)?;
    let mut weights = masked_softmax(call, scores, allowed)?;
    if call.follows(Habit::AttentionZeroesMaskedScores) && (returns_scores || call.number_or("dropout", 0.0)? > 0.0) {
        weights = zero_forbidden(call, weights, allowed)?;
    }
    let attended = matmul(call, weights, value_heads).and_then(|attended| call.transpose(attended, &[0, 2, 1, 3]))?;
    let attended = call.reshape(attended, &[&[batch], &queries[..], &[heads * value_size]].concat())?;

    let features =
        if call.has("output_shape") { call.sizes("output_shape")? } else { vec![call.length(query.value, -1)?] };
    let output = linear(call, attended, &[heads, value_size], &features, 1.0)?;
    let output = call.reshape(output, &[&[batch], &queries[..], &features[..]].concat())?;
    let weights = call.reshape(weights, &[vec![batch, heads], queries, keys].concat())?;
    Ok([Signal::new(output, query.mask)].into_iter().chain(returns_scores.then(|| Signal::unmasked(weights))).collect())
}

/// Multiplies the last axis of `x` by the next kernel, of shape `from` and then `to`, and by `factor`.
fn linear(call: &mut Call, x: ValueId, from: &[usize], to: &[usize], factor: f64) -> Result<ValueId> {
    let (kernel, bias) = (call.weight(&[from, to].concat())?, call.weight_if("use_bias", to)?);
    let (inputs, outputs) = (from.iter().product(), to.iter().product());
    let mut prepared = |weight, shape: &[usize]| {
        let weight = call.reshape(weight, shape)?;
        if factor == 1.0 { Ok(weight) } else { call.binary_number(Binary::Mul, weight, factor) }
    };
    let (kernel, bias) =
        (prepared(kernel, &[inputs, outputs])?, bias.map(|bias| prepared(bias, &[outputs])).transpose()?);
    let (x, kernel) = (call.cast(x, DType::F32)?, call.transpose(kernel, &[1, 0])?);
    dense(call, x, kernel, bias)
}

/// Gives `[batch, heads, positions, size]`.
fn project(call: &mut Call, x: ValueId, heads: usize, size: usize, factor: f64) -> Result<ValueId> {
    let (batch, features) = (call.length(x, 0)?, call.length(x, -1)?);
    let positions = call.shape_of(x).into_iter().dropping_back(1).skip(1).product();
    let projected = linear(call, x, &[features], &[heads, size], factor)?;
    let split = call.reshape(projected, &[batch, positions, heads, size])?;
    call.transpose(split, &[0, 2, 1, 3])
}

/// Joins every mask into one for `scores`. Each of `masks` lacks the axis that comes with it.
fn allowed_pairs(call: &mut Call, scores: ValueId, masks: [(Mask, i64); 3]) -> Result<Option<ValueId>> {
    let mut parts = Vec::new();
    for (mask, lacking) in masks.into_iter().dedup() {
        parts.extend(mask.known()?.map(|mask| expand_dims(call, mask, lacking)).transpose()?);
    }
    if call.has("attention_mask") {
        let given = call.tensor("attention_mask")?;
        parts.push(call.cast(given, DType::Bool)?);
    }
    parts.extend(causal_mask(call, scores)?);
    let mut allowed = None;
    for mut part in parts {
        while call.rank_of(part) < 4 {
            part = expand_dims(call, part, -3)?;
        }
        allowed = Some(allowed.map_or(Ok(part), |allowed| call.binary(Binary::LogicalAnd, allowed, part))?);
    }
    Ok(allowed)
}

fn causal_mask(call: &mut Call, scores: ValueId) -> Result<Option<ValueId>> {
    if !call.flag("use_causal_mask|causal", false)? {
        return Ok(None);
    }
    let (queries, keys) = (call.length(scores, -2)?, call.length(scores, -1)?);
    let pairs = queries * keys;
    if pairs > MAX_CAUSAL_PAIRS {
        return Err(Error::unsupported(format!(
            "its causal mask has {pairs} elements, over the limit of {MAX_CAUSAL_PAIRS}"
        )));
    }
    let allowed = iproduct!(0..queries, 0..keys).map(|(query, key)| u8::from(key <= query)).collect();
    Ok(Some(call.literal(Tensor::typed(TensorType::new(DType::Bool, [queries, keys]), allowed))))
}

fn masked_softmax(call: &mut Call, mut scores: ValueId, allowed: Option<ValueId>) -> Result<ValueId> {
    if let Some(allowed) = allowed {
        let masked = call.number(MASKED_SCORE, scores);
        scores = call.add(Op::Select, &[allowed, scores, masked])?;
    }
    call.add(Op::Softmax { beta: 1.0 }, &[scores])
}

/// Makes a query with nothing to attend to give zeros, where the softmax has it average all values.
fn zero_forbidden(call: &mut Call, weights: ValueId, allowed: Option<ValueId>) -> Result<ValueId> {
    let Some(allowed) = allowed else { return Ok(weights) };
    let keys = call.length(allowed, -1)?.max(1);
    if let Some(known) = call.constant_of(allowed)
        && known.bytes().chunks(keys).all(|row| row.contains(&1))
    {
        return Ok(weights);
    }
    let zero = call.number(0.0, weights);
    call.add(Op::Select, &[allowed, weights, zero])
}

fn single_head(call: &mut Call, score: fn(&mut Call, ValueId, ValueId) -> Result<ValueId>) -> Result<Vec<Signal>> {
    let operands = call.signals(INPUT)?;
    let (&[query, value, key] | &[query, value @ key]) = &operands[..] else {
        return Err(Error::model("it needs two or three inputs"));
    };
    let given = |position: usize| call.option("mask").items().get(position).unwrap_or(&Argument::None);
    let (for_query, for_value) = (given(0), given(1));
    let (query_mask, value_mask) = (call.mask_in(for_query, "mask", query)?, call.mask_in(for_value, "mask", value)?);
    let scores = score(call, query.value, key.value)?;
    let kept_values = value_mask.known()?.map(|mask| expand_dims(call, mask, -2)).transpose()?;
    let allowed = match (kept_values, causal_mask(call, scores)?) {
        (Some(_), Some(_)) if call.follows(Habit::CausalMaskMayReplaceOthers) => {
            return Err(Error::unsupported("releases of Keras 3.0 differ in how they join a mask to a causal one"));
        }
        (Some(kept), Some(causal)) => Some(call.binary(Binary::LogicalAnd, kept, causal)?),
        (kept, causal) => kept.or(causal),
    };
    let mut weights = masked_softmax(call, scores, allowed)?;
    if call.follows(Habit::SingleHeadZeroesMaskedScores) {
        weights = zero_forbidden(call, weights, allowed)?;
    }
    let mut output = matmul(call, weights, value.value)?;
    if let Some(mask) = query_mask.known()? {
        output = zero_where_masked(call, output, mask)?;
    }
    let mask = if call.follows(Habit::ListsEndMasks) {
        Mask::None
    } else if call.follows(Habit::GivenMasksEnd) {
        query.mask
    } else {
        query_mask
    };
    let scores = call.flag("return_attention_scores", false)?.then_some(Signal::unmasked(weights));
    Ok([Signal::new(output, mask)].into_iter().chain(scores).collect())
}

fn dot_scores(call: &mut Call, query: ValueId, key: ValueId) -> Result<ValueId> {
    if call.text("score_mode", "dot")? != "dot" {
        return Err(call.refusal("score_mode"));
    }
    let scores = call.add(Op::BatchMatMul { transpose_a: false, transpose_b: true }, &[query, key])?;
    scaled(call, scores)
}

fn additive_scores(call: &mut Call, query: ValueId, key: ValueId) -> Result<ValueId> {
    let (query, key) = (expand_dims(call, query, -2)?, expand_dims(call, key, -3)?);
    let pairs = call.binary(Binary::Add, query, key)?;
    let pairs = call.unary(Unary::Tanh, pairs).and_then(|pairs| scaled(call, pairs))?;
    call.reduce(Reduction::Sum, pairs, &[call.rank_of(pairs) - 1], false)
}

fn scaled(call: &mut Call, x: ValueId) -> Result<ValueId> {
    if !call.flag("use_scale", false)? {
        return Ok(x);
    }
    let scale = call.any_weight()?;
    call.binary(Binary::Mul, x, scale)
}
