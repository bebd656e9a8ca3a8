//! Convolutions over NDHWC volumes, by way of those over images: CONV_3D has no integer kernel.

use quantize_graph::{Build, Error, Op, PadMode, Pool, Result, ValueId};

use super::{Sliding, Upsampling, convolution, dimensions, pool, transposed_convolution};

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
    descent: Descent,
    sliding: Sliding,
) -> Result<ValueId> {
    by_layers(b, [x, weights], descent, |b, images, weights| convolution(b, images, weights, bias, sliding))
}

/// Along the depth, zeros are put between the layers, and the kernel is flipped. `through` is for that axis, as its rows.
pub(crate) fn transposed_volume_convolution(
    b: &mut impl Build,
    [x, weights]: [ValueId; 2],
    bias: Option<ValueId>,
    through: Upsampling,
    over: Upsampling,
) -> Result<ValueId> {
    let ([batch, depth, height, width, channels], [.., layers, _]) = (dimensions(b, x)?, dimensions::<5>(b, weights)?);
    let [stride, dilation, crop, size] =
        [through.stride, through.dilation, through.crop, through.size].map(|pair| pair[0]);
    let spaced = b.reshape(x, &[batch * depth, 1, height * width, channels])?;
    let spaced = b.pad(spaced, &[[0; 2], [0, stride.saturating_sub(1)], [0; 2], [0; 2]], PadMode::Constant(0.0))?;
    let spaced = b.reshape(spaced, &[batch, depth * stride, height, width, channels])?;
    let reach = layers.saturating_sub(1) * dilation;
    let margins = [reach.saturating_sub(crop), (crop + size).saturating_sub(depth * stride)];
    let flipped = b.add(Op::Reverse { axis: 3 }, &[weights])?;
    let upsample = |b: &mut _, images, weights| transposed_convolution(b, images, weights, bias, over);
    let whole = by_layers(b, [spaced, flipped], Descent { stride: 1, dilation, margins }, upsample)?;
    b.narrow(whole, 1, crop.saturating_sub(reach), size)
}

/// Pools each layer as `over` slides, and then the layers as the rows of `through`.
pub(crate) fn volume_pool(
    b: &mut impl Build,
    kind: Pool,
    x: ValueId,
    [layers, size @ ..]: [usize; 3],
    [through, over]: [Sliding; 2],
) -> Result<ValueId> {
    let [batch, depth, height, width, channels] = dimensions(b, x)?;
    let images = b.reshape(x, &[batch * depth, height, width, channels])?;
    let pooled = pool(b, kind, images, size, over, [[0; 2]; 2])?;
    let [_, height, width, _] = dimensions(b, pooled)?;
    let stacks = b.reshape(pooled, &[batch, depth, height * width, channels])?;
    let pooled = pool(b, kind, stacks, [layers, 1], through, [[0; 2]; 2])?;
    b.reshape(pooled, &[batch, b.shape_of(pooled)[1], height, width, channels])
}

fn by_layers<B: Build>(
    b: &mut B,
    [x, weights]: [ValueId; 2],
    Descent { stride, dilation, margins }: Descent,
    convolve: impl FnOnce(&mut B, ValueId, ValueId) -> Result<ValueId>,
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
    let convolved = convolve(b, images, weights)?;
    let [_, height, width, _] = dimensions(b, convolved)?;
    b.reshape(convolved, &[batch, depth, height, width, outputs])
}
