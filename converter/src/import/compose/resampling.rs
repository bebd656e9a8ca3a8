//! Resizing. TFLite's resize ops serve wherever they sample the same pixels, which is found by comparing the samples
//! themselves. Otherwise each axis is gathered, or multiplied by a matrix.

use itertools::Itertools;
use quantize_graph::{Build, Op, Resize, Result, Tensor, ValueId, shape};

use super::{dense, pick, table_size, with_channels_last};
use crate::import::builder::Builder;

/// How far apart, in pixels, two sampling positions may be and still count as the same.
const SAME_POSITION: f32 = 2e-4;

/// One axis of the result: where in the input each of its pixels lies.
pub(crate) struct ResampledAxis {
    pub length: usize,
    pub scale: f32,
    pub positions: Vec<f32>,
}

impl ResampledAxis {
    fn is_unchanged(&self) -> bool {
        self.positions.iter().copied().eq((0..self.length).map(|at| at as f32))
    }

    /// The positions at which TFLite samples, with its two flags.
    fn builtin_position(&self, kind: Resize, at: usize, flags: ResizeFlags) -> f32 {
        let ResizeFlags { align_corners, half_pixel_centers } = flags;
        let (length, size) = (self.length as f32, self.positions.len() as f32);
        let step = if align_corners && size > 1.0 { (length - 1.0) / (size - 1.0) } else { length / size };
        let offset = if half_pixel_centers { 0.5 } else { 0.0 };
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

    fn matches_builtin(&self, kind: Resize, flags: ResizeFlags) -> bool {
        let builtin = |at| self.inside(self.builtin_position(kind, at, flags));
        self.positions
            .iter()
            .enumerate()
            .all(|(at, &position)| (self.inside(position) - builtin(at)).abs() <= SAME_POSITION)
    }
}

/// How the pixels around a position are weighted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Filter {
    Nearest,
    Linear,
    Cubic(f32),
}

/// How TFLite's resize ops place their samples.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct ResizeFlags {
    align_corners: bool,
    half_pixel_centers: bool,
}

impl ResizeFlags {
    /// Only the first pixels of the two images coincide.
    pub const CORNER: Self = Self { align_corners: false, half_pixel_centers: false };
    /// Their outer edges do.
    pub const CENTRED: Self = Self { align_corners: false, half_pixel_centers: true };
    /// Their first pixels do, and their last.
    pub const ALIGNED: Self = Self { align_corners: true, half_pixel_centers: false };
}

#[derive(Clone, Copy)]
pub(crate) struct Resampling {
    pub filter: Filter,
    pub antialias: bool,
    /// Whether pixels beyond the edge count for nothing, rather than repeat it.
    pub excludes_outside: bool,
    /// Those that the source's mode comes to at most sizes. At some, others give the same samples.
    pub usual_flags: ResizeFlags,
}

/// `axes` has one for each axis of `x`.
pub(crate) fn resample(b: &mut Builder, x: ValueId, axes: &[ResampledAxis], resampling: Resampling) -> Result<ValueId> {
    let Resampling { filter, antialias, excludes_outside, usual_flags } = resampling;
    let mut flags = [ResizeFlags::CORNER, ResizeFlags::CENTRED, ResizeFlags::ALIGNED];
    flags.sort_by_key(|&flags| b.has_open_sizes() && flags != usual_flags);
    let stretch = |axis: &ResampledAxis| if antialias { axis.scale.min(1.0) } else { 1.0 };
    let kind = match filter {
        Filter::Nearest => Some(Resize::Nearest),
        Filter::Linear if axes.iter().all(|axis| stretch(axis) == 1.0) => Some(Resize::Bilinear),
        _ => None,
    };
    let changed = axes.iter().enumerate().filter(|(_, axis)| !axis.is_unchanged()).collect_vec();
    let fitting = |kept: [&ResampledAxis; 2], image| {
        let changes = !changed.is_empty() || b.has_open_sizes();
        let fits = changes && b.dtype_of(x).is_float() && kept.into_iter().all(ResampledAxis::is_unchanged);
        builtin(kind.filter(|_| fits)?, image, flags)
    };
    if let [batch, channels, image @ ..] = axes
        && let Some(op) = fitting([batch, channels], image)
    {
        return with_channels_last(b, x, |b, x| b.add(op, &[x]));
    }
    if let [batch, _, _, channels] = axes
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
fn builtin(kind: Resize, image: &[ResampledAxis], flags: [ResizeFlags; 3]) -> Option<Op> {
    let size = match image {
        [width] => [1, width.positions.len()],
        [height, width] => [height.positions.len(), width.positions.len()],
        _ => return None,
    };
    let ResizeFlags { align_corners, half_pixel_centers } =
        flags.into_iter().find(|&flags| image.iter().all(|axis| axis.matches_builtin(kind, flags)))?;
    Some(Op::Resize { kind, size, align_corners, half_pixel_centers })
}

/// The share of each input pixel in each output pixel. A `stretch` below 1 widens the filter.
fn weights(axis: &ResampledAxis, filter: Filter, stretch: f32, excludes_outside: bool) -> Result<Tensor> {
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

/// `weights` has a row for each element that `axis` is to have.
pub(crate) fn multiply_along(b: &mut Builder, x: ValueId, axis: usize, weights: Tensor) -> Result<ValueId> {
    let order = (0..b.rank_of(x)).filter(|&other| other != axis).chain([axis]).collect_vec();
    let (rows, weights) = (b.transpose(x, &order)?, b.literal(weights));
    dense(b, rows, weights, None).and_then(|result| b.transpose(result, &shape::inverse(&order)))
}
