//! What convolutions and pools share: their layout, and how their kernel slides.

use quantize_graph::{Build, Error, Result, ValueId, shape};

use crate::import::builder::Builder;
use crate::import::compose::{Margins, Sliding};
use crate::import::onnx::call::{Call, unsupported_mode};

/// `[batch, channels, ..]` to `[batch, .., channels]`.
pub(super) fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Runs `apply` on `x` with its channels last. A sequence is shown to it as an image of one row.
pub(super) fn with_channels_last(
    b: &mut Builder,
    x: ValueId,
    apply: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let order = channels_last(spatial_sizes(b, x)?.len() + 2);
    let image = b.relayout(x, &order).and_then(|x| as_image(b, x))?;
    let mut result = apply(b, image)?;
    if let (3, &[batch, _, length, channels]) = (order.len(), &b.shape_of(result)[..]) {
        result = b.reshape(result, &[batch, length, channels])?;
    }
    b.relayout(result, &shape::inverse(&order))
}

/// Gives a channels-last sequence, or its kernel, a height of 1.
pub(super) fn as_image(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    match b.shape_of(x)[..] {
        [batch, length, channels] => b.reshape(x, &[batch, 1, length, channels]),
        _ => Ok(x),
    }
}

/// The sizes of the axes after the batch and the channels.
pub(super) fn spatial_sizes(b: &Builder, x: ValueId) -> Result<Vec<usize>> {
    match b.shape_of(x) {
        shape if shape.contains(&0) => Err(Error::unsupported(format!("its operand of shape {shape:?} is empty"))),
        shape if (3..=5).contains(&shape.len()) => Ok(shape[2..].to_vec()),
        shape => Err(Error::unsupported(format!("it needs 3 to 5 axes, but has an operand of shape {shape:?}"))),
    }
}

/// How a kernel slides along one axis.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub length: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
}

impl Slide {
    /// Along an axis of size 1, which only makes the tensor an image.
    pub const STILL: Self = Self { length: 1, kernel: 1, stride: 1, dilation: 1, pads: [0, 0] };

    pub fn span(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// The padding, in all, that `steps` positions of the kernel need.
    pub fn padding_for(&self, steps: usize) -> usize {
        ((steps - 1) * self.stride + self.span()).saturating_sub(self.length)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    Off,
    /// An odd pixel of padding goes after the image.
    Upper,
    Lower,
}

impl AutoPad {
    pub fn of(call: &Call<'_>) -> Result<Self> {
        match call.text("auto_pad", "NOTSET")? {
            "" | "NOTSET" | "VALID" => Ok(Self::Off),
            "SAME_UPPER" => Ok(Self::Upper),
            "SAME_LOWER" => Ok(Self::Lower),
            other => Err(unsupported_mode("auto_pad", other)),
        }
    }

    pub fn share(self, total: usize) -> [usize; 2] {
        let before = if self == Self::Upper { total / 2 } else { total.div_ceil(2) };
        [before, total - before]
    }
}

/// One slide for each spatial axis of `x`, with the pads as stated.
pub(super) fn stated_slides(b: &Builder, call: &Call<'_>, x: ValueId, kernel: &[usize]) -> Result<Vec<Slide>> {
    let image = spatial_sizes(b, x)?;
    let rank = image.len();
    if kernel.len() != rank {
        return Err(Error::model(format!("a kernel of {kernel:?} does not fit an image of {image:?}")));
    }
    let (strides, dilations) = (call.steps("strides", rank)?, call.steps("dilations", rank)?);
    let is_valid = call.text("auto_pad", "")? == "VALID";
    let pads = call.sizes("pads", 2 * rank, 0)?;
    let slide = |axis: usize| Slide {
        length: image[axis],
        kernel: kernel[axis],
        stride: strides[axis],
        dilation: dilations[axis],
        pads: if is_valid { [0, 0] } else { [pads[axis], pads[rank + axis]] },
    };
    Ok((0..rank).map(slide).collect())
}

/// Like [`stated_slides`], with `auto_pad` worked out.
pub(super) fn slides(b: &Builder, call: &Call<'_>, x: ValueId, kernel: &[usize]) -> Result<Vec<Slide>> {
    let (mut slides, auto_pad) = (stated_slides(b, call, x, kernel)?, AutoPad::of(call)?);
    for slide in slides.iter_mut().filter(|_| auto_pad != AutoPad::Off) {
        slide.pads = auto_pad.share(slide.padding_for(slide.length.div_ceil(slide.stride)));
    }
    Ok(slides)
}

/// The last two of `slides`, as the height and width of an image.
pub(super) fn plane(slides: &[Slide]) -> [Slide; 2] {
    [2, 1].map(|from_end| slides.len().checked_sub(from_end).map_or(Slide::STILL, |axis| slides[axis]))
}

pub(super) fn sliding(plane: [Slide; 2]) -> Sliding {
    Sliding {
        stride: plane.map(|slide| slide.stride),
        dilation: plane.map(|slide| slide.dilation),
        margins: Margins::Explicit(plane.map(|slide| slide.pads)),
    }
}
