//! Recurrent layers, as loops.

use quantize_graph::{Binary, Build, Error, Op, OpenLoop, Result, Tensor, ValueId};

use super::{Nonlinearity, dense, expand_dims, from_the_end, row};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CellKind {
    /// State `[h]`.
    Simple,
    /// Gates in the order update, reset, candidate; state `[h]`. The reset gate applies before or
    /// after the state's weights.
    Gru { reset_after: bool },
    /// Gates in the order input, forget, candidate, output; state `[h, c]`.
    Lstm,
    /// An LSTM that keeps `c` within this distance of zero.
    ClippedLstm(f32),
}

/// Weights are `[gates · units, in]`, and biases `[gates · units]`.
pub(crate) struct Cell {
    pub kind: CellKind,
    pub input_weights: ValueId,
    pub state_weights: ValueId,
    pub input_bias: Option<ValueId>,
    pub state_bias: Option<ValueId>,
    /// Usually the sigmoid.
    pub gate: Nonlinearity,
    /// Usually tanh.
    pub activation: Nonlinearity,
}

/// How a layer goes over its sequence.
#[derive(Clone, Copy)]
pub(crate) struct Sweep {
    /// The first or the second.
    pub time_axis: usize,
    pub is_backwards: bool,
    /// Whether the steps' outputs are given last first.
    pub reverses_output: bool,
    /// Booleans, shaped like the first two axes of the sequence. Where they are false, the state carries over.
    pub mask: Option<(ValueId, MaskedOutput)>,
}

/// What a masked step gives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MaskedOutput {
    State,
    Zeros,
    /// The output before it. Unlike the state, that starts from zeros.
    Previous,
}

pub(crate) struct Recurred {
    /// The output of each step, along the time axis.
    pub sequence: ValueId,
    pub last_output: ValueId,
    pub state: Vec<ValueId>,
}

/// Runs `cell` over the three-axis `x`, from a `state` of `[batch, units]` tensors.
pub(crate) fn recur(b: &mut impl Build, cell: &Cell, x: ValueId, state: &[ValueId], sweep: Sweep) -> Result<Recurred> {
    let (shape, Sweep { time_axis, is_backwards, reverses_output, mask }) = (b.shape_of(x), sweep);
    if shape.len() != 3
        || state.len() != 1 + usize::from(matches!(cell.kind, CellKind::Lstm | CellKind::ClippedLstm(_)))
    {
        return Err(Error::model(format!(
            "a sequence of shape {shape:?} and {} states do not fit the cell",
            state.len()
        )));
    }
    if mask.is_some_and(|(mask, _)| b.shape_of(mask).get(time_axis) != Some(&shape[time_axis])) {
        return Err(Error::model("its mask and its sequence differ in length"));
    }
    let wide = [shape[1 - time_axis], cell.units(b)];
    let mut initial = state.iter().map(|&part| b.broadcast_to(part, &wide)).collect::<Result<Vec<_>>>()?;
    if mask.is_some_and(|(_, output)| output != MaskedOutput::State) {
        initial.push(b.literal(Tensor::zeros(b.type_of(initial[0]).clone())));
    }
    let open = OpenLoop::new(b, None, &initial)?;
    let time = if is_backwards { from_the_end(b, open.step, shape[time_axis])? } else { open.step };
    let mut next = row(b, x, time_axis, time).and_then(|x| cell.apply(b, x, &open.current[..state.len()]))?;
    let mut output_place = 0;
    if let Some((mask, output)) = mask {
        let mut old = open.current.clone();
        if output != MaskedOutput::State {
            output_place = state.len();
            next.push(next[0]);
            old[output_place] = if output == MaskedOutput::Zeros { initial[output_place] } else { old[output_place] };
        }
        let counts = row(b, mask, time_axis, time).and_then(|counts| expand_dims(b, counts, 1))?;
        next = next
            .into_iter()
            .zip(old)
            .map(|(new, old)| b.add(Op::Select, &[counts, new, old]))
            .collect::<Result<_>>()?;
    }
    let (last, stacked) = open.close(b, None, Some(shape[time_axis]), &next, &[next[output_place]])?;
    let ordered = if reverses_output { b.add(Op::Reverse { axis: 0 }, &stacked)? } else { stacked[0] };
    let sequence = b.transpose(ordered, &[time_axis, 1 - time_axis, 2])?;
    Ok(Recurred { sequence, last_output: last[output_place], state: last[..state.len()].to_vec() })
}

/// `[h, c]`, from the sums of the four gates along the last axis. The `memory` stays within `limit` of zero.
pub(crate) fn lstm_step(
    b: &mut impl Build,
    sums: ValueId,
    memory: ValueId,
    [gate, activation]: [Nonlinearity; 2],
    limit: f32,
) -> Result<Vec<ValueId>> {
    let last = b.rank_of(sums) - 1;
    let gates = b.split(sums, last, &[b.shape_of(sums)[last] / 4; 4])?;
    let (input, forget) = (gate.apply(b, gates[0])?, gate.apply(b, gates[1])?);
    let (candidate, output) = (activation.apply(b, gates[2])?, gate.apply(b, gates[3])?);
    let (kept, added) = (b.binary(Binary::Mul, forget, memory)?, b.binary(Binary::Mul, input, candidate)?);
    let memory = b.binary(Binary::Add, kept, added).and_then(|memory| b.clamp(memory, -limit, limit))?;
    let squashed = activation.apply(b, memory)?;
    Ok(vec![b.binary(Binary::Mul, output, squashed)?, memory])
}

impl Cell {
    /// The state after one step on `x`.
    pub fn apply(&self, b: &mut impl Build, x: ValueId, state: &[ValueId]) -> Result<Vec<ValueId>> {
        let from_input = dense(b, x, self.input_weights, self.input_bias)?;
        self.step(b, from_input, state)
    }

    fn step(&self, b: &mut impl Build, from_input: ValueId, state: &[ValueId]) -> Result<Vec<ValueId>> {
        if let CellKind::Gru { reset_after } = self.kind {
            return Ok(vec![self.gru_step(b, from_input, state[0], reset_after)?]);
        }
        let from_state = dense(b, state[0], self.state_weights, self.state_bias)?;
        let sum = b.binary(Binary::Add, from_input, from_state)?;
        if self.kind == CellKind::Simple {
            return Ok(vec![self.activation.apply(b, sum)?]);
        }
        let limit = if let CellKind::ClippedLstm(limit) = self.kind { limit } else { f32::INFINITY };
        lstm_step(b, sum, state[1], [self.gate, self.activation], limit)
    }

    fn gru_step(&self, b: &mut impl Build, from_input: ValueId, h: ValueId, reset_after: bool) -> Result<ValueId> {
        let units = self.units(b);
        let parts = [2 * units, units];
        let from_input = b.split(from_input, 1, &parts)?;
        let weights = b.split(self.state_weights, 0, &parts)?;
        let biases = self.state_bias.map(|bias| b.split(bias, 0, &parts)).transpose()?;
        let bias = |part: usize| biases.as_ref().map(|biases| biases[part]);

        let from_state = dense(b, h, weights[0], bias(0))?;
        let sum = b.binary(Binary::Add, from_input[0], from_state)?;
        let gates = self.gate.apply(b, sum)?;
        let gates = b.split(gates, 1, &[units; 2])?;
        let (update, reset) = (gates[0], gates[1]);
        let recalled = if reset_after {
            let from_state = dense(b, h, weights[1], bias(1))?;
            b.binary(Binary::Mul, reset, from_state)?
        } else {
            let h = b.binary(Binary::Mul, reset, h)?;
            dense(b, h, weights[1], bias(1))?
        };
        let sum = b.binary(Binary::Add, from_input[1], recalled)?;
        let candidate = self.activation.apply(b, sum)?;
        let difference = b.binary(Binary::Sub, h, candidate)?;
        let kept = b.binary(Binary::Mul, update, difference)?;
        b.binary(Binary::Add, candidate, kept)
    }

    fn units(&self, b: &impl Build) -> usize {
        b.type_of(self.state_weights).shape.last().copied().unwrap_or(0)
    }
}
