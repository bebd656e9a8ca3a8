//! Convolutions over one or two axes.

use quantize_graph::{Build, Result, ValueId};

use super::activation::activate;
use super::image::{Image, is_padded, margins};
use super::kernels_and_bias;
use crate::import::compose::{self, Margins, Sliding, Upsampling};
use crate::import::keras::call::Call;
use crate::import::keras::kind::Kind;
use crate::import::keras::version::Habit;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["Conv1D", "Conv2D"], |call| activated(call, convolution)).variables(kernels_and_bias::<1>),
    Kind::new(&["DepthwiseConv1D", "DepthwiseConv2D"], |call| activated(call, depthwise))
        .variables(kernels_and_bias::<1>),
    Kind::new(&["SeparableConv1D", "SeparableConv2D"], |call| activated(call, separable))
        .variables(kernels_and_bias::<2>),
    Kind::new(&["Conv1DTranspose", "Conv2DTranspose"], |call| activated(call, transposed))
        .variables(kernels_and_bias::<1>),
];

/// The activation sees the layer's own layout, which matters to a softmax.
fn activated(call: &mut Call, import: fn(&mut Call, Image) -> Result<ValueId>) -> Result<ValueId> {
    let convolved = Image::apply(call, import)?;
    activate(call, convolved)
}

fn convolution(call: &mut Call, image: Image) -> Result<ValueId> {
    let (filters, groups) = (call.size("filters")?, call.sizes_or("groups", 1, Some(&[1]))?[0]);
    let (size, sliding) = sliding(call, image)?;
    let weights = kernel(call, image, size, [image.channels / groups, filters])?;
    let weights = call.transpose(weights, &[3, 0, 1, 2])?;
    let bias = call.weight_if("use_bias", &[filters])?;
    compose::convolution(call, image.value, weights, bias, sliding)
}

fn depthwise(call: &mut Call, image: Image) -> Result<ValueId> {
    let (weights, sliding) = depthwise_kernel(call, image)?;
    let bias = call.weight_if("use_bias", &[call.length(weights, 3)?])?;
    compose::depthwise(call, image.value, weights, bias, sliding)
}

fn separable(call: &mut Call, image: Image) -> Result<ValueId> {
    let (weights, sliding) = depthwise_kernel(call, image)?;
    let filtered = compose::depthwise(call, image.value, weights, None, sliding)?;
    let filters = call.size("filters")?;
    let weights = kernel(call, image, [1, 1], [call.length(filtered, 3)?, filters])?;
    let weights = call.transpose(weights, &[3, 0, 1, 2])?;
    let bias = call.weight_if("use_bias", &[filters])?;
    compose::convolution(
        call,
        filtered,
        weights,
        bias,
        Sliding { stride: [1, 1], dilation: [1, 1], margins: Margins::VALID },
    )
}

fn depthwise_kernel(call: &mut Call, image: Image) -> Result<(ValueId, Sliding)> {
    refuse_groups(call)?;
    let (multiplier, (size, sliding)) = (call.size("depth_multiplier")?, sliding(call, image)?);
    let weights = kernel(call, image, size, [image.channels, multiplier])?;
    Ok((call.reshape(weights, &[1, size[0], size[1], image.channels * multiplier])?, sliding))
}

fn transposed(call: &mut Call, image: Image) -> Result<ValueId> {
    refuse_groups(call)?;
    let filters = call.size("filters")?;
    let (kernel_size, Sliding { stride, dilation, .. }) = sliding(call, image)?;
    let extra = match call.has("output_padding").then(|| call.sizes("output_padding")).transpose()?.as_deref() {
        None => None,
        Some(&[both]) => Some([if image.axes == 1 { 0 } else { both }, both]),
        Some(&[rows, columns]) if image.axes == 2 => Some([rows, columns]),
        Some(_) => return Err(call.refusal("output_padding")),
    };
    let kept = |axis: usize| {
        let span = (kernel_size[axis] - 1) * dilation[axis] + 1;
        kept_part(
            call,
            (axis + image.axes).checked_sub(2),
            [image.size[axis], span, stride[axis]],
            extra.map(|it| it[axis]),
        )
    };
    let [(rows, top), (columns, left)] = [kept(0)?, kept(1)?];
    let weights = kernel(call, image, kernel_size, [filters, image.channels])?;
    let weights = call.transpose(weights, &[2, 0, 1, 3])?;
    let bias = call.weight_if("use_bias", &[filters])?;
    let upsampling = Upsampling { stride, dilation, crop: [top, left], size: [rows, columns] };
    compose::transposed_convolution(call, image.value, weights, bias, upsampling)
}

/// The length of a transposed convolution's result along a spatial `axis` of the source, and how much is cropped before it.
pub(super) fn kept_part(
    call: &Call,
    axis: Option<usize>,
    [length, span, stride]: [usize; 3],
    extra: Option<usize>,
) -> Result<(usize, usize)> {
    let (is_padded, is_first, last) = (is_padded(call)?, call.is_channels_first()?, length.saturating_sub(1) * stride);
    let stated = match (is_padded, extra) {
        (true, None) => stride,
        (true, Some(extra)) => span % 2 + extra,
        (false, None) => span.max(stride),
        (false, Some(extra)) => span + extra,
    };
    // A layer that was first built for another size records shapes that no output padding explains.
    let least = if is_padded { span % 2 } else { span };
    let size = match axis.and_then(|axis| recorded_last_step(call, 1 + usize::from(is_first) + axis, stride)) {
        Some(recorded) if extra.is_none() && (least..least + stride).contains(&recorded) => last + recorded,
        _ => last + stated,
    };
    Ok((size, (last + span).saturating_sub(size) / 2))
}

/// How much a transposed convolution gave along `axis` from its last step on, by the recorded shapes. That is all there is
/// to show an `output_padding` which the config leaves out.
fn recorded_last_step(call: &Call, axis: usize, stride: usize) -> Option<usize> {
    if !call.follows(Habit::OmitsOutputPadding) {
        return None;
    }
    let input = (*call.recorded().input.as_ref()?.get(axis)?)?;
    let output = (*call.recorded().output.as_ref()?.get(axis)?)?;
    output.checked_sub(input.checked_sub(1)?.checked_mul(stride)?)
}

/// Keras 2 writes `groups` for every convolution, even those that have none.
pub(super) fn refuse_groups(call: &Call) -> Result<()> {
    if call.integer_or("groups", 1)? == 1 { Ok(()) } else { Err(call.refusal("groups")) }
}

/// The kernel's size, and how it moves.
fn sliding(call: &Call, image: Image) -> Result<([usize; 2], Sliding)> {
    let size = image.pair(call, "kernel_size", None)?;
    let (stride, dilation) =
        (image.pair(call, "strides", Some([1, 1]))?, image.pair(call, "dilation_rate", Some([1, 1]))?);
    let margins = match call.text("padding", "valid")? {
        "causal" if image.axes == 1 => Margins::Explicit([[0, 0], [(size[1] - 1) * dilation[1], 0]]),
        _ => margins(call)?,
    };
    Ok((size, Sliding { stride, dilation, margins }))
}

/// The next variable, as `[height, width]` and then the two axes of `channels`.
fn kernel(call: &mut Call, image: Image, size: [usize; 2], channels: [usize; 2]) -> Result<ValueId> {
    let shape = [size, channels].concat();
    let weights = call.weight(&shape[2 - image.axes..])?;
    call.reshape(weights, &shape)
}
