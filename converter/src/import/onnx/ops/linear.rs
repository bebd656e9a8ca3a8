//! Matrix products.

use quantize_graph::{Binary, Build, Result, ValueId};

use super::Translation::One;
use super::{Table, scaled, shape_of};
use crate::import::builder::Builder;
use crate::import::compose::{dense, einsum, matmul};
use crate::import::onnx::call::Call;

pub(super) const OPS: Table = &[
    ("Einsum", One(|b, call| einsum(b, call.text("equation", "")?, &call.inputs()?))),
    ("Gemm", One(|b, call| gemm(b, call, call.input(0)?, call.input(1)?, call.optional(2)?))),
    ("MatMul", One(|b, call| matmul(b, call.input(0)?, call.input(1)?))),
];

/// `alpha · left · right + beta · addend`.
pub(super) fn gemm(
    b: &mut Builder,
    call: &Call<'_>,
    left: ValueId,
    right: ValueId,
    addend: Option<ValueId>,
) -> Result<ValueId> {
    let (alpha, beta) = (call.float("alpha", 1.0)?, call.float("beta", 1.0)?);
    let mut order: Vec<_> = (0..b.rank_of(left)).collect();
    if let (true, [.., rows, columns]) = (call.flag("transA", false)?, &mut order[..]) {
        std::mem::swap(rows, columns);
    }
    let left = b.transpose(left, &order)?;
    let is_transposed = call.flag("transB", false)?;
    let outputs = shape_of::<2>(b, right, "second operand")?[usize::from(!is_transposed)];
    let mut addend = addend.filter(|_| beta != 0.0).map(|addend| scaled(b, addend, beta)).transpose()?;
    let product = if b.constant_of(right).is_some() {
        let weights = if is_transposed { right } else { b.transpose(right, &[1, 0])? };
        let is_bias = |addend: &mut ValueId| b.constant_of(*addend).is_some_and(|addend| addend.shape() == [outputs]);
        let bias = addend.take_if(|addend| alpha == 1.0 && is_bias(addend));
        dense(b, left, weights, bias)?
    } else {
        let right = if is_transposed { b.transpose(right, &[1, 0])? } else { right };
        matmul(b, left, right)?
    };
    let product = scaled(b, product, alpha)?;
    addend.map_or(Ok(product), |addend| b.binary(Binary::Add, product, addend))
}
