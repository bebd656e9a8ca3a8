//! Recurrent layers, unrolled. Every step reads the same weights, so they are stored once.

use quantize_graph::{Binary, Build, Error, Op, Result, ValueId};

use super::{Nonlinearity, dense, expand_dims, unstack};

/// Of a recurrent layer or a loop, which are unrolled: a second of sound at 16 kHz fits.
pub(crate) const MAX_STEPS: usize = 1 << 14;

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

/// Runs `cell` along `time_axis` (0 or 1) of the three-axis `x`, from a state of `[batch, units]` tensors.
///
/// Returns `h` for each step, in the order of `x` even when going `backwards`, and the final state.
/// Where the boolean `mask`, shaped like the first two axes of `x`, is false, the state carries over.
pub(crate) fn unroll(
    b: &mut impl Build,
    cell: &Cell,
    x: ValueId,
    time_axis: usize,
    mut state: Vec<ValueId>,
    backwards: bool,
    mask: Option<ValueId>,
) -> Result<(Vec<ValueId>, Vec<ValueId>)> {
    let shape = b.shape_of(x);
    if shape.len() != 3
        || state.len() != 1 + usize::from(matches!(cell.kind, CellKind::Lstm | CellKind::ClippedLstm(_)))
    {
        return Err(Error::model(format!(
            "a sequence of shape {shape:?} and {} states do not fit the cell",
            state.len()
        )));
    }
    if shape[time_axis] > MAX_STEPS {
        return Err(Error::unsupported(format!(
            "it has {} steps, and at most {MAX_STEPS} are unrolled",
            shape[time_axis]
        ))
        .help("convert it for a shorter sequence, and carry the state from call to call"));
    }
    let projected = dense(b, x, cell.input_weights, cell.input_bias)?;
    let mut outputs = unstack(b, projected, time_axis as i64)?;
    let masks =
        mask.map(|mask| expand_dims(b, mask, 2).and_then(|mask| unstack(b, mask, time_axis as i64))).transpose()?;
    let steps = outputs.len();
    if masks.as_ref().is_some_and(|masks| masks.len() != steps) {
        return Err(Error::model("its mask and its sequence differ in length"));
    }
    for time in (0..steps).map(|step| if backwards { steps - 1 - step } else { step }) {
        let next = cell.step(b, outputs[time], &state)?;
        let carry = |(new, old): (ValueId, ValueId)| match &masks {
            Some(masks) => b.add(Op::Select, &[masks[time], new, old]),
            None => Ok(new),
        };
        state = next.into_iter().zip(state).map(carry).collect::<Result<_>>()?;
        outputs[time] = state[0];
    }
    Ok((outputs, state))
}

impl Cell {
    fn step(&self, b: &mut impl Build, from_input: ValueId, state: &[ValueId]) -> Result<Vec<ValueId>> {
        if let CellKind::Gru { reset_after } = self.kind {
            return Ok(vec![self.gru_step(b, from_input, state[0], reset_after)?]);
        }
        let from_state = dense(b, state[0], self.state_weights, self.state_bias)?;
        let sum = b.binary(Binary::Add, from_input, from_state)?;
        if self.kind == CellKind::Simple {
            return Ok(vec![self.activation.apply(b, sum)?]);
        }
        let gates = b.split(sum, 1, &[self.units(b); 4])?;
        let (input, forget) = (self.gate.apply(b, gates[0])?, self.gate.apply(b, gates[1])?);
        let (candidate, output) = (self.activation.apply(b, gates[2])?, self.gate.apply(b, gates[3])?);
        let (kept, added) = (b.binary(Binary::Mul, forget, state[1])?, b.binary(Binary::Mul, input, candidate)?);
        let mut memory = b.binary(Binary::Add, kept, added)?;
        if let CellKind::ClippedLstm(limit) = self.kind {
            memory = b.clamp(memory, -limit, limit)?;
        }
        let squashed = self.activation.apply(b, memory)?;
        Ok(vec![b.binary(Binary::Mul, output, squashed)?, memory])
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
