//! Finds a recurrent model's state: the outputs that are meant to be fed back as inputs.

use itertools::Itertools;
use quantize_graph::{Graph, Port, ValueId};

/// An input and the output that is its next value, by their places in the interface.
pub(super) struct State {
    pub input: usize,
    pub output: usize,
    /// Whether their names say so, and not only their shapes and order.
    pub is_named: bool,
}

/// Names such as `h` and `next_h` come first, since a SavedModel sorts its interface. Without them, the state
/// follows the data, and returns in the same order.
pub(super) fn states(graph: &Graph) -> Vec<State> {
    let (inputs, outputs) = (graph.inputs(), graph.outputs());
    if inputs.len() < 2 {
        return Vec::new();
    }
    let same_type = |input: usize, output: usize| graph.ty(inputs[input].value) == graph.ty(outputs[output].value);
    let output_stems = outputs.iter().map(stem).collect_vec();
    let named = inputs.iter().enumerate().filter_map(|(input, port)| {
        let stem = Some(stem(port)?);
        let output = (0..outputs.len()).find(|&output| output_stems[output] == stem && same_type(input, output))?;
        Some(State { input, output, is_named: true })
    });
    let mut states = named.collect_vec();
    if states.is_empty() && outputs.len() > 1 {
        let mut unpaired = (0..outputs.len()).collect_vec();
        states.extend((1..inputs.len()).rev().filter_map(|input| {
            let output = unpaired.remove(unpaired.iter().rposition(|&output| same_type(input, output))?);
            Some(State { input, output, is_named: false })
        }));
    }
    states.retain(|state| depends_on(graph, outputs[state.output].value, inputs[state.input].value));
    states
}

/// A name without the words that tell before from after, unless only a number is left.
fn stem(port: &Port) -> Option<String> {
    const BEFORE: [&str; 7] = ["in", "input", "init", "initial", "past", "prev", "previous"];
    const AFTER: [&str; 6] = ["out", "output", "final", "new", "next", "present"];
    let name = port.alias.as_ref().unwrap_or(&port.name).to_lowercase();
    let words = name.split(|c: char| !c.is_alphanumeric());
    let stem: String = words.filter(|word| !BEFORE.contains(word) && !AFTER.contains(word)).collect();
    stem.contains(char::is_alphabetic).then_some(stem)
}

fn depends_on(graph: &Graph, output: ValueId, input: ValueId) -> bool {
    let mut is_reached = vec![false; graph.value_count()];
    is_reached[input.index()] = true;
    for node in graph.nodes() {
        let reached = node.inputs.iter().any(|input| is_reached[input.index()]);
        node.outputs.iter().for_each(|output| is_reached[output.index()] = reached);
    }
    output != input && is_reached[output.index()]
}
