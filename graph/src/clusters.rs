//! Weights that training clustered to a few values, so that they compress.

use crate::shape::strides;
use crate::{Graph, Node};

/// More values than this compress little better than any int8 weights.
const MOST_CLUSTERS: usize = 64;

/// How many weights must share each value, on average: more than this many. Equalization's copied channels repeat a
/// weight up to twice within a channel, and up to four times in all.
const REPEATS_IN_CHANNEL: usize = 2;
const REPEATS_IN_LAYER: usize = 4;

/// Whether a layer's weights take only a few values: all together, or in each output channel, as they do once a batch
/// norm is folded in. A factor for each input channel, or a refit, would undo that.
pub fn has_clustered_weights(graph: &Graph, layer: &Node) -> bool {
    let Some(axis) = layer.op.weight_axis() else { return false };
    let Some(weights) = graph.constant(layer.input(1)) else { return false };
    let Some(values) = weights.values::<f32>() else { return false };
    let channels = weights.shape()[axis];
    // One weight for each channel is a factor, which has no clusters to keep.
    if values.len() <= channels {
        return false;
    }
    let run = strides(weights.shape())[axis];
    let of_channel = |channel: usize| values.chunks(run).skip(channel).step_by(channels).flatten();
    are_clustered([values.iter()].into_iter(), REPEATS_IN_LAYER)
        || are_clustered((0..channels).map(of_channel), REPEATS_IN_CHANNEL)
}

/// Zeros do not count, since pruning and padding repeat them too.
fn are_clustered<'a>(groups: impl Iterator<Item = impl Iterator<Item = &'a f32>>, repeats: usize) -> bool {
    let (mut nonzero, mut distinct) = (0, 0);
    for group in groups {
        let mut centroids = Vec::new();
        for weight in group.filter(|&&weight| weight != 0.0) {
            nonzero += 1;
            if let Err(place) = centroids.binary_search(&weight.to_bits()) {
                if centroids.len() == MOST_CLUSTERS {
                    return false;
                }
                centroids.insert(place, weight.to_bits());
            }
        }
        distinct += centroids.len();
    }
    nonzero > repeats * distinct
}
