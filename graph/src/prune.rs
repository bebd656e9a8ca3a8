//! Drops what no output needs, and puts the rest in execution order.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::{Error, Graph, Node, NodeId, Origin, Result, TensorType, Value, ValueId};

impl Graph {
    /// The part of the graph that computes `outputs`, with the same inputs.
    pub fn cut_at(&self, outputs: &[(String, ValueId)]) -> Result<Graph> {
        let mut cut = self.clone();
        for port in std::mem::take(&mut cut.outputs) {
            cut.values[port.value.index()].ports.clear();
        }
        cut.is_pruned = false;
        cut.states.clear();
        for (name, value) in outputs {
            cut.add_output(name, *value);
        }
        cut.prune().map(|()| cut)
    }

    /// Keeps only the inputs with these `names`, in this order, and the states that the model keeps. Nothing may read the others.
    pub fn keep_inputs<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let visible = self.visible_inputs().len();
        let kept = self.inputs.split_off(visible);
        let mut ports: HashMap<_, _> = self.inputs.drain(..).map(|port| (port.name.clone(), port)).collect();
        self.inputs.extend(names.into_iter().filter_map(|name| ports.remove(name)));
        self.states.iter_mut().for_each(|state| state.input -= visible - self.inputs.len());
        self.inputs.extend(kept);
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
        self.history = std::mem::take(&mut old.history);
        self.states = std::mem::take(&mut old.states);
        self.nodes.reserve(order.len());
        self.values.reserve(old.values.len());
        let mut renamed: Vec<Option<ValueId>> = vec![None; old.values.len()];
        // Values and nodes move over with their lists, since allocating is most of what pruning could cost.
        let mut rename = |graph: &mut Graph, id: &mut ValueId, maker: Option<NodeId>| {
            let index = id.index();
            *id = *renamed[index].get_or_insert_with(|| {
                let mut value =
                    std::mem::replace(&mut old.values[index], Value::new(TensorType::f32([]), Origin::Input));
                value.users.clear();
                value.ports.clear();
                value.origin = maker.map_or(value.origin, Origin::Node);
                graph.push_value(value)
            });
        };
        for mut port in old.inputs {
            rename(self, &mut port.value, None);
            self.inputs.push(port);
        }
        for (place, mut node) in (0..).zip(order.into_iter().filter_map(|id| old.nodes[id.index()].take())) {
            (node.id, node.place) = (NodeId(place), place);
            node.inputs.iter_mut().for_each(|input| rename(self, input, None));
            node.outputs.iter_mut().for_each(|output| rename(self, output, Some(NodeId(place))));
            self.link(node);
        }
        for mut port in old.outputs {
            rename(self, &mut port.value, None);
            self.push_output(port);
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
