//! Merges ops into the layers beside them. In int8, each op that goes is one rounding fewer.

mod bounds;
mod channel_order;
mod clamps;
mod commute;
mod dilation;
mod layer;
mod padding;
mod scales;

pub(super) use clamps::{fuse_clamp, merge_clamps};
use quantize_graph::{Graph, Result};

/// Returns whether anything changed.
pub(super) fn run(graph: &mut Graph) -> Result<bool> {
    // Padding decides whether a shift can enter a layer, and a fused clamp would hide a scale or a shift.
    let rules = [dilation::rules(), padding::rules(), rules![channel_order::reverse_weights]];
    let windows = super::run(graph, "windows", rules.into_iter().flatten().collect())?;
    let scales = super::run(graph, "scales", scales::rules())?;
    let clamps = super::run(graph, "clamps", clamps::rules())?;
    Ok(windows || scales || clamps)
}

/// How many ops a scale, a shift or a clamp may cross on its way into a layer.
const REACH: usize = 6;
