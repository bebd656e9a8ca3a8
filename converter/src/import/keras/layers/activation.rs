//! Activation functions: by name, as layers, and as ops.

use quantize_graph::{Binary, Build, Comparison, Error, Op, Result, Unary, ValueId};

use crate::import::compose::Nonlinearity;
use crate::import::keras::call::Call;
use crate::import::keras::kind::{Kind, Masking};
use crate::import::keras::version::Habit;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["Activation"], activation_layer).mask(Masking::Kept),
    Kind::new(&["ELU", "LeakyReLU", "ThresholdedReLU"], as_layer).mask(Masking::Kept),
    Kind::new(&["ReLU"], rectify).mask(Masking::KeptUnless(Habit::ReluMayEndMasks)),
    Kind::new(&["PReLU"], as_layer).mask(Masking::Kept).variables(|_| [1, 0]),
    Kind::new(&["Softmax"], |call| call.mask()?.refuse().and_then(|()| as_layer(call))).mask(Masking::Kept),
];

/// The function that Keras knows as `name`, if it works on each element alone.
pub(in crate::import::keras) fn nonlinearity(call: &Call, name: &str) -> Option<Nonlinearity> {
    Some(match name {
        "linear" => Nonlinearity::Linear,
        "relu" => Nonlinearity::RELU,
        "relu6" => Nonlinearity::Clamp { min: 0.0, max: 6.0 },
        "hard_tanh" => Nonlinearity::Clamp { min: -1.0, max: 1.0 },
        "leaky_relu" => Nonlinearity::Builtin(Unary::LeakyRelu(0.2)),
        "sigmoid" => Nonlinearity::SIGMOID,
        "hard_sigmoid" => Nonlinearity::HardSigmoid {
            alpha: if call.follows(Habit::SteepHardSigmoid) { 0.2 } else { 1.0 / 6.0 },
            beta: 0.5,
        },
        "tanh" => Nonlinearity::TANH,
        "elu" | "celu" => Nonlinearity::Builtin(Unary::Elu),
        "selu" => Nonlinearity::SELU,
        "gelu" => Nonlinearity::Builtin(Unary::Gelu),
        "exponential" => Nonlinearity::Builtin(Unary::Exp),
        "silu" | "swish" => Nonlinearity::Swish,
        "hard_silu" | "hard_swish" => Nonlinearity::Builtin(Unary::HardSwish),
        "softplus" => Nonlinearity::SOFTPLUS,
        "log_sigmoid" => Nonlinearity::LogSigmoid,
        "softsign" => Nonlinearity::Softsign,
        "mish" => Nonlinearity::Mish,
        _ => return None,
    })
}

/// Applies the layer's `activation` option, which is a name, a function or a layer.
pub(super) fn activate(call: &mut Call, x: ValueId) -> Result<ValueId> {
    if let Some(layer) = call.layer.child("activation") {
        return call.inside(layer, |call| apply_layer(call, x));
    }
    match function_name(call, "activation", "linear")? {
        "softmax" | "softmax_v2" => call.add(Op::Softmax { beta: 1.0 }, &[x]),
        "log_softmax" | "log_softmax_v2" => call.add(Op::LogSoftmax, &[x]),
        _ => elementwise_activation(call, "activation", "linear")?.apply(call, x),
    }
}

/// The function that `option` gives, which must work on each element alone.
pub(super) fn elementwise_activation(call: &Call, option: &'static str, default: &'static str) -> Result<Nonlinearity> {
    let module = call.option(option).get("module").text();
    let unary = match (function_name(call, option, default)?, module) {
        // Unlike the activation of that name, this function approximates by default.
        ("gelu", Some(module)) if module.split('.').any(|part| part == "ops") && module.starts_with("keras.") => {
            Unary::GeluTanh
        }
        ("abs" | "absolute", Some(_)) => Unary::Abs,
        ("cos", Some(_)) => Unary::Cos,
        ("erf", Some(_)) => Unary::Erf,
        ("exp", Some(_)) => Unary::Exp,
        ("log", Some(_)) => Unary::Log,
        ("negative", Some(_)) => Unary::Neg,
        ("sin", Some(_)) => Unary::Sin,
        ("sqrt", Some(_)) => Unary::Sqrt,
        ("square", Some(_)) => Unary::Square,
        ("identity", Some(_)) => return Ok(Nonlinearity::Linear),
        (name, _) => return nonlinearity(call, name).ok_or_else(|| call.refusal(option)),
    };
    Ok(Nonlinearity::Builtin(unary))
}

/// The name that `option` gives, or that of its function if that is one of Keras or TensorFlow.
fn function_name<'a>(call: &Call<'a>, option: &'static str, default: &'static str) -> Result<&'a str> {
    let function = call.option(option);
    let (Some("function"), Some(name)) = (function.get("class_name").text(), function.get("config").text()) else {
        return call.text(option, default);
    };
    let module = function.get("module").text().unwrap_or_default();
    let is_known = ["keras.ops", "keras.src.ops", "keras.activations", "tensorflow.python.ops"]
        .iter()
        .any(|known| module.strip_prefix(known).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')));
    match module {
        _ if is_known => Ok(name),
        // Some releases write this for every module. These two names are TensorFlow's own.
        "builtins" if matches!(name, "softmax_v2" | "log_softmax_v2") => Ok(name),
        "builtins" => Err(Error::unsupported(format!(
            "the file does not say whose function {option}={function} is; give a built-in one by its name, in quotes"
        ))),
        _ => Err(Error::unsupported(format!("{option}={function} is Python code, which is never run"))),
    }
}

fn activation_layer(call: &mut Call) -> Result<ValueId> {
    if call.layer.child("activation").is_none() {
        match function_name(call, "activation", "linear")? {
            "linear" => return call.elements(),
            "relu" | "relu6" => call.keep_type()?,
            _ => {}
        }
    }
    as_layer(call)
}

/// ReLU as a layer or an op. It leaves integers integers.
pub(in crate::import::keras) fn rectify(call: &mut Call) -> Result<ValueId> {
    let dtype = call.input_dtype()?;
    for option in ["negative_slope", "max_value", "threshold"] {
        if !dtype.is_float() && call.number_or(option, 0.0)?.fract() != 0.0 {
            return Err(Error::unsupported(format!(
                "a {option} with a fraction is not supported in {dtype}; cast first"
            )));
        }
    }
    call.give_type(dtype);
    let x = call.input()?;
    relu(call, x)
}

fn as_layer(call: &mut Call) -> Result<ValueId> {
    let x = call.input()?;
    apply_layer(call, x)
}

fn apply_layer(call: &mut Call, x: ValueId) -> Result<ValueId> {
    match &call.layer.class[..] {
        "Activation" => activate(call, x),
        "ReLU" => relu(call, x),
        "LeakyReLU" => leaky_relu(call, x, 0.3),
        "ELU" => elu(call, x),
        "ThresholdedReLU" => above(call, x, call.number_or("theta", 1.0)?),
        "Softmax" => softmax(call, x, Op::Softmax { beta: 1.0 }),
        "PReLU" => {
            call.ignore("shared_axes");
            let slope = call.any_weight()?;
            call.binary(Binary::PRelu, x, slope)
        }
        class => Err(Error::unsupported(format!("its activation {class} is not supported"))),
    }
}

fn relu(call: &mut Call, x: ValueId) -> Result<ValueId> {
    let (slope, threshold) = (call.number_or("negative_slope", 0.0)?, call.number_or("threshold", 0.0)?);
    let max = call.number_or("max_value", f64::INFINITY)? as f32;
    if threshold == 0.0 {
        let bent = if slope == 0.0 { x } else { call.unary(Unary::LeakyRelu(slope as f32), x)? };
        return call.clamp(bent, if slope == 0.0 { 0.0 } else { f32::NEG_INFINITY }, max);
    }
    let kept = above(call, x, threshold)?;
    let kept = if max.is_finite() { call.clamp(kept, 0.0, max)? } else { kept };
    if slope == 0.0 {
        return Ok(kept);
    }
    let shifted = call.binary_number(Binary::Sub, x, threshold)?;
    let below = call.clamp(shifted, f32::NEG_INFINITY, 0.0)?;
    let leak = call.binary_number(Binary::Mul, below, slope)?;
    call.binary(Binary::Add, kept, leak)
}

/// `x` where it exceeds `threshold`, and 0 elsewhere.
fn above(call: &mut Call, x: ValueId, threshold: f64) -> Result<ValueId> {
    let (threshold, zero) = (call.number(threshold, x), call.number(0.0, x));
    let exceeds = call.add(Op::Compare(Comparison::Greater), &[x, threshold])?;
    call.add(Op::Select, &[exceeds, x, zero])
}

pub(in crate::import::keras) fn leaky_relu(call: &mut Call, x: ValueId, default_slope: f64) -> Result<ValueId> {
    call.unary(Unary::LeakyRelu(call.number_or("negative_slope|alpha", default_slope)? as f32), x)
}

pub(in crate::import::keras) fn elu(call: &mut Call, x: ValueId) -> Result<ValueId> {
    match call.number_or("alpha", 1.0)? as f32 {
        1.0 => call.unary(Unary::Elu, x),
        alpha => Nonlinearity::ScaledElu { alpha, gamma: 1.0 }.apply(call, x),
    }
}

/// `op` is SOFTMAX or LOG_SOFTMAX.
pub(in crate::import::keras) fn softmax(call: &mut Call, x: ValueId, op: Op) -> Result<ValueId> {
    call.ignore("robust_masking");
    // To Keras, an axis of `None` means all of them.
    if !call.has("axis") && !call.is_tensorflow_function() {
        return Err(call.refusal("axis"));
    }
    let axis = call.integer_or("axis", -1)?;
    call.along_axis(op, x, axis)
}
