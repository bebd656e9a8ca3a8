//! Finds the two ends of a frozen graph, which does not state them.

use std::collections::HashSet;

use quantize_graph::{Error, Result};
use quantize_schemas::tensorflow::{GraphDef, NodeDef};

use super::body::{Body, Edge, split_name};
use super::debug_info::DebugInfo;
use super::interpreter::{End, Interface, Interpreter};
use crate::Model;
use crate::import::{ImportOptions, ModelSource};

pub(super) fn import(graph: &GraphDef, source: &ModelSource, options: &ImportOptions<'_>) -> Result<Model> {
    if options.signature.is_some() {
        return Err(
            Error::options("a frozen graph has no signatures").help("choose its ends with --input and --output")
        );
    }
    let beside = source.path.iter().flat_map(|path| [path.with_added_extension("debug"), path.with_extension("debug")]);
    let debug_info = DebugInfo::find(graph, beside, options)?;
    let inputs = graph.node.iter().filter(|node| is_placeholder(node)).map(|node| End::named(&node.name)).collect();
    let outputs = last_nodes(graph)?.into_iter().map(End::named).collect();
    Interpreter::new(graph, debug_info, options).convert(Interface { inputs, outputs, is_stated: false })
}

fn is_placeholder(node: &NodeDef) -> bool {
    matches!(node.op.as_str(), "Placeholder" | "PlaceholderV2")
}

/// The nodes that compute something from an input, and that nothing reads.
fn last_nodes(graph: &GraphDef) -> Result<Vec<&str>> {
    let inputs = graph.node.iter().flat_map(|node| &node.input);
    let read: HashSet<_> = inputs.map(|input| split_name(input.trim_start_matches('^')).0).collect();
    let is_last = |node: &&NodeDef| !read.contains(node.name.as_str()) && !is_bookkeeping(&node.op);
    let mut last: Vec<_> = graph.node.iter().filter(is_last).map(|node| node.name.as_str()).collect();

    let body = Body::of_graph(graph, last.iter().copied())?;
    let mut is_result = vec![false; graph.node.len()];
    let mut varies = vec![false; graph.node.len()];
    for step in &body.steps {
        let node = &graph.node[step.node];
        let is_source = step.inputs.is_empty() && !["Const", "VariableV2", "VarHandleOp"].contains(&node.op.as_str());
        let reads_varying = step.inputs.iter().any(|edge| !matches!(edge, Edge::Output { node, .. } if !varies[*node]));
        varies[step.node] = is_source || reads_varying || node.op == "PlaceholderWithDefault";
        is_result[step.node] = varies[step.node] && !is_left_by_cond(&node.name);
    }
    last.retain(|name| body.position(name).is_some_and(|position| is_result[position]));

    // Freezing a function names its results `Identity`, `Identity_1` and so on, but may shuffle them.
    let number =
        |name: &str| if name == "Identity" { Some(0) } else { name.strip_prefix("Identity_")?.parse::<u32>().ok() };
    if last.iter().all(|name| number(name).is_some()) {
        last.sort_by_key(|name| number(name));
    }
    Ok(last)
}

fn is_bookkeeping(op: &str) -> bool {
    let starts = ["NoOp", "Assert", "Print", "Placeholder", "Save", "Restore", "Assign", "Apply", "ResourceApply"];
    starts.iter().any(|start| op.starts_with(start)) || op.ends_with("Summary")
}

/// TensorFlow 1's `cond` makes these nodes whether or not a branch needs them.
fn is_left_by_cond(name: &str) -> bool {
    ["/switch_t", "/switch_f", "/pred_id"].iter().any(|end| name.ends_with(end))
}
