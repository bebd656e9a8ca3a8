//! Normalizations.

use itertools::Itertools;
use quantize_graph::{Binary, Build, Error, Op, Reduction, Result, Tensor, Unary, ValueId, shape};

use super::Table;
use super::Translation::One;
use crate::import::builder::Builder;
use crate::import::compose::{inverse_root_mean_square, standardize};
use crate::import::torch::call::{Call, in_training};
use crate::import::torch::schema::ScalarType;

/// The statistics that some of them give too are refused if anything reads them.
pub(super) const OPS: Table = &[
    ("_fused_rms_norm", One(rms_norm)),
    ("_native_batch_norm_legit", One(batch_norm)),
    ("_native_batch_norm_legit_functional", One(batch_norm)),
    ("_native_batch_norm_legit_no_training", One(batch_norm)),
    ("_weight_norm", One(weight_norm)),
    ("batch_norm", One(batch_norm)),
    ("group_norm", One(group_norm)),
    ("instance_norm", One(instance_norm)),
    ("layer_norm", One(layer_norm)),
    ("native_batch_norm", One(batch_norm)),
    ("native_group_norm", One(group_norm)),
    ("native_layer_norm", One(layer_norm)),
    ("rms_norm", One(rms_norm)),
];

fn epsilon(call: &Call<'_>) -> Result<f32> {
    Ok(call.float_or("eps", 1e-5)? as f32)
}

/// `x · weight + bias`, with `trailing` axes of size 1 added to each.
fn affine(b: &mut Builder, call: &Call<'_>, mut x: ValueId, trailing: usize) -> Result<ValueId> {
    for (kind, name) in [(Binary::Mul, "weight"), (Binary::Add, "bias")] {
        if let Some(operand) = call.optional_tensor(name)? {
            let operand = b.reshape(operand, &[b.shape_of(operand), vec![1; trailing]].concat())?;
            x = b.binary(kind, x, operand)?;
        }
    }
    Ok(x)
}

/// The axes after the batch and the channels.
fn spatial_axes(b: &Builder, x: ValueId) -> Result<Vec<usize>> {
    Ok((shape::axis(1, b.rank_of(x))? + 1..b.rank_of(x)).collect())
}

fn batch_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, spatial) = (call.x()?, spatial_axes(b, call.x()?)?);
    match (call.flag("training", false)?, call.has("running_mean")) {
        (false, _) => with_running_statistics(b, call),
        (true, true) => Err(in_training()),
        // A layer that tracks no statistics takes the batch's own in evaluation too.
        (true, false) => standardize(b, x, &[&[0], &spatial[..]].concat(), epsilon(call)?)
            .and_then(|x| affine(b, call, x, spatial.len())),
    }
}

fn with_running_statistics(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (mean, variance) = (call.tensor("running_mean")?, call.tensor("running_var")?);
    let mut or_all = |name, usual: f32| -> Result<ValueId> {
        let channels = b.type_of(mean).elements();
        Ok(call.optional_tensor(name)?.unwrap_or_else(|| b.literal(Tensor::vector(vec![usual; channels]))))
    };
    let operands = [call.x()?, or_all("weight", 1.0)?, or_all("bias", 0.0)?, mean, variance];
    b.add(Op::BatchNorm { axis: 1, epsilon: epsilon(call)? }, &operands)
}

fn instance_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, spatial) = (call.x()?, spatial_axes(b, call.x()?)?);
    match (call.flag("use_input_stats", true)?, call.has("running_mean")) {
        (false, _) => with_running_statistics(b, call),
        (true, true) => Err(in_training()),
        (true, false) => standardize(b, x, &spatial, epsilon(call)?).and_then(|x| affine(b, call, x, spatial.len())),
    }
}

fn group_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    for restated_size in ["N", "C", "HxW"] {
        call.named(restated_size);
    }
    let (x, groups, spatial) = (call.x()?, call.count("num_groups|group", None)?, spatial_axes(b, call.x()?)?);
    let shape = b.shape_of(x);
    let grouped = b.reshape(x, &[shape[0], groups, shape[1..].iter().product::<usize>() / groups])?;
    let normal = standardize(b, grouped, &[2], epsilon(call)?).and_then(|normal| b.reshape(normal, &shape))?;
    affine(b, call, normal, spatial.len())
}

fn trailing_axes(b: &Builder, call: &Call<'_>) -> Result<Vec<usize>> {
    let rank = b.rank_of(call.x()?);
    let first = rank.checked_sub(call.required_ints("normalized_shape")?.len());
    Ok((first.ok_or_else(|| Error::model("it normalizes more axes than its operand has"))?..rank).collect())
}

fn layer_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    standardize(b, call.x()?, &trailing_axes(b, call)?, epsilon(call)?).and_then(|x| affine(b, call, x, 0))
}

fn rms_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let usual = if call.operand_meta()?.dtype == ScalarType::FLOAT64 { f64::EPSILON } else { f32::EPSILON.into() };
    let factor = inverse_root_mean_square(b, call.x()?, &trailing_axes(b, call)?, call.float_or("eps", usual)? as f32)?;
    b.binary(Binary::Mul, call.x()?, factor).and_then(|x| affine(b, call, x, 0))
}

/// The norm is over all axes but `dim`, which is −1 for none.
fn weight_norm(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (direction, rank) = (call.x()?, b.rank_of(call.x()?));
    let kept = if call.int("dim")? == Some(-1) { None } else { Some(call.axis(b, 0)?) };
    let squares = b.unary(Unary::Square, direction)?;
    let sums = b.reduce(Reduction::Sum, squares, &(0..rank).filter(|&axis| Some(axis) != kept).collect_vec(), true)?;
    let factor = b.unary(Unary::Sqrt, sums).and_then(|norm| b.binary(Binary::Div, call.tensor("g")?, norm))?;
    b.binary(Binary::Mul, direction, factor)
}
