//! Activation functions.

use quantize_graph::{Binary, Build, Comparison, DType, Op, Result, Tensor, Unary, ValueId};

use super::Translation::{Any, Map, One};
use super::{Table, builtin, one, quantized, scaled};
use crate::import::builder::Builder;
use crate::import::compose::{Nonlinearity, compare_number, select};
use crate::import::onnx::call::{Call, unsupported_mode};

pub(super) const OPS: Table = &[
    ("Celu", One(celu)),
    ("Clip", Any(|walker, call, _| one(quantized::clipped(walker, call, clip)))),
    ("Elu", One(|b, call| elu(b, call.input(0)?, call.float("alpha", 1.0)?))),
    ("GeGLU", One(|b, call| gelu(b, call).and_then(|gate| b.binary(Binary::Mul, gate, call.input(1)?)))),
    ("Gelu", One(gelu)),
    ("HardSigmoid", One(hard_sigmoid)),
    ("HardSwish", builtin(Unary::HardSwish)),
    ("Hardmax", One(|b, call| along_axis(b, call, hardmax))),
    ("LeakyRelu", One(|b, call| b.unary(Unary::LeakyRelu(call.float("alpha", 0.01)?), call.input(0)?))),
    ("LogSoftmax", One(|b, call| along_axis(b, call, |b, x, axis| b.along_axis(Op::LogSoftmax, x, axis as i64)))),
    ("Mish", Map(Nonlinearity::Mish)),
    ("PRelu", One(|b, call| b.binary(Binary::PRelu, call.input(0)?, call.input(1)?))),
    ("Relu", Map(Nonlinearity::RELU)),
    ("Selu", One(selu)),
    ("Shrink", One(shrink)),
    ("Sigmoid", builtin(Unary::Logistic)),
    ("Softmax", One(|b, call| along_axis(b, call, softmax))),
    ("Softplus", builtin(Unary::Softplus)),
    ("Softsign", Map(Nonlinearity::Softsign)),
    ("SwiGLU", One(|b, call| swish(b, call).and_then(|gate| b.binary(Binary::Mul, gate, call.input(1)?)))),
    ("Swish", One(swish)),
    ("Tanh", builtin(Unary::Tanh)),
    ("ThresholdedRelu", One(thresholded_relu)),
    ("com.microsoft.Gelu", builtin(Unary::Gelu)),
];

fn clip(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, low, high) = (call.input(0)?, call.optional(1)?, call.optional(2)?);
    let known = |bound: Option<ValueId>, default| bound.map_or(Some(default), |bound| b.constant_of(bound)?.splat());
    let min = known(low, call.float("min", f32::NEG_INFINITY)?);
    let max = known(high, call.float("max", f32::INFINITY)?);
    if let (Some(min), Some(max), DType::F32) = (min, max, b.dtype_of(x)) {
        if min <= max {
            return b.clamp(x, min, max);
        }
        let constant = b.number(max.into(), x);
        return b.broadcast_to(constant, &b.shape_of(x));
    }
    let bounds = [(Binary::Maximum, low), (Binary::Minimum, high)];
    bounds.into_iter().try_fold(x, |x, (kind, bound)| bound.map_or(Ok(x), |bound| b.binary(kind, x, bound)))
}

fn elu(b: &mut Builder, x: ValueId, alpha: f32) -> Result<ValueId> {
    let elu = b.unary(Unary::Elu, x)?;
    if alpha == 1.0 { Ok(elu) } else { b.unary(Unary::LeakyRelu(alpha), elu) }
}

fn celu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let alpha = call.float("alpha", 1.0)?;
    if alpha <= 0.0 {
        return Err(unsupported_mode("alpha", &alpha.to_string()));
    }
    Nonlinearity::Celu { alpha }.apply(b, call.input(0)?)
}

fn selu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (alpha, gamma) = (call.float("alpha", 1.673_263_2)?, call.float("gamma", 1.050_701)?);
    Nonlinearity::ScaledElu { alpha, gamma }.apply(b, call.input(0)?)
}

fn gelu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    match call.text("approximate", "none")? {
        "none" => b.unary(Unary::Gelu, call.input(0)?),
        "tanh" => b.unary(Unary::GeluTanh, call.input(0)?),
        other => Err(unsupported_mode("approximation", other)),
    }
}

fn hard_sigmoid(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (alpha, beta) = (call.float("alpha", 0.2)?, call.float("beta", 0.5)?);
    Nonlinearity::HardSigmoid { alpha, beta }.apply(b, call.input(0)?)
}

fn swish(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let gate = scaled(b, x, call.float("alpha", 1.0)?).and_then(|x| b.unary(Unary::Logistic, x))?;
    b.binary(Binary::Mul, x, gate)
}

fn thresholded_relu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let above = compare_number(b, Comparison::Greater, x, call.float("alpha", 1.0)?.into())?;
    let zero = b.number(0.0, x);
    select(b, above, x, zero)
}

fn shrink(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (dtype, x) = (b.dtype_of(call.input(0)?), b.cast(call.input(0)?, DType::F32)?);
    let (bias, limit) = (f64::from(call.float("bias", 0.0)?), f64::from(call.float("lambd", 0.5)?));
    let mut result = b.number(0.0, x);
    for (side, sign) in [(Comparison::Greater, 1.0), (Comparison::Less, -1.0)] {
        let beyond = compare_number(b, side, x, sign * limit)?;
        let shrunk = b.binary_number(Binary::Sub, x, sign * bias)?;
        result = select(b, beyond, shrunk, result)?;
    }
    b.cast(result, dtype)
}

/// Before opset 13, the softmax family works on all axes from `axis` on, as if they were one.
pub(super) fn along_axis(
    b: &mut Builder,
    call: &Call<'_>,
    apply: fn(&mut Builder, ValueId, usize) -> Result<ValueId>,
) -> Result<ValueId> {
    let x = call.input(0)?;
    if call.opset >= 13 {
        return apply(b, x, call.axis(b, -1)?);
    }
    let (shape, axis) = (b.shape_of(x), call.axis(b, 1)?);
    let rows = b.reshape(x, &[&shape[..axis], &[shape[axis..].iter().product()]].concat())?;
    apply(b, rows, axis).and_then(|result| b.reshape(result, &shape))
}

pub(super) fn softmax(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    b.along_axis(Op::Softmax { beta: 1.0 }, x, axis as i64)
}

fn hardmax(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let first = b.add(Op::ArgMax { axis, dtype: DType::I32 }, &[x])?;
    let [on, off] = [1f32, 0.0].map(|value| b.literal(Tensor::scalar(value)));
    b.add(Op::OneHot { depth: b.shape_of(x)[axis], axis }, &[first, on, off])
}
