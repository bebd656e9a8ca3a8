//! Layers that join several tensors.

use itertools::Itertools;
use quantize_graph::{Binary, Build, DType, Error, Op, Result, Tensor, TensorType, ValueId};

use crate::import::compose::{add_n, einsum, expand_dims};
use crate::import::keras::call::{Call, INPUT, Mask, Signal};
use crate::import::keras::kind::Kind;
use crate::import::keras::version::Habit;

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

/// Like [`promoted`], for tensors that are only laid side by side, where no type overflows.
pub(in crate::import::keras) fn of_one_type(call: &mut Call, values: &[ValueId]) -> Result<Vec<ValueId>> {
    match values.iter().map(|&value| call.dtype_of(value)).all_equal_value() {
        Ok(_) => Ok(values.to_vec()),
        Err(_) => promoted(call, values),
    }
}

/// Casts `values` to floats for a product, which has the type that Keras would compute it in.
pub(in crate::import::keras) fn factors(call: &mut Call, values: &[ValueId]) -> Result<Vec<ValueId>> {
    let values = promoted(call, values)?;
    call.give_type(call.dtype_of(values[0]));
    values.into_iter().map(|value| call.cast(value, DType::F32)).collect()
}

/// The inputs, of one type. Those with fewer axes get more, after the batch.
fn operands(call: &mut Call) -> Result<Vec<Signal>> {
    let signals = call.signals(INPUT)?;
    let values = promoted(call, &signals.iter().map(|signal| signal.value).collect_vec())?;
    let rank = values.iter().map(|&value| call.rank_of(value)).max().unwrap_or(0);
    let mut operands = Vec::new();
    for (mut value, Signal { mut mask, .. }) in values.into_iter().zip(signals) {
        while call.rank_of(value) < rank {
            (value, mask) = (expand_dims(call, value, 1)?, mask.obscured());
        }
        operands.push(Signal::new(value, mask));
    }
    Ok(operands)
}

fn merge(call: &mut Call, kind: Binary) -> Result<Vec<Signal>> {
    let operands = operands(call)?;
    let mask = merged_mask(call, &operands)?;
    let leaves_out_masked = call.follows(Habit::MergesUniteMasks);
    let value = match kind {
        Binary::Mul if leaves_out_masked => product_of_unmasked(call, &operands, mask)?,
        Binary::Maximum | Binary::Minimum if leaves_out_masked => extreme_of_unmasked(call, kind, &operands)?,
        _ => operands[1..].iter().try_fold(operands[0].value, |merged, next| call.binary(kind, merged, next.value))?,
    };
    Ok(vec![Signal::new(value, mask)])
}

/// A masked factor counts as 1, and a step that `united` masks gives 0.
fn product_of_unmasked(call: &mut Call, operands: &[Signal], united: Mask) -> Result<ValueId> {
    let (zero, one) = (call.number(0.0, operands[0].value), call.number(1.0, operands[0].value));
    let mut product = unmasked_or(call, operands[0], one)?;
    for &operand in &operands[1..] {
        let factor = unmasked_or(call, operand, one)?;
        product = call.binary(Binary::Mul, product, factor)?;
    }
    unmasked_or(call, Signal::new(product, united), zero)
}

/// A masked operand gives way to the other. Where all are masked, the first stays.
fn extreme_of_unmasked(call: &mut Call, kind: Binary, operands: &[Signal]) -> Result<ValueId> {
    let mut extreme = operands[0];
    for &operand in &operands[1..] {
        let next = unmasked_or(call, operand, extreme.value)?;
        let so_far = unmasked_or(call, extreme, next)?;
        extreme = Signal::new(call.binary(kind, so_far, next)?, merged_mask(call, &[extreme, operand])?);
    }
    Ok(extreme.value)
}

/// `signal`, with `other` at its masked steps.
fn unmasked_or(call: &mut Call, signal: Signal, other: ValueId) -> Result<ValueId> {
    let Some(mask) = signal.mask.known()? else { return Ok(signal.value) };
    let mask = expand_dims(call, mask, -1)?;
    call.add(Op::Select, &[mask, signal.value, other])
}

fn average(call: &mut Call) -> Result<Vec<Signal>> {
    let operands = operands(call)?;
    let values = operands.iter().map(|operand| operand.value).collect_vec();
    let sum = add_n(call, &values).and_then(|sum| call.cast(sum, DType::F32))?;
    let value = call.binary_number(Binary::Mul, sum, 1.0 / values.len() as f64)?;
    Ok(vec![Signal::new(value, merged_mask(call, &operands)?)])
}

fn merged_mask(call: &mut Call, operands: &[Signal]) -> Result<Mask> {
    let unites = call.follows(Habit::MergesUniteMasks);
    if call.follows(Habit::ListsEndMasks) || (unites && operands.iter().any(|operand| operand.mask == Mask::None)) {
        return Ok(Mask::None);
    }
    let kind = if unites { Binary::LogicalOr } else { Binary::LogicalAnd };
    operands.iter().try_fold(Mask::None, |merged, operand| match (merged, operand.mask) {
        (Mask::None, other) | (other, Mask::None) => Ok(other),
        _ if merged == operand.mask => Ok(merged),
        (Mask::Known(a), Mask::Known(b)) => call.binary(kind, a, b).map(Mask::Known),
        _ => Ok(Mask::Unknown),
    })
}

fn concatenate(call: &mut Call) -> Result<Vec<Signal>> {
    let operands = call.signals(INPUT)?;
    let values = of_one_type(call, &operands.iter().map(|operand| operand.value).collect_vec())?;
    let axis = call.axis_or("axis", -1, values[0])?;
    let value = call.concat(&values, axis)?;
    let is_last = axis + 1 == call.rank_of(value);
    let mask = if is_last { merged_mask(call, &operands)? } else { concatenated_mask(call, &operands, axis)? };
    Ok(vec![Signal::new(value, mask)])
}

/// The masks end to end along `axis`. An operand without one keeps all its steps.
fn concatenated_mask(call: &mut Call, operands: &[Signal], axis: usize) -> Result<Mask> {
    if call.follows(Habit::ListsEndMasks) || operands.iter().all(|operand| operand.mask == Mask::None) {
        return Ok(Mask::None);
    }
    let mut parts = Vec::new();
    for operand in operands {
        let steps = call.shape_of(operand.value).into_iter().dropping_back(1).collect_vec();
        parts.push(match operand.mask {
            Mask::Known(mask) if call.shape_of(mask) == steps => mask,
            Mask::None => {
                let ty = TensorType::new(DType::Bool, steps);
                let kept = vec![1u8; ty.elements()];
                call.literal(Tensor::typed(ty, kept))
            }
            _ => return Ok(Mask::Unknown),
        });
    }
    call.concat(&parts, axis).map(Mask::Known)
}

fn pair(call: &mut Call) -> Result<[ValueId; 2]> {
    let (a, b) = call.signals(INPUT)?.into_iter().collect_tuple().ok_or_else(|| Error::model("it needs two inputs"))?;
    let floats = factors(call, &[a.value, b.value])?;
    Ok([floats[0], floats[1]])
}

fn dot(call: &mut Call) -> Result<ValueId> {
    let (mut operands, axes) = (pair(call)?, call.integers("axes")?);
    let (&[first, second] | &[first @ second]) = &axes[..] else { return Err(call.refusal("axes")) };
    if call.follows(Habit::MayBatchDotOverLeadingAxes) && operands.iter().any(|&operand| call.rank_of(operand) > 3) {
        return Err(Error::unsupported("early releases of Keras 2 differ in what it does with over 3 axes"));
    }
    if call.flag("normalize", false)? {
        call.give_type(DType::F32);
    }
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
            operands[side] = call.along_axis(Op::L2Normalize, operands[side], axis)?;
        }
    }
    let kept = labels.concat().replace('z', "");
    let product = einsum(call, &format!("y{},y{}->y{kept}", labels[0], labels[1]), &operands)?;
    if kept.is_empty() { expand_dims(call, product, 1) } else { Ok(product) }
}

/// From InceptionResNetV2.
fn scaled_residual(call: &mut Call) -> Result<ValueId> {
    let ([shortcut, residual], scale) = (pair(call)?, call.floats("scale")?);
    call.give_type(DType::F32);
    let scaled = call.binary(Binary::Mul, residual, scale)?;
    call.binary(Binary::Add, shortcut, scaled)
}
