//! Loops and branches. A subgraph sees nothing around it, so all that it reads from outside is handed in.

use std::collections::HashSet;

use itertools::Itertools;
use quantize_graph::{Body, Error, Loop, Node, Result, ValueId};
use quantize_schemas::tflite::BuiltinOptions;

use super::form::table;
use super::{Operator, Writer};

impl Writer<'_> {
    /// WHILE carries the condition, then the loop's own values, then what it only reads.
    pub(super) fn write_loop(&mut self, end: &Node) -> Result<()> {
        let found = Loop::ending_in(self.graph, end).ok_or_else(|| Error::internal("a loop has lost its start"))?;
        let (captures, current) = (self.structure.captures(end), &found.start.outputs[1..]);
        let given = [current, &captures].concat();
        let cond_subgraph_index = self.inner_subgraph("while/condition", |writer| {
            let condition = writer.extra_tensor("while/goes_on", found.goes_on);
            let inputs = [vec![condition], writer.tensors_of(given.iter().copied())?].concat();
            let answer = writer.extra_tensor("while/answer", found.goes_on);
            let options = Some(table!(ReshapeOptions { new_shape: Some(Vec::new()) }));
            let copy = Operator {
                name: "RESHAPE",
                inputs: vec![condition],
                outputs: vec![answer],
                options,
                ..Operator::default()
            };
            writer.push(copy, 1, &Default::default());
            Ok([inputs, vec![answer]])
        })?;
        let body_subgraph_index = self.inner_subgraph("while/body", |writer| {
            let condition = writer.extra_tensor("while/goes_on", found.goes_on);
            let inputs = [vec![condition], writer.tensors_of(given.iter().copied())?].concat();
            let results = writer.results_of(&writer.structure.bodies_of(end)[0], &inputs, &end.inputs[1..])?;
            let outputs = [&results, &inputs[1 + current.len()..]].concat();
            Ok([inputs, outputs])
        })?;

        let inputs = self.tensors_of(found.start.inputs.iter().chain(&captures).copied())?;
        let mut outputs = vec![self.extra_tensor("while/goes_on", found.goes_on)];
        outputs.extend(self.tensors_of(end.outputs.iter().copied())?);
        outputs.extend(captures.iter().map(|&captured| self.extra_tensor("while/unchanged", captured)));
        let options = Some(table!(WhileOptions { cond_subgraph_index, body_subgraph_index }));
        self.push_for(end, Operator { name: "WHILE", inputs, outputs, options, ..Operator::default() });
        Ok(())
    }

    pub(super) fn write_branch(&mut self, node: &Node) -> Result<()> {
        let (captures, bodies) = (self.structure.captures(node), self.structure.bodies_of(node));
        let (if_true, if_false) = node.inputs[1..].split_at(node.outputs.len());
        let mut side = |name, body, results| {
            self.inner_subgraph(name, |writer| {
                let inputs = writer.tensors_of(captures.iter().copied())?;
                let outputs = writer.results_of(body, &inputs, results)?;
                Ok([inputs, outputs])
            })
        };
        let then_subgraph_index = side("if/then", &bodies[0], if_true)?;
        let else_subgraph_index = side("if/else", &bodies[1], if_false)?;

        let inputs = self.tensors_of([node.input(0)].into_iter().chain(captures))?;
        let outputs = self.tensors_of(node.outputs.iter().copied())?;
        let options = Some(table!(IfOptions { then_subgraph_index, else_subgraph_index }));
        self.push_for(node, Operator { name: "IF", inputs, outputs, options, ..Operator::default() });
        Ok(())
    }

    /// Writes `body`, and gives each computed result a tensor of its own: runtimes hand those over in place. A constant
    /// stays as it is, since LiteRT frees the RESHAPE of one twice.
    fn results_of(&mut self, body: &Body, inputs: &[i32], results: &[ValueId]) -> Result<Vec<i32>> {
        self.offer_sizes(&self.subgraph.written.keys().copied().sorted().collect_vec());
        self.body(body)?;
        let mut taken: HashSet<i32> = inputs.iter().copied().collect();
        let own_tensor = |&result: &ValueId| {
            let index = self.tensor(result)?;
            if self.graph.constant(result).is_some() || taken.insert(index) {
                return Ok(index);
            }
            let copy = self.extra_tensor("copy", result);
            self.copy(result, copy).map(|()| copy)
        };
        results.iter().map(own_tensor).collect()
    }
}
