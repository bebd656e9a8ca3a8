//! LSTM, GRU and RNN: whole layers, and single cells.

use itertools::Itertools;
use quantize_graph::{Build, Error, Result, ValueId};

use super::Table;
use super::Translation::Many;
use crate::import::builder::Builder;
use crate::import::compose::{Cell, CellKind, Nonlinearity, Recurred, Sweep, dimensions, recur, stack, unstack};
use crate::import::torch::call::{Call, in_training};

const LSTM: Kind = (CellKind::Lstm, Nonlinearity::TANH);
const GRU: Kind = (CellKind::Gru { reset_after: true }, Nonlinearity::TANH);
const TANH: Kind = (CellKind::Simple, Nonlinearity::TANH);
const RELU: Kind = (CellKind::Simple, Nonlinearity::RELU);

pub(super) const OPS: Table = &[
    ("gru", Many(|b, call| layers(b, call, GRU))),
    ("gru_cell", Many(|b, call| one_step(b, call, GRU))),
    ("lstm", Many(|b, call| layers(b, call, LSTM))),
    ("lstm_cell", Many(|b, call| one_step(b, call, LSTM))),
    ("rnn_relu", Many(|b, call| layers(b, call, RELU))),
    ("rnn_relu_cell", Many(|b, call| one_step(b, call, RELU))),
    ("rnn_tanh", Many(|b, call| layers(b, call, TANH))),
    ("rnn_tanh_cell", Many(|b, call| one_step(b, call, TANH))),
];

/// With its activation.
type Kind = (CellKind, Nonlinearity);

/// `parameters` are the weights of the input and of the state, and then their biases.
fn cell(b: &mut Builder, (kind, activation): Kind, parameters: [Option<ValueId>; 4]) -> Result<Cell> {
    let missing = || Error::model("it lacks its weights");
    let [_, units] = dimensions(b, parameters[1].ok_or_else(missing)?)?;
    // PyTorch orders a GRU's gates reset, update, candidate.
    let mut ordered = |x: ValueId| match kind {
        CellKind::Gru { .. } => {
            b.split(x, 0, &[units; 3]).and_then(|gates| b.concat(&[1, 0, 2].map(|at| gates[at]), 0))
        }
        _ => Ok(x),
    };
    let [input_weights, state_weights, input_bias, state_bias] =
        parameters.map(|parameter| parameter.map(&mut ordered).transpose());
    Ok(Cell {
        kind,
        input_weights: input_weights?.ok_or_else(missing)?,
        state_weights: state_weights?.ok_or_else(missing)?,
        input_bias: input_bias?,
        state_bias: state_bias?,
        gate: Nonlinearity::SIGMOID,
        activation,
    })
}

fn state(call: &Call<'_>, (kind, _): Kind) -> Result<Vec<ValueId>> {
    let parts = Some(call.tensors("hx")?).filter(|parts| parts.len() == 1 + usize::from(kind == CellKind::Lstm));
    parts.ok_or_else(|| Error::model("its state does not fit its cell"))
}

fn one_step(b: &mut Builder, call: &Call<'_>, kind: Kind) -> Result<Vec<ValueId>> {
    let [input, recurrent, input_bias, state_bias] =
        ["w_ih", "w_hh", "b_ih", "b_hh"].map(|name| call.optional_tensor(name));
    cell(b, kind, [input?, recurrent?, input_bias?, state_bias?])?.apply(b, call.x()?, &state(call, kind)?)
}

/// The last layer's output at every step, then each part of the final state of every layer and direction.
fn layers(b: &mut Builder, call: &Call<'_>, kind: Kind) -> Result<Vec<ValueId>> {
    let (drops, is_training) = (call.float_or("dropout", 0.0)? > 0.0, call.flag("train", false)?);
    if drops && is_training {
        return Err(in_training());
    }
    if call.has("batch_sizes") {
        return Err(Error::unsupported("it takes a packed sequence"));
    }
    let (directions, time_axis) =
        (1 + usize::from(call.flag("bidirectional", false)?), usize::from(call.flag("batch_first", false)?));
    let (parameters, per_cell) = (call.tensors("params")?, if call.flag("has_biases", true)? { 4 } else { 2 });
    let cells = call.count("num_layers", None)? * directions;
    if parameters.len() != cells * per_cell {
        return Err(Error::unsupported("its proj_size is not supported"));
    }
    let initial: Vec<_> = state(call, kind)?.into_iter().map(|part| unstack(b, part, 0)).try_collect()?;
    if initial.iter().any(|part| part.len() != cells) {
        return Err(Error::model("its state does not fit its layers"));
    }
    let (mut x, mut sequences, mut last) = (call.x()?, Vec::new(), vec![Vec::new(); initial.len()]);
    for (place, parameters) in parameters.chunks(per_cell).enumerate() {
        let (cell, is_backwards) =
            (cell(b, kind, std::array::from_fn(|at| parameters.get(at).copied()))?, place % directions == 1);
        let sweep = Sweep { time_axis, is_backwards, reverses_output: is_backwards, mask: None };
        let Recurred { sequence, state, .. } =
            recur(b, &cell, x, &initial.iter().map(|part| part[place]).collect_vec(), sweep)?;
        last.iter_mut().zip(state).for_each(|(part, state)| part.push(state));
        sequences.push(sequence);
        if sequences.len() == directions {
            x = b.concat(&std::mem::take(&mut sequences), 2)?;
        }
    }
    [Ok(x)].into_iter().chain(last.iter().map(|part| stack(b, part, 0))).collect()
}
