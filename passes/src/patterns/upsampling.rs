//! Nearest-neighbour upsampling, which Keras spells as a tile along each axis.

use quantize_graph::{Build, Graph, Node, Op, Resize, Rewrite};

use crate::Rules;
use crate::matching::{extent, is_float, require};

pub(super) fn rules() -> Rules {
    rules![resize_for_repeat, merge_upsamplings]
}

/// Sampling at pixel centres keeps the runtime's float arithmetic away from the borders between pixels.
fn upsampling(size: [usize; 2]) -> Op {
    Op::Resize { kind: Resize::Nearest, size, align_corners: false, half_pixel_centers: true }
}

/// Repeating an image along new axes after its height or its width is a resize.
fn resize_for_repeat(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Tile { .. } | Op::BroadcastTo { .. }) && is_float(graph, node));
    let (from, to) = (graph.shape(node.input(0)), graph.shape(node.output()));
    let (image, factors) = match (from, to) {
        (&[n, h, 1, w, 1, c], &[_, _, down, _, across, _]) => ([n, h, w, c], [down, across]),
        (&[n, h, 1, w, c], &[_, _, down, _, _]) if down > 1 => ([n, h, w, c], [down, 1]),
        (&[n, h, w, 1, c], &[_, _, _, across, _]) => ([n, h, w, c], [1, across]),
        _ => return None,
    };
    let [before, after] = [node.input(0), node.output()].map(|value| graph.ty(value).elements());
    require!(before > 0 && after == before * factors[0] * factors[1]);
    graph.replace(&[node], |patch| {
        let x = patch.reshape(node.input(0), &image)?;
        let y = patch.add(upsampling([image[1] * factors[0], image[2] * factors[1]]), &[x])?;
        patch.reshape(y, to)
    })
}

/// Two upsamplings by whole factors are one.
fn merge_upsamplings(graph: &Graph, outer: &Node) -> Rewrite {
    let repeats_pixels = |node: &Node| {
        let Op::Resize { size, .. } = node.op else { return false };
        let image = extent(graph, node.input(0));
        node.op == upsampling(size) && size[0].is_multiple_of(image[0]) && size[1].is_multiple_of(image[1])
    };
    let inner = graph.sole_producer(outer.input(0)).filter(|inner| repeats_pixels(inner) && repeats_pixels(outer))?;
    graph.replace(&[inner, outer], |patch| patch.add(outer.op.clone(), &inner.inputs))
}
