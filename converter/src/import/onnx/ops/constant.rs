//! Operators whose result is known at conversion time.

use std::f64::consts::TAU;

use quantize_graph::{Build, DType, Error, Result, Tensor, TensorType, ValueId};
use quantize_schemas::onnx::attribute_proto::AttributeType;

use super::Translation::{Any, One};
use super::{Table, one, shape_of, table_size, tabulate};
use crate::import::builder::Builder;
use crate::import::compose::{Span, shape_tensor, sizes, slice_spans};
use crate::import::onnx::call::{Call, known_scalar};
use crate::import::onnx::tensor::{data_type, read_sparse, run_time_type};
use crate::import::onnx::walk::Walker;

pub(super) const OPS: Table = &[
    ("BlackmanWindow", One(|b, call| cosine_window(b, call, [0.42, 0.5, 0.08]))),
    ("Constant", Any(|walker, call, _| one(constant(walker, call)))),
    ("ConstantOfShape", Any(|walker, call, _| one(constant_of_shape(walker, call)))),
    ("EyeLike", One(eye_like)),
    ("HammingWindow", One(hamming_window)),
    ("HannWindow", One(|b, call| cosine_window(b, call, [0.5, 0.5, 0.0]))),
    ("Shape", One(shape_part)),
    ("Size", One(|b, call| Ok(b.literal(Tensor::scalar(b.type_of(call.input(0)?).elements() as i64))))),
];

fn constant(walker: &mut Walker<'_>, call: &Call<'_>) -> Result<ValueId> {
    let empty = || Error::model("it has no value");
    let (name, value) = call.attributes().next().ok_or_else(empty)?;
    let tensor = match name {
        "value" => return walker.constant(value.t.as_deref().ok_or_else(empty)?),
        "sparse_value" => read_sparse(value.sparse_tensor.as_deref().ok_or_else(empty)?, &mut walker.external)?,
        "value_float" => Tensor::scalar(value.f()),
        "value_floats" => Tensor::vector(value.floats.clone()),
        "value_int" => Tensor::scalar(value.i()),
        "value_ints" => Tensor::vector(value.ints.clone()),
        other => return Err(Error::unsupported(format!("its {other} is not supported"))),
    };
    Ok(walker.builder.literal(tensor))
}

fn constant_of_shape(walker: &mut Walker<'_>, call: &Call<'_>) -> Result<ValueId> {
    let value = match call.attribute("value", AttributeType::Tensor)?.and_then(|value| value.t.as_deref()) {
        Some(proto) => walker.constant(proto)?,
        None => walker.builder.literal(Tensor::scalar(0f32)),
    };
    let b = &mut walker.builder;
    let shape = sizes(&call.known(b, 0, "shape")?, "shape")?;
    b.reshape(value, &[]).and_then(|value| b.broadcast_to(value, &shape))
}

fn shape_part(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let shape = shape_tensor(b, call.input(0)?, DType::I64);
    slice_spans(b, shape, &[Span { start: call.int("start")?, stop: call.int("end")?, step: 1 }])
}

pub(super) fn chosen_type(call: &Call<'_>, attribute: &str, default: DType) -> Result<DType> {
    call.int(attribute)?.map_or(Ok(default), |code| run_time_type(data_type(code)?))
}

fn eye_like(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, diagonal) = (call.input(0)?, call.int("k")?.unwrap_or(0));
    let [rows, columns] = shape_of(b, x, "input")?;
    let ty = TensorType::new(chosen_type(call, "dtype", b.dtype_of(x))?, [rows, columns]);
    tabulate(b, ty, |at| i64::from((at % columns) as i64 - (at / columns) as i64 == diagonal))
}

fn hamming_window(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let alpha = if call.opset < 29 { 25.0 / 46.0 } else { 0.54 };
    cosine_window(b, call, [call.float("alpha", alpha)?.into(), call.float("beta", 1.0 - alpha)?.into(), 0.0])
}

fn cosine_window(b: &mut Builder, call: &Call<'_>, [constant, first, second]: [f64; 3]) -> Result<ValueId> {
    let size = table_size(&sizes(&[known_scalar(b, call.input(0)?, "size")?], "size")?)?;
    let period = size as f64 - if call.flag("periodic", true)? { 0.0 } else { 1.0 };
    let angles = (0..size).map(|at| TAU * at as f64 / period);
    let values = angles.map(|angle| constant - first * angle.cos() + second * (2.0 * angle).cos());
    Ok(b.literal(Tensor::from_f64(chosen_type(call, "output_datatype", DType::F32)?, [size], values)))
}
