//! Convolutions over NDHWC volumes, by way of those over images: CONV_3D has no integer kernel.

use quantize_graph::{Build, Error, Op, PadMode, Result, ValueId};

use super::{Sliding, convolution, dimensions};

/// Each layer of a kernel becomes a slice.
const MAX_KERNEL_DEPTH: usize = 256;

/// How a kernel slides through the layers of a volume.
#[derive(Clone, Copy)]
pub(crate) struct Descent {
    pub stride: usize,
    pub dilation: usize,
    pub margins: [usize; 2],
}

/// The layers under the kernel are joined along the channels, and the depth joins the batch.
///
/// Weights are `[out, height, width, depth, in]`.
pub(crate) fn volume_convolution(
    b: &mut impl Build,
    x: ValueId,
    weights: ValueId,
    bias: Option<ValueId>,
    Descent { stride, dilation, margins }: Descent,
    sliding: Sliding,
) -> Result<ValueId> {
    let [batch, depth, height, width, channels] = dimensions(b, x)?;
    let [outputs, rows, columns, layers, inputs] = dimensions(b, weights)?;
    if inputs != channels {
        return Err(Error::unsupported("a 3-D convolution with groups is not supported"));
    }
    if !(1..=MAX_KERNEL_DEPTH).contains(&layers) {
        return Err(Error::unsupported(format!("its kernel is {layers} deep, not between 1 and {MAX_KERNEL_DEPTH}")));
    }
    let x = b.reshape(x, &[batch, depth, height * width, channels])?;
    let x = b.pad(x, &[[0; 2], margins, [0; 2], [0; 2]], PadMode::Constant(0.0))?;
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
    let weights = b.reshape(weights, &[outputs, rows, columns, layers * channels])?;
    let convolved = convolution(b, images, weights, bias, sliding)?;
    let [_, height, width, _] = dimensions(b, convolved)?;
    b.reshape(convolved, &[batch, depth, height, width, outputs])
}
