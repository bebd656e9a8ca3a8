//! Refuses to run a model that one damaged size has blown up.

use quantize_graph::{Error, Graph, Origin, Result};

/// A tensor may be as large as these multiples of the model's inputs and weights together, or else this many bytes.
const MAX_INPUT_GROWTH: usize = 1024;
const MAX_WEIGHT_GROWTH: usize = 64;
const ALWAYS_ALLOWED_BYTES: usize = 16 << 20;

pub(super) fn check_growth(graph: &Graph) -> Result<()> {
    let allowance = |value| match graph.value(value).origin {
        Origin::Input => graph.ty(value).bytes() * MAX_INPUT_GROWTH,
        Origin::Constant(_) => graph.ty(value).bytes() * MAX_WEIGHT_GROWTH,
        Origin::Node(_) => 0,
    };
    let limit = graph.value_ids().map(allowance).fold(0, usize::saturating_add).max(ALWAYS_ALLOWED_BYTES);
    let mut results = graph.nodes().flat_map(|node| node.outputs.iter().map(move |&value| (node, graph.ty(value))));
    let Some((node, ty)) = results.find(|(_, ty)| ty.bytes() > limit) else { return Ok(()) };
    let message = format!(
        "{} gives {ty}, out of all proportion to the model's inputs and weights: the limit for them is {limit} bytes",
        node.op.name()
    );
    Err(Error::model(message).at(&node.trace).help(
        "if the file is not damaged, give smaller shapes with --input, or convert it without samples, as --scheme dynamic can",
    ))
}
