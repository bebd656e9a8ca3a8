//! A kernel for every op that computes, written to be obviously right.
//!
//! Floats compute in float32, with sums in float64. Integers compute in int64 and wrap to their type.
//! A quantized op computes on the real numbers that its operands stand for.

mod detection;
mod elementwise;
mod fourier;
mod image;
mod noise;
mod normalize;
mod number;
mod reduce;
mod weighted;

use quantize_graph::{Activation, DType, Error, Op, Result, Tensor, TensorType};

pub(crate) use elementwise::{binary, clamp, compare, unary};
pub(crate) use image::{neighbours, pool_windows, resize_scale};
use number::Number;
pub(crate) use reduce::groups;
pub(crate) use weighted::{matrix_pairs, sums};

use crate::movement::Indices;
use crate::walk::around;

pub(crate) fn evaluate(op: &Op, inputs: &[&Tensor], outputs: &[&TensorType]) -> Result<Vec<Tensor>> {
    let (x, ty) = (inputs[0], outputs[0]);
    Ok(vec![match op {
        Op::Rfft => return Ok(fourier::real_transform(x, ty)),
        Op::NonMaxSuppression { count } => return Ok(detection::suppress(inputs, *count)),
        Op::Detect(options) => return Ok(detection::detect(inputs, options, outputs)),
        Op::Custom(_) => return Ok(outputs.iter().map(|&ty| Tensor::zeros(ty.clone())).collect()),
        &Op::Random { is_normal, stream, .. } => noise::draw(x, stream, is_normal, ty),
        Op::Count { length } => Tensor::vector((0..*length as i32).collect()),
        Op::Cast(_) => elementwise::cast(x, ty),
        Op::Quantize => Tensor::quantize(ty.clone(), &x.to_f32()),
        Op::Dequantize => f32::store(ty, x.to_f32().into_owned()),
        Op::EmbeddingLookup => look_up(x, inputs[1], ty)?,
        _ if inputs.iter().any(|input| input.ty().is_quantized()) => return on_real_numbers(op, inputs, outputs),
        _ if inputs.iter().any(|input| input.dtype().is_float()) => match on_floats(op, inputs, ty) {
            Some(values) => f32::store(ty, activate(op, values)),
            None => return on_numbers::<f32>(op, inputs, outputs),
        },
        _ => return on_numbers::<i64>(op, inputs, outputs),
    }])
}

/// The ops that only floats have.
fn on_floats(op: &Op, inputs: &[&Tensor], ty: &TensorType) -> Option<Vec<f32>> {
    let x = inputs[0];
    Some(match op {
        Op::Conv2d { .. }
        | Op::DepthwiseConv2d { .. }
        | Op::TransposeConv { .. }
        | Op::FullyConnected { .. }
        | Op::BatchMatMul { .. } => {
            let widened = |tensor: &Tensor| tensor.to_f32().iter().map(|&value| f64::from(value)).collect();
            let operands: Vec<Vec<f64>> = inputs.iter().map(|&input| widened(input)).collect();
            let sums = weighted::sums(op, &operands, [x.shape(), inputs[1].shape()], &ty.shape);
            sums.into_iter().map(|sum| sum as f32).collect()
        }
        Op::Pool { kind, size, window, .. } => image::pool(*kind, *size, window, x),
        Op::Resize { size, align_corners, half_pixel_centers, .. } => {
            image::resize_bilinear(x, *size, *align_corners, *half_pixel_centers)
        }
        Op::BatchNorm { axis, epsilon } => normalize::batch_norm(inputs, *axis, *epsilon),
        Op::Softmax { .. } | Op::LogSoftmax | Op::L2Normalize | Op::LocalResponseNorm { .. } => normalize::rows(op, x),
        Op::FakeQuant(grid) => elementwise::fake_quantize(x, grid),
        _ => return None,
    })
}

/// The ops that floats and integers share.
fn on_numbers<T: Number>(op: &Op, inputs: &[&Tensor], outputs: &[&TensorType]) -> Result<Vec<Tensor>> {
    let (x, ty) = (inputs[0], outputs[0]);
    let values = match op {
        Op::Unary(kind) => T::load(x).iter().map(|value| value.unary(*kind)).collect(),
        Op::Clamp { min, max } => T::load(x).iter().map(|value| value.clamped((*min, *max))).collect(),
        Op::Binary { kind, .. } => {
            T::check_operand(*kind, &T::load(inputs[1]))?;
            activate(op, elementwise::pairwise(x, inputs[1], &ty.shape, |a: T, b| a.binary(*kind, b)))
        }
        Op::Compare(kind) => {
            let truths = elementwise::pairwise(x, inputs[1], &ty.shape, |a: T, b| elementwise::compare(*kind, a, b));
            return Ok(vec![Tensor::typed(ty.clone(), truths)]);
        }
        Op::Reduce { kind, axes, .. } => reduce::reduce::<T>(*kind, x, axes),
        Op::ArgMax { axis, .. } => return Ok(vec![reduce::position::<T>(x, *axis, ty, T::gt)]),
        Op::ArgMin { axis, .. } => return Ok(vec![reduce::position::<T>(x, *axis, ty, T::lt)]),
        Op::Cumsum { axis, exclusive, reverse } => reduce::cumsum::<T>(x, *axis, *exclusive, *reverse),
        Op::TopK { k } => return Ok(reduce::top_k::<T>(x, *k, outputs)),
        Op::ScatterNd { shape } => reduce::scatter::<T>(x, inputs[1], shape)?,
        _ => return Err(Error::unsupported(format!("{} cannot compute in {}", op.name(), x.dtype()))),
    };
    Ok(vec![T::store(ty, values)])
}

fn activate<T: Number>(op: &Op, mut values: Vec<T>) -> Vec<T> {
    if let Some(activation) = op.activation().filter(|&activation| activation != Activation::None) {
        values.iter_mut().for_each(|value| *value = value.clamped(activation.bounds()));
    }
    values
}

/// Dequantizes, computes in floats, and quantizes.
fn on_real_numbers(op: &Op, inputs: &[&Tensor], outputs: &[&TensorType]) -> Result<Vec<Tensor>> {
    let operands: Vec<_> = inputs.iter().map(|input| input.ty()).collect();
    let real: Vec<_> =
        inputs.iter().enumerate().map(|(index, input)| real_constant(op, index, input, &operands)).collect();
    let types: Vec<_> = outputs.iter().map(|ty| real_type(ty)).collect();
    let results = crate::evaluate(op, &real.iter().collect::<Vec<_>>(), &types.iter().collect::<Vec<_>>())?;
    let stored = |(result, &ty): (Tensor, &&TensorType)| match ty.is_quantized() {
        true => Tensor::quantize(ty.clone(), &result.to_f32()),
        false => result,
    };
    Ok(results.into_iter().zip(outputs).map(stored).collect())
}

pub(crate) fn real_type(ty: &TensorType) -> TensorType {
    if ty.is_quantized() { TensorType::f32(ty.shape.clone()) } else { ty.clone() }
}

/// Operand `index` as floats. Runtimes take an integer bias to have the scale of `x` times that of the weights.
pub(crate) fn real_constant(op: &Op, index: usize, operand: &Tensor, operands: &[&TensorType]) -> Tensor {
    let is_bias = index == 2 && op.weight_axis().is_some() && operand.dtype().is_integer();
    match (operands[0].scale_and_zero(), operands.get(1).and_then(|weights| weights.quantization.as_deref())) {
        (Some((scale, _)), Some(weights)) if is_bias => {
            let levels = operand.to_i64().into_iter().zip(weights.scales.iter().cycle());
            let real = levels.map(|(level, &weight)| level as f64 * f64::from(scale) * f64::from(weight));
            Tensor::from_f64(DType::F32, operand.shape(), real)
        }
        _ if operand.ty().is_quantized() => Tensor::new(operand.shape(), operand.to_f32().into_owned()),
        _ => operand.clone(),
    }
}

/// Dequantizes only the rows that are asked for: tables are large.
fn look_up(ids: &Tensor, table: &Tensor, ty: &TensorType) -> Result<Tensor> {
    let [_, rows, length] = around(table.shape(), 0);
    let Some(quantization) = table.ty().quantization.as_deref() else {
        return Err(Error::internal("a float table is only copied from"));
    };
    let (run, row_bytes) = (quantization.run_length(table.shape()), length * table.dtype().size());
    let mut values = Vec::with_capacity(ty.elements());
    for position in 0..ids.elements() {
        let row = Indices(ids.bytes(), ids.dtype()).checked(position, rows)?;
        let data = table.bytes().slice(row * row_bytes..(row + 1) * row_bytes);
        let levels = Tensor::from_bytes(TensorType::new(table.dtype(), [length]), data)?.to_i64();
        values.extend((row * length..).zip(levels).map(|(element, level)| {
            let group = element / run % quantization.scales.len();
            level.saturating_sub(quantization.zero_points[group].into()) as f32 * quantization.scales[group]
        }));
    }
    Ok(f32::store(ty, values))
}
