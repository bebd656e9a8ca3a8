//! What each tensor is called. No two have the same name, and none is empty: other tools key tensors by name.

use std::collections::{HashMap, HashSet};

use quantize_graph::{Graph, Node, ValueId};

#[derive(Default)]
pub(super) struct Names {
    /// By value index. What has none here is named when it is written.
    of_values: Vec<Option<String>>,
    /// The ports' names that no tensor bears yet. Nothing else may take them.
    unclaimed: HashSet<String>,
    taken: HashSet<String>,
    written: HashSet<ValueId>,
    /// The last number that each wanted name was given.
    repeats: HashMap<String, usize>,
    is_stripped: bool,
}

impl Names {
    /// Names each value after its port, else after its producer's sources. With `is_stripped`, the others get numbers.
    pub fn new(graph: &Graph, is_stripped: bool) -> Self {
        let ports: HashSet<_> = graph.inputs().iter().chain(graph.outputs()).map(|port| port.name.clone()).collect();
        let mut names = Self {
            of_values: vec![None; graph.value_count()],
            unclaimed: ports.clone(),
            taken: ports,
            written: HashSet::new(),
            repeats: HashMap::new(),
            is_stripped,
        };
        let computed = graph.visible_outputs().iter().filter(|port| graph.producer(port.value).is_some());
        for port in graph.inputs().iter().chain(computed) {
            if names.of_values[port.value.index()].is_none() {
                names.of_values[port.value.index()] = Some(names.of_port(&port.name));
            }
        }
        if !is_stripped {
            // Backwards, so that when a source became several ops, its result gets the plain name.
            graph.nodes().rev().for_each(|node| names.name_around(graph, node));
        }
        names
    }

    /// A value has a tensor in each subgraph that reads it. The first gets the plain name.
    pub fn of_value(&mut self, value: ValueId) -> String {
        match self.of_values[value.index()].clone() {
            Some(name) if self.written.insert(value) => name,
            name => self.of_extra(name.as_deref().unwrap_or("constant")),
        }
    }

    /// The port's own name, unless the tensor of an earlier port has it.
    pub fn of_port(&mut self, name: &str) -> String {
        if self.unclaimed.remove(name) && !name.is_empty() { name.to_owned() } else { self.unique(name) }
    }

    /// For a tensor that is no value of the graph, such as a shape.
    pub fn of_extra(&mut self, wanted: &str) -> String {
        self.unique(if self.is_stripped { "" } else { wanted })
    }

    /// Names the results and the constants of `node`.
    fn name_around(&mut self, graph: &Graph, node: &Node) {
        let own = if node.trace.is_empty() { node.op.name().to_lowercase() } else { node.trace.joined_names() };
        for (position, &output) in node.outputs.iter().enumerate() {
            self.offer(output, &if position == 0 { own.clone() } else { format!("{own}:{position}") });
        }
        let layer = node.trace.names().next().unwrap_or(&own);
        for (position, &input) in node.inputs.iter().enumerate().filter(|(_, input)| graph.constant(**input).is_some())
        {
            let role = match (node.op.weight_axis(), position) {
                (Some(_), 1) => "weights",
                (Some(_), 2) => "bias",
                _ => "constant",
            };
            self.offer(input, &format!("{layer}/{role}"));
        }
    }

    fn offer(&mut self, value: ValueId, wanted: &str) {
        if self.of_values[value.index()].is_none() {
            self.of_values[value.index()] = Some(self.unique(wanted));
        }
    }

    fn unique(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while name.is_empty() || !self.taken.insert(name.clone()) {
            let count = self.repeats.entry(wanted.to_owned()).or_default();
            *count += 1;
            name = format!("{wanted}#{count}");
        }
        name
    }
}
