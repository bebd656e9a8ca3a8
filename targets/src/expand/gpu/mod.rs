//! Forms that run on the GPU. [`spellings`] and [`norms`] come before quantizing, and the others after it.

mod axes;
mod norms;
mod operands;
mod spellings;

use quantize_graph::{Graph, Node, Result, Rule, rewrite};
use quantize_passes::{Rules, axis_by_axis};

use super::lowered::merge_reshapes;
use crate::gpu;

pub(super) fn rules() -> Rules {
    let spellings =
        spellings::rules().into_iter().map(|rule| rule.only_if(|graph, node| gpu::form_fault(graph, node).is_some()));
    let by_axis = axis_by_axis().into_iter().map(|rule| rule.only_if(axes::needs_several_steps));
    spellings.chain(by_axis).chain([Rule::new(norms::scale_before_squaring)]).collect()
}

/// Of a graph whose types are final.
pub(super) fn finish(graph: &mut Graph) -> Result<()> {
    let is_runnable = |graph: &Graph, node: &Node| gpu::form_fault(graph, node).is_none();
    let rules = [
        Rule::new(operands::scale_channels_apart),
        Rule::new(operands::tile_for_broadcast),
        Rule::new(axes::in_four_axes).only_if(is_runnable),
        Rule::new(operands::broadcast_beforehand),
        Rule::new(operands::tile_truths_as_floats),
        Rule::new(merge_reshapes),
        Rule::new(axes::remove_idle_reshape),
    ];
    rewrite(graph, "gpu", &rules)?;
    // Two reshapes of one tensor may just have become that tensor.
    let copies = [Rule::new(operands::copy_second_reading), Rule::new(operands::copy_between_padding_and_pool)];
    rewrite(graph, "gpu", &copies).map(drop)
}
