//! Gives a source to the ops that importers and passes added as glue.

use std::iter::successors;

use quantize_graph::{Build, Graph, Node, Result, Rewrite, Rule, rewrite};

use super::matching::{replace_outputs, require};

pub(super) fn run(graph: &mut Graph) -> Result<()> {
    rewrite(graph, "traces", &[Rule::new(inherit_trace)]).map(drop)
}

/// An op without a trace takes that of the nearest op after it, or else before it.
fn inherit_trace(graph: &Graph, node: &Node) -> Rewrite {
    const REACH: usize = 8;
    require!(node.trace.is_empty());
    let after = successors(Some(node), |node| graph.users(node.output()).next()).take(REACH);
    let before = node.inputs.iter().filter_map(|&input| graph.producer(input));
    let neighbour = after.chain(before).find(|other| !other.trace.is_empty())?;
    graph.replace_many(&[node], |patch| {
        let results = patch.tracing(&neighbour.trace).add_multi(node.op.clone(), &node.inputs)?;
        replace_outputs(patch, node, results);
        Ok(())
    })
}
