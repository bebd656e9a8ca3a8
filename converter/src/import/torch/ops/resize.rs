//! What `interpolate` and `grid_sample` become.

use itertools::{Itertools, izip};
use quantize_graph::{Build, Error, PadMode, Result, ValueId};

use super::Translation::One;
use super::{Table, spatial_rank};
use crate::import::builder::Builder;
use crate::import::compose::{
    Filter, GridSampling, ResampledAxis, Resampling, ResizeFlags, resample, sample_grid, spatial_sizes, table_size,
};
use crate::import::torch::call::{Call, Operand, required, unsupported_mode};

const NEAREST: super::Translation = One(|b, call| resize(b, call, Mode::Nearest));
const NEAREST_EXACT: super::Translation = One(|b, call| resize(b, call, Mode::NearestExact));
const LINEAR: super::Translation = One(|b, call| resize(b, call, Mode::Smooth(Filter::Linear)));

pub(super) const OPS: Table = &[
    ("_upsample_bicubic2d_aa", One(|b, call| resize(b, call, Mode::Antialiased(Filter::Cubic(-0.5))))),
    ("_upsample_bilinear2d_aa", One(|b, call| resize(b, call, Mode::Antialiased(Filter::Linear)))),
    ("_upsample_nearest_exact1d", NEAREST_EXACT),
    ("_upsample_nearest_exact2d", NEAREST_EXACT),
    ("_upsample_nearest_exact3d", NEAREST_EXACT),
    ("grid_sampler", One(grid_sample)),
    ("grid_sampler_2d", One(grid_sample)),
    ("upsample_bicubic2d", One(|b, call| resize(b, call, Mode::Smooth(Filter::Cubic(-0.75))))),
    ("upsample_bilinear2d", LINEAR),
    ("upsample_linear1d", LINEAR),
    ("upsample_nearest1d", NEAREST),
    ("upsample_nearest2d", NEAREST),
    ("upsample_nearest3d", NEAREST),
    ("upsample_trilinear3d", LINEAR),
];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// By the corners of the pixels.
    Nearest,
    /// By their centres.
    NearestExact,
    Smooth(Filter),
    Antialiased(Filter),
}

fn resize(b: &mut Builder, call: &Call<'_>, mode: Mode) -> Result<ValueId> {
    let (x, aligns) = (call.x()?, call.flag("align_corners", false)?);
    let (image, antialias) = (spatial_sizes(b, x)?, matches!(mode, Mode::Antialiased(_)));
    let (filter, usual_flags) = match mode {
        _ if image.len() != spatial_rank(call) => return Err(Error::model("its operand has the wrong number of axes")),
        Mode::Nearest => (Filter::Nearest, ResizeFlags::CORNER),
        Mode::NearestExact => (Filter::Nearest, ResizeFlags::CENTRED),
        _ if !b.dtype_of(x).is_float() => {
            return Err(Error::unsupported("it interpolates integers; cast the tensor to float first"));
        }
        Mode::Antialiased(_) if aligns => {
            return Err(Error::unsupported("antialias and align_corners are not supported together"));
        }
        Mode::Smooth(filter) if aligns => (filter, ResizeFlags::ALIGNED),
        Mode::Smooth(filter) | Mode::Antialiased(filter) => (filter, ResizeFlags::CENTRED),
    };
    let factors = factors(call, image.len())?;
    let scaled = izip!(&image, &factors).map(|(&length, factor)| Some((length as f64 * (*factor)?) as usize)).collect();
    let wanted: Vec<_> = required(call.sizes_by_axis("output_size", image.len())?.or(scaled), "output_size")?;
    let kept =
        b.shape_of(x)[..2].iter().map(|&length| sampled(length, length, None, Mode::Nearest, false)).collect_vec();
    let resized =
        izip!(image, wanted, factors).map(|(length, size, factor)| sampled(length, size, factor, mode, aligns));
    let axes: Vec<_> = kept.into_iter().chain(resized).try_collect()?;
    resample(b, x, &axes, Resampling { filter, antialias, excludes_outside: antialias, usual_flags })
}

/// The factor that each axis was given, if any. It places the samples, even where the size had to be rounded down.
fn factors(call: &Call<'_>, rank: usize) -> Result<Vec<Option<f64>>> {
    if let Operand::List(factors) = call.named("scale_factors") {
        let factors = factors.iter().map(|factor| factor.number().map(|factor| factor.real())).collect_vec();
        return if factors.len() == rank { Ok(factors) } else { Err(Error::model("it needs a factor for each axis")) };
    }
    ["scales_d", "scales_h", "scales_w|scales"][3 - rank..].iter().map(|name| call.float(name)).collect()
}

/// In float32 and in PyTorch's order of operations, which decides ties between two pixels.
fn sampled(length: usize, size: usize, factor: Option<f64>, mode: Mode, aligns: bool) -> Result<ResampledAxis> {
    let step = match factor.filter(|&factor| factor > 0.0) {
        _ if aligns => (length as f32 - 1.0) / (size as f32 - 1.0).max(1.0),
        Some(factor) => factor.recip() as f32,
        None => length as f32 / size as f32,
    };
    if size == 0 || !(aligns || step.is_normal()) {
        return Err(Error::model(format!("it cannot resize {length} pixels to {size}")));
    }
    let position = |at: usize| match mode {
        Mode::Nearest | Mode::Smooth(Filter::Linear) if size == length => at as f32,
        Mode::Nearest if size == 2 * length => (at / 2) as f32,
        Mode::Nearest => (at as f32 * step).floor(),
        Mode::NearestExact => ((at as f32 + 0.5) * step).floor(),
        _ if aligns => at as f32 * step,
        _ => (at as f32 + 0.5) * step - 0.5,
    };
    Ok(ResampledAxis { length, scale: step.recip(), positions: (0..table_size(&[size])?).map(position).collect() })
}

fn grid_sample(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let interpolates = match call.required_int("interpolation_mode")? {
        0 => true,
        1 => false,
        _ => return Err(unsupported_mode("mode", "bicubic")),
    };
    let border = match call.required_int("padding_mode")? {
        0 => PadMode::Constant(0.0),
        1 => PadMode::Symmetric,
        _ => return Err(unsupported_mode("padding_mode", "reflection")),
    };
    sample_grid(
        b,
        call.x()?,
        call.tensor("grid")?,
        GridSampling { border, interpolates, align_corners: call.flag("align_corners", false)? },
    )
}
