//! Rewrites that only make sense on the way to integers.

mod affine;
mod embeddings;
mod fake_quant;
mod hard_swish;
mod masks;
mod roots;
mod sums;
mod tied;

use quantize_graph::{DType, Graph, Node, Op, Result, Rule, rewrite};

pub use self::affine::scale_channels;
pub use self::sums::innermost_run;
use super::sequences;
use crate::{Precision, Precisions, Profile};

/// Gives each op the form that suits its precision. Unless some layer has integers, the graph computes the same.
pub fn expand_for_precisions(graph: &mut Graph, target: Profile, precisions: &Precisions<'_>) -> Result<()> {
    if precisions.has_integers || target.gpu {
        masks::tame_masks(graph)?;
    }
    let is_float = |_: &Graph, node: &Node| !precisions.is_integer(node);
    if graph.nodes().any(|node| matches!(node.op, Op::LoopStart | Op::Rfft)) {
        sequences::select_lstms_whole(graph);
        let fuse_lstm = |graph: &Graph, end: &Node| sequences::fuse_lstm(graph, end, target, precisions);
        let transform =
            Rule::new(sequences::dense_for_transform).only_if(sequences::is_short_transform).unless(is_float);
        quantize_passes::run(graph, "precision", vec![Rule::new(fuse_lstm), transform])?;
    }
    let keeps_float_table =
        |_: &Graph, node: &Node| !matches!((precisions.of)(node), Precision::Dynamic | Precision::WeightOnly);

    let mut rules = vec![
        Rule::new(fake_quant::fit_fake_quant_to_int8),
        Rule::new(sums::split_long_sum).unless(is_float),
        Rule::new(embeddings::look_up_embeddings).unless(keeps_float_table),
    ];
    // These cost a float layer nothing, so a layer that is raised keeps them.
    if precisions.usual.integer_type().is_some() {
        rules.extend([Rule::new(roots::keep_roots_real), Rule::new(affine::scale_channels_by_convolution)]);
    }
    let is_tied_in_int8 = |graph: &Graph, gather: &Node| {
        let has_row_scales = |layer: &&Node| {
            (precisions.has_fine_weights)(layer)
                && (precisions.of)(layer) == Precision::Int8
                && target.takes_channel_scales(graph, layer, DType::I8, DType::I8)
        };
        tied::tied_layers(graph, gather).is_some_and(|layers| layers.iter().all(has_row_scales))
            && (precisions.of)(gather) == Precision::Int8
    };
    rules.push(Rule::new(tied::share_tied_table).only_if(is_tied_in_int8));
    if !target.has_fast_hard_swish {
        rules.push(Rule::new(hard_swish::spell_out_hard_swish).unless(is_float));
    }
    rewrite(graph, "precision", &rules).map(drop)
}
