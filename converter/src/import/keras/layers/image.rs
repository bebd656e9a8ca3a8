//! Pooling, and the way to NHWC and back that convolutions and resizing share with it.

use quantize_graph::{Binary, Build, DType, Error, Pool, Reduction, Result, ValueId, shape};

use super::dense::zero_where_masked;
use crate::import::compose::{self, Margins, Sliding, expand_dims, squeeze};
use crate::import::keras::call::Call;
use crate::import::keras::kind::Kind;
use crate::import::keras::version::Habit;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["MaxPooling1D", "MaxPooling2D"], |call| pool(call, Pool::Max)),
    Kind::new(&["AveragePooling1D", "AveragePooling2D"], |call| pool(call, Pool::Average)),
    Kind::new(&["GlobalMaxPooling1D", "GlobalMaxPooling2D", "GlobalMaxPooling3D"], |call| {
        global_pool(call, Reduction::Max)
    }),
    Kind::new(&["GlobalAveragePooling2D", "GlobalAveragePooling3D"], |call| global_pool(call, Reduction::Mean)),
    Kind::new(&["GlobalAveragePooling1D"], masked_average),
];

/// An image or a sequence as NHWC. A sequence is an image of one row.
#[derive(Clone, Copy)]
pub(in crate::import::keras) struct Image {
    pub value: ValueId,
    /// Spatial axes in the source: 1 or 2.
    pub axes: usize,
    pub size: [usize; 2],
    pub channels: usize,
}

impl Image {
    /// Runs `import` on the layer's input as NHWC, and gives its result the input's layout.
    pub fn apply(call: &mut Call, import: impl FnOnce(&mut Call, Image) -> Result<ValueId>) -> Result<ValueId> {
        Self::apply_in(call, call.is_channels_first()?, import)
    }

    /// Like [`Self::apply`], where the options do not state the layout.
    pub fn apply_in(
        call: &mut Call,
        channels_first: bool,
        import: impl FnOnce(&mut Call, Image) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let (x, axes) = (call.input()?, if call.layer.class.contains("1D") { 1 } else { 2 });
        if call.rank_of(x) != axes + 2 {
            return Err(Error::unsupported(format!("its input has {} axes, not {}", call.rank_of(x), axes + 2)));
        }
        let order = order_from(channels_first, axes + 2);
        let x = call.builder.relayout(x, &order)?;
        let value = if axes == 1 { expand_dims(call, x, 1)? } else { x };
        let shape = call.shape_of(value);
        let result = import(call, Image { value, axes, size: [shape[1], shape[2]], channels: shape[3] })?;
        let result = if axes == 1 { squeeze(call, result, &[1])? } else { result };
        call.builder.relayout(result, &shape::inverse(&order))
    }

    /// An option with one size for each spatial axis, as height and width.
    pub fn pair(&self, call: &Call, names: &'static str, default: Option<[usize; 2]>) -> Result<[usize; 2]> {
        let sizes = call.sizes_or(names, self.axes, default.as_ref().map(|pair| &pair[2 - self.axes..]))?;
        Ok(if self.axes == 1 { [1, sizes[0]] } else { [sizes[0], sizes[1]] })
    }
}

/// The transpose that puts the channels of `x` last.
pub(super) fn channels_last_order(call: &Call, x: ValueId) -> Result<Vec<usize>> {
    Ok(order_from(call.is_channels_first()?, call.rank_of(x)))
}

fn order_from(channels_first: bool, rank: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..rank).collect();
    if channels_first && rank > 2 {
        order[1..].rotate_left(1);
    }
    order
}

/// The axes of `x` other than the batch and the channels.
pub(super) fn spatial_axes(call: &Call, x: ValueId) -> Result<Vec<usize>> {
    Ok(channels_last_order(call, x)?.into_iter().take(call.rank_of(x).saturating_sub(1)).skip(1).collect())
}

pub(super) fn is_padded(call: &Call) -> Result<bool> {
    match call.text("padding", "valid")? {
        "same" => Ok(true),
        "valid" => Ok(false),
        _ => Err(call.refusal("padding")),
    }
}

pub(super) fn margins(call: &Call) -> Result<Margins> {
    Ok(if is_padded(call)? { Margins::Same } else { Margins::VALID })
}

pub(in crate::import::keras) fn pool(call: &mut Call, kind: Pool) -> Result<ValueId> {
    if kind == Pool::Max {
        call.keep_type()?;
    }
    Image::apply(call, |call, image| {
        let size = image.pair(call, "pool_size", None)?;
        let sliding =
            Sliding { stride: image.pair(call, "strides", Some(size))?, dilation: [1, 1], margins: margins(call)? };
        compose::pool(call, kind, image.value, size, sliding, [[0; 2]; 2])
    })
}

fn global_pool(call: &mut Call, kind: Reduction) -> Result<ValueId> {
    let dtype = call.input_dtype()?;
    if kind == Reduction::Max {
        call.give_type(dtype);
    } else if !dtype.is_float() && call.follows(Habit::AveragesInIntegers) {
        return Err(Error::unsupported(format!("averaging in {dtype} is not supported; cast first")));
    }
    let x = call.input()?;
    call.reduce(kind, x, &spatial_axes(call, x)?, call.flag("keepdims", false)?)
}

fn masked_average(call: &mut Call) -> Result<ValueId> {
    let Some(mask) = call.mask()?.known()? else { return global_pool(call, Reduction::Mean) };
    if call.is_channels_first()? {
        return Err(call.refusal("data_format"));
    }
    let (x, keep_dims) = (call.input()?, call.flag("keepdims", false)?);
    let kept = zero_where_masked(call, x, mask)?;
    let total = call.reduce(Reduction::Sum, kept, &[1], keep_dims)?;
    let counted = expand_dims(call, mask, -1).and_then(|mask| call.cast(mask, DType::F32))?;
    let count = call.reduce(Reduction::Sum, counted, &[1], keep_dims)?;
    call.binary(Binary::Div, total, count)
}
