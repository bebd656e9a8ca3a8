//! Matrix products.

use quantize_graph::{Activation, Build, Op, Result, ValueId};

use super::{expand_dims, squeeze};

/// `[.., in]` by weights `[out, in]`.
pub(crate) fn dense(b: &mut impl Build, x: ValueId, weights: ValueId, bias: Option<ValueId>) -> Result<ValueId> {
    let bias = bias_or_zeros(b, bias, weights, 0);
    b.add(Op::FullyConnected { activation: Activation::None }, &[x, weights, bias])
}

/// `bias`, or zeros for each index along `axis` of `weights`.
pub(super) fn bias_or_zeros(b: &mut impl Build, bias: Option<ValueId>, weights: ValueId, axis: usize) -> ValueId {
    bias.unwrap_or_else(|| b.zero_bias(b.type_of(weights).shape.get(axis).copied().unwrap_or(0)))
}

/// NumPy's `matmul`: leading axes broadcast, and a vector is a row on the left or a column on the right.
pub(crate) fn matmul(b: &mut impl Build, left: ValueId, right: ValueId) -> Result<ValueId> {
    let (is_row, is_column) = (b.rank_of(left) == 1, b.rank_of(right) == 1);
    let left = if is_row { expand_dims(b, left, 0)? } else { left };
    let right = if is_column { expand_dims(b, right, 1)? } else { right };
    let product = b.add(Op::BatchMatMul { transpose_a: false, transpose_b: false }, &[left, right])?;
    let added: Vec<_> =
        [(is_row, -2), (is_column, -1)].iter().filter_map(|&(added, axis)| added.then_some(axis)).collect();
    if added.is_empty() { Ok(product) } else { squeeze(b, product, &added) }
}
