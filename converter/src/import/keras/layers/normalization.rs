//! Layers that shift and scale.

use itertools::Itertools;
use quantize_graph::{Binary, Build, Error, Op, Reduction, Result, Tensor, Unary, ValueId};

use crate::import::compose::{l2_normalize, standardize};
use crate::import::keras::argument::Argument;
use crate::import::keras::call::{Call, Mask};
use crate::import::keras::kind::{Kind, Masking};
use crate::import::keras::version::Habit;

pub(super) const KINDS: &[Kind] = &[
    Kind::new(&["BatchNormalization", "BatchNormalizationV1", "SyncBatchNormalization"], batch_norm)
        .mask(Masking::Kept)
        .variables(|config| [gamma_and_beta(config)[0], 2 + renormalization_statistics(config)]),
    Kind::new(&["LayerNormalization"], layer_norm).mask(Masking::Kept).variables(gamma_and_beta),
    Kind::new(&["GroupNormalization"], group_norm).mask(Masking::Kept).variables(gamma_and_beta),
    Kind::new(&["RMSNormalization"], rms_norm).variables(|_| [1, 0]),
    Kind::new(&["UnitNormalization"], unit_norm).mask(Masking::Kept),
    Kind::new(&["Normalization"], normalization)
        .mask(Masking::KeptBy(Habit::PreprocessingKeepsMasks))
        .variables(|config| [0, if config.get("mean").is_none() { 3 } else { 0 }]),
    Kind::new(&["Rescaling"], rescaling).mask(Masking::KeptBy(Habit::PreprocessingKeepsMasks)),
    Kind::new(&["LayerScale"], layer_scale).variables(|_| [1, 0]),
];

fn gamma_and_beta(config: &Argument) -> [usize; 2] {
    [["scale", "center"].iter().filter(|switch| config.is_set(switch, true)).count(), 0]
}

/// How many more statistics batch renormalization keeps. Only training reads them.
fn renormalization_statistics(config: &Argument) -> usize {
    if config.is_set("renorm", false) { 3 } else { 0 }
}

fn batch_norm(call: &mut Call) -> Result<ValueId> {
    call.ignore("fused|renorm");
    let x = call.input()?;
    let (axis, epsilon) = (call.axis_or("axis", -1, x)?, call.number_or("epsilon", 1e-3)? as f32);
    let channels = call.shape_of(x)[axis];
    let (scale, offset) = (call.weight_if("scale", &[channels])?, call.weight_if("center", &[channels])?);
    let (mean, variance) = (call.weight(&[channels])?, call.weight(&[channels])?);
    for _ in 0..renormalization_statistics(&call.layer.config) {
        call.weight(&[channels])?;
    }
    let scale = scale.unwrap_or_else(|| call.literal(Tensor::vector(vec![1f32; channels])));
    let offset = offset.unwrap_or_else(|| call.zero_bias(channels));
    if !normalizes_by_batch(call)? {
        return call.add(Op::BatchNorm { axis, epsilon }, &[x, scale, offset, mean, variance]);
    }
    let standard = standardize(call, x, &(0..call.rank_of(x)).filter(|&other| other != axis).collect_vec(), epsilon)?;
    let [scale, offset] = [spread_along(call, scale, x, &[axis])?, spread_along(call, offset, x, &[axis])?];
    call.binary(Binary::Mul, standard, scale).and_then(|scaled| call.binary(Binary::Add, scaled, offset))
}

/// Whether a batch norm uses the statistics of its own input at inference too.
fn normalizes_by_batch(call: &mut Call) -> Result<bool> {
    let is_training = call.flag("training", false)? && call.flag("trainable", true)?;
    if is_training && (call.flag("renorm", false)? || call.mask()? != Mask::None) {
        return Err(call.refusal("training"));
    }
    Ok(is_training)
}

fn layer_norm(call: &mut Call) -> Result<ValueId> {
    let x = call.input()?;
    let (axes, epsilon) = (call.axes("axis", x)?, call.number_or("epsilon", 1e-3)?);
    let standard = standardize(call, x, &axes, epsilon as f32)?;
    scale_and_center(call, standard, &axes)
}

fn group_norm(call: &mut Call) -> Result<ValueId> {
    if call.follows(Habit::GroupNormUsesMasks) {
        call.mask()?.refuse()?;
    }
    let x = call.input()?;
    let (shape, axis, epsilon) = (call.shape_of(x), call.axis_or("axis", -1, x)?, call.number_or("epsilon", 1e-3)?);
    let groups = if call.integer_or("groups", 32)? == -1 { shape[axis] } else { call.size("groups")? };
    if axis == 0 || groups == 0 || shape[axis] % groups != 0 {
        return Err(call.refusal(if axis == 0 { "axis" } else { "groups" }));
    }
    let (before, from) = (shape[1..axis].iter().product(), shape[axis..].iter().product::<usize>());
    let grouped = call.reshape(x, &[shape[0], before, groups, from / groups])?;
    let standard = standardize(call, grouped, &[1, 3], epsilon as f32)?;
    let standard = call.reshape(standard, &shape)?;
    scale_and_center(call, standard, &[axis])
}

fn scale_and_center(call: &mut Call, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    [("scale", Binary::Mul), ("center", Binary::Add)].into_iter().try_fold(x, |x, (switch, kind)| {
        if !call.flag(switch, true)? {
            return Ok(x);
        }
        let weight = weight_along(call, x, axes)?;
        call.binary(kind, x, weight)
    })
}

/// The next variable, which has the `axes` of `x`, shaped to broadcast against it.
fn weight_along(call: &mut Call, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    let shape = call.shape_of(x);
    let weight = call.weight(&axes.iter().map(|&axis| shape[axis]).collect_vec())?;
    spread_along(call, weight, x, axes)
}

/// Gives the axes of `values` the places of the last of `axes` in `x`.
fn spread_along(call: &mut Call, values: ValueId, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    let mut shape = vec![1; call.rank_of(x)];
    let mut places = axes.iter().copied().sorted().collect_vec();
    for size in call.shape_of(values).into_iter().rev() {
        if let Some(axis) = places.pop() {
            shape[axis] = size;
        }
    }
    let first = axes.iter().copied().min().unwrap_or(shape.len());
    call.reshape(values, &shape[first..])
}

fn rms_norm(call: &mut Call) -> Result<ValueId> {
    let x = call.input()?;
    let (axes, epsilon) = (call.axes("axis", x)?, call.number_or("epsilon", 1e-6)?);
    let squares = call.binary(Binary::Mul, x, x)?;
    let power = call.reduce(Reduction::Mean, squares, &axes, true)?;
    let power = call.binary_number(Binary::Add, power, epsilon)?;
    let factor = call.unary(Unary::Rsqrt, power)?;
    let (normal, scale) = (call.binary(Binary::Mul, x, factor)?, call.any_weight()?);
    call.binary(Binary::Mul, normal, scale)
}

fn unit_norm(call: &mut Call) -> Result<ValueId> {
    unit_norm_with_floor(call, if call.follows(Habit::FloorsSquaredNorm) { 1e-6 } else { 1e-12 })
}

pub(in crate::import::keras) fn unit_norm_with_floor(call: &mut Call, least_norm: f32) -> Result<ValueId> {
    let x = call.input()?;
    match &call.axes("axis", x)?[..] {
        [] => Err(call.refusal("axis")),
        axes => l2_normalize(call, x, axes, least_norm),
    }
}

fn normalization(call: &mut Call) -> Result<ValueId> {
    const LEAST_DEVIATION: f64 = 1e-7;
    call.refuse_integer_dtype()?;
    let x = call.input()?;
    let axes = call.axes("axis", x)?.into_iter().sorted().collect_vec();
    let (mean, variance) = if call.has("mean") {
        let (mean, variance) = (call.floats("mean")?, call.floats("variance")?);
        (spread_along(call, mean, x, &axes)?, spread_along(call, variance, x, &axes)?)
    } else {
        let (mean, variance, _count) =
            (weight_along(call, x, &axes)?, weight_along(call, x, &axes)?, call.any_weight()?);
        (mean, variance)
    };
    let deviation = call.unary(Unary::Sqrt, variance)?;
    let deviation = call.binary_number(Binary::Maximum, deviation, LEAST_DEVIATION)?;
    if call.flag("invert", false)? {
        let scaled = call.binary(Binary::Mul, x, deviation)?;
        return call.binary(Binary::Add, scaled, mean);
    }
    let centred = call.binary(Binary::Sub, x, mean)?;
    call.binary(Binary::Div, centred, deviation)
}

fn rescaling(call: &mut Call) -> Result<ValueId> {
    call.refuse_integer_dtype()?;
    let (x, mut scale, offset) = (call.input()?, call.floats("scale")?, call.floats("offset")?);
    if scales_first_axis(call, x, scale)? {
        scale = call.reshape(scale, &[call.length(scale, 0)?, 1, 1])?;
    }
    let scaled = call.binary(Binary::Mul, x, scale)?;
    call.binary(Binary::Add, scaled, offset)
}

/// Whether `scale` goes along the first axis of the image `x`. A global setting decides, which only the shapes reveal.
fn scales_first_axis(call: &Call, x: ValueId, scale: ValueId) -> Result<bool> {
    let (&[_, first, _, last], &[count]) = (&call.shape_of(x)[..], &call.shape_of(scale)[..]) else {
        return Ok(false);
    };
    if count == 1 || count != first || !call.follows(Habit::RescalesBySetting) {
        return Ok(false);
    }
    if count == last && call.context.network.has_layers_in("channels_first") {
        return Err(Error::unsupported(
            "its scale fits two axes, and Keras's global image_data_format, which picks one, is not in the file",
        ));
    }
    Ok(count != last)
}

/// From ConvNeXt.
fn layer_scale(call: &mut Call) -> Result<ValueId> {
    call.ignore("init_values");
    let (x, gamma) = (call.input()?, call.weight(&[call.size("projection_dim")?])?);
    call.binary(Binary::Mul, x, gamma)
}
