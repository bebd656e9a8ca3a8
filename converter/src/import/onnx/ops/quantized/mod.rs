//! Models that are already quantized. They are imported as float models that know their grids: an
//! activation passes through `FakeQuant`, and a weight becomes a float constant on its grid.
//!
//! The integers are spelled out too, and fall away as dead code unless something reads them.

mod coding;

use quantize_graph::{Binary, Build, Comparison, DType, Op, Reduction, Result, Tensor, Unary, ValueId, shape};
use quantize_schemas::onnx::tensor_proto::DataType;

use coding::{Coding, centred, element_type, narrowed};

use super::Translation::{Any, Many, One};
use super::activation::{along_axis, softmax};
use super::convolution::convolve;
use super::linear::gemm;
use super::pool::average_pool;
use super::{Table, number_binary, one, scaled};
use crate::import::builder::Builder;
use crate::import::compose::{Rounded, compare_number, global, matmul, select};
use crate::import::onnx::call::{Call, Item, required, unsupported_mode};
use crate::import::onnx::tensor::data_type;
use crate::import::onnx::walk::Walker;

pub(super) const OPS: Table = &[
    ("ConvInteger", One(integer_convolution)),
    ("DequantizeLinear", Any(|walker, call, _| one(dequantize_linear(walker, call)))),
    ("DynamicQuantizeLinear", Many(quantize_dynamically)),
    ("MatMulInteger", One(integer_product)),
    ("QLinearConv", Any(|walker, call, _| linear_convolution(walker, call))),
    ("QLinearMatMul", Any(|walker, call, _| linear_pair(walker, call, matmul))),
    ("QuantizeLinear", Any(|walker, call, _| one(quantize_linear(walker, call)))),
    ("com.microsoft.DequantizeLinear", Any(|walker, call, _| one(dequantize_linear(walker, call)))),
    ("com.microsoft.QGemm", Any(|walker, call, _| linear_gemm(walker, call))),
    (
        "com.microsoft.QLinearAdd",
        Any(|walker, call, _| linear_pair(walker, call, |b, x, y| b.binary(Binary::Add, x, y))),
    ),
    ("com.microsoft.QLinearAveragePool", Any(|walker, call, _| linear_map(walker, call, average_pool))),
    ("com.microsoft.QLinearConcat", Any(|walker, call, _| linear_concat(walker, call))),
    (
        "com.microsoft.QLinearLeakyRelu",
        Any(|walker, call, _| {
            linear_map(walker, call, |b, call, x| b.unary(Unary::LeakyRelu(call.float("alpha", 0.01)?), x))
        }),
    ),
    ("com.microsoft.QLinearSoftmax", Any(|walker, call, _| linear_map(walker, call, softmax_of_stated_opset))),
    (
        "com.microsoft.QLinearGlobalAveragePool",
        Any(|walker, call, _| linear_map(walker, call, |b, _, x| global(b, Reduction::Mean, x))),
    ),
    (
        "com.microsoft.QLinearMul",
        Any(|walker, call, _| linear_pair(walker, call, |b, x, y| b.binary(Binary::Mul, x, y))),
    ),
    (
        "com.microsoft.QLinearSigmoid",
        Any(|walker, call, _| linear_map(walker, call, |b, _, x| b.unary(Unary::Logistic, x))),
    ),
    ("com.microsoft.QuantizeLinear", Any(|walker, call, _| one(quantize_linear(walker, call)))),
];

/// Runs an op that only moves elements. If those are quantized, it moves the real numbers too.
pub(super) fn moved(
    walker: &mut Walker<'_>,
    call: &Call<'_>,
    translate: fn(&mut Builder, &Call<'_>) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, result) = (call.input(0)?, translate(&mut walker.builder, call)?);
    walker.masked_assignments.iter_mut().for_each(|assignments| assignments.follow_move(x, result));
    if let Some(&stored) = walker.widened.get(&x) {
        walker.widened.insert(result, stored);
    }
    if let Some(Rounded { real, grid }) = walker.rounded.get(&x).filter(|_| result != x).cloned() {
        let real = translate(&mut walker.builder, &call.with_first(real))?;
        let real = walker.builder.add(Op::FakeQuant(grid.clone()), &[real])?;
        walker.rounded.insert(result, Rounded { real, grid });
    }
    Ok(result)
}

/// Runs a Clip. Between a QuantizeLinear and its DequantizeLinear, it leaves a grid of fewer levels.
pub(super) fn clipped(
    walker: &mut Walker<'_>,
    call: &Call<'_>,
    translate: fn(&mut Builder, &Call<'_>) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, result) = (call.input(0)?, translate(&mut walker.builder, call)?);
    let Some(rounded) = walker.rounded.get(&x).filter(|_| result != x).cloned() else { return Ok(result) };
    let [low, high] = [(1, f32::MIN), (2, f32::MAX)].map(|(index, default)| match call.optional(index) {
        Ok(Some(bound)) => walker.builder.constant_of(bound).and_then(Tensor::splat),
        _ => Some(default),
    });
    if let Some(bounds) = low.zip(high).filter(|(low, high)| low <= high) {
        let stored = element_type(walker, x);
        let narrowed = narrowed(&mut walker.builder, rounded, stored, bounds)?;
        walker.widened.insert(result, stored);
        walker.rounded.insert(result, narrowed);
    }
    Ok(result)
}

/// The coding that a QuantizeLinear or DequantizeLinear states.
fn stated_coding(b: &mut Builder, call: &Call<'_>, stored: DataType) -> Result<Coding> {
    let (axis, block) = (call.int("axis")?.unwrap_or(1), call.int("block_size")?.unwrap_or(0));
    let block = if block == 0 { None } else { Some(call.count("block_size", None)?) };
    Coding::new(b, call.input(0)?, (call.input(1)?, call.optional(2)?), stored, axis, block)
}

fn quantize_linear(walker: &mut Walker<'_>, call: &Call<'_>) -> Result<ValueId> {
    let stated = call.int("output_dtype")?.filter(|&code| code != 0).map(data_type).transpose()?;
    let stored = call.optional(2)?.map(|zero| element_type(walker, zero)).or(stated).unwrap_or(DataType::Uint8);
    stated_coding(&mut walker.builder, call, stored)?.quantize(walker, call.input(0)?)
}

fn dequantize_linear(walker: &mut Walker<'_>, call: &Call<'_>) -> Result<ValueId> {
    // Every float type is float32 here.
    call.int("output_dtype")?;
    let stored = element_type(walker, call.input(0)?);
    stated_coding(&mut walker.builder, call, stored)?.dequantize(walker, call.input(0)?)
}

/// The real numbers of the operand at `first`, which its scale and its zero point follow.
fn operand(walker: &mut Walker<'_>, call: &Call<'_>, first: usize, axis: i64) -> Result<ValueId> {
    let (x, parameters) = (call.input(first)?, (call.input(first + 1)?, call.optional(first + 2)?));
    let stored = element_type(walker, x);
    Coding::new(&mut walker.builder, x, parameters, stored, axis, None)?.dequantize(walker, x)
}

/// Quantizes `real` with the scale at `first`, and the zero point after it.
fn result(walker: &mut Walker<'_>, call: &Call<'_>, first: usize, real: ValueId) -> Result<Vec<Item>> {
    let parameters = (call.input(first)?, call.optional(first + 1)?);
    let stored = element_type(walker, parameters.1.unwrap_or(call.input(0)?));
    one(Coding::new(&mut walker.builder, real, parameters, stored, -2, None)?.quantize(walker, real))
}

/// An int32 bias, in units of the product of the two operands' scales.
fn bias(b: &mut Builder, call: &Call<'_>, index: usize) -> Result<Option<ValueId>> {
    let real = |bias| {
        let (bias, unit) = (b.cast(bias, DType::F32)?, b.binary(Binary::Mul, call.input(1)?, call.input(4)?)?);
        b.binary(Binary::Mul, bias, unit)
    };
    call.optional(index)?.map(real).transpose()
}

fn linear_convolution(walker: &mut Walker<'_>, call: &Call<'_>) -> Result<Vec<Item>> {
    let (x, weights) = (operand(walker, call, 0, 1)?, operand(walker, call, 3, 0)?);
    let bias = bias(&mut walker.builder, call, 8)?;
    let real = convolve(&mut walker.builder, call, x, weights, bias)?;
    result(walker, call, 6, real)
}

fn linear_gemm(walker: &mut Walker<'_>, call: &Call<'_>) -> Result<Vec<Item>> {
    let columns = if call.flag("transB", false)? { 0 } else { 1 };
    let (x, weights) = (operand(walker, call, 0, 0)?, operand(walker, call, 3, columns)?);
    let (b, alpha) = (&mut walker.builder, call.float("alpha", 1.0)?);
    let bias = bias(b, call, 6)?.map(|bias| scaled(b, bias, alpha)).transpose()?;
    let real = gemm(b, call, x, weights, bias)?;
    if call.optional(7)?.is_some() { result(walker, call, 7, real) } else { one(Ok(real)) }
}

fn linear_pair(
    walker: &mut Walker<'_>,
    call: &Call<'_>,
    apply: fn(&mut Builder, ValueId, ValueId) -> Result<ValueId>,
) -> Result<Vec<Item>> {
    let (left, right) = (operand(walker, call, 0, -2)?, operand(walker, call, 3, -1)?);
    let real = apply(&mut walker.builder, left, right)?;
    result(walker, call, 6, real)
}

fn linear_map(
    walker: &mut Walker<'_>,
    call: &Call<'_>,
    apply: fn(&mut Builder, &Call<'_>, ValueId) -> Result<ValueId>,
) -> Result<Vec<Item>> {
    if call.flag("channels_last", false)? {
        return Err(unsupported_mode("channels_last", "1"));
    }
    let real = operand(walker, call, 0, 1).and_then(|x| apply(&mut walker.builder, call, x))?;
    result(walker, call, 3, real)
}

/// The result's scale and zero point come first.
fn linear_concat(walker: &mut Walker<'_>, call: &Call<'_>) -> Result<Vec<Item>> {
    let parts = (2..call.items.len().max(3))
        .step_by(3)
        .map(|first| operand(walker, call, first, 1))
        .collect::<Result<Vec<_>>>()?;
    let axis = shape::axis(required(call.int("axis")?, "axis")?, walker.builder.rank_of(parts[0]))?;
    let real = walker.builder.concat(&parts, axis)?;
    result(walker, call, 0, real)
}

fn softmax_of_stated_opset(b: &mut Builder, call: &Call<'_>, x: ValueId) -> Result<ValueId> {
    // A copy of the call does not mark the attribute as read.
    call.int("axis")?;
    let mut standard = call.with_first(x);
    standard.opset = required(call.int("opset")?, "opset")?;
    along_axis(b, &standard, softmax)
}

fn integer_convolution(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = centred(b, call.input(0)?, call.optional(2)?, 1)?;
    let weights = centred(b, call.input(1)?, call.optional(3)?, 0)?;
    convolve(b, call, x, weights, None).and_then(|sums| b.cast(sums, DType::I32))
}

fn integer_product(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let left = centred(b, call.input(0)?, call.optional(2)?, -2)?;
    let right = centred(b, call.input(1)?, call.optional(3)?, -1)?;
    matmul(b, left, right).and_then(|sums| b.cast(sums, DType::I32))
}

/// The integers, scale and zero point that spread `x` and zero over uint8.
fn quantize_dynamically(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let x = call.input(0)?;
    let axes: Vec<_> = (0..b.rank_of(x)).collect();
    let least = b.reduce(Reduction::Min, x, &axes, false).and_then(|x| b.binary_number(Binary::Minimum, x, 0.0))?;
    let most = b.reduce(Reduction::Max, x, &axes, false).and_then(|x| b.binary_number(Binary::Maximum, x, 0.0))?;
    let scale = b.binary(Binary::Sub, most, least).and_then(|span| b.binary_number(Binary::Div, span, 255.0))?;
    let (is_flat, unit) = (compare_number(b, Comparison::Equal, scale, 0.0)?, b.number(1.0, scale));
    let scale = select(b, is_flat, unit, scale)?;
    let zero = b.binary(Binary::Div, least, scale).and_then(|steps| number_binary(b, Binary::Sub, 0.0, steps))?;
    let zero = b.unary(Unary::Round, zero).and_then(|zero| b.cast(zero, DType::U8))?;
    let coding = Coding::new(b, x, (scale, Some(zero)), DataType::Uint8, 0, None)?;
    Ok(vec![coding.integers(b, x)?, scale, zero])
}
