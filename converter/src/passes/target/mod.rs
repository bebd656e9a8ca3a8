//! Rewrites what the target lacks into what it has. `graph/src/target/` says which is which.

mod indices;
mod missing;
mod npu;

use quantize_graph::{Build, DType, Graph, Node, Op, Requirement, Result, Rewrite, Rule, Target, Warning, rewrite};

use super::matching::require;
use super::{PassOptions, Rules, legalize};

pub(super) fn run(graph: &mut Graph, options: &PassOptions) -> Result<Option<Warning>> {
    let PassOptions { target, runtime, .. } = *options;
    if !target.is_microcontroller() && runtime.is_none() {
        return Ok(None);
    }
    let lacks_kernel = move |graph: &Graph, node: &Node| {
        let (inputs, output) = (graph.types(&node.inputs), graph.ty(node.output()));
        let is_too_new = runtime.is_some_and(|runtime| Requirement::of(&node.op, &inputs, output).runtime > runtime);
        let reaches_npu = output.dtype == DType::F32 && target.npu_has(&node.op, DType::I8);
        // Micro's portable kernel has groups, but not all of the chip vendors' kernels do.
        let is_grouped = matches!(node.op, Op::Conv2d { .. }) && inputs[0].shape[3] != inputs[1].shape[3];
        is_too_new
            || !(reaches_npu || target.has_plain_kernel(&node.op, output.dtype))
            || (is_grouped && target.is_microcontroller())
    };
    let has_too_many_axes =
        move |graph: &Graph, node: &Node| graph.shape(node.output()).len() > target.most_axes(&node.op);
    let leaves_npu = move |graph: &Graph, node: &Node| {
        let (inputs, output) = (graph.types(&node.inputs), graph.ty(node.output()));
        let fits = target.npu_has(&node.op, DType::I8) && target.npu_rule(&node.op, &inputs, output).is_none();
        target.is_npu() && output.dtype == DType::F32 && !fits
    };

    let mut rules: Rules = missing::rules().into_iter().map(|rule| rule.only_if(lacks_kernel)).collect();
    rules.extend(legalize::axis_by_axis().into_iter().map(|rule| rule.only_if(has_too_many_axes)));
    rules.extend(npu::rules().into_iter().map(|rule| rule.only_if(leaves_npu)));
    if !target.is_microcontroller() {
        return super::run(graph, "target", rules).map(|_| None);
    }
    rules.extend(indices::rules());
    super::run(graph, "target", rules)?;
    // Without tidying, which would merge the concatenations again.
    let padding = Rule::new(npu::concatenate_for_padding).only_if(|_, _| target == Target::EthosU55);
    rewrite(graph, "target", &[padding, Rule::new(concatenate_in_groups)])?;
    indices::narrow_outputs(graph)
}

/// A concatenation of more parts than Micro takes joins them in groups first.
fn concatenate_in_groups(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Concat { axis } = node.op else { return None };
    require!(node.inputs.len() > Target::MICRO_CONCAT_PARTS);
    graph.replace(&[node], |patch| {
        let groups = node.inputs.chunks(Target::MICRO_CONCAT_PARTS).map(|parts| patch.concat(parts, axis));
        groups.collect::<Result<Vec<_>>>().and_then(|groups| patch.concat(&groups, axis))
    })
}
