//! Puts ops before a graph's inputs and after its outputs.

use std::collections::HashMap;

use itertools::Itertools;

use crate::{Build, Graph, Op, Port, Result, Tensor, TensorType, Trace, ValueId};

/// The new graph, while its ends are made. Its ops get the `trace`.
pub struct Ends {
    graph: Graph,
    pub trace: Trace,
}

impl Ends {
    /// The input that takes the place of `old`.
    pub fn input(&mut self, old: &Port, ty: TensorType) -> Result<ValueId> {
        self.graph.add_input(&old.name, ty)
    }
}

impl Build for Ends {
    fn type_of(&self, value: ValueId) -> &TensorType {
        self.graph.ty(value)
    }

    fn constant_of(&self, value: ValueId) -> Option<&Tensor> {
        self.graph.constant(value)
    }

    fn literal(&mut self, tensor: Tensor) -> ValueId {
        self.graph.add_constant(tensor)
    }

    fn add_multi(&mut self, op: Op, inputs: &[ValueId]) -> Result<Vec<ValueId>> {
        self.graph.add_node(op, inputs, self.trace.clone())
    }
}

impl Graph {
    /// A copy with other ends. For the input at each place, `enter` adds one input and gives what the old one was. For each
    /// output, `leave` is given what that was, and gives the new one.
    pub fn with_ends(
        &self,
        mut enter: impl FnMut(&mut Ends, usize, &Port) -> Result<ValueId>,
        mut leave: impl FnMut(&mut Ends, usize, ValueId) -> Result<ValueId>,
    ) -> Result<Graph> {
        let (mut ends, mut copies) = (Ends { graph: Graph::new(), trace: Trace::default() }, HashMap::new());
        for (place, port) in self.inputs.iter().enumerate() {
            copies.insert(port.value, enter(&mut ends, place, port)?);
            let new = &mut ends.graph.inputs[place];
            new.normalization = port.normalization.clone().filter(|_| new.value == copies[&port.value]);
        }
        for value in self.value_ids() {
            copies.extend(self.constant(value).map(|tensor| (value, ends.literal(tensor.clone()))));
        }
        for node in self.nodes() {
            let mut operands = node.inputs.iter().map(|input| copies[input]).collect_vec();
            if matches!(node.op, Op::Random { .. }) {
                operands = vec![ends.graph.inputs[0].value];
            }
            let types = self.types(&node.outputs).into_iter().cloned().collect();
            let results = ends.graph.add_typed_node(node.op.clone(), &operands, types, node.trace.clone())?;
            copies.extend(node.outputs.iter().copied().zip(results));
        }
        for (place, port) in self.outputs.iter().enumerate() {
            let output = leave(&mut ends, place, copies[&port.value])?;
            ends.graph.add_output(&port.name, output);
        }
        ends.graph.copy_interface(self);
        ends.graph.copy_history(self);
        Ok(ends.graph)
    }
}
