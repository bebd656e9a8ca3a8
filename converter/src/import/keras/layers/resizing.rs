//! Layers and ops that change the size of an image.

use quantize_graph::{Binary, Build, DType, Error, Op, PadMode, Resize, Result, TensorType, Unary, ValueId};

use super::image::Image;
use crate::import::compose::{Filter, ImageResizing};
use crate::import::keras::call::Call;
use crate::import::keras::kind::Kind;
use crate::import::keras::network::Network;
use crate::import::keras::recorded::{self, Recorded};
use crate::import::keras::version::Habit;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["UpSampling1D", "UpSampling2D"], upsample),
    Kind::new(&["Resizing"], resizing),
    Kind::new(&["CenterCrop"], center_crop),
    Kind::new(&["ops.Resize"], resize_op),
    Kind::new(&["tf.image.resize"], tensorflow_resize),
];

/// Grey, colour, and colour with alpha.
const MOST_CHANNELS_OF_A_PICTURE: usize = 4;
/// TFLite's weighted sum of equal bytes may fall just short of them, and must not be truncated to the one below.
const NUDGE: f64 = 1e-4;

fn upsample(call: &mut Call) -> Result<ValueId> {
    let kind = interpolation(call, "nearest")?;
    let from_corner = kind == Filter::Linear && upsamples_from_corner(call)?;
    let resized = Image::apply(call, |call, image| {
        let factor = image.pair(call, "size", None)?;
        let size = [0, 1].map(|axis| image.size[axis] * factor[axis]);
        if from_corner {
            let op = Op::Resize { kind: Resize::Bilinear, size, align_corners: false, half_pixel_centers: false };
            return call.add(op, &[image.value]);
        }
        resample(call, image.value, kind, size)
    })?;
    with_type_of_input(call, resized, kind)
}

fn upsamples_from_corner(call: &Call) -> Result<bool> {
    if call.follows(Habit::MayUpsampleFromTheCorner) && !is_after_tensorflow_1_14(call.context.network) {
        return Err(Error::unsupported(
            "TensorFlow 1.15 changed bilinear upsampling, and the file does not say if it is older; \
             export it from the TensorFlow that trained it",
        ));
    }
    Ok(call.follows(Habit::UpsamplesFromTheCorner))
}

/// Whether the config has what only later releases write: `ragged`, or the usual initializer without a `dtype`.
fn is_after_tensorflow_1_14(network: &Network) -> bool {
    network.layers.iter().any(|layer| {
        let initializer = layer.config.get("kernel_initializer");
        let is_usual = initializer.get("class_name").text() == Some("GlorotUniform");
        !layer.config.get("ragged").is_none() || (is_usual && initializer.get("config").get("dtype").is_none())
    })
}

/// In `predict`, the layer casts its input to its own `dtype`, so bytes become floats before they are resized.
fn resizing(call: &mut Call) -> Result<ValueId> {
    call.ignore("training|bounding_box_format");
    let (size, kind) = ([call.size("height")?, call.size("width")?], interpolation(call, "bilinear")?);
    let resized = Image::apply(call, |call, image| fit(call, image, kind, size))?;
    match call.integer_dtype()? {
        Some(dtype) => whole_pixels(call, resized, dtype),
        None => Ok(resized),
    }
}

fn resize_op(call: &mut Call) -> Result<ValueId> {
    let (size, kind) = (stated_size(call)?, interpolation(call, "bilinear")?);
    let is_first = if call.has("data_format") { call.is_channels_first()? } else { setting_is_first(call, size)? };
    let resized = Image::apply_in(call, is_first, |call, image| fit(call, image, kind, size))?;
    with_type_of_input(call, resized, kind)
}

fn tensorflow_resize(call: &mut Call) -> Result<ValueId> {
    let (bounds, kind) = (stated_size(call)?, interpolation(call, "bilinear")?);
    let resized = Image::apply(call, |call, image| {
        let size = if call.flag("preserve_aspect_ratio", false)? { largest_within(image.size, bounds) } else { bounds };
        resample(call, image.value, kind, size)
    })?;
    with_type_of_input(call, resized, kind)
}

fn center_crop(call: &mut Call) -> Result<ValueId> {
    call.ignore("training|bounding_box_format");
    let size = [call.size("height")?, call.size("width")?];
    let cropped = Image::apply(call, |call, image| {
        if size[0] <= image.size[0] && size[1] <= image.size[1] {
            return middle(call, image, size);
        }
        if call.integer_dtype()?.is_some() {
            return Err(call.refusal("dtype"));
        }
        let cropped = crop_to_proportions(call, image, size)?;
        resample(call, cropped, Filter::Linear, size)
    })?;
    call.cast(cropped, call.integer_dtype()?.unwrap_or(DType::F32))
}

fn stated_size(call: &Call) -> Result<[usize; 2]> {
    let size = call.sizes_or("size", 2, None)?;
    Ok([size[0], size[1]])
}

fn interpolation(call: &Call, default: &'static str) -> Result<Filter> {
    Filter::named(call.text("interpolation|method", default)?).ok_or_else(|| call.refusal("interpolation|method"))
}

/// Whether Keras's global `image_data_format` was `channels_first`. No file states it.
fn setting_is_first(call: &mut Call, size: [usize; 2]) -> Result<bool> {
    if let Some(is_first) = layout_of_result(call.recorded(), size) {
        return Ok(is_first);
    }
    let (network, x) = (call.context.network, call.input()?);
    let moves_axes = network.layers.iter().any(|layer| {
        matches!(&layer.class[..], "Permute" | "Reshape" | "ops.Reshape" | "ops.Swapaxes" | "ops.Transpose")
    });
    let looks_first = match call.shape_of(x)[..] {
        [_, first, _, last] => first <= MOST_CHANNELS_OF_A_PICTURE && last > MOST_CHANNELS_OF_A_PICTURE,
        _ => false,
    };
    match (network.has_layers_in("channels_first"), network.has_layers_in("channels_last")) {
        (true, false) if !moves_axes => Ok(true),
        (false, true) => Ok(false),
        (false, false) if !looks_first => Ok(false),
        _ => Err(Error::unsupported(
            "it follows Keras's global image_data_format, which the file does not hold; give it a data_format",
        )),
    }
}

/// Whether the recorded shapes have the channels first, if they fit only one layout.
fn layout_of_result(shapes: &Recorded, [rows, columns]: [usize; 2]) -> Option<bool> {
    let (&[batch, first, _, last], output) = (&shapes.input.as_ref()?[..], shapes.output.as_ref()?) else {
        return None;
    };
    let fits_first = recorded::agree(output, &[batch, first, Some(rows), Some(columns)]);
    let fits_last = recorded::agree(output, &[batch, Some(rows), Some(columns), last]);
    (fits_first != fits_last).then_some(fits_first)
}

/// Resizes, after cropping or padding to the proportions of `size` if the options ask for that.
fn fit(call: &mut Call, image: Image, kind: Filter, size: [usize; 2]) -> Result<ValueId> {
    call.ignore("fill_mode|fill_value");
    let x = match (call.flag("crop_to_aspect_ratio", false)?, call.flag("pad_to_aspect_ratio", false)?) {
        (false, false) => image.value,
        (true, false) => crop_to_proportions(call, image, size)?,
        (false, true) => pad_to_proportions(call, image, size)?,
        (true, true) => return Err(call.refusal("pad_to_aspect_ratio")),
    };
    resample(call, x, kind, size)
}

/// The height that gives the image's width the proportions of `size`, and the width that does so for its height.
/// Keras works them out in float32, and rounds down.
fn proportional([height, width]: [usize; 2], [rows, columns]: [usize; 2]) -> [usize; 2] {
    let scaled = |length: usize, by: usize, over: usize| (length.saturating_mul(by) as f32 / over as f32) as usize;
    [scaled(width, rows, columns), scaled(height, columns, rows)].map(|length| length.min(TensorType::MAX_ELEMENTS))
}

fn crop_to_proportions(call: &mut Call, image: Image, size: [usize; 2]) -> Result<ValueId> {
    let wanted = proportional(image.size, size);
    middle(call, image, [0, 1].map(|axis| wanted[axis].max(1).min(image.size[axis])))
}

/// Both sides get the same margin, so an odd difference is a pixel short.
fn pad_to_proportions(call: &mut Call, image: Image, size: [usize; 2]) -> Result<ValueId> {
    if call.text("fill_mode", "constant")? != "constant" {
        return Err(call.refusal("fill_mode"));
    }
    let wanted = proportional(image.size, size);
    let [rows, columns] = [0, 1].map(|axis| [wanted[axis].saturating_sub(image.size[axis]) / 2; 2]);
    let filler = PadMode::Constant(call.number_or("fill_value", 0.0)? as f32);
    call.pad(image.value, &[[0, 0], rows, columns, [0, 0]], filler)
}

/// The size with the proportions of `size` that just fits `bounds`.
fn largest_within(size: [usize; 2], bounds: [usize; 2]) -> [usize; 2] {
    let [down, across] = [0, 1].map(|axis| bounds[axis] as f32 / size[axis] as f32);
    size.map(|length| (down.min(across) * length as f32).round_ties_even() as usize)
}

/// `size` is no larger than the image.
fn middle(call: &mut Call, image: Image, size: [usize; 2]) -> Result<ValueId> {
    let rows = call.narrow(image.value, 1, (image.size[0] - size[0]) / 2, size[0])?;
    call.narrow(rows, 2, (image.size[1] - size[1]) / 2, size[1])
}

fn resample(call: &mut Call, x: ValueId, kind: Filter, size: [usize; 2]) -> Result<ValueId> {
    let kind = match (kind, call.flag("antialias", false)?) {
        (Filter::Nearest, _) => Resize::Nearest,
        (Filter::Linear, false) => Resize::Bilinear,
        (filter, antialias) => return ImageResizing::centred(filter, antialias).apply(call.builder, x, size),
    };
    if call.shape_of(x)[1..3] == size {
        return Ok(x);
    }
    call.add(Op::Resize { kind, size, align_corners: false, half_pixel_centers: true }, &[x])
}

/// Gives an image of integers, which was resized as floats, the type that Keras does.
fn with_type_of_input(call: &mut Call, resized: ValueId, kind: Filter) -> Result<ValueId> {
    let dtype = call.input_dtype()?;
    if kind == Filter::Nearest {
        call.give_type(dtype);
    } else if !dtype.is_float() && call.follows(Habit::ResizingKeepsIntegers) {
        return whole_pixels(call, resized, dtype);
    }
    Ok(resized)
}

fn whole_pixels(call: &mut Call, resized: ValueId, dtype: DType) -> Result<ValueId> {
    if !matches!(interpolation(call, "bilinear")?, Filter::Nearest | Filter::Linear | Filter::Area) {
        // It overshoots, and releases differ in what they make of that.
        return Err(Error::unsupported(format!("this interpolation of {dtype} is not supported; cast to float first")));
    }
    if !call.follows(Habit::ResizingRounds) {
        let nudged = if dtype == DType::U8 { call.binary_number(Binary::Add, resized, NUDGE)? } else { resized };
        return call.cast(nudged, dtype);
    }
    call.give_type(dtype);
    call.unary(Unary::Round, resized)
}
