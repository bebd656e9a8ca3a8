//! Runs a graph with loops and branches on one sample, slowly and obviously.

use quantize_graph::{Body, Error, Loop, MAX_OPEN_STEPS, Node, Op, Result, Structure, Tensor, ValueId};

use super::{Held, Runner};
use crate::program::never_ends;

pub(super) fn run(runner: &Runner<'_>, sample: &[Tensor]) -> Result<Vec<Tensor>> {
    let graph = runner.graph;
    let held = graph.value_ids().map(|value| graph.constant(value).cloned().map(Held::Constant)).collect();
    let mut run = Run { runner, structure: &Structure::of(graph)?, held, open_steps: 0 };
    run.set(&graph.inputs().iter().map(|port| port.value).collect::<Vec<_>>(), sample.to_vec());
    run.body(run.structure.main())?;
    run.get(&graph.outputs().iter().map(|port| port.value).collect::<Vec<_>>())
}

struct Run<'r> {
    runner: &'r Runner<'r>,
    structure: &'r Structure<'r>,
    held: Vec<Option<Held>>,
    open_steps: usize,
}

impl Run<'_> {
    fn operands(&self, values: &[ValueId]) -> Result<Vec<&Held>> {
        let held: Option<_> = values.iter().map(|value| self.held[value.index()].as_ref()).collect();
        held.ok_or_else(|| Error::internal("a value is read before it is computed"))
    }

    fn get(&self, values: &[ValueId]) -> Result<Vec<Tensor>> {
        Ok(self.operands(values)?.into_iter().map(|held| held.of(0).clone()).collect())
    }

    fn set(&mut self, values: &[ValueId], tensors: Vec<Tensor>) {
        values
            .iter()
            .zip(tensors)
            .for_each(|(value, tensor)| self.held[value.index()] = Some(Held::Varying(vec![tensor])));
    }

    fn holds(&self, condition: ValueId) -> Result<bool> {
        Ok(self.get(&[condition])?[0].to_i64() == [1])
    }

    fn body(&mut self, body: &Body) -> Result<()> {
        let graph = self.runner.graph;
        for node in body.nodes.iter().map(|&node| graph.node(node)).filter(|node| node.op != Op::LoopStart) {
            let results = match Loop::ending_in(graph, node) {
                Some(found) => self.repeat(&found)?,
                None if node.op == Op::If => self.choose(node)?,
                None => self
                    .runner
                    .results(node, &self.operands(&node.inputs)?, 1)?
                    .iter()
                    .map(|held| held.of(0).clone())
                    .collect(),
            };
            self.set(&node.outputs, results);
        }
        Ok(())
    }

    fn choose(&mut self, branch: &Node) -> Result<Vec<Tensor>> {
        let (side, count) = (usize::from(!self.holds(branch.input(0))?), branch.outputs.len());
        self.body(&self.structure.bodies_of(branch)[side])?;
        self.get(&branch.inputs[1 + side * count..][..count])
    }

    fn repeat(&mut self, Loop { start, end, begins, goes_on, steps, gathered, .. }: &Loop<'_>) -> Result<Vec<Tensor>> {
        let (mut carried, mut stacks) = (self.get(&start.inputs[1..])?, vec![Vec::new(); gathered.len()]);
        for step in 0..steps.unwrap_or(usize::MAX) {
            if !self.holds(if step == 0 { *begins } else { *goes_on })? {
                break;
            }
            self.open_steps += usize::from(steps.is_none());
            if self.open_steps > MAX_OPEN_STEPS {
                return Err(never_ends().at(&end.trace));
            }
            self.set(&start.outputs, [vec![Tensor::scalar(step as i32)], carried].concat());
            self.body(&self.structure.bodies_of(end)[0])?;
            carried = self.get(&end.inputs[2..])?;
            let rows = carried.split_off(start.outputs.len() - 1);
            stacks.iter_mut().zip(rows).for_each(|(stack, row)| stack.extend_from_slice(row.bytes()));
        }
        let stacked = gathered
            .iter()
            .zip(stacks)
            .map(|(gathered, bytes)| Tensor::from_bytes(self.runner.graph.ty(gathered.stacked).clone(), bytes.into()));
        carried.into_iter().map(Ok).chain(stacked).collect()
    }
}
