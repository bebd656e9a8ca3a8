//! Convolutions and pools on NHWC images, with any padding.

use itertools::iproduct;
use quantize_graph::{
    Activation, Binary, Build, Error, Op, PadMode, Padding, Pool, Result, Tensor, TensorType, ValueId, Window,
};

use super::linear::bias_or_zeros;
use super::{add_n, dimensions};

/// Pixels before and after, for the height and the width.
type Amounts = [[usize; 2]; 2];

const NONE: Amounts = [[0; 2]; 2];
const ZEROS: PadMode = PadMode::Constant(0.0);

/// A dilated pool becomes one slice for each tap.
const MAX_DILATED_POOL_TAPS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Margins {
    Same,
    Explicit(Amounts),
}

impl Margins {
    pub const VALID: Self = Self::Explicit(NONE);
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliding {
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub margins: Margins,
}

impl Sliding {
    fn window(&self, padding: Padding) -> Window {
        Window { stride: self.stride, dilation: self.dilation, padding }
    }

    /// Pads `x` with zeros if the margins are explicit, and gives the window that is left to apply.
    fn padded(&self, b: &mut impl Build, x: ValueId) -> Result<(ValueId, Window)> {
        Ok(match self.margins {
            Margins::Same => (x, self.window(Padding::Same)),
            Margins::Explicit(amounts) => (pad_image(b, x, amounts, ZEROS)?, self.window(Padding::Valid)),
        })
    }
}

/// Weights are `[out, height, width, in / groups]`.
pub(crate) fn convolution(
    b: &mut impl Build,
    x: ValueId,
    weights: ValueId,
    bias: Option<ValueId>,
    sliding: Sliding,
) -> Result<ValueId> {
    let (x, window) = sliding.padded(b, x)?;
    let bias = bias_or_zeros(b, bias, weights, 0);
    b.add(Op::Conv2d { window, activation: Activation::None }, &[x, weights, bias])
}

/// Weights are `[1, height, width, in · multiplier]`.
pub(crate) fn depthwise(
    b: &mut impl Build,
    x: ValueId,
    weights: ValueId,
    bias: Option<ValueId>,
    sliding: Sliding,
) -> Result<ValueId> {
    let (x, window) = sliding.padded(b, x)?;
    let bias = bias_or_zeros(b, bias, weights, 3);
    b.add(Op::DepthwiseConv2d { window, activation: Activation::None }, &[x, weights, bias])
}

/// An average counts as zeros the part of the margins given in `counted`, and leaves out the rest.
pub(crate) fn pool(
    b: &mut impl Build,
    kind: Pool,
    x: ValueId,
    size: [usize; 2],
    sliding: Sliding,
    counted: Amounts,
) -> Result<ValueId> {
    let [_, height, width, _] = dimensions(b, x)?;
    check_sizes([size, sliding.stride, sliding.dilation])?;
    let same = sliding.window(Padding::Same).amounts([height, width], size);
    let amounts = match sliding.margins {
        Margins::Same => same,
        Margins::Explicit(amounts) => amounts,
    };
    let builtin = |padding| Op::Pool { kind, size, window: sliding.window(padding), activation: Activation::None };
    let is_dilated = sliding.dilation != [1, 1];
    let is_same = match b.has_open_sizes() {
        // A stride makes the amounts of SAME padding depend on the image's size.
        true => sliding.margins == Margins::Same || (amounts == same && amounts != NONE && sliding.stride == [1, 1]),
        false => amounts == same && amounts != NONE,
    };
    if !is_dilated && is_same && (kind == Pool::Max || counted == NONE) {
        return b.add(builtin(Padding::Same), &[x]);
    }
    let filler = if kind == Pool::Max { PadMode::Constant(f32::NEG_INFINITY) } else { ZEROS };
    let padded = pad_image(b, x, amounts, filler)?;
    let pooled = if is_dilated {
        pool_by_taps(b, kind, padded, size, sliding)?
    } else {
        b.add(builtin(Padding::Valid), &[padded])?
    };
    if kind == Pool::Max || counted == amounts {
        return Ok(pooled);
    }

    // The pool divided by every tap, so scale each pixel up by the share of its taps that count.
    let output = dimensions::<4>(b, pooled)?;
    let [rows, columns] = [(0, height), (1, width)].map(|(axis, length)| {
        let counting = amounts[axis][0].saturating_sub(counted[axis][0])..amounts[axis][0] + length + counted[axis][1];
        let factor = |pixel: usize| {
            let taps = (0..size[axis]).map(|tap| pixel * sliding.stride[axis] + tap * sliding.dilation[axis]);
            size[axis] as f32 / taps.filter(|tap| counting.contains(tap)).count().max(1) as f32
        };
        (0..output[axis + 1]).map(factor).collect::<Vec<_>>()
    });
    let factors = iproduct!(&rows, &columns).map(|(row, column)| row * column).collect();
    let factors = b.literal(Tensor::new([1, rows.len(), columns.len(), 1], factors));
    b.binary(Binary::Mul, pooled, factors)
}

fn pool_by_taps(b: &mut impl Build, kind: Pool, x: ValueId, size: [usize; 2], sliding: Sliding) -> Result<ValueId> {
    let [batch, height, width, channels] = dimensions(b, x)?;
    let [rows, columns] = sliding.window(Padding::Valid).output([height, width], size);
    let taps = size[0].saturating_mul(size[1]);
    if taps > MAX_DILATED_POOL_TAPS {
        return Err(Error::unsupported(format!(
            "a dilated pool has {taps} taps, and the limit is {MAX_DILATED_POOL_TAPS}"
        )));
    }
    if rows * columns == 0 {
        return Err(Error::unsupported(format!("a dilated pool of {size:?} is too large for its image")));
    }
    let tap = |(row, column): (usize, usize)| {
        let begin = vec![0, row * sliding.dilation[0], column * sliding.dilation[1], 0];
        let step = vec![1, sliding.stride[0], sliding.stride[1], 1];
        b.add(Op::Slice { begin, size: vec![batch, rows, columns, channels], step }, &[x])
    };
    let taps = iproduct!(0..size[0], 0..size[1]).map(tap).collect::<Result<Vec<_>>>()?;
    match kind {
        Pool::Max => taps[1..].iter().try_fold(taps[0], |most, &tap| b.binary(Binary::Maximum, most, tap)),
        Pool::Average => add_n(b, &taps).and_then(|sum| b.binary_number(Binary::Mul, sum, 1.0 / taps.len() as f64)),
    }
}

/// The geometry of a transposed convolution.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Upsampling {
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// Pixels of the full result that are dropped before the first row and column.
    pub crop: [usize; 2],
    /// The output's height and width. Past the full result there is only the bias.
    pub size: [usize; 2],
}

/// Weights are `[out, height, width, in / groups]`.
pub(crate) fn transposed_convolution(
    b: &mut impl Build,
    x: ValueId,
    weights: ValueId,
    bias: Option<ValueId>,
    upsampling: Upsampling,
) -> Result<ValueId> {
    let Upsampling { stride, dilation, crop, size } = upsampling;
    let ([batch, height, width, channels], [outputs, rows, columns, depth]) =
        (dimensions(b, x)?, dimensions(b, weights)?);
    let (image, kernel) = ([height, width], [rows, columns]);
    check_sizes([image, kernel, stride, dilation, size, crop.map(|crop| crop.saturating_add(1))])?;
    if depth != channels || dilation != [1, 1] {
        return convolve_spread_pixels(b, x, weights, bias, upsampling);
    }
    let bias = bias_or_zeros(b, bias, weights, 0);
    let builtin = |window, size| Op::TransposeConv { window, size, activation: Activation::None };
    for window in [Padding::Valid, Padding::Same].map(|padding| Window::new(stride, padding)) {
        if window.output(size, kernel) == image && window.amounts(size, kernel).map(|[before, _]| before) == crop {
            return b.add(builtin(window, size), &[x, weights, bias]);
        }
    }
    // Compute at least the full result, from an input that is long enough for it, and crop that.
    let window = Window::new(stride, Padding::Valid);
    let whole = [0, 1].map(|axis| ((image[axis] - 1) * stride[axis] + kernel[axis]).max(crop[axis] + size[axis]));
    let needed = window.output(whole, kernel);
    let x = pad_image(b, x, [0, 1].map(|axis| [0, needed[axis] - image[axis]]), ZEROS)?;
    let whole = b.add(builtin(window, whole), &[x, weights, bias])?;
    b.slice(whole, &[0, crop[0], crop[1], 0], &[batch, size[0], size[1], outputs])
}

/// TRANSPOSE_CONV has neither groups nor dilation. A plain convolution has both, and gives the same
/// result with a flipped kernel, once zeros are put between the pixels.
fn convolve_spread_pixels(
    b: &mut impl Build,
    x: ValueId,
    weights: ValueId,
    bias: Option<ValueId>,
    upsampling: Upsampling,
) -> Result<ValueId> {
    let Upsampling { stride, dilation, crop, size } = upsampling;
    let ([batch, height, width, channels], [outputs, rows, columns, _]) = (dimensions(b, x)?, dimensions(b, weights)?);
    let spread = [height * stride[0], width * stride[1]];
    let x = b.reshape(x, &[batch * height, 1, width, channels])?;
    let x = b.pad(x, &[[0, 0], [0, stride[0] - 1], [0, 0], [0, (stride[1] - 1) * channels]], ZEROS)?;
    let x = b.reshape(x, &[batch, spread[0], spread[1], channels])?;

    let reach = [(rows - 1) * dilation[0], (columns - 1) * dilation[1]];
    let amounts = [0, 1]
        .map(|axis| [reach[axis].saturating_sub(crop[axis]), (crop[axis] + size[axis]).saturating_sub(spread[axis])]);
    let flipped = [1, 2].into_iter().try_fold(weights, |weights, axis| b.add(Op::Reverse { axis }, &[weights]))?;
    let whole =
        convolution(b, x, flipped, bias, Sliding { stride: [1, 1], dilation, margins: Margins::Explicit(amounts) })?;
    let [top, left] = [0, 1].map(|axis| crop[axis].saturating_sub(reach[axis]));
    b.slice(whole, &[0, top, left, 0], &[batch, size[0], size[1], outputs])
}

fn pad_image(b: &mut impl Build, x: ValueId, [rows, columns]: Amounts, mode: PadMode) -> Result<ValueId> {
    b.pad(x, &[[0, 0], rows, columns, [0, 0]], mode)
}

fn check_sizes<const N: usize>(pairs: [[usize; 2]; N]) -> Result<()> {
    match pairs.as_flattened().iter().find(|size| !(1..=TensorType::MAX_ELEMENTS).contains(size)) {
        Some(size) => Err(Error::model(format!("a size, stride or dilation of {size} is out of range"))),
        None => Ok(()),
    }
}
