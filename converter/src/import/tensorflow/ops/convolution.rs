//! Convolutions and pools over images.

use quantize_graph::{Build, Error, Pool, Result, ValueId};

use super::Translate::One;
use super::layout::{Layout, amounts};
use super::linear::fused_ops;
use super::{Node, Ops, dimensions, known_sizes};
use crate::import::builder::Builder;
use crate::import::compose::{self, Upsampling};
use crate::import::tensorflow::attributes::Attributes;

pub(super) const OPS: Ops = &[
    ("Conv2D _FusedConv2D", One(convolution)),
    ("DepthwiseConv2dNative _FusedDepthwiseConv2dNative", One(depthwise)),
    ("Conv2DBackpropInput", One(transposed)),
    ("MaxPool MaxPoolV2", One(|b, node| pool(b, node, Pool::Max))),
    ("AvgPool", One(|b, node| pool(b, node, Pool::Average))),
];

/// The filter is `[height, width, in / groups, out]`.
fn convolution(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let ([x, filter], layout) = (node.operands()?, Layout::<2>::of(node)?);
    let weights = b.transpose(filter, &[3, 0, 1, 2])?;
    layout.around(b, x, |b, x| {
        let convolved = compose::convolution(b, x, weights, None, layout.sliding(node)?)?;
        fused_ops(b, node, convolved)
    })
}

/// The filter is `[height, width, in, multiplier]`.
fn depthwise(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let ([x, filter], layout) = (node.operands()?, Layout::<2>::of(node)?);
    let [rows, columns, channels, multiplier] = dimensions(b, filter)?;
    let weights = b.reshape(filter, &[1, rows, columns, channels * multiplier])?;
    layout.around(b, x, |b, x| {
        if dimensions::<4>(b, x)?[3] != channels {
            return Err(Error::model(format!("a filter for {channels} channels does not fit {:?}", b.shape_of(x))));
        }
        let convolved = compose::depthwise(b, x, weights, None, layout.sliding(node)?)?;
        fused_ops(b, node, convolved)
    })
}

/// The filter is `[height, width, out, in]`.
fn transposed(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let ([shape, filter, x], layout) = (node.operands()?, Layout::<2>::of(node)?);
    let ([rows, columns, outputs, _], sliding) = (dimensions(b, filter)?, layout.sliding(node)?);
    let weights = b.transpose(filter, &[2, 0, 1, 3])?;
    let (size, [_, channels]) = match known_sizes(b, shape, "output shape")?[..] {
        [height, width] => ([height, width], [1, outputs]),
        ref shape => layout.split(shape, "output shape")?,
    };
    if channels != outputs {
        return Err(Error::unsupported("it is a transposed convolution with groups"));
    }
    let crop = amounts(sliding, size, [rows, columns])?.map(|[before, _]| before);
    let upsampling = Upsampling { stride: sliding.stride, dilation: sliding.dilation, crop, size };
    layout.around(b, x, |b, x| compose::transposed_convolution(b, x, weights, None, upsampling))
}

fn pool(b: &mut Builder, node: &Node<'_>, kind: Pool) -> Result<ValueId> {
    let layout = Layout::<2>::of(node)?;
    let mut sliding = layout.sliding(node)?;
    let size = match node.operands[..] {
        [_, size, strides] => {
            sliding.stride = layout.steps(&known_sizes(b, strides, "strides")?, "strides")?;
            known_sizes(b, size, "size")?
        }
        _ => node.required("ksize")?,
    };
    let size = layout.steps(&size, "ksize")?;
    layout.around(b, node.x()?, |b, x| compose::pool(b, kind, x, size, sliding, [[0; 2]; 2]))
}
