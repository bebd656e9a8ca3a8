//! Resizing. TFLite's resize ops serve wherever they sample the same pixels, which is found by comparing the samples
//! themselves. Otherwise each axis is gathered, or multiplied by a matrix.

use std::f32::consts::PI;

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Op, Resize, Result, Tensor, ValueId, shape};

use super::{dense, dimensions, pick, table_size, with_channels_last};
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
    /// With this many lobes.
    Lanczos(f32),
    Gaussian,
    MitchellCubic,
    Box,
    /// By how much of each pixel a new one covers.
    Area,
}

impl Filter {
    /// As TensorFlow and Keras call them, in `tf.image.resize` or as a kernel.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "nearest" => Self::Nearest,
            "bilinear" | "triangle" => Self::Linear,
            "bicubic" | "keyscubic" => Self::Cubic(-0.5),
            "lanczos1" => Self::Lanczos(1.0),
            "lanczos3" => Self::Lanczos(3.0),
            "lanczos5" => Self::Lanczos(5.0),
            "gaussian" => Self::Gaussian,
            "mitchellcubic" => Self::MitchellCubic,
            "box" => Self::Box,
            "area" => Self::Area,
            _ => return None,
        })
    }

    /// Beyond this distance it is zero.
    fn radius(self) -> f32 {
        if let Self::Lanczos(lobes) = self { lobes } else { 2.0 }
    }

    /// Of a pixel at `distance`, where a new pixel is `width` old ones wide.
    fn weight(self, distance: f32, width: f32) -> f32 {
        let sinc = |x: f32| if x < 1e-3 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if distance >= self.radius() && self != Self::Area => 0.0,
            Self::Cubic(a) if distance <= 1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            Self::Cubic(a) => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
            Self::Lanczos(_) if distance <= 1e-3 => 1.0,
            Self::Lanczos(lobes) => sinc(distance) * sinc(distance / lobes),
            Self::Gaussian => f32::from(distance < 1.5) * (-2.0 * distance * distance).exp(),
            Self::MitchellCubic if distance < 1.0 => (7.0 / 6.0 * distance - 2.0) * distance * distance + 8.0 / 9.0,
            Self::MitchellCubic => ((-7.0 / 18.0 * distance + 2.0) * distance - 10.0 / 3.0) * distance + 16.0 / 9.0,
            Self::Box => (f32::from(distance < 0.5) + f32::from(distance <= 0.5)) / 2.0,
            Self::Area => ((distance + 0.5).min(width / 2.0) - (distance - 0.5).max(-width / 2.0)).max(0.0),
            Self::Nearest | Self::Linear => (1.0 - distance).max(0.0),
        }
    }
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
    // Only TensorFlow's images have these, which change even a pixel that stays in its place.
    let blurs = matches!(filter, Filter::Gaussian | Filter::MitchellCubic);
    let changed = axes
        .iter()
        .enumerate()
        .filter(|(place, axis)| !axis.is_unchanged() || (blurs && [1, 2].contains(place)))
        .collect_vec();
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

/// How TensorFlow resizes a channels-last image.
#[derive(Clone, Copy)]
pub(crate) struct ImageResizing {
    pub filter: Filter,
    pub antialias: bool,
    pub flags: ResizeFlags,
    /// `ResizeBicubic` takes its weights from a table, and so rounds its positions.
    pub uses_table: bool,
}

impl ImageResizing {
    /// As `tf.image.resize` does it.
    pub fn centred(filter: Filter, antialias: bool) -> Self {
        let antialias = antialias && !matches!(filter, Filter::Nearest | Filter::Area);
        Self {
            filter,
            antialias,
            flags: ResizeFlags::CENTRED,
            uses_table: matches!(filter, Filter::Cubic(_)) && !antialias,
        }
    }

    pub fn apply(self, b: &mut Builder, x: ValueId, size: [usize; 2]) -> Result<ValueId> {
        const TABLE_STEPS: f32 = 1024.0;
        let Self { filter, antialias, flags, uses_table } = self;
        let [batch, height, width, channels] = dimensions(b, x)?;
        let axis = |(length, size): (usize, usize)| {
            let mut axis = ResampledAxis {
                length,
                scale: size as f32 / length as f32,
                positions: vec![0.0; table_size(&[size])?],
            };
            let position = |at| axis.builtin_position(Resize::Bilinear, at, flags);
            let rounded = |it: f32| {
                if uses_table {
                    it.floor() + ((it - it.floor()) * TABLE_STEPS).round_ties_even() / TABLE_STEPS
                } else {
                    it
                }
            };
            axis.positions = (0..size).map(position).map(rounded).collect();
            if length * size == 0 { Err(Error::model("its image is empty")) } else { Ok(axis) }
        };
        let sizes = [(batch, batch), (height, size[0]), (width, size[1]), (channels, channels)];
        let axes: Vec<_> = sizes.into_iter().map(axis).try_collect()?;
        let resampling =
            Resampling { filter, antialias, excludes_outside: flags == ResizeFlags::CENTRED, usual_flags: flags };
        b.cast(x, DType::F32).and_then(|x| resample(b, x, &axes, resampling))
    }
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
    let width = axis.scale.recip();
    let reach = if filter == Filter::Area { width } else { filter.radius() / stretch };
    let (shape, reach) = ([axis.positions.len(), axis.length], reach.ceil() as i64);
    let mut matrix = vec![0f32; table_size(&shape)?];
    for (row, &position) in matrix.chunks_mut(axis.length).zip(&axis.positions) {
        for pixel in position as i64 - reach - 1..=position as i64 + reach {
            let nearest = pixel.clamp(0, axis.length as i64 - 1);
            if nearest == pixel || !excludes_outside {
                row[nearest as usize] += filter.weight((pixel as f32 - position).abs() * stretch, width);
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
