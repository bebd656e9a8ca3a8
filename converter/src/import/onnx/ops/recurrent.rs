//! LSTM, GRU and RNN.

use quantize_graph::{Build, Comparison, DType, Error, Op, Result, Tensor, TensorType, Unary, ValueId};

use super::Translation::Many;
use super::{Table, shape_of, tabulate};
use crate::import::builder::Builder;
use crate::import::compose::{
    Cell, CellKind, MaskedOutput, Nonlinearity, Recurred, Sweep, recur, select, stack, unstack,
};
use crate::import::onnx::call::{Call, unsupported_mode};

pub(super) const OPS: Table = &[
    ("GRU", Many(|b, call| layer(b, call, CellKind::Gru { reset_after: call.flag("linear_before_reset", false)? }))),
    ("LSTM", Many(lstm)),
    ("RNN", Many(|b, call| layer(b, call, CellKind::Simple))),
];

fn lstm(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    if call.optional(7)?.is_some_and(|peepholes| b.constant_of(peepholes).and_then(Tensor::splat) != Some(0.0)) {
        return Err(Error::unsupported("its peepholes are not supported"));
    }
    if call.flag("input_forget", false)? {
        return Err(unsupported_mode("input_forget", "1"));
    }
    layer(b, call, CellKind::Lstm)
}

/// The outputs of every step, then each part of the final state.
fn layer(b: &mut Builder, call: &Call<'_>, kind: CellKind) -> Result<Vec<ValueId>> {
    let directions: &[bool] = match call.text("direction", "forward")? {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => return Err(unsupported_mode("direction", other)),
    };
    // The time axis of the input is also the direction axis of the states.
    let (x, time_axis) = (call.input(0)?, usize::from(call.flag("layout", false)?));
    let shape: [usize; 3] = shape_of(b, x, "input")?;
    let [_, _, units] = shape_of(b, call.input(2)?, "recurrence weights")?;
    if call.count("hidden_size", Some(units))? != units {
        return Err(Error::model("its hidden_size does not fit its weights"));
    }
    let mask = mask(b, call, shape[time_axis], time_axis)?;
    let nonlinearities = nonlinearities(call, kind, directions.len())?;
    let (mut sequences, mut states) = (Vec::new(), vec![Vec::new(); 1 + usize::from(kind == CellKind::Lstm)]);
    for (direction, &backwards) in directions.iter().enumerate() {
        let cell = cell(b, call, kind, direction, nonlinearities[direction])?;
        let initial = (0..states.len()).map(|part| match call.optional(5 + part)? {
            Some(given) => of_direction(b, given, time_axis, direction),
            None => tabulate(b, TensorType::f32([shape[1 - time_axis], units]), |_| 0),
        });
        let initial = initial.collect::<Result<Vec<_>>>()?;
        let sweep = Sweep {
            time_axis,
            is_backwards: backwards,
            reverses_output: backwards,
            mask: mask.map(|mask| (mask, MaskedOutput::State)),
        };
        let Recurred { sequence, state: last, .. } = recur(b, &cell, x, &initial, sweep)?;
        sequences.push(sequence);
        for (part, (state, mut last)) in states.iter_mut().zip(last).enumerate() {
            // In ONNX Runtime, an empty sequence leaves zeros, and not the initial state.
            if let Some(mask) = mask.filter(|_| call.optional(5 + part).is_ok_and(|given| given.is_some())) {
                let has_steps =
                    b.narrow(mask, time_axis, 0, 1).and_then(|first| b.reshape(first, &[shape[1 - time_axis], 1]))?;
                let zero = b.number(0.0, last);
                last = select(b, has_steps, last, zero)?;
            }
            state.push(last);
        }
    }
    let mut sequence = stack(b, &sequences, time_axis as i64 + 1)?;
    if let Some(mask) = mask {
        let mut spread = vec![shape[0], shape[1], 1];
        spread.insert(time_axis + 1, 1);
        let (mask, zero) = (b.reshape(mask, &spread)?, b.number(0.0, sequence));
        sequence = select(b, mask, sequence, zero)?;
    }
    [Ok(sequence)].into_iter().chain(states.iter().map(|state| stack(b, state, time_axis as i64))).collect()
}

/// Which steps lie within their sequence, unless all do.
fn mask(b: &mut Builder, call: &Call<'_>, steps: usize, time_axis: usize) -> Result<Option<ValueId>> {
    let is_full = |lengths: ValueId| b.constant_of(lengths).and_then(Tensor::splat) == Some(steps as f32);
    let Some(lengths) = call.optional(4)?.filter(|&lengths| !is_full(lengths)) else {
        return Ok(None);
    };
    let times = tabulate(b, TensorType::new(DType::I32, [steps, 1]), |time| time as i64)?;
    let mask = b.add(Op::Compare(Comparison::Less), &[times, lengths])?;
    b.transpose(mask, &[time_axis, 1 - time_axis]).map(Some)
}

fn of_direction(b: &mut Builder, x: ValueId, axis: usize, direction: usize) -> Result<ValueId> {
    let parts = unstack(b, x, axis as i64)?;
    parts.get(direction).copied().ok_or_else(|| Error::model("one of its operands lacks a direction"))
}

fn cell(
    b: &mut Builder,
    call: &Call<'_>,
    kind: CellKind,
    direction: usize,
    [gate, activation]: [Nonlinearity; 2],
) -> Result<Cell> {
    let input_weights = of_direction(b, call.input(1)?, 0, direction)?;
    let state_weights = of_direction(b, call.input(2)?, 0, direction)?;
    let [rows, units] = shape_of(b, state_weights, "recurrence weights")?;
    let biases =
        call.optional(3)?.map(|bias| of_direction(b, bias, 0, direction).and_then(|bias| b.split(bias, 0, &[rows; 2])));
    let biases = biases.transpose()?;
    // ONNX orders an LSTM's gates input, output, forget, candidate.
    let mut ordered = |x: ValueId| match kind {
        CellKind::Lstm => b.split(x, 0, &[units; 4]).and_then(|gates| b.concat(&[0, 2, 3, 1].map(|at| gates[at]), 0)),
        _ => Ok(x),
    };
    Ok(Cell {
        kind,
        input_weights: ordered(input_weights)?,
        state_weights: ordered(state_weights)?,
        input_bias: biases.as_ref().map(|biases| ordered(biases[0])).transpose()?,
        state_bias: biases.as_ref().map(|biases| ordered(biases[1])).transpose()?,
        gate,
        activation,
    })
}

/// The gate function and the activation of each direction.
fn nonlinearities(call: &Call<'_>, kind: CellKind, directions: usize) -> Result<Vec<[Nonlinearity; 2]>> {
    let defaults: &[&str] = match kind {
        CellKind::Simple => &["Tanh"],
        CellKind::Gru { .. } => &["Sigmoid", "Tanh"],
        CellKind::Lstm | CellKind::ClippedLstm(_) => &["Sigmoid", "Tanh", "Tanh"],
    };
    let names = Some(call.texts("activations")?).filter(|names| !names.is_empty());
    let names = names.unwrap_or_else(|| defaults.repeat(directions));
    if names.len() < defaults.len() * directions {
        return Err(Error::model("it names too few activations"));
    }
    let (mut alphas, mut betas) = (call.floats("activation_alpha")?.iter(), call.floats("activation_beta")?.iter());
    let mut alpha = |default| alphas.next().copied().unwrap_or(default);
    let functions = names.iter().map(|name| match &*name.to_lowercase() {
        "sigmoid" => Ok(Nonlinearity::SIGMOID),
        "tanh" => Ok(Nonlinearity::TANH),
        "relu" => Ok(Nonlinearity::RELU),
        "softsign" => Ok(Nonlinearity::Softsign),
        "softplus" => Ok(Nonlinearity::SOFTPLUS),
        "leakyrelu" => Ok(Nonlinearity::Builtin(Unary::LeakyRelu(alpha(0.01)))),
        "elu" => Ok(Nonlinearity::ScaledElu { alpha: alpha(1.0), gamma: 1.0 }),
        "hardsigmoid" => {
            Ok(Nonlinearity::HardSigmoid { alpha: alpha(0.2), beta: betas.next().copied().unwrap_or(0.5) })
        }
        _ => Err(unsupported_mode("activation", name)),
    });
    let functions = functions.collect::<Result<Vec<_>>>()?;
    let pair = |functions: &[Nonlinearity]| match *functions {
        [_, candidate, output] if candidate != output => {
            Err(Error::unsupported("its candidate and its output need the same activation"))
        }
        _ => Ok([functions[0], functions[functions.len() - 1]]),
    };
    functions.chunks_exact(defaults.len()).map(pair).collect()
}
