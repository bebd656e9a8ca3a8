//! Recovers the dilated convolutions that TensorFlow spells with SpaceToBatch and BatchToSpace.

use quantize_graph::{Build, Granularity, Graph, Node, Op, PadMode, Padding, Rewrite, ValueId};

use crate::Rules;
use crate::matching::{extent, keeps_shape, reapply, require, with_operand};

pub(super) fn rules() -> Rules {
    rules![dilate_convolution, hoist_batch_to_space]
}

/// The node that makes `value`, looking through one reshape, which is added to `nodes` as well.
fn behind_reshape<'g>(graph: &'g Graph, value: ValueId, nodes: &mut Vec<&'g Node>) -> Option<&'g Node> {
    let mut node = graph.producer(value)?;
    if let Op::Reshape { .. } = node.op {
        nodes.push(node);
        node = graph.producer(node.input(0))?;
    }
    Some(node)
}

/// `batch_to_space(conv(space_to_batch(x)))` is a dilated convolution of `x`, padded and cropped.
fn dilate_convolution(graph: &Graph, gather: &Node) -> Rewrite {
    let Op::BatchToSpace { block, crops } = &gather.op else { return None };
    let mut glue = Vec::new();
    let conv = behind_reshape(graph, gather.input(0), &mut glue)?;
    let scatter = behind_reshape(graph, conv.input(0), &mut glue)?;
    let Op::SpaceToBatch { block: same_block, padding } = &scatter.op else { return None };
    let mut op = conv.op.clone();
    let (Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. }) = &mut op else { return None };
    let kernel = extent(graph, conv.input(1));
    require!(block == same_block && window.stride == [1, 1] && window.dilation == [1, 1]);
    require!(window.amounts(extent(graph, conv.input(0)), kernel) == [[0, 0]; 2]);

    // A sequence is an image of one row or one column.
    let as_image = |value, unit_axis: Option<usize>| {
        let mut shape = graph.shape(value).to_vec();
        unit_axis.into_iter().for_each(|axis| shape.insert(axis, 1));
        shape
    };
    let unit_axis = [None, Some(1), Some(2)].into_iter().find(|&unit_axis| {
        as_image(scatter.output(), unit_axis) == graph.shape(conv.input(0))
            && as_image(gather.input(0), unit_axis) == graph.shape(conv.output())
    })?;
    let axes: Vec<_> = (1..3).filter(|&axis| Some(axis) != unit_axis).collect();
    require!(block.len() <= axes.len());

    // What is padded only to be cropped again is never computed.
    let (mut amounts, mut begin) = ([[0, 0]; 4], [0; 4]);
    window.padding = Padding::Valid;
    for (axis, &step, padded, cropped) in itertools::izip!(axes, block, padding, crops) {
        window.dilation[axis - 1] = step;
        amounts[axis] = [0, 1].map(|side| padded[side].saturating_sub(cropped[side]));
        begin[axis] = cropped[0].saturating_sub(padded[0]);
    }
    let nodes: Vec<_> = [conv, scatter].into_iter().chain(glue).chain([gather]).collect();
    graph.replace(&nodes, |patch| {
        let image = patch.reshape(scatter.input(0), &as_image(scatter.input(0), unit_axis))?;
        let padded = patch.pad(image, &amounts, PadMode::Constant(0.0))?;
        let y = patch.add(op, &with_operand(conv, 0, padded))?;
        let y = patch.slice(y, &begin, &as_image(gather.output(), unit_axis))?;
        patch.reshape(y, graph.shape(gather.output()))
    })
}

/// BatchToSpace moves ahead of a bias, a batch norm or an activation, to meet its convolution.
fn hoist_batch_to_space(graph: &Graph, gather: &Node) -> Rewrite {
    let Op::BatchToSpace { block, .. } = &gather.op else { return None };
    let crossed = graph.sole_producer(gather.input(0))?;
    let is_per_channel = |value| {
        let spared_axes = graph.shape(gather.input(0)).len() - 1 - block.len();
        graph.shape(value).iter().rev().skip(spared_axes).all(|&size| size == 1)
    };
    let index = match &crossed.op {
        Op::Unary(_) | Op::Clamp { .. } => 0,
        Op::FakeQuant(grid) if grid.quantization.granularity == Granularity::Tensor => 0,
        Op::Binary { .. } => (0..2).find(|&index| is_per_channel(crossed.input(1 - index)))?,
        _ => return None,
    };
    require!(keeps_shape(graph, crossed, crossed.input(index)));
    graph.replace(&[crossed, gather], |patch| {
        let gathered = reapply(patch, gather, crossed.input(index))?;
        patch.tracing(&crossed.trace).add(crossed.op.clone(), &with_operand(crossed, index, gathered))
    })
}
