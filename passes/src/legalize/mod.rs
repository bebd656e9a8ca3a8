//! Leaves only what LiteRT has kernels for, in the forms that XNNPACK takes where there is a choice.

mod dtypes;
mod magnitude;
mod ops;
mod parts;
mod ranks;
mod wide;

pub use self::ops::split_by_slicing;
use quantize_graph::{Error, Graph, Op, Result, Warning};

pub use self::ranks::axis_by_axis;
use super::fuse::fuse_clamp;
use super::infinities;

pub(super) fn run(graph: &mut Graph) -> Result<Option<Warning>> {
    let warning = infinities::warning(graph);
    let rules = [
        rules![fuse_clamp, parts::slice_before_transposing],
        ops::rules(),
        wide::rules(),
        dtypes::rules(),
        ranks::rules(),
    ];
    super::run(graph, "legalize", rules.into_iter().flatten().collect())?;
    refuse_what_is_left(graph).map(|()| warning)
}

fn refuse_what_is_left(graph: &Graph) -> Result<()> {
    for node in graph.nodes() {
        let rank = graph.shape(node.output()).len();
        let fits = match &node.op {
            Op::SpaceToBatch { block, .. } | Op::BatchToSpace { block, .. } => rank <= 4 && rank == block.len() + 2,
            Op::BroadcastTo { .. } => rank <= 8,
            _ => true,
        };
        if !fits {
            let error = Error::unsupported(format!("TFLite has no {} of this form for {rank} axes", node.op.name()));
            return Err(error.at(&node.trace).help("reshape the tensor to four axes in the source model"));
        }
    }
    Ok(())
}
