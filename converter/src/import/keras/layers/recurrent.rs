//! Recurrent layers.

use itertools::Itertools;
use quantize_graph::{Binary, Build, DType, Error, Result, Tensor, TensorType, ValueId};

use super::activation::elementwise_activation;
use super::kernels_and_bias;
use crate::import::compose::{Cell, CellKind, MaskedOutput, Recurred, Sweep, recur, unstack};
use crate::import::keras::call::{Call, INPUT, Mask, Signal};
use crate::import::keras::kind::Kind;
use crate::import::keras::version::Habit;

pub(super) const KINDS: &[Kind] = &[
    Kind::many(&["GRU", "LSTM", "SimpleRNN"], recurrent).variables(kernels_and_bias::<2>),
    Kind::many(&["RNN"], recurrent),
    Kind::many(&["GRUCell", "LSTMCell", "SimpleRNNCell"], |_| {
        Err(Error::unsupported("a cell must be in an RNN layer"))
    })
    .variables(kernels_and_bias::<2>),
    Kind::many(&["Bidirectional"], bidirectional),
];

/// What a recurrent layer is called with.
#[derive(Clone)]
struct Sequence {
    x: ValueId,
    mask: Option<ValueId>,
    output_mask: Mask,
    /// Empty for zeros.
    state: Vec<ValueId>,
}

impl Sequence {
    fn of(call: &mut Call) -> Result<Self> {
        // Keras 2 lists the state after the sequence.
        let operands = [call.signals(INPUT)?, call.signals("1|initial_state")?].concat();
        let floats = operands.iter().map(|signal| call.cast(signal.value, DType::F32));
        let mut state: Vec<_> = floats.try_collect()?;
        if state.is_empty() {
            return Err(Error::model("it has no input"));
        }
        let (x, mask) = (state.remove(0), call.mask()?);
        let is_used = !call.follows(Habit::InitialStateHidesMask)
            || state.is_empty()
            || call.option("mask").edges().next().is_some();
        let output_mask = call.mask_after_sequence()?;
        Ok(Self { x, mask: if is_used { mask.known()? } else { None }, output_mask, state })
    }
}

struct Outputs {
    /// The whole sequence, or its last step.
    output: Signal,
    /// Empty unless the layer returns it.
    state: Vec<ValueId>,
}

fn recurrent(call: &mut Call) -> Result<Vec<Signal>> {
    let sequence = Sequence::of(call)?;
    let Outputs { output, state } = run(call, sequence, Role::Alone)?;
    Ok([output].into_iter().chain(state.into_iter().map(Signal::unmasked)).collect())
}

fn bidirectional(call: &mut Call) -> Result<Vec<Signal>> {
    let sequence = Sequence::of(call)?;
    let (forward_state, backward_state) = sequence.state.split_at(sequence.state.len() / 2);
    let mut half = |child: usize, state: &[ValueId], role| {
        let sequence = Sequence { state: state.to_vec(), ..sequence };
        call.inside(call.layer.children[child].1, |call| run(call, sequence, role))
    };
    let (forward, backward) = (half(0, forward_state, Role::Forward)?, half(1, backward_state, Role::Backward)?);
    let (a, b) = (forward.output.value, backward.output.value);
    let outputs = match call.text("merge_mode", "none")? {
        "none" => vec![a, b],
        "concat" => vec![call.concat(&[a, b], call.rank_of(a) - 1)?],
        "sum" => vec![call.binary(Binary::Add, a, b)?],
        "mul" => vec![call.binary(Binary::Mul, a, b)?],
        "ave" => vec![call.binary(Binary::Add, a, b).and_then(|sum| call.binary_number(Binary::Mul, sum, 0.5))?],
        _ => return Err(call.refusal("merge_mode")),
    };
    let outputs = outputs.into_iter().map(|value| Signal { value, ..forward.output });
    Ok(outputs.chain([forward.state, backward.state].concat().into_iter().map(Signal::unmasked)).collect())
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Alone,
    Forward,
    /// A Bidirectional layer reverses this one's output.
    Backward,
}

fn run(call: &mut Call, Sequence { x, mask, output_mask, mut state }: Sequence, role: Role) -> Result<Outputs> {
    let features = call.length(x, 2)?;
    let cell = match call.layer.child("cell") {
        Some(inner) => call.inside(inner, |call| cell(call, features))?,
        None => cell(call, features)?,
    };
    let (backwards, returns_sequence) = (call.flag("go_backwards", false)?, call.flag("return_sequences", false)?);
    let zeroes_masked = call.flag("zero_output_for_mask", false)?;
    let is_overruled = role != Role::Alone && call.follows(Habit::BidirectionalZeroesMaskedSteps);
    let zeroes_masked = if is_overruled { returns_sequence } else { zeroes_masked };
    let gives_state = call.follows(Habit::MaskedStepsGiveTheState) && !call.flag("unroll", false)?;
    let is_stateful = call.flag("stateful", false)?;
    let starts_from_zeros = state.is_empty() && !is_stateful;
    if is_stateful && !state.is_empty() {
        return Err(Error::unsupported("it is stateful, and is given an initial state too"));
    }
    let names = ["h", "c"].map(|part| format!("{}_{}/{part}", call.layer.name, call.layer_number()));
    if state.is_empty() {
        let ty = TensorType::f32([call.length(x, 0)?, call.length(cell.state_weights, 1)?]);
        ty.check()?;
        for name in &names[..1 + usize::from(cell.kind == CellKind::Lstm)] {
            let zeros = Tensor::zeros(ty.clone());
            state.push(if is_stateful { call.builder.recall(name, &ty, zeros)? } else { call.literal(zeros) });
        }
    }
    let masked_output = match zeroes_masked {
        true => MaskedOutput::Zeros,
        false if starts_from_zeros || gives_state => MaskedOutput::State,
        false => MaskedOutput::Previous,
    };
    let sweep = Sweep {
        time_axis: 1,
        is_backwards: backwards,
        reverses_output: role == Role::Backward,
        mask: mask.map(|mask| (mask, masked_output)),
    };
    let Recurred { sequence, last_output, state } = recur(call, &cell, x, &state, sweep)?;
    for (name, &part) in names.iter().zip(&state).filter(|_| is_stateful) {
        call.builder.remember(name, part)?;
    }
    let output = if returns_sequence { Signal::new(sequence, output_mask) } else { Signal::unmasked(last_output) };
    Ok(Outputs { output, state: if call.flag("return_state", false)? { state } else { Vec::new() } })
}

fn cell(call: &mut Call, features: usize) -> Result<Cell> {
    let (kind, gates) = match call.layer.class.trim_end_matches("Cell") {
        "SimpleRNN" => (CellKind::Simple, 1),
        "GRU" => (CellKind::Gru { reset_after: call.flag("reset_after", false)? }, 3),
        "LSTM" => (CellKind::Lstm, 4),
        _ => return Err(Error::unsupported(format!("the {} inside it is not supported", call.layer.class))),
    };
    if call.layer.child("activation").is_some() {
        return Err(Error::unsupported("a layer as its activation is not supported"));
    }
    let gate = elementwise_activation(call, "recurrent_activation", "sigmoid")?;
    let activation = elementwise_activation(call, "activation", "linear")?;
    let units = call.size("units")?;
    let (input_weights, state_weights) = (call.matrix(features, gates * units)?, call.matrix(units, gates * units)?);
    let (input_bias, state_bias) = if kind == (CellKind::Gru { reset_after: true }) {
        let biases =
            call.weight_if("use_bias", &[2, gates * units])?.map(|biases| unstack(call, biases, 0)).transpose()?;
        biases.map(|biases| (biases[0], biases[1])).unzip()
    } else {
        (call.weight_if("use_bias", &[gates * units])?, None)
    };
    Ok(Cell { kind, input_weights, state_weights, input_bias, state_bias, gate, activation })
}
