//! Convolutions and pools over volumes, by way of those over images, which every target has.

use quantize_graph::{Build, Pool, Result, ValueId};

use super::Translate::One;
use super::layout::{Layout, amounts, implicit_margins};
use super::{Node, Ops, dimensions};
use crate::import::builder::Builder;
use crate::import::compose::{self, Descent, Sliding};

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

fn convolution(b: &mut Builder, node: &Node<'_>, x: ValueId) -> Result<ValueId> {
    let ([_, filter], [through, over]) = (node.operands()?, slidings(node)?);
    let ([_, depth, _, _, _], [layers, _, _, _, _]) = (dimensions(b, x)?, dimensions(b, filter)?);
    let [margins, _] = amounts(through, [depth, 1], [layers, 1])?;
    let descent = Descent { stride: through.stride[0], dilation: through.dilation[0], margins };
    let weights = b.transpose(filter, &[4, 1, 2, 0, 3])?;
    compose::volume_convolution(b, x, weights, None, descent, over)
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
