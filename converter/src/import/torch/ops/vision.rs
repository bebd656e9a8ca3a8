//! The operators of torchvision's detectors.

use quantize_graph::{Build, DType, Result, ValueId};

use super::Table;
use super::Translation::One;
use crate::import::builder::Builder;
use crate::import::compose::{Deformation, RoiAlign, Slide, align_regions, deformable_convolution, dimensions, sizes};
use crate::import::torch::call::Call;

pub(super) const OPS: Table = &[("torchvision.deform_conv2d", One(deform)), ("torchvision.roi_align", One(align))];

/// Each box begins with the number of its image.
fn align(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let parts = b.split(call.tensor("rois")?, 1, &[1, 4])?;
    let align = RoiAlign {
        size: [call.count("pooled_height", None)?, call.count("pooled_width", None)?],
        samples: usize::try_from(call.required_int("sampling_ratio")?).ok().filter(|&samples| samples > 0),
        scale: call.float_or("spatial_scale", 1.0)? as f32,
        is_aligned: call.flag("aligned", false)?,
    };
    b.cast(parts[0], DType::I32).and_then(|images| align_regions(b, call.x()?, [parts[1], images], align))
}

fn deform(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, weights, mask) = (call.x()?, call.tensor("weight")?, call.tensor("mask")?);
    let (image, kernel) = (dimensions::<4>(b, x)?, dimensions::<4>(b, weights)?);
    let slide = |axis: usize, [stride, dilation, pad]: [&'static str; 3]| -> Result<Slide> {
        let (stride, dilation) = (call.count(stride, None)?, call.count(dilation, None)?);
        let pads = [sizes(&[call.required_int(pad)?], "padding")?[0]; 2];
        Ok(Slide { length: image[axis], kernel: kernel[axis], stride, dilation, pads })
    };
    let slides = [slide(2, ["stride_h", "dilation_h", "pad_h"])?, slide(3, ["stride_w", "dilation_w", "pad_w"])?];
    // The shape of the weights says it too.
    call.named("groups");
    let mask = call.flag("use_mask", false)?.then_some(mask);
    let deformation = Deformation { offsets: call.tensor("offset")?, mask, groups: call.count("offset_groups", None)? };
    deformable_convolution(b, [x, weights], call.optional_tensor("bias")?, &slides, deformation)
}
