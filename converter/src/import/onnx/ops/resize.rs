//! Resize and Upsample. TFLite's resize ops serve wherever they sample the same pixels, which is found
//! by comparing the samples themselves. Otherwise each axis is gathered, or multiplied by a matrix.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Op, Resize, Result, Tensor, Unary, ValueId, shape};

use super::Translation::One;
use super::index::pick;
use super::movement::chosen_axes;
use super::window::with_channels_last;
use super::{Table, table_size};
use crate::import::builder::Builder;
use crate::import::compose::{dense, sizes};
use crate::import::onnx::call::{Call, unsupported_mode};

pub(super) const OPS: Table = &[("Resize", One(resize)), ("Upsample", One(resize))];

/// How far apart, in pixels, two sampling positions may be and still count as the same.
const SAME_POSITION: f32 = 2e-4;

/// One axis of the result: where in the input each of its pixels lies.
struct Axis {
    length: usize,
    scale: f32,
    positions: Vec<f32>,
}

impl Axis {
    fn is_unchanged(&self) -> bool {
        self.positions.iter().copied().eq((0..self.length).map(|at| at as f32))
    }

    /// The positions at which TFLite samples, with its two flags.
    fn builtin_position(&self, kind: Resize, at: usize, [align_corners, half_pixel]: [bool; 2]) -> f32 {
        let (length, size) = (self.length as f32, self.positions.len() as f32);
        let step = if align_corners && size > 1.0 { (length - 1.0) / (size - 1.0) } else { length / size };
        let offset = if half_pixel { 0.5 } else { 0.0 };
        let position = (at as f32 + offset) * step;
        match kind {
            Resize::Bilinear => position - offset,
            Resize::Nearest if align_corners => position.round(),
            Resize::Nearest => position.floor(),
        }
    }

    fn inside(&self, position: f32) -> f32 {
        position.clamp(0.0, self.length as f32 - 1.0)
    }

    fn matches_builtin(&self, kind: Resize, flags: [bool; 2]) -> bool {
        let builtin = |at| self.inside(self.builtin_position(kind, at, flags));
        self.positions
            .iter()
            .enumerate()
            .all(|(at, &position)| (self.inside(position) - builtin(at)).abs() <= SAME_POSITION)
    }
}

/// How the pixels around a position are weighted.
#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest,
    Linear,
    Cubic(f32),
}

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
    let stretch = |axis: &Axis| if antialias { axis.scale.min(1.0) } else { 1.0 };
    let kind = match filter {
        Filter::Nearest => Some(Resize::Nearest),
        Filter::Linear if axes.iter().all(|axis| stretch(axis) == 1.0) => Some(Resize::Bilinear),
        _ => None,
    };
    let changed = axes.iter().enumerate().filter(|(_, axis)| !axis.is_unchanged()).collect_vec();
    let fitting = |kept: [&Axis; 2], image| {
        let fits = !changed.is_empty() && b.dtype_of(x).is_float() && kept.into_iter().all(Axis::is_unchanged);
        builtin(kind.filter(|_| fits)?, image)
    };
    if let [batch, channels, image @ ..] = &axes[..]
        && let Some(op) = fitting([batch, channels], image)
    {
        return with_channels_last(b, x, |b, x| b.add(op, &[x]));
    }
    if let [batch, _, _, channels] = &axes[..]
        && let Some(op) = fitting([batch, channels], &axes[1..3])
    {
        return b.add(op, &[x]);
    }
    changed.into_iter().try_fold(x, |x, (index, axis)| match filter {
        Filter::Nearest => pick(b, x, index, axis.positions.len(), |at| axis.inside(axis.positions[at]) as i64),
        _ => multiply_along(b, x, index, weights(axis, filter, stretch(axis), excludes_outside)?),
    })
}

/// The TFLite op that samples one or two axes as `image` does.
fn builtin(kind: Resize, image: &[Axis]) -> Option<Op> {
    let size = match image {
        [width] => [1, width.positions.len()],
        [height, width] => [height.positions.len(), width.positions.len()],
        _ => return None,
    };
    let mut flags = [[false, false], [false, true], [true, false]].into_iter();
    let [align_corners, half_pixel_centers] =
        flags.find(|&flags| image.iter().all(|axis| axis.matches_builtin(kind, flags)))?;
    Some(Op::Resize { kind, size, align_corners, half_pixel_centers })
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
fn axes(b: &Builder, call: &Call<'_>, filter: Filter) -> Result<Vec<Axis>> {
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
        Ok(Axis { length, scale, positions: (0..table_size(&[size])?).map(sample).collect() })
    };
    b.shape_of(call.input(0)?).into_iter().zip(sizes_and_scales(b, call)?).map(axis).collect()
}

/// The share of each input pixel in each output pixel. A `stretch` below 1 widens the filter.
fn weights(axis: &Axis, filter: Filter, stretch: f32, excludes_outside: bool) -> Result<Tensor> {
    let weight = |distance: f32| match filter {
        Filter::Cubic(a) if distance <= 1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        Filter::Cubic(a) if distance < 2.0 => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
        _ => (1.0 - distance).max(0.0),
    };
    let (shape, reach) = ([axis.positions.len(), axis.length], (2.0 / stretch).ceil() as i64);
    let mut matrix = vec![0f32; table_size(&shape)?];
    for (row, &position) in matrix.chunks_mut(axis.length).zip(&axis.positions) {
        for pixel in position as i64 - reach - 1..=position as i64 + reach {
            let nearest = pixel.clamp(0, axis.length as i64 - 1);
            if nearest == pixel || !excludes_outside {
                row[nearest as usize] += weight((pixel as f32 - position).abs() * stretch);
            }
        }
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|share| *share /= total);
    }
    Ok(Tensor::new(shape, matrix))
}

fn multiply_along(b: &mut Builder, x: ValueId, axis: usize, weights: Tensor) -> Result<ValueId> {
    let order = (0..b.rank_of(x)).filter(|&other| other != axis).chain([axis]).collect_vec();
    let (rows, weights) = (b.transpose(x, &order)?, b.literal(weights));
    dense(b, rows, weights, None).and_then(|result| b.transpose(result, &shape::inverse(&order)))
}
