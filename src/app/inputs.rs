//! What an app feeds: pixels, raw or scaled, and integers that a GPU can hold.

use itertools::Itertools;
use quantize_converter::{Module, Pixels};
use quantize_graph::{
    Activation, Binary, Build, DType, Ends, Error, Graph, Normalization, Op, Padding, Port, Result, Tensor, TensorType,
    Trace, Unary, ValueId, Window,
};

use crate::Options;
use crate::samples::{ImageLayout, LUMA, for_each_channel, is_for_bytes, takes_raw_pixels};

pub(super) fn adapt(model: &mut Module, options: &Options) -> Result<()> {
    let graph = &model.graph;
    let images = image_inputs(graph);
    if options.takes_raw_input() && images.is_empty() {
        let inputs = graph.visible_inputs().iter().map(|port| format!("{} is {}", port.name, graph.ty(port.value)));
        let error =
            Error::options("--raw-input and --task are for a float or uint8 image input, and the model has none");
        return Err(inputs.fold(error, Error::detail).help("leave them out"));
    }
    model.meanings.inputs.resize(graph.visible_inputs().len(), None);
    for &place in &images {
        let stated = stated_pixels(graph, &graph.inputs()[place], options);
        let known = &mut model.meanings.inputs[place];
        let port = &graph.inputs()[place];
        if options.bgr && graph.ty(port.value).dtype == DType::U8 && known.as_ref().is_some_and(|it| !it.is_bgr) {
            let message = format!("the model's metadata says that input {} takes raw RGB pixels", port.name);
            return Err(Error::options(message).help("leave out --bgr, --mean and --std"));
        }
        // The order of the colours is all that the options may add to what a file says.
        let is_bgr = options.bgr || known.as_ref().is_some_and(|pixels| pixels.is_bgr);
        *known = stated.map(|normalization| Pixels { normalization, is_bgr }).or(known.take());
    }
    let is_raw = |place: usize| options.takes_raw_input() && images.contains(&place);
    let is_too_wide = |port: &Port| {
        options.target().is_gpu() && graph.ty(port.value).dtype == DType::I64 && graph.states().is_empty()
    };
    if !options.takes_raw_input() && !graph.inputs().iter().any(is_too_wide) {
        return Ok(());
    }
    let enter = |ends: &mut Ends, place: usize, port: &Port| {
        let ty = graph.ty(port.value);
        ends.trace = Trace::new(&format!("{}/preprocessing", port.name), "", Vec::new());
        if is_raw(place) {
            let pixels = checked_scaling(graph, port, model.meanings.inputs[place].as_ref(), options)?;
            from_bytes(ends, port, ty, pixels, options.task.is_some())
        } else if is_too_wide(port) {
            ends.input(port, TensorType::new(DType::I32, ty.shape.clone())).and_then(|x| ends.cast(x, DType::I64))
        } else {
            ends.input(port, ty.clone())
        }
    };
    let adapted = graph.with_ends(enter, |_, _, output| Ok(output))?;
    for &place in images.iter().filter(|&&place| is_raw(place)) {
        model.meanings.inputs[place] = Some(Pixels { normalization: unscaled(), is_bgr: false });
    }
    model.graph = adapted;
    Ok(())
}

fn unscaled() -> Normalization {
    Normalization { mean: vec![0.0], std: vec![1.0] }
}

/// The places of the inputs in colour, or else of the grey ones.
fn image_inputs(graph: &Graph) -> Vec<usize> {
    let has_colours = |(place, port): (usize, &Port)| {
        let (ty, is_state) = (graph.ty(port.value), graph.states().iter().any(|state| state.input == place));
        let may_be_image = !is_state && matches!(ty.dtype, DType::F32 | DType::U8) && !ty.is_quantized();
        Some((place, ImageLayout::of_input(&ty.shape).filter(|_| may_be_image)?.channels))
    };
    let candidates = graph.visible_inputs().iter().enumerate().filter_map(has_colours);
    candidates.max_set_by_key(|&(_, channels)| (channels == 3, channels)).into_iter().map(|(place, _)| place).collect()
}

fn stated_pixels(graph: &Graph, port: &Port, options: &Options) -> Option<Normalization> {
    let or = |values: &[f32], usual: f32| if values.is_empty() { vec![usual] } else { values.to_vec() };
    if options.states_scaling() {
        Some(Normalization { mean: or(&options.mean, 0.0), std: or(&options.std, 1.0) })
    } else if graph.ty(port.value).dtype == DType::U8 {
        options.takes_raw_input().then(unscaled)
    } else {
        port.normalization.clone().or_else(|| takes_raw_pixels(graph, port.value).then(unscaled))
    }
}

fn checked_scaling<'p>(
    graph: &Graph,
    port: &Port,
    pixels: Option<&'p Pixels>,
    options: &Options,
) -> Result<&'p Pixels> {
    let name = &port.name;
    let Some(pixels) = pixels else {
        return Err(Error::options(format!("nothing says how pixels are scaled for the float input {name}"))
            .help("give the --mean and --std that the model was trained with, or --std 1 if it takes 0..255"));
    };
    let Normalization { mean, std } = &pixels.normalization;
    let shrinks = mean.iter().cartesian_product(std).all(|(&mean, &std)| is_for_bytes(mean, std));
    let is_bytes = graph.ty(port.value).dtype == DType::U8 && pixels.normalization != unscaled();
    if options.states_scaling() && (is_bytes || (shrinks && takes_raw_pixels(graph, port.value))) {
        let message =
            format!("the pixels of input {name} would be scaled twice: by --mean or --std, and by the model itself");
        return Err(Error::options(message).help("leave out --mean and --std"));
    }
    Ok(pixels)
}

/// A new input of bytes, and what the old one of type `ty` makes of it. MediaPipe feeds only batches of colour images.
fn from_bytes(
    ends: &mut Ends,
    port: &Port,
    ty: &TensorType,
    pixels: &Pixels,
    is_for_mediapipe: bool,
) -> Result<ValueId> {
    let layout = ImageLayout::of_input(&ty.shape).ok_or_else(|| Error::internal("an image has no layout"))?;
    let ImageLayout { height, width, channels, channels_first } = layout;
    let (batch, adds_colours) = (ty.elements() / (height * width * channels), is_for_mediapipe && channels == 1);
    let shape = match adds_colours {
        true => vec![batch, height, width, 3],
        false if is_for_mediapipe && ty.rank() == 3 => [&[1], &ty.shape[..]].concat(),
        false => ty.shape.clone(),
    };
    let (axis, bytes) =
        (shape.len() - if channels_first { 3 } else { 1 }, ends.input(port, TensorType::new(DType::U8, shape))?);
    let floats = ends.cast(bytes, DType::F32)?;
    let mut x = floats;
    if adds_colours {
        let (weights, bias) = (ends.literal(Tensor::new([1, 1, 1, 3], LUMA.to_vec())), ends.zero_bias(1));
        x = ends.add(
            Op::Conv2d { window: Window::new([1, 1], Padding::Valid), activation: Activation::None },
            &[x, weights, bias],
        )?;
    }
    // The channels change places last, where a convolution can take that over.
    let (swaps, Normalization { mean, std }) = (pixels.is_bgr && channels >= 3, &pixels.normalization);
    for (kind, name, values, idle) in [(Binary::Sub, "--mean", mean, 0.0), (Binary::Div, "--std", std, 1.0)] {
        let mut values = for_each_channel(name, values, idle, channels)?;
        values[..if swaps { 3 } else { 0 }].reverse();
        let along = if channels_first { vec![channels, 1, 1] } else { vec![channels] };
        let operand = values
            .iter()
            .all_equal_value()
            .map_or_else(|_| Tensor::new(along, values.clone()), |&all| Tensor::scalar(all));
        if operand.splat() != Some(idle) {
            let operand = ends.literal(operand);
            x = ends.binary(kind, x, operand)?;
        }
    }
    if swaps && channels == 3 {
        x = ends.add(Op::Reverse { axis }, &[x])?;
    } else if swaps {
        let order = ends.literal(Tensor::vector(vec![2i32, 1, 0, 3]));
        x = ends.add(Op::Gather { axis, batch_dims: 0 }, &[x, order])?;
    }
    match ty.dtype {
        DType::U8 if x == floats => ends.reshape(bytes, &ty.shape),
        DType::U8 => {
            ends.unary(Unary::Round, x).and_then(|x| ends.cast(x, DType::U8)).and_then(|x| ends.reshape(x, &ty.shape))
        }
        _ => ends.reshape(x, &ty.shape),
    }
}

/// What 0 and 255 become, if that is the same in each channel.
pub(super) fn range_of(Pixels { normalization: Normalization { mean, std }, is_bgr }: &Pixels) -> Option<(f32, f32)> {
    let (mean, std) = (mean.iter().all_equal_value().ok()?, std.iter().all_equal_value().ok()?);
    (!is_bgr && *std > 0.0 && (0.0..=255.0).contains(mean)).then(|| (-mean / std, (255.0 - mean) / std))
}
