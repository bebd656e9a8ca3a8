//! Rewrites what the target lacks into what it has. The `targets` crate says which is which.

mod indices;
pub(super) mod lowered;
mod missing;
mod npu;

use quantize_graph::{Build, Graph, Node, Op, Result, Rewrite, Rule, Warning, rewrite};

use super::matching::require;
use super::{PassOptions, Rules, legalize};

pub(super) fn run(graph: &mut Graph, options: &PassOptions) -> Result<Option<Warning>> {
    let target = options.target;
    if !target.is_restricted() {
        return Ok(None);
    }
    let lacks_kernel = move |graph: &Graph, node: &Node| target.lacks(graph, node);
    let has_too_many_axes =
        move |graph: &Graph, node: &Node| graph.shape(node.output()).len() > target.most_axes(&node.op);
    let leaves_npu = move |graph: &Graph, node: &Node| target.would_leave_accelerator(graph, node);
    let breaks_board =
        move |graph: &Graph, node: &Node| target.lacks(graph, node) && target.breaks_transposed_window(graph, node);

    let mut rules: Rules = vec![Rule::new(npu::convolve_spread_image).only_if(breaks_board)];
    rules.extend(missing::rules().into_iter().map(|rule| rule.only_if(lacks_kernel)));
    rules.extend(legalize::axis_by_axis().into_iter().map(|rule| rule.only_if(has_too_many_axes)));
    rules.extend(npu::rules().into_iter().map(|rule| rule.only_if(leaves_npu)));
    if target.has_all_index_types() {
        return super::run(graph, "target", rules).map(|_| None);
    }
    rules.extend(indices::rules());
    super::run(graph, "target", rules)?;
    // Without tidying, which would merge the concatenations again.
    let padding = Rule::new(npu::concatenate_for_padding).only_if(|_, _| target.stumbles_on_padded_strides());
    let grouping = Rule::new(|graph: &Graph, node: &Node| concatenate_in_groups(graph, node, target.most_parts()));
    rewrite(graph, "target", &[padding, grouping])?;
    indices::narrow_outputs(graph)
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
