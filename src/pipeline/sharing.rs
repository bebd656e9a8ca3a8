//! Finds the layers that signatures share, and whose weights would part if each signature folded its own scales into them.

use itertools::Itertools;
use quantize_graph::{Graph, Node, Result};
use quantize_passes::{self as passes, PassOptions};

/// A copy of fewer weights costs less than the op that the fold saves.
const LEAST_WEIGHTS: usize = 1 << 12;

/// The start of a layer's weights, once all scales are folded in.
struct Folded {
    signature: usize,
    layer: String,
    shape: Vec<usize>,
    start: Vec<f32>,
}

/// The names of those layers in each of the `literal` graphs.
pub(super) fn layers_scaled_apart(literal: &[&Graph]) -> Result<Vec<Vec<String>>> {
    let mut folded = Vec::new();
    for (signature, &graph) in literal.iter().enumerate().filter(|_| literal.len() > 1) {
        let mut graph = graph.clone();
        passes::simplify(&mut graph, &PassOptions::default())?;
        folded.extend(graph.nodes().filter_map(|node| Folded::of(&graph, node, signature)));
    }
    let mut names = vec![Vec::new(); literal.len()];
    for copies in folded.into_iter().into_group_map_by(Folded::signs).into_values() {
        let have_parted = |(a, b): (&Folded, &Folded)| a.signature != b.signature && a.start != b.start;
        if copies.iter().tuple_windows().any(have_parted) {
            copies.into_iter().for_each(|copy| names[copy.signature].push(copy.layer));
        }
    }
    Ok(names)
}

impl Folded {
    fn of(graph: &Graph, node: &Node, signature: usize) -> Option<Self> {
        let weights = node.op.weight_axis().and_then(|_| graph.constant(node.input(1)))?;
        let start = weights.values::<f32>()?.get(..LEAST_WEIGHTS)?.to_vec();
        Some(Self { signature, layer: node.trace.names().next()?.to_owned(), shape: weights.shape().to_vec(), start })
    }

    /// What a scale leaves as it is.
    fn signs(&self) -> (Vec<usize>, Vec<bool>) {
        let is_like_first = |weight: &f32| weight.is_sign_negative() == self.start[0].is_sign_negative();
        (self.shape.clone(), self.start.iter().map(is_like_first).collect())
    }
}
