//! Convolutions and pools of one to three dimensions, on tensors whose channels come first.

use quantize_graph::{Build, DType, Error, Pool, Reduction, Result, Tensor, ValueId, shape};

use super::{
    Descent, Margins, Sliding, Upsampling, convolution, depthwise, dimensions, pool, table_size,
    transposed_convolution, transposed_volume_convolution, volume_convolution,
};
use crate::import::builder::Builder;

/// `[batch, channels, ..]` to `[batch, .., channels]`.
fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// Runs `apply` on `x` with its channels last. A sequence is shown to it as an image of one row.
pub(crate) fn with_channels_last(
    b: &mut Builder,
    x: ValueId,
    apply: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let order = channels_last(spatial_sizes(b, x)?.len() + 2);
    let image = b.relayout(x, &order).and_then(|x| as_image(b, x))?;
    let mut result = apply(b, image)?;
    if let (3, &[batch, _, length, channels]) = (order.len(), &b.shape_of(result)[..]) {
        result = b.reshape(result, &[batch, length, channels])?;
    }
    b.relayout(result, &shape::inverse(&order))
}

/// Gives a channels-last sequence, or its kernel, a height of 1.
fn as_image(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    match b.shape_of(x)[..] {
        [batch, length, channels] => b.reshape(x, &[batch, 1, length, channels]),
        _ => Ok(x),
    }
}

/// The sizes of the axes after the batch and the channels.
pub(crate) fn spatial_sizes(b: &Builder, x: ValueId) -> Result<Vec<usize>> {
    match b.shape_of(x) {
        shape if shape.contains(&0) => Err(Error::unsupported(format!("its operand of shape {shape:?} is empty"))),
        shape if (3..=5).contains(&shape.len()) => Ok(shape[2..].to_vec()),
        shape => Err(Error::unsupported(format!("it needs 3 to 5 axes, but has an operand of shape {shape:?}"))),
    }
}

/// How a kernel slides along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Slide {
    pub length: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
}

impl Slide {
    /// Along an axis of size 1, which only makes the tensor an image.
    pub const STILL: Self = Self { length: 1, kernel: 1, stride: 1, dilation: 1, pads: [0, 0] };

    pub fn span(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// How many positions the kernel takes.
    pub fn steps(&self) -> Result<usize> {
        let room = (self.length + self.pads[0] + self.pads[1]).checked_sub(self.span());
        let misfit = || Error::model(format!("a window of {} does not fit {} pixels", self.span(), self.length));
        room.map(|room| room / self.stride + 1).ok_or_else(misfit)
    }

    /// The padding, in all, that `steps` positions of the kernel need.
    pub fn padding_for(&self, steps: usize) -> usize {
        ((steps - 1) * self.stride + self.span()).saturating_sub(self.length)
    }
}

/// The last two of `slides`, as the height and width of an image.
fn plane(slides: &[Slide]) -> [Slide; 2] {
    [2, 1].map(|from_end| slides.len().checked_sub(from_end).map_or(Slide::STILL, |axis| slides[axis]))
}

fn sliding(plane: [Slide; 2]) -> Sliding {
    Sliding {
        stride: plane.map(|slide| slide.stride),
        dilation: plane.map(|slide| slide.dilation),
        margins: Margins::Explicit(plane.map(|slide| slide.pads)),
    }
}

/// Weights are `[out, in / groups, ..kernel]`.
pub(crate) fn convolve_channels_first(
    b: &mut Builder,
    [x, weights]: [ValueId; 2],
    bias: Option<ValueId>,
    slides: &[Slide],
    groups: usize,
) -> Result<ValueId> {
    let (channels, depth) = (b.shape_of(x)[1], b.shape_of(weights)[1]);
    if groups * depth != channels {
        return Err(Error::model(format!("{groups} groups of {depth} channels do not fit an input with {channels}")));
    }
    let weights = b.relayout(weights, &channels_last(slides.len() + 2)).and_then(|weights| as_image(b, weights))?;
    with_channels_last(b, x, |b, x| match slides.len() {
        3 => {
            let Slide { stride, dilation, pads: margins, .. } = slides[0];
            let weights = b.relayout(weights, &[0, 2, 3, 1, 4])?;
            volume_convolution(b, x, weights, bias, Descent { stride, dilation, margins }, sliding(plane(slides)))
        }
        _ if groups > 1 && depth == 1 => {
            let weights = b.relayout(weights, &[3, 1, 2, 0])?;
            depthwise(b, x, weights, bias, sliding(plane(slides)))
        }
        _ => convolution(b, x, weights, bias, sliding(plane(slides))),
    })
}

/// A transposed convolution, whose weights are `[in, out / groups, ..kernel]`. Along each axis, `kept` says where the
/// output starts within the full result, and its length.
pub(crate) fn upsample_channels_first(
    b: &mut Builder,
    [x, weights]: [ValueId; 2],
    bias: Option<ValueId>,
    slides: &[Slide],
    kept: &[(usize, usize)],
    groups: usize,
) -> Result<ValueId> {
    let (channels, outputs) = (b.shape_of(x)[1], b.shape_of(weights)[1]);
    if channels != b.shape_of(weights)[0] || channels % groups != 0 {
        return Err(Error::model(format!("its weights and {groups} groups do not fit {channels} channels")));
    }
    let Sliding { stride, dilation, .. } = sliding(plane(slides));
    let [down, across] = [2, 1].map(|from_end| kept.len().checked_sub(from_end).map_or((0, 1), |axis| kept[axis]));
    let upsampling = Upsampling { stride, dilation, crop: [down.0, across.0], size: [down.1, across.1] };
    if let [Slide { stride, dilation, .. }, _, _] = *slides {
        if groups > 1 {
            return Err(Error::unsupported("a 3-D convolution with groups is not supported"));
        }
        let through =
            Upsampling { stride: [stride, 1], dilation: [dilation, 1], crop: [kept[0].0, 0], size: [kept[0].1, 1] };
        let weights = b.relayout(weights, &[1, 3, 4, 2, 0])?;
        return with_channels_last(b, x, |b, x| {
            transposed_volume_convolution(b, [x, weights], bias, through, upsampling)
        });
    }
    let [rows, columns] = plane(slides).map(|slide| slide.kernel);
    let weights = b.reshape(weights, &[groups, channels / groups, outputs, rows, columns])?;
    let weights = b.relayout(weights, &[0, 2, 3, 4, 1])?;
    let weights = b.reshape(weights, &[groups * outputs, rows, columns, channels / groups])?;
    with_channels_last(b, x, |b, x| transposed_convolution(b, x, weights, bias, upsampling))
}

/// Sums the windows `[batch, channels · taps, windows]` into the image that `slides` go over: a transposed convolution of
/// each channel, with a one for each tap.
pub(crate) fn fold_windows(b: &mut Builder, x: ValueId, slides: &[Slide]) -> Result<ValueId> {
    let [batch, depth, _] = dimensions(b, x)?;
    let kernel = slides.iter().map(|slide| slide.kernel).collect::<Vec<_>>();
    let taps = table_size(&kernel)?;
    let ones = (0..table_size(&[taps, taps])?).map(|at| f64::from(u8::from(at / taps == at % taps)));
    let weights = b.literal(Tensor::from_f64(DType::F32, [&[taps, 1], &kernel[..]].concat(), ones));
    let over_windows =
        slides.iter().map(|slide| Ok(Slide { length: slide.steps()?, ..*slide })).collect::<Result<Vec<_>>>()?;
    let with_lengths = |leading: [usize; 2], slides: &[Slide]| {
        leading.into_iter().chain(slides.iter().map(|slide| slide.length)).collect::<Vec<_>>()
    };
    let planes = b.reshape(x, &with_lengths([batch * (depth / taps), taps], &over_windows))?;
    let kept = slides.iter().map(|slide| (slide.pads[0], slide.length)).collect::<Vec<_>>();
    let sums = upsample_channels_first(b, [planes, weights], None, &over_windows, &kept, 1)?;
    b.reshape(sums, &with_lengths([batch, depth / taps], slides))
}

/// A pool over the whole of each channel.
pub(crate) fn global(b: &mut Builder, kind: Reduction, x: ValueId) -> Result<ValueId> {
    b.reduce(kind, x, &(2..b.rank_of(x)).collect::<Vec<_>>(), true)
}

pub(crate) fn pool_channels_first(
    b: &mut Builder,
    x: ValueId,
    kind: Pool,
    slides: &[Slide],
    rounds_up: bool,
    counts_pads: bool,
) -> Result<ValueId> {
    let pool_plane = |b: &mut Builder, x, stated: [Slide; 2]| {
        let [rows, columns] = stated.map(|slide| match b.has_open_sizes() && (kind == Pool::Max || !rounds_up) {
            true => for_any_length(slide, rounds_up),
            false => trimmed(slide, rounds_up),
        });
        let needed = [rows?, columns?];
        let overhangs = (0..2).any(|axis| stated[axis].dilation > 1 && needed[axis].pads[1] > stated[axis].pads[1]);
        if counts_pads && overhangs {
            // ONNX's reference implementation and ONNX Runtime give different results for it.
            return Err(Error::unsupported("dilations, ceil_mode and count_include_pad are not supported together"));
        }
        let counted = |axis: usize| [stated[axis].pads[0], stated[axis].pads[1].min(needed[axis].pads[1])];
        let counted = if counts_pads { [0, 1].map(counted) } else { [[0; 2]; 2] };
        pool(b, kind, x, stated.map(|slide| slide.kernel), sliding(needed), counted)
    };
    with_channels_last(b, x, |b, x| {
        let [batch, depth, height, width, channels] = b.shape_of(x)[..] else {
            return pool_plane(b, x, plane(slides));
        };
        // A volume is pooled layer by layer, and then across its layers.
        let layers = b.reshape(x, &[batch * depth, height, width, channels])?;
        let layers = pool_plane(b, layers, plane(slides))?;
        let [_, height, width, _] = dimensions(b, layers)?;
        let columns = b.reshape(layers, &[batch, depth, height * width, channels])?;
        let pooled = pool_plane(b, columns, [slides[0], Slide::STILL])?;
        b.reshape(pooled, &[batch, b.shape_of(pooled)[1], height, width, channels])
    })
}

/// `slide` with padding that suits every length, unless rounding up may start a window past the image.
fn for_any_length(slide: Slide, rounds_up: bool) -> Result<Slide> {
    let [before, after] = slide.pads;
    match rounds_up {
        false => Ok(slide),
        true if after + slide.stride <= slide.span() => Ok(Slide { pads: [before, after + slide.stride - 1], ..slide }),
        true => trimmed(slide, rounds_up),
    }
}

/// `slide` with just the padding at its end that its last window reaches.
fn trimmed(slide: Slide, rounds_up: bool) -> Result<Slide> {
    let Slide { length, stride, pads: [before, after], .. } = slide;
    let slack = if rounds_up { stride - 1 } else { 0 };
    let room = (length + before + after + slack).checked_sub(slide.span());
    let room =
        room.ok_or_else(|| Error::model(format!("a window of {} does not fit {length} pixels", slide.span())))?;
    let mut steps = room / stride + 1;
    // Rounding up never adds a window that starts past the image.
    if rounds_up && (steps - 1) * stride >= length + before {
        steps -= 1;
    }
    Ok(Slide { pads: [before, slide.padding_for(steps).saturating_sub(before)], ..slide })
}
