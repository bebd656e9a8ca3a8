//! Convolutions, transposed ones, and the windows of a convolution as columns.

use itertools::Itertools;
use quantize_graph::{Build, Error, PadMode, Result, ValueId};

use super::Translation::One;
use super::{Table, batched};
use crate::import::builder::Builder;
use crate::import::compose::{
    Slide, convolve_channels_first, dimensions, fold_windows, pick, spatial_sizes, table_size, upsample_channels_first,
};
use crate::import::torch::call::{Call, Operand, required, unsupported_mode};

pub(super) const OPS: Table = &[
    ("col2im", One(|b, call| batched(b, call.x()?, 3, |b, x| fold(b, call, x)))),
    ("conv1d", One(|b, call| convolve(b, call, false))),
    ("conv2d", One(|b, call| convolve(b, call, false))),
    ("conv3d", One(|b, call| convolve(b, call, false))),
    ("conv_transpose1d", One(|b, call| convolve(b, call, true))),
    ("conv_transpose2d", One(|b, call| convolve(b, call, true))),
    ("conv_transpose3d", One(|b, call| convolve(b, call, true))),
    ("convolution", One(|b, call| convolve(b, call, call.flag("transposed", false)?))),
    ("im2col", One(|b, call| batched(b, call.x()?, 4, |b, x| unfold(b, call, x)))),
];

/// How `kernel` slides over an `image`. The stride is `usual_stride` unless one is given.
pub(super) fn slides(call: &Call<'_>, image: &[usize], kernel: &[usize], usual_stride: &[usize]) -> Result<Vec<Slide>> {
    let rank = image.len();
    let strides = call.sizes_by_axis("stride", rank)?.unwrap_or(usual_stride.to_vec());
    let dilations = call.sizes_by_axis("dilation", rank)?.unwrap_or(vec![1; rank]);
    if kernel.len() != rank || [kernel, &strides, &dilations].concat().contains(&0) {
        return Err(Error::model(format!(
            "its kernel of {kernel:?}, its stride or its dilation does not fit an image of {image:?}"
        )));
    }
    let still = |axis: usize| Slide {
        length: image[axis],
        kernel: kernel[axis],
        stride: strides[axis],
        dilation: dilations[axis],
        pads: [0; 2],
    };
    let mut slides = (0..rank).map(still).collect_vec();
    match *call.named("padding") {
        Operand::Text("valid") => {}
        Operand::Text("same") => {
            slides.iter_mut().for_each(|slide| slide.pads = [(slide.span() - 1) / 2, slide.span() / 2])
        }
        Operand::Text(other) => return Err(unsupported_mode("padding", other)),
        _ => slides
            .iter_mut()
            .zip(call.sizes_by_axis("padding", rank)?.unwrap_or_default())
            .for_each(|(slide, pad)| slide.pads = [pad; 2]),
    }
    Ok(slides)
}

fn convolve(b: &mut Builder, call: &Call<'_>, is_transposed: bool) -> Result<ValueId> {
    let (weights, bias, groups) =
        (call.tensor("weight")?, call.optional_tensor("bias")?, call.count("groups", Some(1))?);
    let kernel = spatial_sizes(b, weights)?;
    let extra = call.sizes_by_axis("output_padding", kernel.len())?.unwrap_or(vec![0; kernel.len()]);
    batched(b, call.x()?, kernel.len() + 2, |b, x| {
        let slides = slides(call, &spatial_sizes(b, x)?, &kernel, &vec![1; kernel.len()])?;
        if !is_transposed {
            return convolve_channels_first(b, [x, weights], bias, &slides, groups);
        }
        let kept = slides
            .iter()
            .zip(extra)
            .map(|(slide, extra)| (slide.pads[0], (full_length(slide) + extra).saturating_sub(2 * slide.pads[0])));
        upsample_channels_first(b, [x, weights], bias, &slides, &kept.collect_vec(), groups)
    })
}

/// Of a transposed convolution's result, before any of it is cropped.
fn full_length(slide: &Slide) -> usize {
    (slide.length - 1) * slide.stride + slide.span()
}

/// The windows of `im2col` or `col2im` on an `image`, and how many there are along each axis.
fn windows(call: &Call<'_>, image: [usize; 2]) -> Result<(Vec<Slide>, [usize; 2])> {
    let slides = slides(call, &image, &required(call.sizes_by_axis("kernel_size", 2)?, "kernel_size")?, &[1, 1])?;
    let counts = [slides[0].steps()?, slides[1].steps()?];
    Ok((slides, counts))
}

/// `[batch, channels · taps, windows]`.
fn unfold(b: &mut Builder, call: &Call<'_>, x: ValueId) -> Result<ValueId> {
    let [batch, channels, height, width] = dimensions(b, x)?;
    let (slides, counts) = windows(call, [height, width])?;
    let mut x = b.pad(x, &[[0; 2], [0; 2], slides[0].pads, slides[1].pads], PadMode::Constant(0.0))?;
    for (axis, (slide, count)) in (2..).zip(slides.iter().zip(counts)) {
        let source = |at: usize| (at / count * slide.dilation + at % count * slide.stride) as i64;
        x = pick(b, x, axis, table_size(&[slide.kernel, count])?, source)?;
    }
    let [rows, columns] = [slides[0].kernel, slides[1].kernel];
    let split = b.reshape(x, &[batch * channels * rows, counts[0], columns, counts[1]])?;
    b.transpose(split, &[0, 2, 1, 3])
        .and_then(|taps| b.reshape(taps, &[batch, channels * rows * columns, counts[0] * counts[1]]))
}

fn fold(b: &mut Builder, call: &Call<'_>, x: ValueId) -> Result<ValueId> {
    let image = required(call.sizes_by_axis("output_size", 2)?, "output_size")?;
    fold_windows(b, x, &windows(call, [image[0], image[1]])?.0)
}
