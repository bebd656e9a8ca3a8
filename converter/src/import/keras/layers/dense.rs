//! Matrix products and lookups, and the two layers that start a mask.

use quantize_graph::{Binary, Build, Comparison, DType, Op, Reduction, Result, ValueId};

use super::activation::activate;
use super::kernels_and_bias;
use crate::import::compose::{self, einsum, expand_dims};
use crate::import::keras::call::{Call, INPUT, Mask, Signal};
use crate::import::keras::kind::{Kind, Masking};

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["Dense"], dense).mask(Masking::Kept).variables(kernels_and_bias::<1>),
    Kind::new(&["EinsumDense"], einsum_dense)
        .variables(|config| [1 + usize::from(config.is_set("bias_axes", false)), 0]),
    Kind::many(&["Embedding"], embedding).variables(|_| [1, 0]),
    Kind::many(&["Masking"], masking),
];

fn dense(call: &mut Call) -> Result<ValueId> {
    let (x, units) = (call.input()?, call.size("units")?);
    let weights = call.matrix(call.length(x, -1)?, units)?;
    let bias = call.weight_if("use_bias", &[units])?;
    let product = compose::dense(call, x, weights, bias)?;
    activate(call, product)
}

fn einsum_dense(call: &mut Call) -> Result<ValueId> {
    call.ignore("output_shape");
    let (x, kernel, equation) = (call.input()?, call.any_weight()?, call.text("equation", "")?);
    let mut product = einsum(call, equation, &[x, kernel])?;
    if call.has("bias_axes") {
        let bias = call.any_weight()?;
        product = call.binary(Binary::Add, product, bias)?;
    }
    activate(call, product)
}

fn embedding(call: &mut Call) -> Result<Vec<Signal>> {
    call.ignore("input_length");
    let given = call.held(INPUT)?.value;
    let ids = if call.dtype_of(given) == DType::I64 { given } else { call.cast(given, DType::I32)? };
    let table = call.weight(&[call.size("input_dim")?, call.size("output_dim")?])?;
    let value = call.add(Op::Gather { axis: 0, batch_dims: 0 }, &[table, ids])?;
    let mask = if call.flag("mask_zero", false)? { Mask::Known(differs(call, ids, 0.0)?) } else { Mask::None };
    Ok(vec![Signal::new(value, mask)])
}

fn masking(call: &mut Call) -> Result<Vec<Signal>> {
    let x = call.input()?;
    let (last, padding) = (call.axis_or("axis", -1, x)?, call.number_or("mask_value", 0.0)?);
    let differs = differs(call, x, padding)?;
    let mask = call.reduce(Reduction::Any, differs, &[last], false)?;
    let value = if padding == 0.0 { x } else { zero_where_masked(call, x, mask)? };
    Ok(vec![Signal { value, mask: Mask::Known(mask), seen_as: Some(call.input_dtype()?) }])
}

fn differs(call: &mut Call, x: ValueId, number: f64) -> Result<ValueId> {
    let number = call.number(number, x);
    call.add(Op::Compare(Comparison::NotEqual), &[x, number])
}

/// `mask` has all axes of `x` but the last.
pub(super) fn zero_where_masked(call: &mut Call, x: ValueId, mask: ValueId) -> Result<ValueId> {
    let (mask, zero) = (expand_dims(call, mask, -1)?, call.number(0.0, x));
    call.add(Op::Select, &[mask, x, zero])
}
