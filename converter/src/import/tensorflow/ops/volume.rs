//! Convolutions and pools over volumes, by way of those over images, which every target has.

use quantize_graph::{Build, Error, Op, PadMode, Pool, Result, ValueId};

use super::Translate::One;
use super::layout::{Layout, amounts, implicit_margins};
use super::{Node, Ops, dimensions};
use crate::import::builder::Builder;
use crate::import::compose::{self, Sliding};

/// Each layer of a kernel becomes a slice.
const MAX_KERNEL_DEPTH: usize = 256;

pub(super) const OPS: Ops = &[
    ("Conv3D", One(|b, node| Layout::<3>::of(node)?.around(b, node.x()?, |b, x| convolution(b, node, x)))),
    ("MaxPool3D", One(|b, node| Layout::<3>::of(node)?.around(b, node.x()?, |b, x| pool(b, node, x, Pool::Max)))),
    ("AvgPool3D", One(|b, node| Layout::<3>::of(node)?.around(b, node.x()?, |b, x| pool(b, node, x, Pool::Average)))),
];

/// How the kernel slides through the depth, as through an image's rows, and how it slides over each layer.
fn slidings(node: &Node<'_>) -> Result<[Sliding; 2]> {
    let (layout, margins) = (Layout::<3>::of(node)?, implicit_margins(node)?);
    let ([depth_stride, stride @ ..], [depth_dilation, dilation @ ..]) =
        (layout.attribute(node, "strides")?, layout.attribute(node, "dilations")?);
    Ok([
        Sliding { stride: [depth_stride, 1], dilation: [depth_dilation, 1], margins },
        Sliding { stride, dilation, margins },
    ])
}

/// The layers under the kernel are joined along the channels, and the depth joins the batch.
fn convolution(b: &mut Builder, node: &Node<'_>, x: ValueId) -> Result<ValueId> {
    let ([_, filter], [through, over]) = (node.operands()?, slidings(node)?);
    let ([batch, depth, height, width, channels], [layers, rows, columns, inputs, outputs]) =
        (dimensions(b, x)?, dimensions(b, filter)?);
    if inputs != channels || layers > MAX_KERNEL_DEPTH {
        return Err(Error::unsupported(format!("it has groups, or a kernel more than {MAX_KERNEL_DEPTH} deep")));
    }
    let [margins, _] = amounts(through, [depth, 1], [layers, 1])?;
    let x = b.reshape(x, &[batch, depth, height * width, channels])?;
    let x = b.pad(x, &[[0; 2], margins, [0; 2], [0; 2]], PadMode::Constant(0.0))?;
    let (stride, dilation) = (through.stride[0], through.dilation[0]);
    let depth = b.shape_of(x)[1].saturating_sub((layers - 1) * dilation).div_ceil(stride);
    if depth == 0 {
        return Err(Error::model("its kernel is deeper than its input"));
    }
    let under = |layer: usize| {
        let (begin, size) = (vec![0, layer * dilation, 0, 0], vec![batch, depth, height * width, channels]);
        b.add(Op::Slice { begin, size, step: vec![1, stride, 1, 1] }, &[x])
    };
    let parts = (0..layers).map(under).collect::<Result<Vec<_>>>()?;
    let images = b.concat(&parts, 3)?;
    let images = b.reshape(images, &[batch * depth, height, width, layers * channels])?;
    let weights = b.transpose(filter, &[4, 1, 2, 0, 3])?;
    let weights = b.reshape(weights, &[outputs, rows, columns, layers * channels])?;
    let convolved = compose::convolution(b, images, weights, None, over)?;
    let [_, height, width, _] = dimensions(b, convolved)?;
    b.reshape(convolved, &[batch, depth, height, width, outputs])
}

/// Pools each layer, and then the layers.
fn pool(b: &mut Builder, node: &Node<'_>, x: ValueId, kind: Pool) -> Result<ValueId> {
    let ([layers, size @ ..], [through, over]) = (Layout::<3>::of(node)?.attribute(node, "ksize")?, slidings(node)?);
    let [batch, depth, height, width, channels] = dimensions(b, x)?;
    let images = b.reshape(x, &[batch * depth, height, width, channels])?;
    let pooled = compose::pool(b, kind, images, size, over, [[0; 2]; 2])?;
    let [_, height, width, _] = dimensions(b, pooled)?;
    let stacks = b.reshape(pooled, &[batch, depth, height * width, channels])?;
    let pooled = compose::pool(b, kind, stacks, [layers, 1], through, [[0; 2]; 2])?;
    b.reshape(pooled, &[batch, b.shape_of(pooled)[1], height, width, channels])
}
