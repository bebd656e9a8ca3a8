//! The fused operators of transformers.

use quantize_graph::{Binary, Build, Error, Op, Result, Unary, ValueId};

use super::Translation::{Many, One};
use super::{Table, scaled, shape_of};
use crate::import::builder::Builder;
use crate::import::compose::{
    band_mask, concat, expand_dims, for_each_head, masked_softmax, pick, reshape_inferring, stack,
};
use crate::import::onnx::call::Call;

pub(super) const OPS: Table = &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary_embedding))];

/// `[batch, heads, steps, size]`, from that or from `[batch, steps, heads · size]`.
fn by_head(b: &mut Builder, call: &Call<'_>, x: ValueId, attribute: &str) -> Result<ValueId> {
    let [batch, steps, _] = b.shape_of(x)[..] else {
        return call.int(attribute).map(|_| x);
    };
    let split = reshape_inferring(b, x, &[batch as i64, steps as i64, call.count(attribute, None)? as i64, -1])?;
    b.transpose(split, &[0, 2, 1, 3])
}

/// Undoes [`by_head`] for a result that goes with `original`.
fn like(b: &mut Builder, x: ValueId, original: ValueId) -> Result<ValueId> {
    let [batch, steps, _] = b.shape_of(original)[..] else { return Ok(x) };
    b.transpose(x, &[0, 2, 1, 3]).and_then(|x| reshape_inferring(b, x, &[batch as i64, steps as i64, -1]))
}

fn attention(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    if call.optional(6)?.is_some() {
        return Err(Error::unsupported("its nonpad_kv_seqlen is not supported"));
    }
    let query = by_head(b, call, call.input(0)?, "q_num_heads")?;
    let [_, heads, _, size] = shape_of(b, query, "query")?;
    let (all_keys, keys) = remembered(b, call, 1, heads)?;
    let (all_values, values) = remembered(b, call, 2, heads)?;

    let query = scaled(b, query, call.float("scale", (size as f32).sqrt().recip())?)?;
    let raw = b.add(Op::BatchMatMul { transpose_a: false, transpose_b: true }, &[query, keys])?;
    let capped = match call.float("softcap", 0.0)? {
        0.0 => raw,
        cap => scaled(b, raw, 1.0 / cap).and_then(|x| b.unary(Unary::Tanh, x)).and_then(|x| scaled(b, x, cap))?,
    };
    let [_, _, queries, steps] = shape_of(b, capped, "scores")?;
    let mask = call.optional(3)?;
    if mask.is_some_and(|mask| b.shape_of(mask).last() != Some(&steps)) {
        return Err(Error::unsupported("a mask that is shorter than the keys is not supported"));
    }
    let weights = visible(b, call, queries, steps).and_then(|visible| masked_softmax(b, capped, visible, mask))?;
    let attended = b.add(Op::BatchMatMul { transpose_a: false, transpose_b: false }, &[weights, values])?;
    let mut results = vec![like(b, attended, call.input(0)?)?, all_keys, all_values];
    // The scores with their mask, which is mode 2, are not made.
    results.extend(match call.int("qk_matmul_output_mode")?.unwrap_or(0) {
        0 => Some(raw),
        1 => Some(capped),
        3 => Some(weights),
        _ => None,
    });
    Ok(results)
}

/// The keys or values at operand `index` after those of earlier calls: as they are, and for each of `heads`.
fn remembered(b: &mut Builder, call: &Call<'_>, index: usize, heads: usize) -> Result<(ValueId, ValueId)> {
    let new = by_head(b, call, call.input(index)?, "kv_num_heads")?;
    let all = call.optional(index + 3)?.map_or(Ok(new), |past| concat(b, &[past, new], 2))?;
    Ok((all, for_each_head(b, all, heads)?))
}

/// Which keys each query may see by position alone.
fn visible(b: &mut Builder, call: &Call<'_>, queries: usize, keys: usize) -> Result<ValueId> {
    let past = call.optional(4)?.map_or(Ok([0; 4]), |past| shape_of(b, past, "past keys"))?[2];
    let window = |name| call.int(name).map(|size| size.filter(|&size| size >= 0));
    let (behind, ahead) = (window("left_window_size")?, window("right_window_size")?);
    let ahead = if call.flag("is_causal", false)? { Some(0) } else { ahead };
    let band = [behind.map(|behind| past as i64 - behind), ahead.map(|ahead| ahead.saturating_add(past as i64))];
    band_mask(b, [queries, keys], band)
}

fn rotary_embedding(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = by_head(b, call, call.input(0)?, "num_heads")?;
    let mut shape: [usize; 4] = shape_of(b, x, "input")?;
    let size = shape[3];
    let half = match call.int("rotary_embedding_dim")? {
        None | Some(0) => size,
        Some(_) => call.count("rotary_embedding_dim", None)?,
    } / 2;
    let mut table = |index| {
        let rows = match call.optional(3)? {
            Some(positions) => b.add(Op::Gather { axis: 0, batch_dims: 0 }, &[call.input(index)?, positions])?,
            None => call.input(index)?,
        };
        expand_dims(b, rows, 1)
    };
    let (cosine, sine, is_interleaved) = (table(1)?, table(2)?, call.flag("interleaved", false)?);
    let mut part =
        |which| pick(b, x, 3, half, |at| if is_interleaved { 2 * at + which } else { at + which * half } as i64);
    let (real, imaginary) = (part(0)?, part(1)?);
    let mut turned = Vec::new();
    for (kind, along, across) in [(Binary::Sub, real, imaginary), (Binary::Add, imaginary, real)] {
        let (along, across) = (b.binary(Binary::Mul, along, cosine)?, b.binary(Binary::Mul, across, sine)?);
        turned.push(b.binary(kind, along, across)?);
    }
    if is_interleaved {
        shape[3] = 2 * half;
        turned = vec![stack(b, &turned, 4).and_then(|pairs| b.reshape(pairs, &shape))?];
    }
    turned.push(b.narrow(x, 3, 2 * half, size - 2 * half)?);
    concat(b, &turned, 3).and_then(|x| like(b, x, call.input(0)?))
}
