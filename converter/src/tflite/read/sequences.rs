//! The fused LSTM, spectra, and the lists that TFLiteConverter's loops write into.

use quantize_graph::{Activation, Binary, Build, DType, Error, Op, Result, Tensor, TensorType, ValueId, lstm};
use quantize_schemas::tflite::ActivationFunctionType;

use super::operator::{Operator, Other, activation, options};
use super::tensors;
use crate::import::compose::{self, Cell, CellKind, Nonlinearity, Sweep};
use crate::tflite::LSTM_STATES;

pub(super) const LSTM: &str = "UNIDIRECTIONAL_SEQUENCE_LSTM";
/// Where its input weights, its state weights and its biases start.
const GATE_OPERANDS: [usize; 3] = [1, 5, 12];

impl Operator<'_, '_> {
    /// It keeps its state from call to call, unless an earlier operator writes into that.
    pub fn lstm(&mut self) -> Result<ValueId> {
        let it = options!(self, UnidirectionalSequenceLstmOptions);
        let has = |position| self.stored.inputs.get(position).is_some_and(Option::is_some);
        if !has(1) || [9..12, 16..18, 20..24].into_iter().flatten().any(has) || it.diagonal_recurrent_tensors {
            return Err(Error::unsupported("it has coupled gates, peepholes, a projection or layer norm"));
        }
        let (x, time_axis) = (self.input(0)?, usize::from(!it.time_major));
        let mut operands = vec![x];
        for position in GATE_OPERANDS.into_iter().flat_map(|first| first..first + lstm::GATES) {
            operands.push(self.input(position)?);
        }
        let (shape, units) =
            (self.builder.shape_of(x), self.builder.shape_of(operands[1]).first().copied().unwrap_or(0));
        let state_shape = [shape.get(1 - time_axis).copied().unwrap_or(0), units];
        let mut kept = Vec::new();
        for position in LSTM_STATES {
            let (state, name) = self.lstm_state(position, &state_shape)?;
            operands.push(state);
            kept.push(name);
        }

        let (sequence, last) = if it.fused_activation_function == ActivationFunctionType::Tanh {
            let op = Op::Lstm {
                time_major: it.time_major,
                cell_clip: it.cell_clip.max(0.0),
                keeps_state: kept.iter().all(Option::is_some),
            };
            let inferred = quantize_graph::infer(&op, &self.builder.graph().types(&operands))?;
            let sequences = self.builder.add_typed(op, &operands, inferred)?;
            let last_step = |&sequence: &ValueId| {
                let last = self.builder.narrow(sequence, time_axis, shape[time_axis].saturating_sub(1), 1)?;
                self.builder.reshape(last, &state_shape)
            };
            (sequences[0], sequences.iter().map(last_step).collect::<Result<_>>()?)
        } else {
            let (min, max) = activation(it.fused_activation_function).map(Activation::bounds)?;
            let kind = if it.cell_clip > 0.0 { CellKind::ClippedLstm(it.cell_clip) } else { CellKind::Lstm };
            let cell = self.cell(kind, Nonlinearity::Clamp { min, max })?;
            let sweep = Sweep { time_axis, is_backwards: false, reverses_output: false, mask: None };
            let recurred = compose::recur(self.builder, &cell, x, &operands[lstm::HIDDEN..], sweep)?;
            (recurred.sequence, recurred.state)
        };
        for (name, last) in kept.into_iter().zip(last) {
            name.map_or(Ok(()), |name| self.builder.remember(&name, last))?;
        }
        Ok(sequence)
    }

    /// The state at `position`, and its name if the model keeps it.
    fn lstm_state(&mut self, position: usize, shape: &[usize]) -> Result<(ValueId, Option<String>)> {
        let tensor =
            self.stored.inputs.get(position).copied().flatten().ok_or_else(|| Error::model("it has no state"))?;
        if self.values.is_known(tensor) {
            return Ok((self.input(position)?, None));
        }
        let (file, depth) = (self.values.file, self.values.depth);
        let ty = tensors::type_of(file, &file.tensors[tensor])?.with_shape(shape);
        TensorType::f32(shape).check()?;
        let name = format!("{}_{depth}_{tensor}", file.tensors[tensor].name);
        Ok((self.builder.recall(&name, &ty, Tensor::zeros(TensorType::f32(shape)))?, Some(name)))
    }

    fn cell(&mut self, kind: CellKind, activation: Nonlinearity) -> Result<Cell> {
        let [input_weights, state_weights, bias] = GATE_OPERANDS.map(|first| self.joined_gates(first));
        let (input_weights, state_weights, input_bias) = (input_weights?, state_weights?, Some(bias?));
        Ok(Cell {
            kind,
            input_weights,
            state_weights,
            input_bias,
            state_bias: None,
            gate: Nonlinearity::SIGMOID,
            activation,
        })
    }

    /// The four gates' operands from `first` on, as one constant.
    fn joined_gates(&mut self, first: usize) -> Result<ValueId> {
        let mut gates = Vec::new();
        for position in first..first + lstm::GATES {
            let gate = self.known(position, "weights")?;
            if gate.dtype() != DType::F32 {
                return Err(Error::unsupported("it is quantized, and its activation is not tanh"));
            }
            gates.push(self.builder.literal(gate));
        }
        self.builder.concat(&gates, 0)
    }

    /// Translates it, if it makes complex numbers or takes them.
    pub fn on_spectrum(&mut self) -> Result<bool> {
        let result = match (&*self.stored.name, self.other(0)) {
            ("RFFT2D", _) => {
                let (x, lengths) = (self.input(0)?, self.sizes(1, "lengths")?);
                let (&[1, length], [.., 1, _]) = (&lengths[..], &self.builder.shape_of(x)[..]) else {
                    return Err(Error::unsupported("it transforms along two axes"));
                };
                Other::Complex(compose::spectrum(self.builder, x, length)?)
            }
            ("RESHAPE" | "SQUEEZE", Some(Other::Complex(parts))) => {
                let [real, imaginary] = parts.map(|part| self.reshaped(part));
                Other::Complex([real?, imaginary?])
            }
            ("REAL", Some(Other::Complex([part, _]))) | ("IMAG", Some(Other::Complex([_, part]))) => {
                return self.give(&[part]).map(|()| true);
            }
            ("COMPLEX_ABS", Some(Other::Complex(parts))) => {
                let magnitude = compose::magnitude(self.builder, parts)?;
                return self.give(&[magnitude]).map(|()| true);
            }
            ("REAL" | "IMAG" | "COMPLEX_ABS", _) => {
                return Err(Error::unsupported("it takes complex numbers that no RFFT2D made"));
            }
            _ => return Ok(false),
        };
        self.give_other(result);
        Ok(true)
    }

    /// Translates it, if it helps to set a list's row as TFLiteConverter spells that: the rows before it, the new row
    /// and the rows after it, joined.
    pub fn on_list(&mut self) -> Result<bool> {
        match (&*self.stored.name, self.other(0), self.other(2)) {
            ("SLICE", ..) => {
                let (whole, begin, size) = (self.input(0)?, self.input(1)?, self.input(2)?);
                let is_computed = [begin, size].iter().any(|&bound| self.builder.constant_of(bound).is_none());
                if is_computed {
                    self.give_other(Other::Part { whole, begin, size });
                }
                Ok(is_computed)
            }
            (
                "CONCATENATION",
                Some(Other::Part { whole, begin, size }),
                Some(Other::Part { whole: same, begin: resumed, size: rest }),
            ) => {
                let is_plain =
                    whole == same && self.stored.inputs.len() == 3 && options!(self, ConcatenationOptions).axis == 0;
                let index = self.row_between([begin, size], [resumed, rest])?.filter(|_| is_plain);
                let index =
                    index.ok_or_else(|| Error::unsupported("it joins slices whose bounds are computed at run time"))?;
                let row = self.input(1).and_then(|row| compose::squeeze(self.builder, row, &[0]))?;
                let updated = self.builder.set_row(whole, index, row)?;
                self.give(&[updated]).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// The index of the one row that two slices leave out, each given by its start and size.
    fn row_between(&mut self, before: [ValueId; 2], after: [ValueId; 2]) -> Result<Option<ValueId>> {
        let [begin, size, resumed, rest] =
            [before[0], before[1], after[0], after[1]].map(|bound| compose::entries(self.builder, bound));
        let (begin, size, resumed, rest, graph) = (begin?, size?, resumed?, rest?, self.builder.graph());
        let all_are = |entries: &[ValueId], number| {
            entries.iter().all(|&entry| graph.constant(entry).is_some_and(|it| it.to_i64() == [number]))
        };
        let scalar = |entry: ValueId| {
            graph
                .producer(entry)
                .filter(|maker| matches!(maker.op, Op::Reshape { .. }))
                .map_or(entry, |maker| maker.input(0))
        };
        let (Some((&index, size)), Some((&next, resumed))) = (size.split_first(), resumed.split_first()) else {
            return Ok(None);
        };
        let sum = graph.producer(scalar(next)).filter(|maker| maker.op == Op::binary(Binary::Add));
        let follows = sum.is_some_and(|sum| sum.input(0) == scalar(index) && all_are(&sum.inputs[1..], 1));
        Ok((follows && all_are(&begin, 0) && all_are(size, -1) && all_are(resumed, 0) && all_are(&rest, -1))
            .then_some(index))
    }
}
