//! Finds the two ends of a frozen graph, which does not state them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use quantize_graph::{Error, Result, Warning};
use quantize_schemas::tensorflow::{GraphDef, NodeDef};

use super::body::{Body, Edge, split_name};
use super::debug_info::DebugInfo;
use super::frames::functionalized;
use super::interpreter::{End, Interface, Interpreter};
use crate::Module;
use crate::import::{ImportOptions, ModelSource};

pub(super) fn import(graph: &GraphDef, source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    if options.signature.is_some() {
        return Err(
            Error::options("a frozen graph has no signatures").help("choose its ends with --input and --output")
        );
    }
    let graph = &*functionalized(graph);
    let beside = source.path.iter().flat_map(|path| debug_files(path));
    let debug_info = DebugInfo::find(graph, beside, options)?;
    let inputs = graph.node.iter().filter(|node| is_placeholder(node)).map(|node| End::named(&node.name)).collect();
    let last = last_nodes(graph)?;
    let interface = Interface { inputs, outputs: last.iter().copied().map(End::named).collect(), is_stated: false };
    let mut interpreter = Interpreter::new(graph, debug_info, options);
    interpreter.follow(&interface)?;
    let mut model = interpreter.finish(&interface)?;
    if options.outputs.is_empty() && last.len() > 1 && last.iter().any(|name| result_number(name).is_none()) {
        let guess = Warning::new("the graph does not state its outputs, so every node that nothing reads became one");
        model.warnings.push(guess.listing(last.into_iter().map(str::to_owned)).help("choose among them with --output"));
    }
    Ok(model)
}

/// Where the debug info of the graph at `path` may be.
pub(in crate::import) fn debug_files(path: &Path) -> [PathBuf; 2] {
    [path.with_added_extension("debug"), path.with_extension("debug")]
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
        is_result[step.node] = varies[step.node] && !is_left_over(&node.name);
    }
    last.retain(|name| body.position(name).is_some_and(|position| is_result[position]));

    // A loop gives its counter too, whether anything reads that or not.
    let node = |name: &str| body.position(split_name(name).0).map(|position| &graph.node[position]);
    let is_exit = |name: &&str| {
        let loop_before = node(name).filter(|copy| copy.op == "Identity").and_then(|copy| node(copy.input.first()?));
        name.contains('/') && loop_before.is_some_and(|maker| maker.op.ends_with("While"))
    };
    if !last.iter().all(is_exit) {
        last.retain(|name| !is_exit(name));
    }
    if last.iter().all(|name| result_number(name).is_some()) {
        last.sort_by_key(|name| result_number(name));
    }
    Ok(last)
}

/// Freezing a function names its results `Identity`, `Identity_1` and so on, but may shuffle them.
fn result_number(name: &str) -> Option<u32> {
    if name == "Identity" { Some(0) } else { name.strip_prefix("Identity_")?.parse().ok() }
}

fn is_bookkeeping(op: &str) -> bool {
    let starts = ["NoOp", "Assert", "Print", "Placeholder", "Save", "Restore", "Assign", "Apply", "ResourceApply"];
    starts.iter().any(|start| op.starts_with(start)) || op.ends_with("Summary")
}

/// Whether it is a node that an assertion, or TensorFlow 1's `cond`, leaves unread.
fn is_left_over(name: &str) -> bool {
    name.contains("AssertGuard") || ["/switch_t", "/switch_f", "/pred_id"].iter().any(|end| name.ends_with(end))
}
