//! Convolutions and pools over volumes, by way of those over images, which every target has.

use quantize_graph::{Build, Pool, Result, ValueId};

use super::Translate::One;
use super::layout::{Layout, amounts, implicit_margins};
use super::{Node, Ops, dimensions, known_sizes};
use crate::import::builder::Builder;
use crate::import::compose::{self, Descent, Sliding, Upsampling};

pub(super) const OPS: Ops = &[
    ("Conv3D", One(|b, node| Layout::<3>::of(node)?.around(b, node.x()?, |b, x| convolution(b, node, x)))),
    ("Conv3DBackpropInputV2", One(transposed)),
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

/// The filter is `[depth, height, width, out, in]`.
fn transposed(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let ([shape, filter, x], [through, over], layout) = (node.operands()?, slidings(node)?, Layout::<3>::of(node)?);
    let ([layers, rows, columns, _, _], ([depth, size @ ..], _)) =
        (dimensions(b, filter)?, layout.split(&known_sizes(b, shape, "output shape")?, "output shape")?);
    let upsampling = |sliding: Sliding, size, kernel| -> Result<Upsampling> {
        let crop = amounts(sliding, size, kernel)?.map(|[before, _]| before);
        Ok(Upsampling { stride: sliding.stride, dilation: sliding.dilation, crop, size })
    };
    let (through, over) = (upsampling(through, [depth, 1], [layers, 1])?, upsampling(over, size, [rows, columns])?);
    let weights = b.transpose(filter, &[3, 1, 2, 0, 4])?;
    layout.around(b, x, |b, x| compose::transposed_volume_convolution(b, [x, weights], None, through, over))
}

fn pool(b: &mut Builder, node: &Node<'_>, x: ValueId, kind: Pool) -> Result<ValueId> {
    compose::volume_pool(b, kind, x, Layout::<3>::of(node)?.attribute(node, "ksize")?, slidings(node)?)
}
