//! Crops and convolutions that read an image at places which the model computes.

use itertools::Itertools;
use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, PadMode, Pool, Result, Tensor, Unary, ValueId};

use super::grid_sample::{PixelReader, Place};
use super::{Margins, Slide, Sliding, compare_number, convolution, count_along, dimensions, pool, select};
use crate::import::builder::Builder;

const TO_CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
const TO_CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];

/// `0, 1, …` as floats, along `axis` of three.
fn steps(b: &mut Builder, count: usize, axis: usize) -> Result<ValueId> {
    count_along(b, count, axis, 3).and_then(|steps| b.cast(steps, DType::F32))
}

/// The four columns of `[count, 4]`, each as `[count, 1, 1]`.
fn columns(b: &mut Builder, boxes: ValueId) -> Result<Vec<ValueId>> {
    let [count, _] = dimensions(b, boxes)?;
    b.reshape(boxes, &[count, 1, 4]).and_then(|boxes| b.split(boxes, 2, &[1; 4]))
}

fn is_within(b: &mut Builder, position: ValueId, [least, most]: [f64; 2]) -> Result<ValueId> {
    let bounds = [
        compare_number(b, Comparison::GreaterEqual, position, least)?,
        compare_number(b, Comparison::LessEqual, position, most)?,
    ];
    b.binary(Binary::LogicalAnd, bounds[0], bounds[1])
}

/// With a last axis for the channels.
fn for_channels(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    super::expand_dims(b, x, -1)
}

#[derive(Clone, Copy)]
pub(crate) struct RoiAlign {
    pub size: [usize; 2],
    /// Samples along each axis of a bin. If absent, there is one for each of its pixels, rounded up.
    pub samples: Option<usize>,
    pub scale: f32,
    pub is_aligned: bool,
}

/// The means of bins in `boxes`, which are `[x, y, x, y]`, each of the channels-first image that `images` numbers.
pub(crate) fn align_regions(
    b: &mut Builder,
    x: ValueId,
    [boxes, images]: [ValueId; 2],
    align: RoiAlign,
) -> Result<ValueId> {
    let ([_, _, height, width], image) = (dimensions(b, x)?, b.relayout(x, &TO_CHANNELS_LAST)?);
    let boxes = b.binary_number(Binary::Mul, boxes, align.scale.into())?;
    let edges =
        b.binary_number(Binary::Sub, boxes, if align.is_aligned { 0.5 } else { 0.0 }).and_then(|it| columns(b, it))?;
    // Enough for a box that is half as large again as the image.
    let most = [(0, height), (1, width)]
        .map(|(axis, length)| align.samples.unwrap_or((3 * length).div_ceil(2 * align.size[axis])));
    let mut along = |axis: usize, length: usize| -> Result<[ValueId; 2]> {
        let (start, bins, most) = (edges[1 - axis], align.size[axis], most[axis]);
        let extent = b.binary(Binary::Sub, edges[3 - axis], start)?;
        let extent = if align.is_aligned { extent } else { b.binary_number(Binary::Maximum, extent, 1.0)? };
        let bin = b.binary_number(Binary::Div, extent, bins as f64)?;
        let wanted = if align.samples.is_some() { b.number(most as f64, bin) } else { b.unary(Unary::Ceil, bin)? };
        let count = b.clamp(wanted, 1.0, most as f32)?;
        let all = steps(b, bins * most, axis + 1)?;
        let (whole, sample) = (
            b.binary_number(Binary::FloorDiv, all, most as f64)?,
            b.binary_number(Binary::FloorMod, all, most as f64)?,
        );
        let part = b.binary_number(Binary::Add, sample, 0.5).and_then(|centre| b.binary(Binary::Div, centre, count))?;
        let offset = b.binary(Binary::Add, whole, part).and_then(|bins| b.binary(Binary::Mul, bins, bin))?;
        let position = b.binary(Binary::Add, start, offset)?;
        let (is_taken, is_near) =
            (b.add(Op::Compare(Comparison::Less), &[sample, wanted])?, is_within(b, position, [-1.0, length as f64])?);
        let counts = b.binary(Binary::LogicalAnd, is_taken, is_near).and_then(|counts| b.cast(counts, DType::F32))?;
        let weight =
            b.binary_number(Binary::Mul, counts, most as f64).and_then(|share| b.binary(Binary::Div, share, count))?;
        Ok([b.clamp(position, 0.0, length as f32 - 1.0)?, weight])
    };
    let ([y, down], [x, across]) = (along(0, height)?, along(1, width)?);
    let image_number = b.reshape(images, &[b.type_of(images).elements(), 1, 1])?;
    let samples = PixelReader::new(b, image, PadMode::Constant(0.0), true)?.read(b, Place { image_number, y, x })?;
    let weights = b.binary(Binary::Mul, down, across).and_then(|weights| for_channels(b, weights))?;
    let weighted = b.binary(Binary::Mul, samples, weights)?;
    let sliding = Sliding { stride: most, dilation: [1, 1], margins: Margins::VALID };
    pool(b, Pool::Average, weighted, most, sliding, [[0; 2]; 2]).and_then(|means| b.relayout(means, &TO_CHANNELS_FIRST))
}

/// TensorFlow's crops of a channels-last image. `boxes` are `[y, x, y, x]`, from 0 to 1.
pub(crate) fn crop_and_resize(
    b: &mut Builder,
    image: ValueId,
    [boxes, images]: [ValueId; 2],
    size: [usize; 2],
    interpolates: bool,
    outside: f32,
) -> Result<ValueId> {
    let ([_, height, width, _], edges) = (dimensions(b, image)?, columns(b, boxes)?);
    let mut along = |axis: usize, length: usize| -> Result<[ValueId; 2]> {
        let (last, extent) = (length as f64 - 1.0, b.binary(Binary::Sub, edges[axis + 2], edges[axis])?);
        let places = if size[axis] == 1 {
            b.literal(Tensor::new([1; 3], vec![0.5f32]))
        } else {
            steps(b, size[axis], axis + 1)?
        };
        let extent = b.binary_number(Binary::Mul, extent, last)?;
        let step = b.binary_number(Binary::Div, extent, (size[axis] as f64 - 1.0).max(1.0))?;
        let (start, offsets) = (b.binary_number(Binary::Mul, edges[axis], last)?, b.binary(Binary::Mul, places, step)?);
        let position = b.binary(Binary::Add, start, offsets)?;
        // A box that ends on the image's edge must not leave it by a rounding.
        let is_inside = is_within(b, position, [0.0, last * (1.0 + 2.0 * f64::from(f32::EPSILON))])?;
        let nearest =
            |b: &mut Builder| b.binary_number(Binary::Add, position, 0.5).and_then(|it| b.unary(Unary::Floor, it));
        Ok([if interpolates { position } else { nearest(b)? }, is_inside])
    };
    let ([y, down], [x, across]) = (along(0, height)?, along(1, width)?);
    let (image, image_number) = (b.cast(image, DType::F32)?, b.reshape(images, &[b.type_of(images).elements(), 1, 1])?);
    let crops = PixelReader::new(b, image, PadMode::Symmetric, interpolates)?.read(b, Place { image_number, y, x })?;
    let (is_inside, outside) = (
        b.binary(Binary::LogicalAnd, down, across).and_then(|it| for_channels(b, it))?,
        b.number(outside.into(), crops),
    );
    select(b, is_inside, crops, outside)
}

/// What moves and weights the taps of a deformable convolution. Both are channels-first.
pub(crate) struct Deformation {
    /// For each group and each tap, y and then x.
    pub offsets: ValueId,
    pub mask: Option<ValueId>,
    pub groups: usize,
}

/// Channels-first, with weights `[out, in / groups, rows, columns]`. The taps are read, and then convolved as a row.
pub(crate) fn deformable_convolution(
    b: &mut Builder,
    [x, weights]: [ValueId; 2],
    bias: Option<ValueId>,
    slides: &[Slide],
    Deformation { offsets, mask, groups }: Deformation,
) -> Result<ValueId> {
    let ([batch, channels, _, _], [outputs, depth, _, _], [_, _, rows, columns]) =
        (dimensions(b, x)?, dimensions(b, weights)?, dimensions(b, offsets)?);
    let (&[down, across], true) = (slides, channels.is_multiple_of(groups)) else {
        return Err(Error::unsupported("it needs an image whose channels make its groups"));
    };
    let (taps, pixels) = (down.kernel * across.kernel, rows * columns);
    let mut by_pixel = |x: ValueId, parts: usize| {
        let x = b.relayout(x, &TO_CHANNELS_LAST).and_then(|x| b.reshape(x, &[batch, pixels, groups * taps, parts]))?;
        let part = |(group, part): (usize, usize)| {
            b.slice(x, &[0, 0, group * taps, part], &[batch, pixels, taps, 1])
                .and_then(|it| b.reshape(it, &[batch, pixels, taps]))
        };
        (0..groups).cartesian_product(0..parts).map(part).collect::<Result<Vec<_>>>()
    };
    let (offsets, masks) = (by_pixel(offsets, 2)?, mask.map(|mask| by_pixel(mask, 1)).transpose()?);
    super::table_size(&[pixels, taps])?;
    let usual = |slide: Slide, place: &dyn Fn(usize, usize) -> [usize; 2]| {
        let position = |(pixel, tap)| {
            let [pixel, tap] = place(pixel, tap);
            (pixel * slide.stride + tap * slide.dilation) as f32 - slide.pads[0] as f32
        };
        Tensor::new([1, pixels, taps], (0..pixels).cartesian_product(0..taps).map(position).collect())
    };
    let usual_y = b.literal(usual(down, &|pixel, tap| [pixel / columns, tap / across.kernel]));
    let usual_x = b.literal(usual(across, &|pixel, tap| [pixel % columns, tap % across.kernel]));
    let (image, image_number, mut read) = (b.relayout(x, &TO_CHANNELS_LAST)?, count_along(b, batch, 0, 3)?, Vec::new());
    for (group, image) in b.split(image, 3, &vec![channels / groups; groups])?.into_iter().enumerate() {
        let (y, x) = (
            b.binary(Binary::Add, offsets[2 * group], usual_y)?,
            b.binary(Binary::Add, offsets[2 * group + 1], usual_x)?,
        );
        let values = PixelReader::new(b, image, PadMode::Constant(0.0), true)?.read(b, Place { image_number, y, x })?;
        let gains = masks.as_ref().map(|masks| for_channels(b, masks[group])).transpose()?;
        read.push(gains.map_or(Ok(values), |gains| b.binary(Binary::Mul, values, gains))?);
    }
    let weights = b.relayout(weights, &TO_CHANNELS_LAST).and_then(|it| b.reshape(it, &[outputs, 1, taps, depth]))?;
    let sliding = Sliding { stride: [1, 1], dilation: [1, 1], margins: Margins::VALID };
    let sums = b.concat(&read, 3).and_then(|taps| convolution(b, taps, weights, bias, sliding))?;
    b.reshape(sums, &[batch, rows, columns, outputs]).and_then(|sums| b.relayout(sums, &TO_CHANNELS_FIRST))
}
