//! Reads a channels-first image at positions that are computed at run time.

use itertools::iproduct;
use quantize_graph::{Binary, Build, DType, Error, Op, PadMode, Result, Unary, ValueId};

use super::{add_n, dimensions, number_binary, with_channels_last};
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
    let ([batch, channels, height, width], [_, rows, columns, _]) = (dimensions(b, x)?, dimensions(b, grid)?);
    let coordinates = b.split(grid, 3, &[1, 1])?;
    let (across, down) = (taps(b, sampling, coordinates[0], width)?, taps(b, sampling, coordinates[1], height)?);
    with_channels_last(b, x, |b, image| {
        let bordered = b.pad(image, &[[0, 0], [1, 1], [1, 1], [0, 0]], sampling.border)?;
        let pixels = b.reshape(bordered, &[batch, (height + 2) * (width + 2), channels])?;
        let terms = iproduct!(&down, &across).map(|(row, column)| {
            let start = b.binary_number(Binary::Mul, row.index, (width + 2) as f64)?;
            let at =
                b.binary(Binary::Add, start, column.index).and_then(|at| b.reshape(at, &[batch, rows, columns]))?;
            let read = b.add(Op::Gather { axis: 1, batch_dims: 1 }, &[pixels, at])?;
            let (Some(row), Some(column)) = (row.weight, column.weight) else { return Ok(read) };
            b.binary(Binary::Mul, row, column).and_then(|weight| b.binary(Binary::Mul, read, weight))
        });
        let terms = terms.collect::<Result<Vec<_>>>()?;
        add_n(b, &terms)
    })
}

struct Tap {
    /// Into the bordered image.
    index: ValueId,
    /// Absent if this is the only tap.
    weight: Option<ValueId>,
}

/// The pixels that a `coordinate` in −1..1 reads, along an axis of `length`.
fn taps(b: &mut Builder, sampling: GridSampling, coordinate: ValueId, length: usize) -> Result<Vec<Tap>> {
    let last = length as f64 - 1.0;
    let extent = if sampling.align_corners { last } else { length as f64 };
    let position = b.binary_number(Binary::Mul, coordinate, extent / 2.0)?;
    let position = b.binary_number(Binary::Add, position, last / 2.0)?;
    let position = b.clamp(position, -1.0, length as f32)?;
    let tap = |b: &mut Builder, pixel, offset: f64, weight| {
        let index = b.cast(pixel, DType::I32).and_then(|pixel| b.binary_number(Binary::Add, pixel, offset + 1.0))?;
        Ok(Tap { index: b.clamp(index, 0.0, length as f32 + 1.0)?, weight })
    };
    if !sampling.interpolates {
        return b.unary(Unary::Round, position).and_then(|pixel| Ok(vec![tap(b, pixel, 0.0, None)?]));
    }
    let before = b.unary(Unary::Floor, position)?;
    let fraction = b.binary(Binary::Sub, position, before)?;
    let rest = number_binary(b, Binary::Sub, 1.0, fraction)?;
    [tap(b, before, 0.0, Some(rest)), tap(b, before, 1.0, Some(fraction))].into_iter().collect()
}
