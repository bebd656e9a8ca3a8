//! Normalizations, and the dropout that inference skips.

use quantize_graph::{Binary, Build, DType, Error, Op, Reduction, Result, Tensor, TensorType, Unary, ValueId, shape};

use super::Table;
use super::Translation::{Many, One};
use crate::import::builder::Builder;
use crate::import::compose::{inverse_root_mean_square, l2_normalize, mean_square, standardize, with_channels_last};
use crate::import::onnx::call::{Call, axes, unsupported_mode};

pub(super) const OPS: Table = &[
    ("BatchNormalization", One(batch_norm)),
    ("Dropout", Many(dropout)),
    ("GroupNormalization", One(group_norm)),
    ("InstanceNormalization", One(instance_norm)),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", Many(layer_norm)),
    ("LpNormalization", One(lp_norm)),
    ("MeanVarianceNormalization", One(mean_variance_norm)),
    ("RMSNormalization", One(rms_norm)),
    ("SimplifiedLayerNormalization", One(rms_norm)),
];

fn in_training() -> Error {
    Error::unsupported("it is in training mode; export the model after model.eval()")
}

fn epsilon(call: &Call<'_>) -> Result<f32> {
    call.float("epsilon", 1e-5)
}

fn dropout(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let x = call.input(0)?;
    let drops_nothing = call.optional(1)?.and_then(|ratio| b.constant_of(ratio)?.splat()) == Some(0.0);
    if !drops_nothing && call.known_scalar(b, 2, "training mode")?.is_some_and(|training| training != 0) {
        return Err(in_training());
    }
    let mask_type = if call.opset < 10 { b.dtype_of(x) } else { DType::Bool };
    let kept = b.literal(Tensor::from_i64(TensorType::new(mask_type, []), [1]));
    Ok(vec![x, b.broadcast_to(kept, &b.shape_of(x))?])
}

fn batch_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    if call.flag("training_mode", false)? || call.node.output.iter().skip(1).any(|name| !name.is_empty()) {
        return Err(in_training());
    }
    if !call.flag("spatial", true)? {
        return Err(unsupported_mode("spatial", "0"));
    }
    b.add(Op::BatchNorm { axis: 1, epsilon: epsilon(call)? }, &call.inputs()?)
}

/// `x · scale + offset`, from the second and third operands, with `trailing` axes of size 1 added to each.
fn affine(b: &mut Builder, call: &Call<'_>, mut x: ValueId, trailing: usize) -> Result<ValueId> {
    for (kind, operand) in [(Binary::Mul, Some(call.input(1)?)), (Binary::Add, call.optional(2)?)] {
        if let Some(operand) = operand {
            let operand = b.reshape(operand, &[b.shape_of(operand), vec![1; trailing]].concat())?;
            x = b.binary(kind, x, operand)?;
        }
    }
    Ok(x)
}

fn instance_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let spatial: Vec<_> = (shape::axis(2, b.rank_of(x))?..b.rank_of(x)).collect();
    standardize(b, x, &spatial, epsilon(call)?).and_then(|x| affine(b, call, x, spatial.len()))
}

fn group_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, groups) = (call.input(0)?, call.count("num_groups", None)?);
    let shape = b.shape_of(x);
    if shape.get(1).is_none_or(|channels| channels % groups != 0) {
        return Err(Error::model(format!("a tensor of shape {shape:?} does not make {groups} groups")));
    }
    let grouped = b.reshape(x, &[shape[0], groups, shape[1..].iter().product::<usize>() / groups])?;
    let normal = standardize(b, grouped, &[2], epsilon(call)?)?;
    // Until opset 21 there was one scale for each group, rather than for each channel.
    if b.shape_of(call.input(1)?) == [shape[1]] {
        b.reshape(normal, &shape).and_then(|x| affine(b, call, x, shape.len() - 2))
    } else {
        affine(b, call, normal, 1).and_then(|x| b.reshape(x, &shape))
    }
}

fn trailing_axes(b: &Builder, call: &Call<'_>) -> Result<Vec<usize>> {
    Ok((call.axis(b, -1)?..b.rank_of(call.input(0)?)).collect())
}

/// The mean over `axes`, and `x` less that.
fn centred(b: &mut Builder, x: ValueId, axes: &[usize]) -> Result<(ValueId, ValueId)> {
    let mean = b.reduce(Reduction::Mean, x, axes, true)?;
    Ok((mean, b.binary(Binary::Sub, x, mean)?))
}

fn layer_norm(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let (x, axes, epsilon) = (call.input(0)?, trailing_axes(b, call)?, epsilon(call)?);
    let result = standardize(b, x, &axes, epsilon).and_then(|x| affine(b, call, x, 0))?;
    let (mean, centred) = centred(b, x, &axes)?;
    Ok(vec![result, mean, inverse_root_mean_square(b, centred, &axes, epsilon)?])
}

fn rms_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, axes) = (call.input(0)?, trailing_axes(b, call)?);
    let factor = inverse_root_mean_square(b, x, &axes, epsilon(call)?)?;
    b.binary(Binary::Mul, x, factor).and_then(|x| affine(b, call, x, 0))
}

fn mean_variance_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let axes = match call.ints("axes")?.unwrap_or(&[0, 2, 3]) {
        [] => (0..b.rank_of(x)).collect(),
        stated => axes(stated, b.rank_of(x))?,
    };
    let (_, centred) = centred(b, x, &axes)?;
    let deviation = mean_square(b, centred, &axes).and_then(|variance| b.unary(Unary::Sqrt, variance))?;
    let divisor = b.binary_number(Binary::Add, deviation, call.float("epsilon", 1e-9)?.into())?;
    b.binary(Binary::Div, centred, divisor)
}

fn lp_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, axis) = (call.input(0)?, call.axis(b, -1)?);
    match call.count("p", Some(2))? {
        1 => {
            let sum = b.unary(Unary::Abs, x).and_then(|x| b.reduce(Reduction::Sum, x, &[axis], true))?;
            // A vector of zeros stays zero.
            let divisor = b.binary_number(Binary::Maximum, sum, f32::MIN_POSITIVE.into())?;
            b.binary(Binary::Div, x, divisor)
        }
        2 => l2_normalize(b, x, &[axis], 0.0),
        other => Err(unsupported_mode("p", &other.to_string())),
    }
}

fn local_response_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, size) = (call.input(0)?, call.count("size", None)?);
    if size % 2 == 0 || b.rank_of(x) > 4 {
        return Err(Error::unsupported("only an odd size and up to four axes are supported"));
    }
    let (alpha, beta, bias) = (call.float("alpha", 1e-4)?, call.float("beta", 0.75)?, call.float("bias", 1.0)?);
    let op = Op::LocalResponseNorm { radius: size / 2, bias, alpha: alpha / size as f32, beta };
    with_channels_last(b, x, |b, x| b.add(op, &[x]))
}
