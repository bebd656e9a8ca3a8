//! Layers that join several tensors.

use itertools::Itertools;
use quantize_graph::{Binary, Build, DType, Error, Op, Result, ValueId};

use crate::import::compose::{add_n, along_last_axis, einsum, expand_dims};
use crate::import::keras::call::{Call, INPUT, Mask, Signal};
use crate::import::keras::kind::Kind;

pub(super) const KINDS: &[Kind] = &[
    Kind::many(&["Add"], |call| merge(call, Binary::Add)),
    Kind::many(&["Subtract"], |call| merge(call, Binary::Sub)),
    Kind::many(&["Multiply"], |call| merge(call, Binary::Mul)),
    Kind::many(&["Maximum"], |call| merge(call, Binary::Maximum)),
    Kind::many(&["Minimum"], |call| merge(call, Binary::Minimum)),
    Kind::many(&["Average"], average),
    Kind::many(&["Concatenate"], concatenate),
    Kind::new(&["Dot"], dot),
    Kind::new(&["CustomScaleLayer"], scaled_residual),
];

/// Casts `values` to one type, the widest. A constant takes the width of the integers beside it.
pub(in crate::import::keras) fn promoted(call: &mut Call, values: &[ValueId]) -> Result<Vec<ValueId>> {
    let width = |&value: &ValueId| {
        let dtype = call.dtype_of(value);
        (dtype.is_float(), dtype != DType::Bool, call.constant_of(value).is_none(), dtype.size())
    };
    let widest = values.iter().copied().max_by_key(width).ok_or_else(|| Error::model("it has no operands"))?;
    // Narrow integers would overflow, each runtime in its own way.
    let dtype = match call.dtype_of(widest) {
        dtype @ (DType::U8 | DType::I8 | DType::I16) => {
            return Err(Error::unsupported(format!("computing in {dtype} is not supported; cast first")));
        }
        dtype => dtype,
    };
    values.iter().map(|&value| call.cast(value, dtype)).collect()
}

/// The inputs and their masks. Those with fewer axes get more, after the batch.
fn operands(call: &mut Call) -> Result<(Vec<ValueId>, Vec<Mask>)> {
    let (values, masks): (Vec<_>, Vec<_>) =
        call.signals(INPUT)?.iter().map(|signal| (signal.value, signal.mask)).unzip();
    let mut values = promoted(call, &values)?;
    let rank = values.iter().map(|&value| call.rank_of(value)).max().unwrap_or(0);
    for value in &mut values {
        while call.rank_of(*value) < rank {
            *value = expand_dims(call, *value, 1)?;
        }
    }
    Ok((values, masks))
}

fn merge(call: &mut Call, kind: Binary) -> Result<Vec<Signal>> {
    let (values, masks) = operands(call)?;
    // For these, some versions of Keras 3 replace masked elements first.
    if !call.is_keras_2() && !matches!(kind, Binary::Add | Binary::Sub) {
        masks.iter().try_for_each(|mask| mask.refuse())?;
    }
    let value = values[1..].iter().try_fold(values[0], |merged, &value| call.binary(kind, merged, value))?;
    Ok(vec![Signal { value, mask: merged_mask(call, &masks)? }])
}

fn average(call: &mut Call) -> Result<Vec<Signal>> {
    let (values, masks) = operands(call)?;
    let sum = add_n(call, &values).and_then(|sum| call.cast(sum, DType::F32))?;
    let value = call.binary_number(Binary::Mul, sum, 1.0 / values.len() as f64)?;
    Ok(vec![Signal { value, mask: merged_mask(call, &masks)? }])
}

/// Up to Keras 3.3 a step stays if every mask keeps it. From 3.10 on it stays if any input does.
fn merged_mask(call: &mut Call, masks: &[Mask]) -> Result<Mask> {
    let kind = match call.context.network.version {
        (2, _) | (3, ..=3) => Binary::LogicalAnd,
        (3, ..10) if !masks.iter().all_equal() => return Ok(Mask::Unknown),
        _ if masks.contains(&Mask::None) => return Ok(Mask::None),
        _ => Binary::LogicalOr,
    };
    masks.iter().try_fold(Mask::None, |merged, &mask| match (merged, mask) {
        (Mask::None, other) | (other, Mask::None) => Ok(other),
        _ if merged == mask => Ok(mask),
        (Mask::Known(a), Mask::Known(b)) => call.binary(kind, a, b).map(Mask::Known),
        _ => Ok(Mask::Unknown),
    })
}

fn concatenate(call: &mut Call) -> Result<Vec<Signal>> {
    let (values, masks) = operands(call)?;
    let axis = call.axis_or("axis", -1, values[0])?;
    let is_like_a_sum = axis + 1 == call.rank_of(values[0]) && (call.is_keras_2() || !masks.contains(&Mask::None));
    let mask = match masks.iter().find(|&&mask| mask != Mask::None) {
        None => Mask::None,
        Some(_) if is_like_a_sum => merged_mask(call, &masks)?,
        Some(_) => Mask::Unknown,
    };
    Ok(vec![Signal { value: call.concat(&values, axis)?, mask }])
}

fn pair(call: &mut Call) -> Result<[ValueId; 2]> {
    let (a, b) = call.signals(INPUT)?.into_iter().collect_tuple().ok_or_else(|| Error::model("it needs two inputs"))?;
    Ok([call.cast(a.value, DType::F32)?, call.cast(b.value, DType::F32)?])
}

fn dot(call: &mut Call) -> Result<ValueId> {
    let (mut operands, axes) = (pair(call)?, call.integers("axes")?);
    let (&[first, second] | &[first @ second]) = &axes[..] else { return Err(call.refusal("axes")) };
    // The batch is `y`, and the summed axis `z`.
    let mut labels = [String::new(), String::new()];
    for (side, (axis, letters)) in [(first, 'a'..), (second, 'A'..)].into_iter().enumerate() {
        let rank = call.rank_of(operands[side]);
        let summed = quantize_graph::shape::axis(axis, rank)
            .ok()
            .filter(|&axis| axis > 0)
            .ok_or_else(|| call.refusal("axes"))?;
        labels[side] = (1..rank).zip(letters).map(|(axis, letter)| if axis == summed { 'z' } else { letter }).collect();
        if call.flag("normalize", false)? {
            operands[side] = along_last_axis(call, Op::L2Normalize, operands[side], axis)?;
        }
    }
    let kept = labels.concat().replace('z', "");
    let product = einsum(call, &format!("y{},y{}->y{kept}", labels[0], labels[1]), &operands)?;
    if kept.is_empty() { expand_dims(call, product, 1) } else { Ok(product) }
}

/// From InceptionResNetV2.
fn scaled_residual(call: &mut Call) -> Result<ValueId> {
    let ([shortcut, residual], scale) = (pair(call)?, call.floats("scale")?);
    let scaled = call.binary(Binary::Mul, residual, scale)?;
    call.binary(Binary::Add, shortcut, scaled)
}
