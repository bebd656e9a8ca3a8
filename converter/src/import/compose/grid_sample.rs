//! Reads an image at positions that are computed at run time.

use itertools::iproduct;
use quantize_graph::{Binary, Build, DType, Error, Op, PadMode, Result, Unary, ValueId};

use super::{add_n, count_along, dimensions, expand_dims, number_binary, with_channels_last};
use crate::import::builder::Builder;

#[derive(Clone, Copy)]
pub(crate) struct GridSampling {
    /// The image gets a border of one pixel, which every position outside it reads.
    pub border: PadMode,
    /// If not, the nearest pixel is read.
    pub interpolates: bool,
    pub align_corners: bool,
}

pub(crate) fn sample_grid(b: &mut Builder, x: ValueId, grid: ValueId, sampling: GridSampling) -> Result<ValueId> {
    if b.rank_of(x) != 4 {
        return Err(Error::unsupported(format!("its rank {} is not supported", b.rank_of(x))));
    }
    let ([batch, _, height, width], [_, rows, columns, _]) = (dimensions(b, x)?, dimensions(b, grid)?);
    let coordinates = b.split(grid, 3, &[1, 1])?;
    let mut position = |coordinate: ValueId, length: usize| {
        let last = length as f64 - 1.0;
        let extent = if sampling.align_corners { last } else { length as f64 };
        let position = b.binary_number(Binary::Mul, coordinate, extent / 2.0)?;
        b.binary_number(Binary::Add, position, last / 2.0).and_then(|it| b.reshape(it, &[batch, rows, columns]))
    };
    let (across, down) = (position(coordinates[0], width)?, position(coordinates[1], height)?);
    let place = Place { image_number: count_along(b, batch, 0, 3)?, y: down, x: across };
    with_channels_last(b, x, |b, image| {
        PixelReader::new(b, image, sampling.border, sampling.interpolates)?.read(b, place)
    })
}

/// Each has three axes, and they broadcast. Positions are in pixels.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub image_number: ValueId,
    pub y: ValueId,
    pub x: ValueId,
}

pub(super) struct PixelReader {
    /// Of all the bordered images, as rows.
    pixels: ValueId,
    size: [usize; 2],
    interpolates: bool,
}

impl PixelReader {
    /// `images` are channels-last.
    pub fn new(b: &mut Builder, images: ValueId, border: PadMode, interpolates: bool) -> Result<Self> {
        let [batch, height, width, channels] = dimensions(b, images)?;
        let bordered = b.pad(images, &[[0, 0], [1, 1], [1, 1], [0, 0]], border)?;
        let pixels = b.reshape(bordered, &[batch * (height + 2) * (width + 2), channels])?;
        Ok(Self { pixels, size: [height, width], interpolates })
    }

    /// The channels are a fourth axis.
    pub fn read(&self, b: &mut Builder, Place { image_number, y, x }: Place) -> Result<ValueId> {
        let [height, width] = self.size;
        let (down, across) = (taps(b, self.interpolates, y, height)?, taps(b, self.interpolates, x, width)?);
        let first_row =
            b.cast(image_number, DType::I32).and_then(|it| b.binary_number(Binary::Mul, it, (height + 2) as f64))?;
        let terms = iproduct!(&down, &across).map(|(row, column)| {
            let start = b.binary(Binary::Add, row.index, first_row)?;
            let start = b.binary_number(Binary::Mul, start, (width + 2) as f64)?;
            let at = b.binary(Binary::Add, start, column.index)?;
            let read = b.add(Op::Gather { axis: 0, batch_dims: 0 }, &[self.pixels, at])?;
            let (Some(row), Some(column)) = (row.weight, column.weight) else { return Ok(read) };
            let weight = b.binary(Binary::Mul, row, column).and_then(|weight| expand_dims(b, weight, -1))?;
            b.binary(Binary::Mul, read, weight)
        });
        let terms = terms.collect::<Result<Vec<_>>>()?;
        add_n(b, &terms)
    }
}

struct Tap {
    /// Into the bordered image.
    index: ValueId,
    /// Absent if this is the only tap.
    weight: Option<ValueId>,
}

/// The pixels that a `position` reads, along an axis of `length`.
fn taps(b: &mut Builder, interpolates: bool, position: ValueId, length: usize) -> Result<Vec<Tap>> {
    let position = b.clamp(position, -1.0, length as f32)?;
    let tap = |b: &mut Builder, pixel, offset: f64, weight| {
        let index = b.cast(pixel, DType::I32).and_then(|pixel| b.binary_number(Binary::Add, pixel, offset + 1.0))?;
        Ok(Tap { index: b.clamp(index, 0.0, length as f32 + 1.0)?, weight })
    };
    if !interpolates {
        return b.unary(Unary::Round, position).and_then(|pixel| Ok(vec![tap(b, pixel, 0.0, None)?]));
    }
    let before = b.unary(Unary::Floor, position)?;
    let fraction = b.binary(Binary::Sub, position, before)?;
    let rest = number_binary(b, Binary::Sub, 1.0, fraction)?;
    [tap(b, before, 0.0, Some(rest)), tap(b, before, 1.0, Some(fraction))].into_iter().collect()
}
