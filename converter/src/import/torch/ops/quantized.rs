//! Models that were trained or calibrated for quantization. They are imported as float models that know their grids.

use quantize_graph::{Build, DType, Error, Result, ValueId};

use super::Table;
use super::Translation::{Any, One};
use crate::import::builder::Builder;
use crate::import::compose::Coding;
use crate::import::torch::call::Call;
use crate::import::torch::walk::{Failure, Walker};

pub(super) const OPS: Table = &[
    ("_fake_quantize_learnable_per_channel_affine", One(fake_quantize)),
    ("_fake_quantize_learnable_per_tensor_affine", One(fake_quantize)),
    ("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", One(fake_quantize)),
    ("fake_quantize_per_channel_affine", One(fake_quantize)),
    ("fake_quantize_per_channel_affine_cachemask", One(fake_quantize)),
    ("fake_quantize_per_tensor_affine", One(fake_quantize)),
    ("fake_quantize_per_tensor_affine_cachemask", One(fake_quantize)),
    ("fused_moving_avg_obs_fake_quant", One(observe_and_fake_quantize)),
    ("quantized_decomposed.dequantize_per_channel", Any(dequantize)),
    ("quantized_decomposed.dequantize_per_tensor", Any(dequantize)),
    ("quantized_decomposed.quantize_per_channel", Any(quantize)),
    ("quantized_decomposed.quantize_per_tensor", Any(quantize)),
];

fn coding(b: &mut Builder, call: &Call<'_>) -> Result<Coding> {
    // The limits say all that matters of the integers' type.
    call.named("dtype");
    let scale = call.named("scale|scales").as_type(b, DType::F32)?;
    let zero = call
        .has("zero_point|zero_points")
        .then(|| call.named("zero_point|zero_points").as_type(b, DType::F32))
        .transpose()?;
    // A learned zero point is a float.
    let zero = zero.map(|zero| b.unary(quantize_graph::Unary::Round, zero)).transpose()?;
    let [least, greatest] = ["quant_min", "quant_max"].map(|name| call.required_int(name).map(i32::try_from));
    let limits = least?.ok().zip(greatest?.ok()).filter(|(least, greatest)| least < greatest);
    let limits = limits.ok_or_else(|| Error::model("its limits are out of order, or beyond int32"))?;
    Coding::new(b, call.x()?, (scale, zero), limits, call.int("axis|ch_axis")?.unwrap_or(0), None)
}

fn quantize<'p>(walker: &mut Walker<'p>, call: &Call<'p>) -> Result<Vec<ValueId>, Failure> {
    let (b, real) = (&mut walker.builder, call.x()?);
    let coding = coding(b, call)?;
    let integers = coding.integers(b, real, call.dtype()?)?;
    walker.rounded.extend(coding.rounded(b, real)?.map(|rounded| (integers, rounded)));
    Ok(vec![integers])
}

fn dequantize<'p>(walker: &mut Walker<'p>, call: &Call<'p>) -> Result<Vec<ValueId>, Failure> {
    let (b, integers) = (&mut walker.builder, call.x()?);
    Ok(vec![coding(b, call)?.real(b, integers, walker.rounded.get(&integers))?])
}

fn fake_quantize(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    call.named("grad_factor");
    let (real, coding) = (call.x()?, coding(b, call)?);
    if let Some(switch) = call.optional_tensor("fake_quant_enabled|fake_quant_on")?
        && !is_on(b, switch)?
    {
        return Ok(real);
    }
    let (integers, rounded) = (coding.integers(b, real, DType::I32)?, coding.rounded(b, real)?);
    coding.real(b, integers, rounded.as_ref())
}

fn is_on(b: &Builder, switch: ValueId) -> Result<bool> {
    Ok(b.known_integers(switch, "switch")?.iter().any(|&flag| flag != 0))
}

fn observe_and_fake_quantize(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    if is_on(b, call.tensor("observer_on")?)? {
        return Err(Error::unsupported(
            "its observer is still on; export the model after convert_pt2e, or with observers disabled",
        ));
    }
    for of_observer in ["running_min", "running_max", "averaging_const", "per_row_fake_quant", "symmetric_quant"] {
        call.named(of_observer);
    }
    fake_quantize(b, call)
}
