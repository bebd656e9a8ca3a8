//! A rough measure of running time, in multiply-adds.

use quantize_graph::{Graph, Node};

/// The time that it takes to read, write or convert an element.
pub(crate) const ELEMENT_COST: f64 = 16.0;

pub(crate) fn node_cost(graph: &Graph, node: &Node) -> f64 {
    let made: usize = node.outputs.iter().map(|&output| graph.ty(output).elements()).sum();
    1.0 + graph.work(node).multiply_adds as f64 + made as f64 * ELEMENT_COST
}

pub(crate) fn graph_cost(graph: &Graph) -> f64 {
    graph.nodes().zip(graph.repeats()).map(|(node, repeats)| node_cost(graph, node) * repeats as f64).sum()
}

/// How many samples `graph` runs in a fraction of a second. Small models can afford more evidence.
pub(crate) fn affordable_samples(graph: &Graph) -> usize {
    const BUDGET: f64 = 12e9;
    const MOST: usize = 256;
    ((BUDGET / graph_cost(graph)) as usize).min(MOST)
}

/// Whether a few hundred more runs of `graph` would hardly be noticed.
pub fn is_quick(graph: &Graph) -> bool {
    const MOST_COST: f64 = 10e6;
    graph_cost(graph) <= MOST_COST
}
