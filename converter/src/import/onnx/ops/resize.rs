//! Resize and Upsample.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Result, Unary, ValueId};

use super::Translation::One;
use super::movement::chosen_axes;
use super::{Table, table_size};
use crate::import::builder::Builder;
use crate::import::compose::{Filter, ResampledAxis, Resampling, ResizeFlags, resample, sizes};
use crate::import::onnx::call::{Call, unsupported_mode};

pub(super) const OPS: Table = &[("Resize", One(resize)), ("Upsample", One(resize))];

/// Bytes are interpolated as floats. As in ONNX Runtime, an antialiased result is rounded, and any other truncated.
fn resize(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, dtype) = (call.input(0)?, b.dtype_of(call.input(0)?));
    if dtype.is_float() || call.text("mode", "nearest")? == "nearest" {
        return sample(b, call, x);
    }
    if !matches!(dtype, DType::U8 | DType::I8) {
        return Err(Error::unsupported(format!("it interpolates {dtype}; cast the tensor to float first")));
    }
    let floats = b.cast(x, DType::F32)?;
    let mut resized = sample(b, call, floats)?;
    if call.flag("antialias", false)? {
        resized = b.unary(Unary::Round, resized)?;
    }
    let (least, greatest) = dtype.limits();
    let resized = b.clamp(resized, least as f32, greatest as f32)?;
    b.cast(resized, dtype)
}

fn sample(b: &mut Builder, call: &Call<'_>, x: ValueId) -> Result<ValueId> {
    let cubic = Filter::Cubic(call.float("cubic_coeff_a", -0.75)?);
    let filter = match call.text("mode", "nearest")? {
        "nearest" => Filter::Nearest,
        "linear" | "bilinear" => Filter::Linear,
        "cubic" => cubic,
        other => return Err(unsupported_mode("mode", other)),
    };
    let (antialias, excludes_outside) = (call.flag("antialias", false)?, call.flag("exclude_outside", false)?);
    // Only the coordinate mode that crops uses it, and that is refused.
    call.float("extrapolation_value", 0.0)?;
    let axes = axes(b, call, filter)?;
    let usual_flags =
        match call.text("coordinate_transformation_mode", if call.opset < 11 { "asymmetric" } else { "" })? {
            "asymmetric" => ResizeFlags::CORNER,
            "align_corners" => ResizeFlags::ALIGNED,
            _ => ResizeFlags::CENTRED,
        };
    resample(b, x, &axes, Resampling { filter, antialias, excludes_outside, usual_flags })
}

/// The size and scale that each axis is given.
fn sizes_and_scales(b: &Builder, call: &Call<'_>) -> Result<Vec<(usize, f32)>> {
    let shape = b.shape_of(call.input(0)?);
    let given = |index| call.optional(index).map(|value| value.filter(|&value| b.type_of(value).elements() > 0));
    let policy = call.text("keep_aspect_ratio_policy", "stretch")?;
    let mut result = shape.iter().map(|&length| (length, 1.0)).collect_vec();
    let chosen = |count| match call.ints("axes")? {
        None if count != shape.len() => {
            Err(Error::model(format!("it has {count} scales or sizes for {} axes", shape.len())))
        }
        _ => chosen_axes(b, call, usize::MAX, count),
    };
    if let Some(wanted) = given(3)? {
        let wanted = sizes(&b.known_integers(wanted, "sizes")?, "sizes")?;
        let axes = chosen(wanted.len())?;
        let scales = axes.iter().zip(&wanted).map(|(&axis, &size)| size as f32 / shape[axis] as f32);
        let common = match policy {
            "stretch" => None,
            "not_larger" => scales.clone().reduce(f32::min),
            "not_smaller" => scales.clone().reduce(f32::max),
            other => return Err(unsupported_mode("keep_aspect_ratio_policy", other)),
        };
        for ((&axis, &size), scale) in axes.iter().zip(&wanted).zip(scales) {
            result[axis] = common.map_or((size, scale), |scale| ((scale * shape[axis] as f32).round() as usize, scale));
        }
        return Ok(result);
    }
    let scales = match given(if call.opset < 11 { 1 } else { 2 })? {
        Some(scales) => b.known(scales, "scales")?.to_f32().into_owned(),
        None => call.floats("scales")?.to_vec(),
    };
    for (axis, scale) in chosen(scales.len())?.into_iter().zip(scales) {
        result[axis] = ((shape[axis] as f32 * scale) as usize, scale);
    }
    Ok(result)
}

/// In float32 and in ONNX Runtime's order of operations, which decides ties between two pixels.
fn axes(b: &Builder, call: &Call<'_>, filter: Filter) -> Result<Vec<ResampledAxis>> {
    let is_early = call.opset < 11;
    let mode = call.text("coordinate_transformation_mode", if is_early { "asymmetric" } else { "half_pixel" })?;
    // From the output's index, the scale, and the lengths before and after.
    let position: fn(f32, f32, f32, f32) -> f32 = match mode {
        "asymmetric" => |at, scale, _, _| at / scale,
        "half_pixel" => |at, scale, _, _| (at + 0.5) / scale - 0.5,
        "pytorch_half_pixel" => |at, scale, _, size| if size > 1.0 { (at + 0.5) / scale - 0.5 } else { 0.0 },
        "tf_half_pixel_for_nn" => |at, scale, _, _| (at + 0.5) / scale,
        "align_corners" => |at, _, length, size| if size > 1.0 { at * (length - 1.0) / (size - 1.0) } else { 0.0 },
        "half_pixel_symmetric" => {
            |at, scale, length, size| length / 2.0 * (1.0 - size / (scale * length)) + (at + 0.5) / scale - 0.5
        }
        other => return Err(unsupported_mode("coordinate_transformation_mode", other)),
    };
    let rounding = call.text("nearest_mode", "round_prefer_floor")?;
    let round: fn(f32, f32) -> f32 = match rounding {
        _ if filter != Filter::Nearest => |position, _| position,
        _ if is_early => |position, scale| if scale < 1.0 { position.ceil() } else { position.floor() },
        "round_prefer_floor" => |position, _| (position - 0.5).ceil(),
        "round_prefer_ceil" => |position, _| position.round(),
        "floor" => |position, _| position.floor(),
        "ceil" => |position, _| position.ceil(),
        other => return Err(unsupported_mode("nearest_mode", other)),
    };
    let axis = |(length, (size, scale)): (usize, (usize, f32))| {
        if length == 0 || size == 0 || !scale.is_normal() {
            return Err(Error::model(format!("it cannot scale {length} pixels by {scale}")));
        }
        let sample = |at: usize| match scale {
            1.0 => at as f32,
            _ => round(position(at as f32, scale, length as f32, size as f32), scale),
        };
        Ok(ResampledAxis { length, scale, positions: (0..table_size(&[size])?).map(sample).collect() })
    };
    b.shape_of(call.input(0)?).into_iter().zip(sizes_and_scales(b, call)?).map(axis).collect()
}
