//! Which nodes the outputs need, and in what order they can run.

use std::collections::{HashMap, HashSet};

use quantize_graph::{Error, Result};
use quantize_schemas::onnx::{GraphProto, NodeProto};

pub(super) struct Schedule<'m> {
    /// Each after its operands, and otherwise in the file's order.
    pub nodes: Vec<&'m NodeProto>,
    /// The outputs, and every name that those nodes read.
    pub names: HashSet<&'m str>,
}

/// Follows `outputs` back through `nodes`, as far as the tensors that are `given`.
pub(super) fn schedule<'m>(nodes: &'m [NodeProto], outputs: &[&'m str], given: &HashSet<&str>) -> Result<Schedule<'m>> {
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty() && !given.contains(name.as_str())) {
            if producers.insert(name.as_str(), index).is_some() {
                return Err(Error::model(format!("two nodes give the tensor {name}")));
            }
        }
    }
    let producers_of =
        |names: &[&str]| names.iter().filter_map(|name| producers.get(*name).copied()).collect::<Vec<_>>();
    let operands: Vec<Vec<usize>> = nodes.iter().map(|node| producers_of(&reads(node))).collect();
    let cycle = |index: usize| {
        let name = nodes[index].output.first().map_or("", String::as_str);
        Error::model(format!("the graph has a cycle: {name} is computed from itself"))
    };
    let mut needed = operands_first(&producers_of(outputs), &operands).map_err(cycle)?;
    needed.sort_unstable();
    let order = operands_first(&needed, &operands).map_err(cycle)?;
    let nodes: Vec<_> = order.into_iter().map(|index| &nodes[index]).collect();
    let names = nodes.iter().flat_map(|node| reads(node)).chain(outputs.iter().copied()).collect();
    Ok(Schedule { nodes, names })
}

/// Everything that `roots` depend on, in post-order; or a node on a cycle.
fn operands_first(roots: &[usize], operands: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    let (mut opened, mut closed) = (vec![false; operands.len()], vec![false; operands.len()]);
    let mut stack: Vec<_> = roots.iter().rev().map(|&root| (root, false)).collect();
    let mut order = Vec::new();
    while let Some((node, is_ready)) = stack.pop() {
        if is_ready {
            closed[node] = true;
            order.push(node);
        } else if !std::mem::replace(&mut opened[node], true) {
            stack.push((node, true));
            stack.extend(operands[node].iter().rev().map(|&operand| (operand, false)));
        } else if !closed[node] {
            return Err(node);
        }
    }
    Ok(order)
}

/// The operands of `node`, and the outer tensors that its subgraphs use. The protobuf decoder limits
/// how deeply those nest.
fn reads(node: &NodeProto) -> Vec<&str> {
    let captured = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref()).flat_map(captures);
    node.input.iter().map(String::as_str).chain(captured).collect()
}

fn captures(graph: &GraphProto) -> Vec<&str> {
    let own: HashSet<_> = tensor_names(graph).collect();
    let used = graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| output.name()));
    used.filter(|name| !own.contains(name)).collect()
}

/// The tensors that `graph` itself defines.
pub(super) fn tensor_names(graph: &GraphProto) -> impl Iterator<Item = &str> {
    let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
    let inputs = graph.input.iter().map(|input| input.name());
    inputs.chain(initializer_names(graph)).chain(computed).filter(|name| !name.is_empty())
}

pub(super) fn initializer_names(graph: &GraphProto) -> impl Iterator<Item = &str> {
    let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref());
    graph.initializer.iter().chain(sparse).map(|tensor| tensor.name())
}
