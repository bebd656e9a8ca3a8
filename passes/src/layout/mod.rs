//! Cancels transposes, or hides them in weights, reshapes and flags.
//!
//! Importers wrap each channels-first spatial op in a pair of transposes. The ops between two such pairs form a
//! [region](regions) that can run in any layout, and each region takes the one that needs the fewest
//! transposes. What is left [moves on](moves) through reshapes, or is [absorbed](absorb). No step adds a transpose.

mod absorb;
mod agnostic;
mod interface;
mod moves;
mod regions;
mod shuffle;

pub(super) use interface::make_channels_last;
use quantize_graph::shape::moves_data;
use quantize_graph::{Graph, Node, Op, Result};

use super::{share, until_settled};

/// Returns whether anything changed.
pub(super) fn run(graph: &mut Graph) -> Result<bool> {
    until_settled(|| {
        if !graph.nodes().any(|node| permutation(node).is_some()) {
            return Ok(false);
        }
        let permuted = regions::run(graph)?;
        let moved = super::run(graph, "layout", absorb::rules().into_iter().chain(moves::rules()).collect())?;
        Ok(share::run(graph)? || permuted || moved)
    })
}

fn permutation(node: &Node) -> Option<&[usize]> {
    if let Op::Transpose { permutation } = &node.op { Some(permutation) } else { None }
}
