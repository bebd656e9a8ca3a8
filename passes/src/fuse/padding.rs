//! Turns explicit padding into the implicit padding of a convolution or a pool.

use quantize_graph::{Build, Graph, Node, Op, PadMode, Padding, Pool, Rewrite, Window};

use super::bounds::bounds;
use crate::Rules;
use crate::matching::{extent, long_axes, only_changes_unit_axes, reapply, require, with_operand};

pub(super) fn rules() -> Rules {
    rules![pad_implicitly, crop_implicitly, pad_max_pool_with_zeros, pad_after_reshape]
}

/// A constant pad of an image's height and width.
struct Border<'g> {
    pad: &'g Node,
    amounts: [[usize; 2]; 2],
    fill: f32,
}

impl<'g> Border<'g> {
    fn before(graph: &'g Graph, node: &Node) -> Option<Self> {
        let pad = graph.producer(node.input(0))?;
        let Op::Pad { amounts, mode: PadMode::Constant(fill) } = &pad.op else { return None };
        let [[0, 0], rows, columns, [0, 0]] = amounts[..] else { return None };
        Some(Self { pad, amounts: [rows, columns], fill: *fill })
    }

    /// Whether the fill is no greater than any pixel.
    fn never_wins(&self, graph: &Graph) -> bool {
        self.fill <= bounds(graph, self.pad.input(0)).0.max(f32::MIN)
    }
}

/// A pad goes if SAME or VALID padding puts as many windows in the same places.
fn pad_implicitly(graph: &Graph, node: &Node) -> Rewrite {
    let border = Border::before(graph, node)?;
    let mut op = node.op.clone();
    let (window, kernel) = match &mut op {
        Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } if border.fill == 0.0 => {
            (window, extent(graph, node.input(1)))
        }
        Op::Pool { kind: Pool::Max, size, window, .. } if border.never_wins(graph) => (window, *size),
        _ => return None,
    };
    // With a stride, where SAME padding starts depends on the image's size.
    require!(!graph.has_open_sizes() || window.stride == [1, 1]);
    let (x, implicit) = (border.pad.input(0), window.amounts(extent(graph, node.input(0)), kernel));
    let image = extent(graph, x);
    let is_equivalent = |candidate: &Window| {
        let starts_alike =
            |axis: usize| candidate.amounts(image, kernel)[axis][0] == border.amounts[axis][0] + implicit[axis][0];
        candidate.output(image, kernel) == extent(graph, node.output()) && starts_alike(0) && starts_alike(1)
    };
    *window =
        [Padding::Valid, Padding::Same].map(|padding| Window { padding, ..*window }).into_iter().find(is_equivalent)?;
    // The layer comes first in the trace, so that it keeps its name.
    graph.replace_many(&[node, border.pad], |patch| {
        patch.add(op, &with_operand(node, 0, x)).map(|y| patch.replace(node.output(), y))
    })
}

/// The slice after a transposed convolution goes if it crops what SAME padding would.
fn crop_implicitly(graph: &Graph, slice: &Node) -> Rewrite {
    let (Op::Slice { begin, size, step }, layer) = (&slice.op, graph.sole_producer(slice.input(0))?) else {
        return None;
    };
    let Op::TransposeConv { window: full @ Window { padding: Padding::Valid, .. }, activation, .. } = layer.op else {
        return None;
    };
    let (window, kernel, kept) =
        (Window { padding: Padding::Same, ..full }, extent(graph, layer.input(1)), [size[1], size[2]]);
    let ([[top, _], [left, _]], whole) = (window.amounts(kept, kernel), graph.shape(layer.output()));
    require!(*begin == [0, top, left, 0] && *step == [1; 4] && [size[0], size[3]] == [whole[0], whole[3]]);
    require!(window.output(kept, kernel) == extent(graph, layer.input(0)));
    graph.replace(&[layer, slice], |patch| {
        patch.add(Op::TransposeConv { window, size: kept, activation }, &layer.inputs)
    })
}

/// A max pool of values that are never negative can pad with zeros, the only fill that XNNPACK has.
fn pad_max_pool_with_zeros(graph: &Graph, pool: &Node) -> Rewrite {
    let Op::Pool { kind: Pool::Max, size, window: Window { padding: Padding::Valid, .. }, .. } = pool.op else {
        return None;
    };
    let Border { pad, amounts: [rows, columns], fill } = Border::before(graph, pool)?;
    let every_window_has_a_pixel = rows[0].max(rows[1]) < size[0] && columns[0].max(columns[1]) < size[1];
    require!(fill < 0.0 && every_window_has_a_pixel && bounds(graph, pad.input(0)).0 >= 0.0);
    graph.replace(&[pad, pool], |patch| {
        let padded =
            patch.tracing(&pad.trace).pad(pad.input(0), &[[0, 0], rows, columns, [0, 0]], PadMode::Constant(0.0))?;
        reapply(patch, pool, padded)
    })
}

/// A pad moves past the reshape that makes an image of a sequence, to meet the convolution or pool there.
fn pad_after_reshape(graph: &Graph, reshape: &Node) -> Rewrite {
    let pad = graph.sole_producer(reshape.input(0)).filter(|_| only_changes_unit_axes(graph, reshape))?;
    let Op::Pad { amounts, mode } = &pad.op else { return None };
    let (from, to) = (graph.shape(pad.output()), graph.shape(reshape.output()));
    require!(from.len() < 4 && to.len() == 4);
    let (mut shape, mut moved) = (vec![1; 4], vec![[0, 0]; 4]);
    for (old, new) in long_axes(from).into_iter().zip(long_axes(to)) {
        (shape[new], moved[new]) = (graph.shape(pad.input(0))[old], amounts[old]);
    }
    graph.replace(&[pad, reshape], |patch| {
        let image = patch.tracing(&reshape.trace).reshape(pad.input(0), &shape)?;
        patch.tracing(&pad.trace).pad(image, &moved, *mode)
    })
}
