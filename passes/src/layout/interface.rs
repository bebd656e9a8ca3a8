//! Turns the channels-first image inputs and outputs of a model channels-last.
//!
//! Shapes never decide what an image is. The layout of a convolution's, pool's or resize's tensors is known, and
//! that knowledge spreads through transposes and layout-agnostic ops until it reaches the interface.

use std::collections::{HashMap, VecDeque};

use quantize_graph::shape::{inverse, permuted};
use quantize_graph::{Build, Graph, Keeper, Node, Op, Port, Result, ValueId};

use super::agnostic::laid_out_operands;
use crate::Simplified;
use crate::matching::{is_reshape, works_on_rows};

const TO_NHWC: [usize; 4] = [0, 2, 3, 1];

pub(crate) fn make_channels_last(graph: &mut Graph, simplified: &mut Simplified) -> Result<()> {
    let layouts = image_layouts(graph);
    let change = |port: &Port| layouts.get(&port.value).filter(|&layout| *layout == TO_NHWC).cloned();
    simplified.input_permutations = graph.inputs().iter().map(change).collect();
    simplified.output_permutations = graph.outputs().iter().map(change).collect();
    // A state comes back as it left.
    for state in graph.states() {
        let (going_in, coming_out) =
            (&mut simplified.input_permutations[state.input], &mut simplified.output_permutations[state.output]);
        if state.keeper == Keeper::Model || going_in != coming_out {
            (*going_in, *coming_out) = (None, None);
        }
    }
    if simplified.changes_layout() {
        *graph = with_transposed_ports(graph, &simplified.input_permutations, &simplified.output_permutations)?;
    }
    Ok(())
}

/// For each value that is known to be an image, the transpose that makes it NHWC.
fn image_layouts(graph: &Graph) -> HashMap<ValueId, Vec<usize>> {
    let images = graph.nodes().filter(|node| is_spatial(&node.op)).flat_map(|node| [node.input(0), node.output()]);
    let mut pending: VecDeque<_> = images.map(|image| (image, vec![0, 1, 2, 3])).collect();
    let (mut layouts, mut is_done) = (HashMap::new(), vec![false; graph.node_count()]);
    while let Some((value, layout)) = pending.pop_front() {
        if graph.shape(value).len() != 4 || graph.constant(value).is_some() || layouts.contains_key(&value) {
            continue;
        }
        for node in graph.producer(value).into_iter().chain(graph.users(value)) {
            if let Op::Transpose { permutation } = &node.op {
                pending.push_back(match node.output() == value {
                    true => (node.input(0), permuted(permutation, &layout)),
                    false => (node.output(), permuted(&inverse(permutation), &layout)),
                });
            } else if let Some(operands) = laid_out_operands(graph, node) {
                if !std::mem::replace(&mut is_done[node.id.index()], true) {
                    pending.extend(operands.iter().chain(&node.outputs).map(|&other| (other, layout.clone())));
                }
            } else if works_on_rows(&node.op) || matches!(node.op, Op::BatchNorm { .. }) {
                pending.extend([node.input(0), node.output()].map(|other| (other, layout.clone())));
            } else if let Some(other) = across_higher_rank(graph, node, value) {
                pending.push_back((other, layout.clone()));
            }
        }
        layouts.insert(value, layout);
    }
    layouts
}

fn is_spatial(op: &Op) -> bool {
    matches!(
        op,
        Op::Conv2d { .. }
            | Op::DepthwiseConv2d { .. }
            | Op::TransposeConv { .. }
            | Op::Pool { .. }
            | Op::Resize { .. }
            | Op::DepthToSpace { .. }
            | Op::SpaceToDepth { .. }
            | Op::LocalResponseNorm { .. }
    )
}

/// The image at the other end of a pixel shuffle, a channel shuffle or a group norm: `reshape` splits the axes of
/// `image`, and a later one joins them again, or the other way round.
fn across_higher_rank(graph: &Graph, reshape: &Node, image: ValueId) -> Option<ValueId> {
    const REACH: usize = 8;
    let goes_down = reshape.input(0) == image;
    let next = |&value: &ValueId| match goes_down {
        true => graph.users(value).next().map(Node::output),
        false => graph.producer(value).map(|node| node.input(0)),
    };
    let split = if goes_down { reshape.output() } else { reshape.input(0) };
    let mut path = std::iter::successors(Some(split), next).take(REACH);
    let other = path.find(|&value| graph.shape(value).len() <= 4)?;
    let (ours, theirs) = (graph.shape(image), graph.shape(other));
    // Height and width grow or shrink alike, and so are still the last two axes.
    let is_image = theirs.len() == 4 && ours[0] == theirs[0] && ours[2] * theirs[3] == ours[3] * theirs[2];
    (is_reshape(reshape) && other != split && is_image).then_some(other)
}

/// A copy of `old` whose inputs and outputs are transposed as given.
fn with_transposed_ports(old: &Graph, inputs: &[Option<Vec<usize>>], outputs: &[Option<Vec<usize>>]) -> Result<Graph> {
    old.with_ends(
        |ends, place, port| {
            let ty = old.ty(port.value);
            let Some(order) = &inputs[place] else { return ends.input(port, ty.clone()) };
            ends.input(port, ty.with_shape(permuted(&ty.shape, order))).and_then(|x| ends.transpose(x, &inverse(order)))
        },
        |ends, place, y| outputs[place].as_ref().map_or(Ok(y), |order| ends.transpose(y, order)),
    )
}
