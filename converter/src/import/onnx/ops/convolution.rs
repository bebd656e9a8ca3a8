//! Convolutions of one to three dimensions, and transposed ones.

use quantize_graph::{Error, Result, ValueId};

use super::Table;
use super::Translation::One;
use super::window::{AutoPad, slides, stated_slides};
use crate::import::builder::Builder;
use crate::import::compose::{Slide, convolve_channels_first, sizes, spatial_sizes, upsample_channels_first};
use crate::import::onnx::call::Call;

pub(super) const OPS: Table = &[
    ("Conv", One(|b, call| convolve(b, call, call.input(0)?, call.input(1)?, call.optional(2)?))),
    ("ConvTranspose", One(convolve_transposed)),
];

/// The size of the kernel, which the weights decide.
fn kernel(b: &Builder, call: &Call<'_>, weights: ValueId) -> Result<Vec<usize>> {
    let kernel = spatial_sizes(b, weights)?;
    match call.ints("kernel_shape")? {
        Some(stated) if sizes(stated, "kernel_shape")? != kernel => {
            Err(Error::model(format!("its kernel_shape is {stated:?}, but its weights have a kernel of {kernel:?}")))
        }
        _ => Ok(kernel),
    }
}

/// Weights are `[out, in / groups, ..kernel]`.
pub(super) fn convolve(
    b: &mut Builder,
    call: &Call<'_>,
    x: ValueId,
    weights: ValueId,
    bias: Option<ValueId>,
) -> Result<ValueId> {
    let slides = slides(b, call, x, &kernel(b, call, weights)?)?;
    convolve_channels_first(b, [x, weights], bias, &slides, call.count("group", Some(1))?)
}

/// Weights are `[in, out / groups, ..kernel]`.
fn convolve_transposed(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, weights, groups) = (call.input(0)?, call.input(1)?, call.count("group", Some(1))?);
    let slides = stated_slides(b, call, x, &kernel(b, call, weights)?)?;
    let kept = kept_parts(call, &slides)?;
    upsample_channels_first(b, [x, weights], call.optional(2)?, &slides, &kept, groups)
}

/// Along each axis, where the output starts within the full result, and its length.
fn kept_parts(call: &Call<'_>, slides: &[Slide]) -> Result<Vec<(usize, usize)>> {
    let (auto_pad, extra) = (AutoPad::of(call)?, call.sizes("output_padding", slides.len(), 0)?);
    // Some exporters include the batch and the channels.
    let stated = sizes(call.ints("output_shape")?.unwrap_or_default(), "output_shape")?;
    let stated = stated.len().checked_sub(slides.len()).map(|skipped| &stated[skipped..]);
    let mut kept = Vec::new();
    for (axis, slide) in slides.iter().enumerate() {
        let full = (slide.length - 1) * slide.stride + slide.span() + extra[axis];
        let same = (auto_pad != AutoPad::Off).then_some(full.min(slide.length * slide.stride));
        kept.push(match stated.map(|stated| stated[axis]).or(same) {
            Some(wanted) => (auto_pad.share(full.saturating_sub(wanted))[0], wanted),
            None => (slide.pads[0], full.saturating_sub(slide.pads[0] + slide.pads[1])),
        });
    }
    Ok(kept)
}
