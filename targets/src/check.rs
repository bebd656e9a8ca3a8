//! Finds the ops of a finished graph that its target cannot run, or cannot accelerate.

use itertools::Itertools;
use quantize_graph::{DType, Error, Graph, Node, Op, Result, Warning};

use crate::profile::Runtime;
use crate::{Place, Profile, Requirement, RuntimeVersion, stored_form};

/// Refuses a graph that would not load, or would compute something else, and warns of ops that leave the NPU.
pub fn check_target(graph: &Graph, target: Profile) -> Result<Vec<Warning>> {
    let graph = &*stored_form(graph)?;
    let (mut faults, mut strays, mut wide) = (Vec::new(), Vec::new(), Vec::new());
    for node in graph.nodes() {
        match target.place(graph, node) {
            Place::Accelerator => {}
            Place::Missing(reason) => faults.push(row(node, &reason)),
            Place::Cpu { broken_rule } => {
                strays.extend(broken_rule.map(|rule| row(node, rule)));
                wide.extend((target.runtime == Runtime::Micro && is_wide_softmax(graph, node)).then(|| row(node, "")));
            }
        }
    }
    if target.runtime == Runtime::Micro
        && let Some(port) = graph.outputs().iter().find(|port| graph.ty(port.value).elements() == 0)
    {
        let message = format!("output {} is empty, and TFLite Micro loads no model with such an output", port.name);
        return Err(Error::unsupported(message).help("name the others with --output"));
    }
    if target.gpu && graph.kept_states().next().is_some() {
        return Err(Error::unsupported("the GPU keeps no state from call to call")
            .help("export the state as inputs and outputs, or use --target litert"));
    }
    let remedy = match target.runtime {
        _ if target.gpu => {
            "change them in the source, or use --target litert, whose model runs them on the CPU and the rest on the GPU"
        }
        Runtime::Micro => "end the model before them with --output, change them in the source, or use --target litert",
        Runtime::LiteRt => "end the model before them with --output, or change their types or shapes in the source",
    };
    refuse(&format!("{} cannot run", target.runtime_name()), faults, remedy)?;
    target.release.map_or(Ok(()), |release| check_versions(graph, release))?;

    let mut warnings = Vec::new();
    if !strays.is_empty() {
        let warning =
            Warning::new(format!("{} will run on the CPU, not on the NPU", ops(strays.len()))).listing(strays);
        warnings.push(warning.help("the model is correct, but slower; change or cut off these layers to avoid that"));
    }
    if !wide.is_empty() {
        let message = "TFLite Micro's int8 softmax aborts on an input that gives no class a probability above 1/512";
        warnings.push(
            Warning::new(message)
                .listing(wide)
                .help("if inputs can be that unclear, end the model at its logits with --output"),
        );
    }
    Ok(warnings)
}

fn ops(count: usize) -> String {
    if count == 1 { "1 op".to_owned() } else { format!("{count} ops") }
}

fn row(node: &Node, rule: &str) -> String {
    let source = if node.trace.is_empty() { String::new() } else { node.trace.label() };
    [node.op.name(), &source, rule].into_iter().filter(|cell| !cell.is_empty()).join("  ")
}

fn refuse(what: &str, rows: Vec<String>, remedy: &str) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let Warning { message, details, .. } =
        Warning::new(format!("{what} {} of this model", ops(rows.len()))).listing(rows);
    Err(Error { details, ..Error::unsupported(message).help(remedy) })
}

fn check_versions(graph: &Graph, runtime: RuntimeVersion) -> Result<()> {
    if graph.kept_states().next().is_some() && runtime < RuntimeVersion::VARIABLES {
        return Err(Error::unsupported(format!("runtime {runtime} cannot keep this model's state from call to call"))
            .help(format!(
                "give --runtime-version {}, or export the state as inputs and outputs",
                RuntimeVersion::VARIABLES
            )));
    }
    let needs = |node: &Node| Requirement::of_node(graph, node).runtime;
    let too_new = graph.nodes().filter(|node| needs(node) > runtime);
    let least = graph.nodes().map(needs).max().unwrap_or(runtime);
    let rows = too_new.map(|node| row(node, &format!("in this form, it came with {}", needs(node)))).collect();
    refuse(
        &format!("runtime {runtime} cannot run"),
        rows,
        &format!("give --runtime-version {least}, or try another --scheme"),
    )
}

fn is_wide_softmax(graph: &Graph, node: &Node) -> bool {
    let output = graph.ty(node.output());
    matches!(node.op, Op::Softmax { .. }) && output.dtype == DType::I8 && output.shape.last() >= Some(&512)
}
