//! Leaves only what LiteRT has kernels for, in the forms that XNNPACK takes where there is a choice.

mod dtypes;
mod ops;
mod ranks;

use quantize_graph::{Error, Graph, Op, Result, Tensor, ValueId, Warning};

pub(super) use self::ranks::axis_by_axis;
use super::fuse::fuse_clamp;

pub(super) fn run(graph: &mut Graph) -> Result<Vec<Warning>> {
    let warnings = [dtypes::narrowing_warning(graph), infinity_warning(graph)].into_iter().flatten().collect();
    let rules = [rules![fuse_clamp], ops::rules(), dtypes::rules(), ranks::rules()];
    super::run(graph, "legalize", rules.into_iter().flatten().collect())?;
    refuse_what_is_left(graph).map(|()| warnings)
}

/// LiteRT's own kernels clamp sums, products and maxima to the finite floats. XNNPACK's do not.
fn infinity_warning(graph: &Graph) -> Option<Warning> {
    let is_infinite = |&input: &ValueId| graph.constant(input).and_then(Tensor::splat).is_some_and(f32::is_infinite);
    let tests = graph.nodes().filter(|node| matches!(node.op, Op::Compare(_)) && node.inputs.iter().any(is_infinite));
    let warning = Warning::new("these operators test for infinity, which arithmetic only preserves under XNNPACK")
        .listing(tests.map(|node| node.trace.label()))
        .help("run the model with LiteRT's default delegate, or use a large finite number in the source");
    (!warning.details.is_empty()).then_some(warning)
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
