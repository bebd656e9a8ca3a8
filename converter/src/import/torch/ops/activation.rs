//! Activation functions.

use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Result, Unary, ValueId};

use super::Translation::{Map, One};
use super::{Table, builtin, times};
use crate::import::builder::Builder;
use crate::import::compose::{Nonlinearity, compare_number, select};
use crate::import::torch::call::{Call, Operand, in_training, unsupported_mode};

pub(super) const OPS: Table = &[
    ("_log_softmax", One(|b, call| along_dim(b, call, Op::LogSoftmax))),
    ("_prelu_kernel", One(|b, call| b.binary(Binary::PRelu, call.x()?, call.tensor("weight")?))),
    ("_safe_softmax", One(safe_softmax)),
    ("_softmax", One(softmax)),
    ("celu", One(celu)),
    ("clamp", One(clamp)),
    ("clamp_max", One(clamp)),
    ("clamp_min", One(clamp)),
    ("clip", One(clamp)),
    ("elu", One(elu)),
    ("gelu", One(gelu)),
    ("glu", One(glu)),
    ("hardshrink", One(hard_shrink)),
    ("hardsigmoid", Map(Nonlinearity::HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 })),
    ("hardswish", builtin(Unary::HardSwish)),
    ("hardtanh", One(hard_tanh)),
    ("leaky_relu", One(|b, call| b.unary(Unary::LeakyRelu(call.float_or("negative_slope", 0.01)? as f32), call.x()?))),
    ("log_sigmoid", Map(Nonlinearity::LogSigmoid)),
    ("log_sigmoid_forward", Map(Nonlinearity::LogSigmoid)),
    ("log_softmax", One(|b, call| along_dim(b, call, Op::LogSoftmax))),
    ("mish", Map(Nonlinearity::Mish)),
    ("prelu", One(prelu)),
    ("relu", Map(Nonlinearity::RELU)),
    ("relu6", Map(Nonlinearity::Clamp { min: 0.0, max: 6.0 })),
    ("rrelu", One(rrelu)),
    ("rrelu_with_noise_functional", One(rrelu)),
    ("selu", Map(Nonlinearity::SELU)),
    ("sigmoid", builtin(Unary::Logistic)),
    ("silu", Map(Nonlinearity::Swish)),
    ("softmax", One(softmax)),
    ("softplus", One(softplus)),
    ("softshrink", One(soft_shrink)),
    ("special_expit", builtin(Unary::Logistic)),
    ("special_softmax", One(softmax)),
    ("tanh", builtin(Unary::Tanh)),
    ("threshold", One(threshold)),
];

fn along_dim(b: &mut Builder, call: &Call<'_>, op: Op) -> Result<ValueId> {
    let x = call.promoted(b, 0)?;
    b.along_axis(op, x, call.required_int("dim")?)
}

fn softmax(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    along_dim(b, call, Op::Softmax { beta: 1.0 })
}

/// A row that is all −∞ gives zeros.
fn safe_softmax(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (weights, zero) = (softmax(b, call)?, b.number(0.0, call.x()?));
    let is_seen = compare_number(b, Comparison::Greater, call.x()?, f64::NEG_INFINITY)?;
    let sees_any = b.reduce(quantize_graph::Reduction::Any, is_seen, &[call.axis(b, -1)?], true)?;
    select(b, sees_any, weights, zero)
}

fn clamp(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, dtype, bounds) = (call.promoted(b, 0)?, call.dtype()?, [call.named("min"), call.named("max")]);
    let known = |bound: &Operand<'_>, absent: f32| match bound {
        Operand::None => Some(absent),
        bound => bound.number().map(|number| number.real() as f32),
    };
    if let (Some(min), Some(max), DType::F32) =
        (known(bounds[0], f32::NEG_INFINITY), known(bounds[1], f32::INFINITY), dtype)
        && min <= max
    {
        return b.clamp(x, min, max);
    }
    let mut given =
        [Binary::Maximum, Binary::Minimum].into_iter().zip(bounds).filter(|(_, bound)| !matches!(bound, Operand::None));
    given.try_fold(x, |x, (kind, bound)| bound.as_type(b, dtype).and_then(|bound| b.binary(kind, x, bound)))
}

fn hard_tanh(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    b.clamp(call.x()?, call.float_or("min_val", -1.0)? as f32, call.float_or("max_val", 1.0)? as f32)
}

fn elu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (alpha, gamma, inner) =
        (call.float_or("alpha", 1.0)?, call.float_or("scale", 1.0)?, call.float_or("input_scale", 1.0)?);
    if inner <= 0.0 {
        return Err(unsupported_mode("input_scale", inner));
    }
    // Only the negative side has the inner scale, so the other one undoes it.
    let x = times(b, call.x()?, inner)?;
    Nonlinearity::ScaledElu { alpha: (alpha * inner) as f32, gamma: (gamma / inner) as f32 }.apply(b, x)
}

fn celu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    match call.float_or("alpha", 1.0)? as f32 {
        alpha if alpha > 0.0 => Nonlinearity::Celu { alpha }.apply(b, call.x()?),
        alpha => Err(unsupported_mode("alpha", alpha)),
    }
}

fn gelu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    match call.text("approximate")?.unwrap_or("none") {
        "none" => b.unary(Unary::Gelu, call.x()?),
        "tanh" => b.unary(Unary::GeluTanh, call.x()?),
        other => Err(unsupported_mode("approximation", other)),
    }
}

fn glu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, axis) = (call.x()?, call.axis(b, -1)?);
    let halves = b.split(x, axis, &[b.shape_of(x)[axis] / 2; 2])?;
    b.unary(Unary::Logistic, halves[1]).and_then(|gate| b.binary(Binary::Mul, halves[0], gate))
}

/// There is one slope, or one for each index of the second axis.
fn prelu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, slopes) = (call.x()?, call.tensor("weight")?);
    let mut shape = vec![1; b.rank_of(x).saturating_sub(1)];
    shape.iter_mut().take(1).for_each(|channels| *channels = b.type_of(slopes).elements());
    b.reshape(slopes, &shape).and_then(|slopes| b.binary(Binary::PRelu, x, slopes))
}

fn rrelu(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    if call.flag("training", false)? {
        return Err(in_training());
    }
    // Only training draws slopes.
    call.named("noise");
    let slope = f64::midpoint(call.float_or("lower", 1.0 / 8.0)?, call.float_or("upper", 1.0 / 3.0)?);
    b.unary(Unary::LeakyRelu(slope as f32), call.x()?)
}

fn softplus(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    /// From here on, a softplus is its operand to within float32's precision.
    const LINEAR_FROM: f64 = 15.0;
    let (x, beta, limit) = (call.x()?, call.float_or("beta", 1.0)?, call.float_or("threshold", 20.0)?);
    if beta == 0.0 {
        return Err(Error::model("its beta is 0"));
    }
    let scaled = times(b, x, beta)?;
    let smooth = b.unary(Unary::Softplus, scaled).and_then(|y| times(b, y, beta.recip()))?;
    if limit >= LINEAR_FROM {
        return Ok(smooth);
    }
    compare_number(b, Comparison::Greater, scaled, limit).and_then(|is_linear| select(b, is_linear, x, smooth))
}

fn threshold(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, limit, filler) = (call.x()?, call.promoted(b, 1)?, call.promoted(b, 2)?);
    b.add(Op::Compare(Comparison::LessEqual), &[x, limit]).and_then(|is_low| select(b, is_low, filler, x))
}

fn hard_shrink(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, zero) = (call.x()?, b.number(0.0, call.x()?));
    let magnitude = b.unary(Unary::Abs, x)?;
    compare_number(b, Comparison::LessEqual, magnitude, call.float_or("lambd", 0.5)?)
        .and_then(|is_small| select(b, is_small, zero, x))
}

fn soft_shrink(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, limit) = (call.x()?, call.float_or("lambd", 0.5)? as f32);
    b.clamp(x, -limit, limit).and_then(|small| b.binary(Binary::Sub, x, small))
}
