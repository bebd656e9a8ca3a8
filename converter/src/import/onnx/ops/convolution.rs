//! Convolutions of one to three dimensions, and transposed ones.

use quantize_graph::{Build, Error, Result, ValueId};

use super::Table;
use super::Translation::One;
use super::window::{
    AutoPad, Slide, as_image, channels_last, plane, slides, sliding, spatial_sizes, stated_slides, with_channels_last,
};
use crate::import::builder::Builder;
use crate::import::compose::{
    Descent, Sliding, Upsampling, convolution, depthwise, sizes, transposed_convolution, volume_convolution,
};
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
    let (groups, channels, depth) = (call.count("group", Some(1))?, b.shape_of(x)[1], b.shape_of(weights)[1]);
    if groups * depth != channels {
        return Err(Error::model(format!("{groups} groups of {depth} channels do not fit an input with {channels}")));
    }
    let weights = b.relayout(weights, &channels_last(slides.len() + 2)).and_then(|weights| as_image(b, weights))?;
    with_channels_last(b, x, |b, x| match slides.len() {
        3 => {
            let Slide { stride, dilation, pads: margins, .. } = slides[0];
            let weights = b.relayout(weights, &[0, 2, 3, 1, 4])?;
            volume_convolution(b, x, weights, bias, Descent { stride, dilation, margins }, sliding(plane(&slides)))
        }
        _ if groups > 1 && depth == 1 => {
            let weights = b.relayout(weights, &[3, 1, 2, 0])?;
            depthwise(b, x, weights, bias, sliding(plane(&slides)))
        }
        _ => convolution(b, x, weights, bias, sliding(plane(&slides))),
    })
}

/// Weights are `[in, out / groups, ..kernel]`.
fn convolve_transposed(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, weights, groups) = (call.input(0)?, call.input(1)?, call.count("group", Some(1))?);
    let slides = stated_slides(b, call, x, &kernel(b, call, weights)?)?;
    if slides.len() > 2 {
        return Err(Error::unsupported("a 3-D transposed convolution is not supported"));
    }
    let (channels, outputs) = (b.shape_of(x)[1], b.shape_of(weights)[1]);
    if channels != b.shape_of(weights)[0] || channels % groups != 0 {
        return Err(Error::model(format!("its weights and {groups} groups do not fit {channels} channels")));
    }
    let [rows, columns] = plane(&slides).map(|slide| slide.kernel);
    let weights = b.reshape(weights, &[groups, channels / groups, outputs, rows, columns])?;
    let weights = b.relayout(weights, &[0, 2, 3, 4, 1])?;
    let weights = b.reshape(weights, &[groups * outputs, rows, columns, channels / groups])?;
    let upsampling = upsampling(call, &slides)?;
    with_channels_last(b, x, |b, x| transposed_convolution(b, x, weights, call.optional(2)?, upsampling))
}

fn upsampling(call: &Call<'_>, slides: &[Slide]) -> Result<Upsampling> {
    let (auto_pad, extra) = (AutoPad::of(call)?, call.sizes("output_padding", slides.len(), 0)?);
    // Some exporters include the batch and the channels.
    let stated = sizes(call.ints("output_shape")?.unwrap_or_default(), "output_shape")?;
    let stated = stated.len().checked_sub(slides.len()).map(|skipped| &stated[skipped..]);
    let (mut crop, mut size) = ([0; 2], [1; 2]);
    for (axis, slide) in slides.iter().enumerate() {
        let full = (slide.length - 1) * slide.stride + slide.span() + extra[axis];
        let same = (auto_pad != AutoPad::Off).then_some(full.min(slide.length * slide.stride));
        let at = axis + 2 - slides.len();
        (crop[at], size[at]) = match stated.map(|stated| stated[axis]).or(same) {
            Some(wanted) => (auto_pad.share(full.saturating_sub(wanted))[0], wanted),
            None => (slide.pads[0], full.saturating_sub(slide.pads[0] + slide.pads[1])),
        };
    }
    let Sliding { stride, dilation, .. } = sliding(plane(slides));
    Ok(Upsampling { stride, dilation, crop, size })
}
