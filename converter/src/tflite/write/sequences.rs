//! The fused LSTM and the Fourier transform, which take tensors that are no values of the graph.

use quantize_graph::{Node, Op, Result, Trace, ValueId, lstm};
use quantize_schemas::tflite::TensorType;
use quantize_targets::{Requirement, lstm_reset};

use super::{Operator, Writer};
use crate::tflite::LSTM_STATES;

impl Writer<'_> {
    /// Its two state tensors outlast the call. To start each call afresh, an op before it writes into them.
    pub(super) fn write_lstm(&mut self, node: &Node) -> Result<()> {
        let (graph, outputs) = (self.graph, vec![self.tensor(node.output())?]);
        let mut operator = self.operator_of(node, outputs)?;
        for (position, state) in LSTM_STATES.into_iter().zip([lstm::HIDDEN, lstm::CELL].map(|state| node.input(state)))
        {
            if self.shape_signature(state).is_some() {
                return Err(super::sizes::varies("the state that it keeps"));
            }
            let name = self.names.of_extra("lstm/state");
            operator.inputs[position] = self.subgraph.tensors.lasting(&mut self.builder, &name, graph.ty(state));
            if matches!(node.op, Op::Lstm { keeps_state: false, .. }) {
                self.reset(state, operator.inputs[position], &node.trace)?;
            }
        }
        let result = graph.ty(node.output());
        if result.is_quantized() {
            // LiteRT tells the integer kernel by their number, and reads only the last: the scale of `h`.
            let name = self.names.of_extra("lstm/hidden");
            let hidden = self.subgraph.tensors.computed(&mut self.builder, &name, &result.with_shape([0]), None);
            operator.intermediates = Some(vec![hidden; lstm::GATES + 1]);
        }
        self.push_for(node, operator);
        Ok(())
    }

    fn reset(&mut self, first_value: ValueId, state: i32, trace: &Trace) -> Result<()> {
        let ty = self.graph.ty(first_value);
        let reset = lstm_reset(ty);
        let operator =
            self.operator(|graph| lstm_reset(graph.ty(first_value)), &[first_value], first_value, vec![state])?;
        self.push(operator, Requirement::of(&reset, &[ty], ty).version, trace);
        Ok(())
    }

    pub(super) fn write_transform(&mut self, node: &Node) -> Result<()> {
        let (name, shape) = (self.names.of_extra("spectrum"), self.graph.shape(node.output()));
        let spectrum = self.subgraph.tensors.opaque(&mut self.builder, &name, shape, TensorType::Complex64);
        let operator = self.operator_of(node, vec![spectrum])?;
        self.push_for(node, operator);
        for (name, &part) in ["REAL", "IMAG"].into_iter().zip(&node.outputs) {
            let outputs = vec![self.tensor(part)?];
            self.push(Operator { name, inputs: vec![spectrum], outputs, ..Operator::default() }, 1, &node.trace);
        }
        Ok(())
    }
}
