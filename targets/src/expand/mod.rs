//! Spells a simplified graph for one target, and for the precisions that its layers are to have.

mod gpu;
mod indices;
mod lowered;
mod missing;
mod npu;
mod precision;
mod runtime_faults;
mod sequences;

use quantize_graph::{Build, Graph, Node, Op, Result, Rewrite, Rule, Warning, rewrite};
use quantize_passes::{self as passes, axis_by_axis, require};

pub use self::indices::narrow_inputs;
pub use self::missing::gelu_by_sigmoid;
pub use self::precision::{expand_for_precisions, innermost_run, scale_channels};
pub use self::runtime_faults::avoid_runtime_faults;
use crate::{Precisions, Profile};

/// Rewrites what the target lacks into what it has. The graph computes the same.
pub fn expand_missing(graph: &mut Graph, target: Profile, precisions: &Precisions<'_>) -> Result<Option<Warning>> {
    if !target.is_restricted() {
        return Ok(None);
    }
    let is_for_npu = |node: &Node| target.npu.is_some() && precisions.is_integer(node);
    let lacks_kernel = |graph: &Graph, node: &Node| target.lacks(graph, node, is_for_npu(node));
    let has_too_many_axes = |graph: &Graph, node: &Node| graph.shape(node.output()).len() > target.most_axes(&node.op);
    let leaves_npu = |graph: &Graph, node: &Node| target.would_leave_accelerator(graph, node) && is_for_npu(node);
    let breaks_board =
        |graph: &Graph, node: &Node| target.breaks_transposed_window(graph, node) && lacks_kernel(graph, node);

    let mut rules = vec![Rule::new(npu::convolve_spread_image).only_if(breaks_board)];
    rules.push(
        Rule::new(sequences::gather_truths_as_floats)
            .only_if(|graph, node| target.npu.is_none() && lacks_kernel(graph, node)),
    );
    rules.push(Rule::new(sequences::dense_for_transform).only_if(lacks_kernel));
    rules.extend(gpu::rules().into_iter().filter(|_| target.gpu));
    rules.extend(missing::rules().into_iter().map(|rule| rule.only_if(lacks_kernel)));
    rules.extend(axis_by_axis().into_iter().map(|rule| rule.only_if(has_too_many_axes)));
    rules.extend(npu::rules().into_iter().map(|rule| rule.only_if(leaves_npu)));
    if !target.has_all_index_types() {
        rules.extend(indices::rules());
    }
    passes::run(graph, "target", rules)?;
    let unrolling =
        Rule::new(passes::loops::unroll).only_if(|graph, end| sequences::needs_unrolling(graph, end, target));
    if graph.has_control_flow() && passes::run(graph, "target", vec![unrolling])? {
        passes::loops::place_rows(graph)?;
        // The steps may have more that the target lacks.
        return expand_missing(graph, target, precisions);
    }

    // Without tidying, which would merge the concatenations again.
    let padding = Rule::new(npu::concatenate_for_padding).only_if(|_, _| target.stumbles_on_padded_strides());
    let grouping = Rule::new(|graph: &Graph, node: &Node| concatenate_in_groups(graph, node, target.most_parts()));
    rewrite(graph, "target", &[padding, grouping])?;
    let warning = if target.has_all_index_types() { None } else { indices::narrow_outputs(graph, target)? };
    passes::finish(graph)?;
    Ok(warning)
}

/// A concatenation of more parts than the target takes joins them in groups first.
fn concatenate_in_groups(graph: &Graph, node: &Node, most_parts: usize) -> Rewrite {
    let Op::Concat { axis } = node.op else { return None };
    require!(node.inputs.len() > most_parts);
    graph.replace(&[node], |patch| {
        let groups = node.inputs.chunks(most_parts).map(|parts| patch.concat(parts, axis));
        groups.collect::<Result<Vec<_>>>().and_then(|groups| patch.concat(&groups, axis))
    })
}
