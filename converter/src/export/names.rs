//! What each tensor is called.

use std::collections::{HashMap, HashSet};

use quantize_graph::Graph;

/// A name for each value: its port's, else its producer's source names joined with `;`, made unique.
pub(super) fn of_values(graph: &Graph, only_ports: bool) -> Vec<Option<String>> {
    let mut names = vec![None; graph.value_count()];
    let computed = graph.outputs().iter().filter(|port| graph.producer(port.value).is_some());
    for port in graph.inputs().iter().chain(computed) {
        names[port.value.index()].get_or_insert_with(|| port.name.clone());
    }
    if only_ports {
        return names;
    }
    let ports = graph.inputs().iter().chain(graph.outputs());
    let mut unique = Unique { taken: ports.map(|port| port.name.clone()).collect(), repeats: HashMap::new() };
    // Backwards, so that when a source became several ops, its result gets the plain name.
    for node in graph.nodes().rev() {
        let own = if node.trace.is_empty() { node.op.name().to_lowercase() } else { node.trace.joined_names() };
        for (position, output) in node.outputs.iter().enumerate() {
            let wanted = || if position == 0 { own.clone() } else { format!("{own}:{position}") };
            names[output.index()].get_or_insert_with(|| unique.name(wanted()));
        }
        let layer = node.trace.names().next().unwrap_or(&own);
        for (position, &input) in node.inputs.iter().enumerate().filter(|(_, input)| graph.constant(**input).is_some())
        {
            let role = match (node.op.weight_axis(), position) {
                (Some(_), 1) => "weights",
                (Some(_), 2) => "bias",
                _ => "constant",
            };
            names[input.index()].get_or_insert_with(|| unique.name(format!("{layer}/{role}")));
        }
    }
    names
}

struct Unique {
    taken: HashSet<String>,
    /// The last number that each wanted name was given.
    repeats: HashMap<String, usize>,
}

impl Unique {
    fn name(&mut self, wanted: String) -> String {
        let mut name = wanted.clone();
        while !self.taken.insert(name.clone()) {
            let count = self.repeats.entry(wanted.clone()).or_default();
            *count += 1;
            name = format!("{wanted}#{count}");
        }
        name
    }
}
