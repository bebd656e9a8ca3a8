//! Forms that stay on an Ethos-U, for ops that Vela would leave to the CPU.

use itertools::iproduct;
use quantize_graph::shape::with_rank;
use quantize_graph::{
    Activation, Binary, Build, Graph, Node, Op, PadMode, Padding, Patch, Pool, Reduction, Resize, Result, Rewrite,
    Tensor, ValueId, Window,
};

use quantize_passes::matching::{extent, require, with_operand};
use quantize_passes::{Rules, rules};

const ZEROS: PadMode = PadMode::Constant(0.0);

pub(super) fn rules() -> Rules {
    rules![
        pad_before_convolution,
        stride_after_convolution,
        pad_before_pool,
        convolve_spread_image,
        transpose_for_blocks,
        repeat_for_resize,
        tile_for_broadcast,
        average_rows,
    ]
}

fn around([rows, columns]: [[usize; 2]; 2]) -> [[usize; 2]; 4] {
    [[0, 0], rows, columns, [0, 0]]
}

/// A convolution with a long stride has its padding done for it.
fn pad_before_convolution(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Conv2d { window, activation } = node.op else { return None };
    require!(window.padding == Padding::Same && window.dilation == [1, 1]);
    let amounts = window.amounts(extent(graph, node.input(0)), extent(graph, node.input(1)));
    graph.replace(&[node], |patch| {
        let padded = patch.pad(node.input(0), &around(amounts), ZEROS)?;
        let window = Window { padding: Padding::Valid, ..window };
        patch.add(Op::Conv2d { window, activation }, &with_operand(node, 0, padded))
    })
}

/// Padding before a long stride is a concatenation with zeros. Vela would merge a PAD into the convolution,
/// find that a U55 cannot run the result, and stop.
pub(super) fn concatenate_for_padding(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Pad { amounts, mode: ZEROS } = &node.op else { return None };
    let strides_far =
        |user: &Node| matches!(user.op, Op::Conv2d { window, .. } if window.stride.iter().any(|&stride| stride > 3));
    require!(graph.users(node.output()).any(strides_far));
    graph.replace(&[node], |patch| joined_with_margins(patch, node.input(0), amounts, 0.0))
}

/// A padding, as concatenations.
pub(super) fn joined_with_margins(
    patch: &mut Patch<'_>,
    x: ValueId,
    amounts: &[[usize; 2]],
    filler: f32,
) -> Result<ValueId> {
    amounts.iter().enumerate().try_fold(x, |x, (axis, margins)| {
        let [before, after] = margins.map(|size| {
            let mut ty = patch.type_of(x).clone();
            ty.shape[axis] = size;
            let elements = std::iter::repeat_n(filler.into(), ty.elements());
            (size > 0).then(|| patch.literal(Tensor::from_f64(ty.dtype, ty.shape, elements)))
        });
        patch.concat(&[before, Some(x), after].into_iter().flatten().collect::<Vec<_>>(), axis)
    })
}

/// A convolution that cannot have its stride takes a shorter one, and a slice skips the rest.
fn stride_after_convolution(graph: &Graph, node: &Node) -> Rewrite {
    let mut op = node.op.clone();
    let (Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. }) = &mut op else { return None };
    let amounts = window.amounts(extent(graph, node.input(0)), extent(graph, node.input(1)));
    let short = window.stride.map(|stride| (1..=3).rfind(|short| stride % short == 0).unwrap_or(1));
    let step = vec![1, window.stride[0] / short[0], window.stride[1] / short[1], 1];
    *window = Window { stride: short, padding: Padding::Valid, ..*window };
    graph.replace(&[node], |patch| {
        let padded = patch.pad(node.input(0), &around(amounts), ZEROS)?;
        let dense = patch.add(op, &with_operand(node, 0, padded))?;
        patch.add(Op::Slice { begin: vec![0; 4], size: graph.shape(node.output()).to_vec(), step }, &[dense])
    })
}

/// A pool has its padding done for it. An average then counts the padding, which a factor undoes.
fn pad_before_pool(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Pool { kind, size, window, activation } = node.op else { return None };
    require!(window.padding == Padding::Same);
    let (image, [height, width]) = (extent(graph, node.input(0)), extent(graph, node.output()));
    let amounts = window.amounts(image, size);
    let inside = |axis: usize, at: usize| {
        let first = at * window.stride[axis];
        ((first + size[axis]).min(amounts[axis][0] + image[axis]) - first.max(amounts[axis][0])) as f32
    };
    let pool = |activation| Op::Pool { kind, size, window: Window { padding: Padding::Valid, ..window }, activation };
    graph.replace(&[node], |patch| {
        let filler = if kind == Pool::Max { PadMode::Constant(f32::NEG_INFINITY) } else { ZEROS };
        let padded = patch.pad(node.input(0), &around(amounts), filler)?;
        if kind == Pool::Max || padded == node.input(0) {
            return patch.add(pool(activation), &[padded]);
        }
        let factor = |(row, column)| (size[0] * size[1]) as f32 / (inside(0, row) * inside(1, column));
        let factors =
            patch.literal(Tensor::new([1, height, width, 1], iproduct!(0..height, 0..width).map(factor).collect()));
        let average = patch.add(pool(Activation::None), &[padded])?;
        patch.add(Op::Binary { kind: Binary::Mul, activation }, &[average, factors])
    })
}

/// A transposed convolution is a convolution, by the flipped kernel, of the image with zeros between its pixels.
pub(super) fn convolve_spread_image(graph: &Graph, node: &Node) -> Rewrite {
    let Op::TransposeConv { window, size, activation } = node.op else { return None };
    let &[batch, height, width, depth] = graph.shape(node.input(0)) else { return None };
    let (kernel, [down, across]) = (extent(graph, node.input(1)), window.stride);
    let spread = [height * down, width * across];
    let before = [0, 1].map(|axis| kernel[axis] - 1 - window.amounts(size, kernel)[axis][0]);
    let wanted = [0, 1].map(|axis| size[axis] + kernel[axis] - 1 - before[axis]);
    graph.replace(&[node], |patch| {
        let x = patch.pad(node.input(0), &[[0, 0], [0, 0], [0, 0], [0, (across - 1) * depth]], ZEROS)?;
        let x = patch.reshape(x, &[batch, height, spread[1], depth])?;
        let x = patch.pad(x, &around([[0, 0], [0, (down - 1) * spread[1]]]), ZEROS)?;
        let x = patch.reshape(x, &[batch, spread[0], spread[1], depth])?;
        let x = patch.slice(x, &[0; 4], &[batch, spread[0].min(wanted[0]), spread[1].min(wanted[1]), depth])?;
        let x = patch.pad(
            x,
            &around([0, 1].map(|axis| [before[axis], wanted[axis].saturating_sub(spread[axis])])),
            ZEROS,
        )?;
        let flipped =
            [1, 2].into_iter().try_fold(node.input(1), |weights, axis| patch.add(Op::Reverse { axis }, &[weights]))?;
        patch.add(Op::Conv2d { window: Window::new([1, 1], Padding::Valid), activation }, &[x, flipped, node.input(2)])
    })
}

/// Moving blocks between depth and space swaps their rows with the image's columns.
fn transpose_for_blocks(graph: &Graph, node: &Node) -> Rewrite {
    let &[batch, height, width, depth] = graph.shape(node.input(0)) else { return None };
    let parts = match node.op {
        Op::DepthToSpace { block } => [batch * height, width, block, depth / block],
        Op::SpaceToDepth { block } => [batch * height / block, block, width / block, block * depth],
        _ => return None,
    };
    graph.replace(&[node], |patch| {
        let swapped = patch.reshape(node.input(0), &parts).and_then(|x| patch.transpose(x, &[0, 2, 1, 3]))?;
        patch.reshape(swapped, graph.shape(node.output()))
    })
}

/// Enlarging by whole factors joins copies of each pixel, and then of each row.
fn repeat_for_resize(graph: &Graph, node: &Node) -> Rewrite {
    const MAX_FACTOR: usize = 64;
    let Op::Resize { kind: Resize::Nearest, size, align_corners: false, .. } = node.op else { return None };
    let &[batch, height, width, depth] = graph.shape(node.input(0)) else { return None };
    let [down, across] = [size[0] / height, size[1] / width];
    require!([height * down, width * across] == size && down.max(across) <= MAX_FACTOR);
    graph.replace(&[node], |patch| {
        let wide = patch.concat(&vec![node.input(0); across], 3)?;
        let wide = patch.reshape(wide, &[batch, height, size[1], depth])?;
        patch.concat(&vec![wide; down], 2).and_then(|tall| patch.reshape(tall, graph.shape(node.output())))
    })
}

/// A broadcast is a tiling of axes of size one.
fn tile_for_broadcast(graph: &Graph, node: &Node) -> Rewrite {
    let Op::BroadcastTo { shape } = &node.op else { return None };
    let from = with_rank(graph.shape(node.input(0)), shape.len());
    let multiples = shape.iter().zip(&from).map(|(to, from)| to / from.max(&1)).collect();
    graph.replace(&[node], |patch| {
        patch.reshape(node.input(0), &from).and_then(|x| patch.add(Op::Tile { multiples }, &[x]))
    })
}

/// A mean over neighbouring axes sees its operand as one image, and averages across it.
fn average_rows(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Reduce { kind: Reduction::Mean, axes, .. } = &node.op else { return None };
    let (shape, first, end) = (graph.shape(node.input(0)), *axes.first()?, axes.last()? + 1);
    let [rows, averaged, depth] =
        [&shape[..first], &shape[first..end], &shape[end..]].map(|sizes| sizes.iter().product());
    require!(axes.len() == end - first && averaged < 4096);
    graph.replace(&[node], |patch| {
        let image = patch.reshape(node.input(0), &[1, rows, averaged, depth])?;
        patch
            .reduce(Reduction::Mean, image, &[2], true)
            .and_then(|mean| patch.reshape(mean, graph.shape(node.output())))
    })
}
