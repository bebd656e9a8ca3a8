//! How the kernel of a convolution or a pool slides, as its attributes say.

use quantize_graph::{Error, Result, ValueId};

use crate::import::builder::Builder;
use crate::import::compose::{Slide, spatial_sizes};
use crate::import::onnx::call::{Call, unsupported_mode};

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
