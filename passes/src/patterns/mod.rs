//! Recognizes builtin ops that the source spelled out.

mod activations;
mod attention;
mod focus;
mod norms;
mod polynomial;
mod powers;
mod rectifiers;
mod upsampling;

use quantize_graph::{Graph, Result};

use super::PassOptions;
use super::fuse::merge_clamps;

/// Returns whether anything changed.
pub(super) fn run(graph: &mut Graph, options: &PassOptions) -> Result<bool> {
    let rules = [
        rules![merge_clamps],
        attention::rules(),
        powers::rules(),
        activations::rules(),
        rectifiers::rules(),
        norms::rules(options.prefers_short_forms()),
        focus::rules(),
        upsampling::rules(),
    ];
    super::run(graph, "patterns", rules.into_iter().flatten().collect())
}
