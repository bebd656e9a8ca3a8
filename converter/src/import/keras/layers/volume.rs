//! Layers over three spatial axes.

use quantize_graph::{Build, Error, Op, Pool, Result, ValueId, shape};

use super::activation::activate;
use super::convolution::{kept_part, refuse_groups};
use super::image::{channels_last_order, is_padded, margins};
use super::kernels_and_bias;
use crate::import::compose::{self, Descent, Sliding, Upsampling};
use crate::import::keras::call::Call;
use crate::import::keras::kind::Kind;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["Conv3D"], |call| on_volume(call, convolution).and_then(|x| activate(call, x)))
        .variables(kernels_and_bias::<1>),
    Kind::new(&["Conv3DTranspose"], |call| on_volume(call, transposed).and_then(|x| activate(call, x)))
        .variables(kernels_and_bias::<1>),
    Kind::new(&["MaxPooling3D"], |call| {
        call.keep_type().and_then(|()| on_volume(call, |call, x| pool(call, x, Pool::Max)))
    }),
    Kind::new(&["AveragePooling3D"], |call| on_volume(call, |call, x| pool(call, x, Pool::Average))),
    Kind::new(&["UpSampling3D"], |call| call.keep_type().and_then(|()| on_volume(call, upsample))),
];

/// Runs `import` on the layer's input as NDHWC, and gives its result the input's layout.
fn on_volume(call: &mut Call, import: impl FnOnce(&mut Call, ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let x = call.input()?;
    if call.rank_of(x) != 5 {
        return Err(Error::unsupported(format!("its input has {} axes, not 5", call.rank_of(x))));
    }
    let order = channels_last_order(call, x)?;
    let result = call.builder.relayout(x, &order).and_then(|x| import(call, x))?;
    call.builder.relayout(result, &shape::inverse(&order))
}

fn triple(call: &Call, name: &'static str, default: Option<[usize; 3]>) -> Result<[usize; 3]> {
    let sizes = call.sizes_or(name, 3, default.as_ref().map(|sizes| &sizes[..]))?;
    Ok([sizes[0], sizes[1], sizes[2]])
}

/// The kernel's size, its strides and its dilations.
fn window(call: &Call) -> Result<[[usize; 3]; 3]> {
    refuse_groups(call)?;
    Ok([
        triple(call, "kernel_size", None)?,
        triple(call, "strides", Some([1; 3]))?,
        triple(call, "dilation_rate", Some([1; 3]))?,
    ])
}

fn convolution(call: &mut Call, x: ValueId) -> Result<ValueId> {
    let ([size, [stride, down, across], [dilation, rows, columns]], filters) = (window(call)?, call.size("filters")?);
    let (depth, channels) = (call.length(x, 1)?, call.length(x, 4)?);
    let weights =
        call.weight(&[&size[..], &[channels, filters]].concat()).and_then(|it| call.transpose(it, &[4, 1, 2, 0, 3]))?;
    let bias = call.weight_if("use_bias", &[filters])?;
    let reached = depth.div_ceil(stride).saturating_sub(1) * stride + (size[0] - 1) * dilation + 1;
    let padding = if is_padded(call)? { reached.saturating_sub(depth) } else { 0 };
    let descent = Descent { stride, dilation, margins: [padding / 2, padding.div_ceil(2)] };
    let sliding = Sliding { stride: [down, across], dilation: [rows, columns], margins: margins(call)? };
    compose::volume_convolution(call, x, weights, bias, descent, sliding)
}

fn transposed(call: &mut Call, x: ValueId) -> Result<ValueId> {
    let ([kernel, stride, dilation], filters, shape) = (window(call)?, call.size("filters")?, call.shape_of(x));
    let extra = match call.has("output_padding").then(|| call.sizes("output_padding")).transpose()?.as_deref() {
        None => [None; 3],
        Some(&[all]) => [Some(all); 3],
        Some(&[layers, rows, columns]) => [layers, rows, columns].map(Some),
        Some(_) => return Err(call.refusal("output_padding")),
    };
    let kept = |axis: usize| {
        let span = (kernel[axis] - 1) * dilation[axis] + 1;
        kept_part(call, Some(axis), [shape[axis + 1], span, stride[axis]], extra[axis])
    };
    let [(layers, front), (rows, top), (columns, left)] = [kept(0)?, kept(1)?, kept(2)?];
    let weights = call
        .weight(&[&kernel[..], &[filters, shape[4]]].concat())
        .and_then(|it| call.transpose(it, &[3, 1, 2, 0, 4]))?;
    let bias = call.weight_if("use_bias", &[filters])?;
    let through =
        Upsampling { stride: [stride[0], 1], dilation: [dilation[0], 1], crop: [front, 0], size: [layers, 1] };
    let over = Upsampling {
        stride: [stride[1], stride[2]],
        dilation: [dilation[1], dilation[2]],
        crop: [top, left],
        size: [rows, columns],
    };
    compose::transposed_volume_convolution(call, [x, weights], bias, through, over)
}

fn pool(call: &mut Call, x: ValueId, kind: Pool) -> Result<ValueId> {
    let size = triple(call, "pool_size", None)?;
    let ([through, down, across], margins) = (triple(call, "strides", Some(size))?, margins(call)?);
    let slidings = [[through, 1], [down, across]].map(|stride| Sliding { stride, dilation: [1, 1], margins });
    compose::volume_pool(call, kind, x, size, slidings)
}

fn upsample(call: &mut Call, mut x: ValueId) -> Result<ValueId> {
    for (axis, times) in (1..).zip(triple(call, "size", None)?).filter(|(_, times)| *times > 1) {
        let mut shape = call.shape_of(x);
        let rows = call.reshape(x, &[shape[..=axis].iter().product(), shape[axis + 1..].iter().product()])?;
        shape[axis] *= times;
        x = call
            .add(Op::Tile { multiples: vec![1, times] }, &[rows])
            .and_then(|repeated| call.reshape(repeated, &shape))?;
    }
    Ok(x)
}
