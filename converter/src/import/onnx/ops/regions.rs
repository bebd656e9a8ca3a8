//! Operators that read an image at computed places, or sum windows into one.

use quantize_graph::{Build, Error, Result, ValueId};

use super::Translation::One;
use super::window::stated_slides;
use super::{Table, shape_of};
use crate::import::builder::Builder;
use crate::import::compose::{
    Deformation, RoiAlign, Slide, align_regions, deformable_convolution, fold_windows, sizes,
};
use crate::import::onnx::call::{Call, unsupported_mode};

pub(super) const OPS: Table = &[("Col2Im", One(fold)), ("DeformConv", One(deform)), ("RoiAlign", One(align))];

fn align(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let usual = if call.opset < 16 { "output_half_pixel" } else { "half_pixel" };
    let is_aligned = match (call.text("mode", "avg")?, call.text("coordinate_transformation_mode", usual)?) {
        ("avg", "half_pixel") => true,
        ("avg", "output_half_pixel") => false,
        ("avg", other) | (other, _) => return Err(unsupported_mode("mode", other)),
    };
    let align = RoiAlign {
        size: [call.count("output_height", Some(1))?, call.count("output_width", Some(1))?],
        samples: call
            .int("sampling_ratio")?
            .filter(|&it| it != 0)
            .map(|_| call.count("sampling_ratio", None))
            .transpose()?,
        scale: call.float("spatial_scale", 1.0)?,
        is_aligned,
    };
    align_regions(b, call.input(0)?, [call.input(1)?, call.input(2)?], align)
}

fn deform(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, weights) = (call.input(0)?, call.input(1)?);
    let slides = stated_slides(b, call, x, &shape_of::<4>(b, weights, "weights")?[2..])?;
    // The shape of the weights says these too.
    call.ints("kernel_shape").and(call.int("group"))?;
    let groups = call.count("offset_group", Some(1))?;
    let deformation = Deformation { offsets: call.input(2)?, mask: call.optional(4)?, groups };
    deformable_convolution(b, [x, weights], call.optional(3)?, &slides, deformation)
}

fn fold(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (image, block) =
        (sizes(&call.known(b, 1, "image size")?, "size")?, sizes(&call.known(b, 2, "block size")?, "size")?);
    let rank = image.len();
    if block.len() != rank || block.contains(&0) || b.rank_of(call.input(0)?) != 3 {
        return Err(Error::model(format!("blocks of {block:?} do not fit its input and an image of {image:?}")));
    }
    if !(1..=3).contains(&rank) {
        return Err(Error::unsupported(format!("an image of {rank} axes is not supported")));
    }
    let (strides, dilations, pads) =
        (call.steps("strides", rank)?, call.steps("dilations", rank)?, call.sizes("pads", 2 * rank, 0)?);
    let slide = |axis: usize| Slide {
        length: image[axis],
        kernel: block[axis],
        stride: strides[axis],
        dilation: dilations[axis],
        pads: [pads[axis], pads[rank + axis]],
    };
    fold_windows(b, call.input(0)?, &(0..rank).map(slide).collect::<Vec<_>>())
}
