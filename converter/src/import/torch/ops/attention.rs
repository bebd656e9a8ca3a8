//! Scaled dot-product attention.

use quantize_graph::{Build, Error, Op, Result, ValueId};

use super::Translation::One;
use super::{Table, times};
use crate::import::builder::Builder;
use crate::import::compose::{band_mask, for_each_head, masked_softmax};
use crate::import::torch::call::{Call, in_training};

pub(super) const OPS: Table = &[
    ("_scaled_dot_product_flash_attention_for_cpu", One(attention)),
    ("scaled_dot_product_attention", One(attention)),
];

fn attention(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    if call.float_or("dropout_p", 0.0)? > 0.0 {
        return Err(in_training());
    }
    let (query, mut keys, mut values) = (call.x()?, call.tensor("key")?, call.tensor("value")?);
    let shape = b.shape_of(query);
    let &size = shape.last().ok_or_else(|| Error::model("its query is a scalar"))?;
    if let (true, &[.., heads, _, _]) = (call.flag("enable_gqa", false)?, &shape[..]) {
        (keys, values) = (for_each_head(b, keys, heads)?, for_each_head(b, values, heads)?);
    }
    let query = times(b, query, call.float_or("scale", (size as f64).sqrt().recip())?)?;
    let scores = b.add(Op::BatchMatMul { transpose_a: false, transpose_b: true }, &[query, keys])?;
    let [.., rows, columns] = b.shape_of(scores)[..] else { unreachable!("a product is a matrix") };
    let visible = band_mask(b, [rows, columns], [None, call.flag("is_causal", false)?.then_some(0)])?;
    let weights = masked_softmax(b, scores, visible, call.optional_tensor("attn_mask")?)?;
    b.add(Op::BatchMatMul { transpose_a: false, transpose_b: false }, &[weights, values])
}
