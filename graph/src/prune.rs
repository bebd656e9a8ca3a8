//! Drops what no output needs, and puts the rest in execution order.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::{Error, Graph, Node, NodeId, Port, Result, Value, ValueId};

impl Graph {
    /// The part of the graph that computes `outputs`, with the same inputs.
    pub fn cut_at(&self, outputs: &[(String, ValueId)]) -> Result<Graph> {
        let mut cut = self.clone();
        for port in std::mem::take(&mut cut.outputs) {
            cut.values[port.value.index()].ports.clear();
        }
        cut.is_pruned = false;
        for (name, value) in outputs {
            cut.add_output(name, *value);
        }
        cut.prune().map(|()| cut)
    }

    /// Keeps only the inputs with these `names`, in this order. Nothing may read the others.
    pub fn keep_inputs<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let mut ports: HashMap<_, _> = self.inputs.drain(..).map(|port| (port.name.clone(), port)).collect();
        self.inputs.extend(names.into_iter().filter_map(|name| ports.remove(name)));
        self.is_pruned = false;
        self.prune()
    }

    /// Drops whatever no output depends on, and renumbers the rest in execution order.
    pub fn prune(&mut self) -> Result<()> {
        if self.is_pruned {
            return Ok(());
        }
        let order = self.schedule()?;
        let mut old = std::mem::take(self);
        self.nodes.reserve(order.len());
        self.values.reserve(old.values.len());
        let mut renamed: Vec<Option<ValueId>> = vec![None; old.values.len()];
        let mut rename = |graph: &mut Graph, id: ValueId, made: Option<ValueId>| {
            let Value { ty, origin, .. } = &old.values[id.index()];
            let copy = || made.unwrap_or_else(|| graph.push_value(Value::new(ty.clone(), origin.clone())));
            *renamed[id.index()].get_or_insert_with(copy)
        };
        for port in std::mem::take(&mut old.inputs) {
            let value = rename(self, port.value, None);
            self.inputs.push(Port { value, ..port });
        }
        for node in order.into_iter().filter_map(|id| old.nodes[id.index()].take()) {
            let inputs = node.inputs.iter().map(|&input| rename(self, input, None)).collect();
            let types = node.outputs.iter().map(|output| old.values[output.index()].ty.clone()).collect();
            for (made, output) in self.push_node(node.op, inputs, types, node.trace).into_iter().zip(node.outputs) {
                rename(self, output, Some(made));
            }
        }
        for port in std::mem::take(&mut old.outputs) {
            let value = rename(self, port.value, None);
            self.push_output(Port { value, ..port });
        }
        self.is_pruned = true;
        Ok(())
    }

    /// The nodes that the outputs need, each after its operands and otherwise in its place.
    fn schedule(&self) -> Result<Vec<NodeId>> {
        let mut waiting_for: Vec<Option<usize>> = vec![None; self.nodes.len()];
        let mut ready = BinaryHeap::new();
        let mut needed: Vec<&Node> = self.outputs.iter().filter_map(|port| self.producer(port.value)).collect();
        while let Some(node) = needed.pop() {
            if waiting_for[node.id.index()].is_none() {
                let before = needed.len();
                needed.extend(node.inputs.iter().filter_map(|&input| self.producer(input)));
                waiting_for[node.id.index()] = Some(needed.len() - before);
                if needed.len() == before {
                    ready.push(Reverse((node.place, node.id)));
                }
            }
        }
        let mut order = Vec::new();
        while let Some(Reverse((_, id))) = ready.pop() {
            order.push(id);
            for user in self.node(id).outputs.iter().flat_map(|&output| self.users(output)) {
                if let Some(count) = &mut waiting_for[user.id.index()] {
                    *count -= 1;
                    if *count == 0 {
                        ready.push(Reverse((user.place, user.id)));
                    }
                }
            }
        }
        if order.len() != waiting_for.iter().flatten().count() {
            return Err(Error::internal("the graph has a cycle"));
        }
        Ok(order)
    }
}
