//! Finds the state that nobody declared: the outputs that are meant to be fed back as inputs.

use itertools::Itertools;
use quantize_graph::{Graph, Loop, Port, ValueId};

/// An input and the output that is its next value, by their places in the interface.
pub struct LikelyState {
    pub input: usize,
    pub output: usize,
    /// Whether their names or a loop between them say so, and not only their shapes and order.
    pub is_plain: bool,
}

/// Names such as `h` and `next_h` come first, since a SavedModel sorts its interface. Without them, the state
/// follows the data, and returns in the same order.
pub fn likely_states(graph: &Graph) -> Vec<LikelyState> {
    let by_signature =
        |ports: &[Port]| (0..ports.len()).into_group_map_by(|&place| graph.signature_of(ports[place].value));
    let outputs = by_signature(graph.visible_outputs());
    let inputs = by_signature(graph.visible_inputs()).into_iter().sorted().filter(|(_, inputs)| inputs.len() > 1);
    inputs.filter_map(|(signature, inputs)| Some(among(graph, &inputs, outputs.get(&signature)?))).flatten().collect()
}

/// Among the inputs and outputs of one signature, by their places.
fn among(graph: &Graph, own_inputs: &[usize], own_outputs: &[usize]) -> Vec<LikelyState> {
    let (inputs, outputs) = (graph.visible_inputs(), graph.visible_outputs());
    let same_type = |input: usize, output: usize| graph.ty(inputs[input].value) == graph.ty(outputs[output].value);
    let output_stems = outputs.iter().map(stem).collect_vec();
    let named = own_inputs.iter().filter_map(|&input| {
        let stem = Some(stem(&inputs[input])?);
        let output = *own_outputs.iter().find(|&&output| output_stems[output] == stem && same_type(input, output))?;
        Some(LikelyState { input, output, is_plain: true })
    });
    let mut states = of_loops(graph)
        .into_iter()
        .filter(|state| own_inputs.contains(&state.input))
        .chain(named)
        .unique_by(|state| state.input)
        .unique_by(|state| state.output)
        .collect_vec();
    if states.is_empty() && own_outputs.len() > 1 {
        let mut unpaired = own_outputs.to_vec();
        states.extend(own_inputs[1..].iter().rev().filter_map(|&input| {
            let output = unpaired.remove(unpaired.iter().rposition(|&output| same_type(input, output))?);
            Some(LikelyState { input, output, is_plain: false })
        }));
    }
    let is_declared =
        |it: &LikelyState| graph.states().iter().any(|state| state.input == it.input || state.output == it.output);
    states.retain(|it| {
        !is_declared(it) && outputs[it.output].value != inputs[it.input].value && graph.depends_on(it.output, it.input)
    });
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

/// The inputs that are the first values of what loops carry, with the outputs that are the last.
fn of_loops(graph: &Graph) -> Vec<LikelyState> {
    let carried =
        graph.nodes().filter_map(|node| Loop::ending_in(graph, node)).flat_map(|found| found.carried).collect_vec();
    let (inputs, outputs) = (graph.visible_inputs(), graph.visible_outputs());
    let state = |(input, port): (usize, &Port)| {
        let started = carried
            .iter()
            .filter(|it| parts_of(graph, it.initial) == [port.value])
            .map(|it| it.last)
            .sorted()
            .collect_vec();
        // A layer's last output is its state too, but comes first.
        let returns_them =
            |other: &Port| graph.ty(other.value) == graph.ty(port.value) && parts_of(graph, other.value) == started;
        Some(LikelyState { input, output: outputs.iter().rposition(returns_them)?, is_plain: true })
    };
    inputs.iter().enumerate().filter(|_| !carried.is_empty()).filter_map(state).collect()
}

/// The tensors whose elements `value` only rearranges, in order.
fn parts_of(graph: &Graph, value: ValueId) -> Vec<ValueId> {
    let (mut pending, mut seen, mut parts) = (vec![value], std::collections::HashSet::new(), Vec::new());
    while let Some(value) = pending.pop() {
        match graph.producer(value).filter(|maker| maker.op.only_moves()) {
            Some(mover) => pending.extend(mover.inputs.iter().filter(|&&input| seen.insert(input))),
            None => parts.push(value),
        }
    }
    parts.into_iter().sorted().collect()
}
