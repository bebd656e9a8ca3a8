//! What ONNX Runtime's optimizers leave, in the domain `com.microsoft`.

use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Tensor, Unary, ValueId};

use super::Translation::{Many, One};
use super::convolution::convolve;
use super::linear::gemm;
use super::{Table, number_binary, scaled, shape_of};
use crate::import::builder::Builder;
use crate::import::compose::{
    Nonlinearity, add_n, band_mask, count_along, inverse_root_mean_square, matmul, reshape_inferring, sizes,
    standardize, take,
};
use crate::import::onnx::call::{Call, unsupported_mode};

pub(super) const OPS: Table = &[
    ("com.microsoft.Attention", One(self_attention)),
    ("com.microsoft.BiasGelu", One(|b, call| biased(b, call, Unary::Gelu))),
    ("com.microsoft.EmbedLayerNormalization", Many(embed)),
    ("com.microsoft.FastGelu", One(|b, call| biased(b, call, Unary::GeluTanh))),
    ("com.microsoft.FusedConv", One(convolution)),
    ("com.microsoft.FusedGemm", One(dense)),
    ("com.microsoft.FusedMatMul", One(product)),
    ("com.microsoft.MultiHeadAttention", One(multi_head_attention)),
    ("com.microsoft.QuickGelu", One(quick_gelu)),
    ("com.microsoft.SkipLayerNormalization", Many(|b, call| skip_norm(b, call, true))),
    ("com.microsoft.SkipSimplifiedLayerNormalization", Many(|b, call| skip_norm(b, call, false))),
];

/// `x`, plus those of the operands at `places` that are given.
fn plus(b: &mut Builder, call: &Call<'_>, x: ValueId, places: &[usize]) -> Result<ValueId> {
    places.iter().try_fold(x, |x, &place| call.optional(place)?.map_or(Ok(x), |term| b.binary(Binary::Add, x, term)))
}

fn biased(b: &mut Builder, call: &Call<'_>, kind: Unary) -> Result<ValueId> {
    plus(b, call, call.input(0)?, &[1]).and_then(|x| b.unary(kind, x))
}

fn quick_gelu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let gate = scaled(b, x, call.float("alpha", 1.702)?).and_then(|x| b.unary(Unary::Logistic, x))?;
    b.binary(Binary::Mul, x, gate)
}

fn activate(b: &mut Builder, call: &Call<'_>, x: ValueId, parameters: &[f32]) -> Result<ValueId> {
    match (call.text("activation", "")?, parameters) {
        ("", _) => Ok(x),
        ("Relu", _) => Nonlinearity::RELU.apply(b, x),
        ("Tanh", _) => b.unary(Unary::Tanh, x),
        ("Sigmoid", _) => b.unary(Unary::Logistic, x),
        ("LeakyRelu", &[alpha, ..]) => b.unary(Unary::LeakyRelu(alpha), x),
        ("HardSigmoid", &[alpha, beta]) => Nonlinearity::HardSigmoid { alpha, beta }.apply(b, x),
        ("Clip", &[min, max]) if min <= max => b.clamp(x, min, max),
        (other, _) => Err(unsupported_mode("activation", other)),
    }
}

fn convolution(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let sums = convolve(b, call, call.input(0)?, call.input(1)?, call.optional(2)?)?;
    plus(b, call, sums, &[3]).and_then(|x| activate(b, call, x, call.floats("activation_params")?))
}

fn dense(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let sums = gemm(b, call, call.input(0)?, call.input(1)?, call.optional(2)?)?;
    let is_leaky = call.text("activation", "")? == "LeakyRelu";
    let alpha = call.float("activation_alpha", if is_leaky { 0.01 } else { 0.2 })?;
    activate(b, call, sums, &[alpha, call.float("activation_beta", 0.5)?])
}

fn product(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let mut factor = |place: usize, of_batch: &str, of_matrix: &str| {
        let x = call.input(place)?;
        let (rank, mut order): (_, Vec<_>) = (b.rank_of(x), (0..b.rank_of(x)).collect());
        if call.flag(of_batch, false)? && rank > 2 {
            order[..rank - 1].rotate_left(1);
        }
        if call.flag(of_matrix, false)? && rank > 1 {
            order.swap(rank - 2, rank - 1);
        }
        b.transpose(x, &order)
    };
    let (left, right) = (factor(0, "transBatchA", "transA")?, factor(1, "transBatchB", "transB")?);
    matmul(b, left, right).and_then(|product| scaled(b, product, call.float("alpha", 1.0)?))
}

/// Along the last axis, with the gain at operand `gain`.
fn normalize(b: &mut Builder, call: &Call<'_>, x: ValueId, is_centred: bool, gain: usize) -> Result<ValueId> {
    let (axes, epsilon) = ([b.rank_of(x).saturating_sub(1)], call.float("epsilon", 1e-12)?);
    let normal = match is_centred {
        true => standardize(b, x, &axes, epsilon)?,
        false => inverse_root_mean_square(b, x, &axes, epsilon).and_then(|factor| b.binary(Binary::Mul, x, factor))?,
    };
    let scaled = b.binary(Binary::Mul, normal, call.input(gain)?)?;
    if is_centred { plus(b, call, scaled, &[gain + 1]) } else { Ok(scaled) }
}

fn skip_norm(b: &mut Builder, call: &Call<'_>, is_centred: bool) -> Result<Vec<ValueId>> {
    let sum = plus(b, call, call.input(0)?, &[3 + usize::from(is_centred), 1])?;
    let last = [b.rank_of(sum).saturating_sub(1)];
    let mean = if is_centred { b.reduce(Reduction::Mean, sum, &last, true)? } else { b.number(0.0, sum) };
    let centred = b.binary(Binary::Sub, sum, mean)?;
    let factor = inverse_root_mean_square(b, centred, &last, call.float("epsilon", 1e-12)?)?;
    Ok(vec![normalize(b, call, sum, is_centred, 2)?, mean, factor, sum])
}

/// The normalized embeddings, the length of each sequence, and their plain sum.
fn embed(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let [batch, steps] = shape_of(b, call.input(0)?, "ids")?;
    let positions = call.optional(8)?.map_or_else(|| count_along(b, steps, 1, 2), Ok)?;
    let mut terms = vec![take(b, call.input(2)?, 0, call.input(0)?)?, take(b, call.input(3)?, 0, positions)?];
    if let (Some(segments), Some(table)) = (call.optional(1)?, call.optional(4)?) {
        terms.push(take(b, table, 0, segments)?);
    }
    let sum = add_n(b, &terms)?;
    // It says only whether anything reads the lengths.
    call.int("mask_index_type")?;
    let lengths = match call.optional(7)? {
        Some(mask) => b.reduce(Reduction::Sum, mask, &[1], false)?,
        None => b.literal(Tensor::vector(vec![0i32; batch])),
    };
    Ok(vec![normalize(b, call, sum, true, 5)?, lengths, sum])
}

fn refuse_past(call: &Call<'_>, places: &[usize]) -> Result<()> {
    if places.iter().any(|&place| !matches!(call.optional(place), Ok(None))) || call.flag("do_rotary", false)? {
        return Err(Error::unsupported("its past keys and rotary embeddings are not supported"));
    }
    call.int("past_present_share_buffer").map(drop)
}

fn self_attention(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    refuse_past(call, &[4, 6])?;
    let (x, weights) = (call.input(0)?, call.input(1)?);
    let equal = vec![shape_of::<2>(b, weights, "weights")?[1] / 3; 3];
    let widths = call.ints("qkv_hidden_sizes")?.map_or(Ok(equal), |widths| sizes(widths, "qkv_hidden_sizes"))?;
    let projected = matmul(b, x, weights).and_then(|product| plus(b, call, product, &[2]))?;
    let parts = b.split(projected, 2, &widths)?.try_into().map_err(|_| Error::model("it needs three widths"))?;
    attend(b, call, parts, [call.optional(3)?, call.optional(5)?])
}

fn multi_head_attention(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    refuse_past(call, &[6, 7, 8, 9])?;
    let mut parts = [call.input(0)?, call.input(1)?, call.input(2)?];
    if parts.iter().any(|&part| b.rank_of(part) != 3) {
        return Err(Error::unsupported("its packed queries, keys or values are not supported"));
    }
    if let Some(bias) = call.optional(3)? {
        let biases = b.split(bias, 0, &parts.map(|part| b.shape_of(part)[2]))?;
        for (part, bias) in parts.iter_mut().zip(biases) {
            *part = b.binary(Binary::Add, *part, bias)?;
        }
    }
    attend(b, call, parts, [call.optional(4)?, call.optional(5)?])
}

/// Queries, keys and values are `[batch, steps, heads · size]`.
fn attend(
    b: &mut Builder,
    call: &Call<'_>,
    parts: [ValueId; 3],
    [mask, bias]: [Option<ValueId>; 2],
) -> Result<ValueId> {
    let heads = call.count("num_heads", None)? as i64;
    let [queries, keys, values] = parts.map(|part| {
        let [batch, steps, _] = shape_of(b, part, "input")?;
        reshape_inferring(b, part, &[batch as i64, steps as i64, heads, -1]).and_then(|x| b.transpose(x, &[0, 2, 1, 3]))
    });
    let (queries, keys, values) = (queries?, keys?, values?);
    let ([batch, _, steps, size], key_count) = (shape_of(b, queries, "queries")?, b.shape_of(keys)[2]);
    let scale = Some(call.float("scale", 0.0)?).filter(|&scale| scale != 0.0).unwrap_or((size as f32).sqrt().recip());
    let queries = scaled(b, queries, scale)?;
    let mut scores = b.add(Op::BatchMatMul { transpose_a: false, transpose_b: true }, &[queries, keys])?;
    let mut allowances = Vec::from_iter(mask.map(|mask| allowed_keys(b, mask, batch, key_count)).transpose()?);
    if call.flag("unidirectional", false)? {
        allowances.push(band_mask(b, [steps, key_count], [None, Some(0)])?);
    }
    let penalty = call.float("mask_filter_value", -10_000.0)?;
    for allowed in allowances {
        let hidden = b.cast(allowed, DType::F32).and_then(|allowed| number_binary(b, Binary::Sub, 1.0, allowed))?;
        scores = scaled(b, hidden, penalty).and_then(|penalties| b.binary(Binary::Add, scores, penalties))?;
    }
    let scores = bias.map_or(Ok(scores), |bias| b.binary(Binary::Add, scores, bias))?;
    let attended = b.add(Op::Softmax { beta: 1.0 }, &[scores]).and_then(|weights| matmul(b, weights, values))?;
    b.transpose(attended, &[0, 2, 1, 3]).and_then(|x| reshape_inferring(b, x, &[batch as i64, steps as i64, -1]))
}

/// From the length of each sequence, or from ones for its keys.
fn allowed_keys(b: &mut Builder, mask: ValueId, batch: usize, keys: usize) -> Result<ValueId> {
    let (lesser, greater) = match b.shape_of(mask)[..] {
        [rows] if rows == batch => (count_along(b, keys, 3, 4)?, b.reshape(mask, &[batch, 1, 1, 1])?),
        [rows, columns] => (b.number(0.0, mask), b.reshape(mask, &[rows, 1, 1, columns])?),
        [rows, queries, columns] => (b.number(0.0, mask), b.reshape(mask, &[rows, 1, queries, columns])?),
        ref shape => return Err(Error::unsupported(format!("its mask of shape {shape:?} is not supported"))),
    };
    b.add(Op::Compare(Comparison::Less), &[lesser, greater])
}
