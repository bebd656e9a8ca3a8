//! The nodes of a graph or a function, linked by position and put in an order that can run.

use std::collections::HashMap;

use quantize_graph::{Error, Result};
use quantize_schemas::tensorflow::{FunctionDef, GraphDef, NodeDef};

/// A graph's functions, by name.
pub(super) type Library<'m> = HashMap<&'m str, &'m FunctionDef>;

pub(super) fn library(graph: &GraphDef) -> Library<'_> {
    let functions = graph.library.iter().flat_map(|library| &library.function);
    functions.filter_map(|function| Some((function.signature.as_ref()?.name.as_str(), function))).collect()
}

/// Splits `node:index`. A bare `node` is its first output.
pub(super) fn split_name(tensor: &str) -> (&str, usize) {
    let split = tensor.rsplit_once(':').and_then(|(node, index)| Some((node, index.parse::<u16>().ok()?.into())));
    split.unwrap_or((tensor, 0))
}

/// The inverse of [`split_name`], with no `:0`.
pub(super) fn tensor_name(node: &str, index: usize) -> String {
    if index == 0 { node.to_owned() } else { format!("{node}:{index}") }
}

#[derive(Clone, Copy)]
pub(super) enum Edge<'m> {
    Argument(usize),
    Output { node: usize, index: usize },
    Dangling(&'m str),
}

pub(super) struct Step<'m> {
    pub node: usize,
    pub inputs: Vec<Edge<'m>>,
    /// The nodes that it only waits for.
    pub after: Vec<usize>,
}

pub(super) struct Body<'m> {
    /// Empty for the graph itself.
    pub function: &'m str,
    pub nodes: &'m [NodeDef],
    pub steps: Vec<Step<'m>>,
    pub results: Vec<Edge<'m>>,
    pub arguments: HashMap<&'m str, usize>,
    positions: HashMap<&'m str, usize>,
}

impl<'m> Body<'m> {
    /// The part of `graph` that the nodes named `targets` need. Names that it lacks are passed over.
    pub fn of_graph<'t>(graph: &'m GraphDef, targets: impl IntoIterator<Item = &'t str>) -> Result<Self> {
        let mut body = Self::unscheduled("", &graph.node)?;
        body.schedule(targets.into_iter().filter_map(|name| body.position(name)).collect(), &Library::new())?;
        Ok(body)
    }

    pub fn of_function(name: &str, library: &Library<'m>) -> Result<Self> {
        let found = library.get(name).and_then(|function| Some((*function, function.signature.as_ref()?)));
        let (function, signature) = found.ok_or_else(|| Error::model(format!("there is no function {name}")))?;
        let mut body = Self::unscheduled(&signature.name, &function.node_def)?;
        body.arguments = signature.input_arg.iter().map(|argument| argument.name.as_str()).zip(0..).collect();
        let returned = |output: &'m String| match function.ret.get(output) {
            Some(tensor) => body.edge(tensor, library),
            None => Edge::Dangling(output),
        };
        body.results = signature.output_arg.iter().map(|output| returned(&output.name)).collect();
        // Every node runs, since one that no result needs may still change a variable.
        body.schedule((0..body.nodes.len()).collect(), library)?;
        Ok(body)
    }

    pub fn position(&self, node: &str) -> Option<usize> {
        self.positions.get(node).copied()
    }

    fn unscheduled(function: &'m str, nodes: &'m [NodeDef]) -> Result<Self> {
        let mut positions = HashMap::with_capacity(nodes.len());
        for (position, node) in nodes.iter().enumerate() {
            if positions.insert(node.name.as_str(), position).is_some() {
                return Err(Error::model(format!("two nodes are named {}", node.name)));
            }
        }
        Ok(Self { function, nodes, steps: Vec::new(), results: Vec::new(), arguments: HashMap::new(), positions })
    }

    /// Depth first, so that each node runs after all that it needs.
    fn schedule(&mut self, targets: Vec<usize>, library: &Library<'m>) -> Result<()> {
        let mut entered: Vec<Option<Step<'m>>> = self.nodes.iter().map(|_| None).collect();
        let mut is_scheduled = vec![false; self.nodes.len()];
        let mut stack: Vec<_> = targets.into_iter().rev().map(|node| (node, false)).collect();
        while let Some((node, is_leaving)) = stack.pop() {
            if is_leaving {
                self.steps.extend(entered[node].take());
                is_scheduled[node] = true;
            } else if entered[node].is_some() {
                return Err(Error::model(format!("the graph has a cycle through {}", self.nodes[node].name)));
            } else if !is_scheduled[node] {
                let step = self.step(node, library);
                let makers = step.inputs.iter().filter_map(|edge| match edge {
                    Edge::Output { node, .. } => Some(node),
                    _ => None,
                });
                stack.push((node, true));
                stack.extend(makers.chain(&step.after).rev().map(|&needed| (needed, false)));
                entered[node] = Some(step);
            }
        }
        // Noise is drawn for each sample, so it must come after some input.
        let is_input = |step: &Step<'_>| {
            self.nodes[step.node].op == "Placeholder" && step.inputs.is_empty() && step.after.is_empty()
        };
        if let Some(first) = self.steps.iter().position(is_input) {
            self.steps[..=first].rotate_right(1);
        }
        Ok(())
    }

    fn step(&self, node: usize, library: &Library<'m>) -> Step<'m> {
        let mut step = Step { node, inputs: Vec::new(), after: Vec::new() };
        let def = &self.nodes[node];
        // The back edge of a TensorFlow 1 loop is no damage. One that is left is refused by name.
        for input in def.input.iter().filter(|_| !def.op.ends_with("NextIteration")) {
            match input.strip_prefix('^') {
                Some(earlier) => step.after.extend(self.position(earlier)),
                None => step.inputs.push(self.edge(input, library)),
            }
        }
        step
    }

    fn edge(&self, input: &'m str, library: &Library<'m>) -> Edge<'m> {
        let (name, index) = split_name(input);
        if let Some(&argument) = self.arguments.get(name) {
            return Edge::Argument(argument);
        }
        let (name, output) = name.split_once(':').filter(|_| !self.function.is_empty()).unwrap_or((name, ""));
        match self.position(name) {
            Some(node) => Edge::Output { node, index: first_index(&self.nodes[node].op, output, library) + index },
            None => Edge::Dangling(input),
        }
    }
}

/// Inside a function, a tensor is counted within its op's named `output`. This is where that starts.
fn first_index(op: &str, output: &str, library: &Library<'_>) -> usize {
    if let Some(signature) = library.get(op).and_then(|function| function.signature.as_ref()) {
        return signature.output_arg.iter().position(|known| known.name == output).unwrap_or(0);
    }
    match (op, output) {
        ("TopK" | "TopKV2", "indices")
        | ("Switch" | "RefSwitch", "output_true")
        | ("Merge" | "RefMerge", "value_index")
        | ("TensorArrayV3", "flow")
        | ("TensorListPopBack", "tensor")
        | ("TensorListConcat" | "TensorListConcatV2", "lengths")
        | ("NonMaxSuppressionV4", "valid_outputs")
        | (_, "batch_mean" | "selected_scores" | "nmsed_scores") => 1,
        ("NonMaxSuppressionV5", "valid_outputs") | (_, "batch_variance" | "nmsed_classes") => 2,
        (_, "reserve_space_1" | "valid_detections") => 3,
        (_, "reserve_space_2") => 4,
        (_, "reserve_space_3") => 5,
        _ => 0,
    }
}
