//! Rounds weights and biases to the nearest level.

use half::f16;
use half::slice::HalfFloatSliceExt;
use quantize_graph::{DType, Granularity, Graph, Node, Op, Quantization, Tensor, TensorType, storage};
use quantize_targets::WORTH_SHRINKING;

use super::NodePlan;
use super::groups::TOLERABLE_COARSENING;
use super::limits::{bias_bits, least_weight_scale};
use crate::{Precision, Settings};

/// Far from subnormal, even as a factor of a bias's scale.
pub(super) const LEAST_SCALE: f32 = 1e-20;

/// Adding this leaves a small number's nearest integer in the lowest bits.
const ROUNDING_SHIFT: f32 = 12_582_912.0;

/// How a layer's weights become integers.
#[derive(Clone)]
pub(crate) struct WeightFormat {
    pub dtype: DType,
    granularity: Granularity,
    /// The least scale for each output channel; empty where activations are float.
    floors: Vec<f32>,
}

impl WeightFormat {
    /// `None` if the node has no constant weights, or keeps them as floats.
    pub(super) fn of(
        graph: &Graph,
        node: &Node,
        step: &NodePlan,
        wants_four_bits: bool,
        settings: &Settings,
    ) -> Option<Self> {
        let is_table = node.op == Op::EmbeddingLookup;
        let axis = node.op.weight_axis().or(is_table.then_some(0))?;
        let weights = graph.constant(node.input(1)).filter(|_| step.precision < Precision::Float16)?;
        let is_matrix = is_table || matches!(node.op, Op::FullyConnected { .. });
        let depth = weights.shape()[weights.shape().len() - 1];

        let activations = step.precision.integer_type().unwrap_or(DType::F32);
        let takes_four_bits = settings.target.takes_four_bits(graph, node, activations);
        let dtype = if wants_four_bits && takes_four_bits { DType::I4 } else { DType::I8 };
        let takes_blocks = |size: &usize| {
            is_matrix
                && dtype == DType::I4
                && step.precision.integer_type().is_none()
                && depth % size == 0
                && weights.shape()[0] >= 4
        };
        let needs_one_scale = !settings.target.takes_channel_scales(graph, node, dtype, activations);
        let prefers_one_scale = || settings.target.pays_for_channel_scales(node) && has_even_rows(weights);
        let is_grouped = matches!(node.op, Op::Conv2d { .. }) && graph.shape(node.input(0))[3] != depth;
        let granularity = match settings.block_size.filter(takes_blocks) {
            Some(size) => Granularity::Block(size),
            // LiteRT cannot load such a grouped convolution with one scale.
            None if step.precision == Precision::Dynamic && is_grouped => Granularity::Channel(axis),
            None if settings.per_tensor || needs_one_scale || prefers_one_scale() => Granularity::Tensor,
            None => Granularity::Channel(axis),
        };
        let mut floors = Vec::new();
        if let (Some((input_scale, _)), Some((output_scale, _))) =
            (step.operands[0].ty().scale_and_zero(), step.results[0].scale_and_zero())
        {
            let floor =
                |&bias: &f32| least_weight_scale([step.results[0].dtype, dtype], bias, input_scale, output_scale);
            floors = graph.constant(node.input(2))?.to_f32().iter().map(floor).collect();
        }
        Some(Self { dtype, granularity, floors })
    }

    /// Equal for formats that differ only in their floors.
    pub(super) fn key(&self) -> (DType, bool) {
        (self.dtype, matches!(self.granularity, Granularity::Block(_)))
    }

    pub(super) fn without_floors(&self) -> Self {
        Self { floors: Vec::new(), ..*self }
    }

    /// Whether `weights` are in this format, and have scales that it admits.
    pub fn describes(&self, weights: &TensorType) -> bool {
        let granularity = weights.quantization.as_ref().map(|quantization| quantization.granularity);
        (weights.dtype, granularity) == (self.dtype, Some(self.granularity)) && self.admits(weights)
    }

    pub fn admits(&self, weights: &TensorType) -> bool {
        let scales = weights.quantization.iter().flat_map(|quantization| quantization.scales.iter().cycle());
        scales.zip(&self.floors).all(|(scale, floor)| scale >= floor)
    }

    /// The least and greatest level. Kernels assume that int8 weights leave out −128.
    pub fn levels(&self) -> (f32, f32) {
        if self.dtype == DType::I4 { (-8.0, 7.0) } else { (-127.0, 127.0) }
    }

    pub(super) fn round(&self, weights: &Tensor) -> Tensor {
        let values = weights.to_f32();
        let ty = match self.learned_scales(weights) {
            Some(learned) => self.floored(weights.shape(), learned),
            None => self.fitted_type(weights.shape(), &values),
        };
        let rounded = round_within(ty, &values, self.levels());
        storage::release(weights.bytes());
        rounded
    }

    /// The scales that the source model learned, if our kernels can use them.
    pub(super) fn learned_scales(&self, weights: &Tensor) -> Option<Quantization> {
        let learned = &weights.grid()?.quantization;
        let levels = self.levels().0 - 0.5..self.levels().1 + 0.5;
        let is_usable = [Granularity::Tensor, self.granularity].contains(&learned.granularity)
            && learned.zero_points.iter().all(|&zero| zero == 0)
            && weights
                .to_f32()
                .iter()
                .zip(learned.by_element(weights.shape()))
                .all(|(value, (scale, _))| levels.contains(&(value / scale).max(-127.0)));
        is_usable.then(|| learned.clone())
    }

    /// The type whose scales suit `values`.
    pub fn fitted_type(&self, shape: &[usize], values: &[f32]) -> TensorType {
        let count = match self.granularity {
            Granularity::Tensor => 1,
            Granularity::Channel(axis) => shape[axis],
            Granularity::Block(size) => values.len() / size,
        };
        let mut quantization = Quantization::symmetric(vec![0.0; count], self.granularity);
        let runs = values.chunks(quantization.run_length(shape)).zip((0..count).cycle());
        for (run, index) in runs.clone() {
            quantization.scales[index] = quantization.scales[index].max(largest_magnitude(run) / self.levels().1);
        }
        if self.dtype == DType::I4 {
            self.clip_outliers(&mut quantization.scales, runs);
        }
        self.floored(shape, quantization)
    }

    /// With sixteen levels, it pays to clip the largest weights.
    fn clip_outliers<'a>(&self, scales: &mut [f32], runs: impl Iterator<Item = (&'a [f32], usize)>) {
        const FACTORS: [f32; 8] = [1.0, 0.9, 0.8, 0.72, 0.64, 0.56, 0.48, 0.4];
        let (least, greatest) = self.levels();
        let mut errors = vec![[0.0; FACTORS.len()]; scales.len()];
        for (run, index) in runs {
            let steps = FACTORS.map(|factor| (scales[index] * factor).max(LEAST_SCALE));
            for value in run {
                for (error, step) in errors[index].iter_mut().zip(steps) {
                    // A clipped weight is an important one, so cubes weigh it more than squares would.
                    *error += (value - nearest((value / step).clamp(least, greatest)) * step).abs().powi(3);
                }
            }
        }
        for (scale, errors) in scales.iter_mut().zip(errors) {
            *scale *=
                FACTORS.into_iter().zip(errors).min_by(|a, b| a.1.total_cmp(&b.1)).map_or(1.0, |(factor, _)| factor);
        }
    }

    fn floored(&self, shape: &[usize], mut quantization: Quantization) -> TensorType {
        let count = quantization.scales.len();
        for (&floor, index) in self.floors.iter().zip((0..count).cycle()) {
            quantization.scales[index] = quantization.scales[index].max(floor);
        }
        for scale in quantization.scales.iter_mut().filter(|scale| !scale.is_infinite()) {
            *scale = match quantization.granularity {
                // Stored as float16, and cut to bfloat16 by XNNPACK: these are exact in both.
                Granularity::Block(_) => {
                    half::bf16::from_f32(scale.clamp(f16::MIN_POSITIVE.to_f32(), 65000.0)).to_f32()
                }
                _ => scale.max(LEAST_SCALE),
            };
        }
        TensorType::quantized(self.dtype, shape, quantization)
    }
}

/// Whether one scale would be nearly as fine as one for each row.
fn has_even_rows(weights: &Tensor) -> bool {
    let values = weights.to_f32();
    let peaks = values.chunks(weights.shape()[1].max(1)).map(largest_magnitude);
    weights.grid().is_none() && peaks.fold(f32::INFINITY, f32::min) * TOLERABLE_COARSENING >= largest_magnitude(&values)
}

/// Whether a float op takes these integer weights as they are, and quantizes its input on the fly.
///
/// XNNPACK has no such depthwise or four-bit convolution, and DEQUANTIZE takes no blocks.
pub(super) fn runs_hybrid(node: &Node, precision: Precision, weights: &TensorType) -> bool {
    let Some(quantization) = &weights.quantization else { return false };
    match node.op {
        Op::FullyConnected { .. } => {
            precision == Precision::Dynamic || matches!(quantization.granularity, Granularity::Block(_))
        }
        Op::Conv2d { .. } | Op::TransposeConv { .. } => precision == Precision::Dynamic && weights.dtype == DType::I8,
        _ => false,
    }
}

/// The bias for a layer with these input and weight types; float if the input is.
pub(crate) fn quantize_bias(bias: &[f32], input: &TensorType, weights: &TensorType) -> Tensor {
    let limit = 2f64.powi(bias_bits(input.dtype, weights.dtype)) - 1.0;
    let (Some((input_scale, _)), Some(weights)) = (input.scale_and_zero(), &weights.quantization) else {
        return Tensor::vector(bias.to_vec());
    };
    let scales: Vec<_> = weights.scales.iter().map(|scale| input_scale * scale).collect();
    let dtype = if input.dtype == DType::I16 { DType::I64 } else { DType::I32 };
    let level =
        |(bias, scale): (&f32, &f32)| (f64::from(*bias) / f64::from(*scale)).round().clamp(-limit, limit) as i64;
    let levels: Vec<_> = bias.iter().zip(scales.iter().cycle()).map(level).collect();
    let granularity =
        if weights.granularity == Granularity::Tensor { Granularity::Tensor } else { Granularity::Channel(0) };
    Tensor::from_i64(TensorType::quantized(dtype, [bias.len()], Quantization::symmetric(scales, granularity)), levels)
}

/// Rounds a constant operand to a quantized type.
pub(super) fn round_to(ty: TensorType, values: &[f32]) -> Tensor {
    match (ty.dtype, ty.scale_and_zero()) {
        (DType::I8, Some((scale, zero))) if values.len() >= WORTH_SHRINKING => Tensor::typed(
            ty,
            values.iter().map(|value| nearest_level((value / scale + zero as f32).clamp(-128.0, 127.0))).collect(),
        ),
        _ => Tensor::quantize(ty, values),
    }
}

fn round_within(ty: TensorType, values: &[f32], (least, greatest): (f32, f32)) -> Tensor {
    let quantization = ty.quantization.as_deref().expect("a quantized type");
    let mut levels: Vec<i8> = Vec::with_capacity(values.len());
    for (run, scale) in values.chunks(quantization.run_length(&ty.shape)).zip(quantization.scales.iter().cycle()) {
        levels.extend(run.iter().map(|value| nearest_level((value / scale).clamp(least, greatest))));
    }
    Tensor::typed(ty, levels)
}

/// As float16, unless that would overflow.
pub(super) fn halved(constant: &Tensor) -> Tensor {
    match constant.values::<f32>().filter(|values| largest_magnitude(values) <= f16::MAX.to_f32()) {
        Some(values) => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(values);
            storage::release(constant.bytes());
            Tensor::new(constant.shape(), halves)
        }
        None => constant.clone(),
    }
}

/// The nearest integer to a small number, ties to even. Unlike `round`, it vectorizes on every CPU.
#[inline]
pub fn nearest(value: f32) -> f32 {
    (value + ROUNDING_SHIFT) - ROUNDING_SHIFT
}

/// [`nearest`] for a value that fits, without the checks that keep a cast from vectorizing.
fn nearest_level(value: f32) -> i8 {
    (value + ROUNDING_SHIFT).to_bits() as i8
}

/// Infinite if one of them is NaN.
#[inline]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and integers vectorize.
    let bits = values.iter().map(|value| value.abs().to_bits() as i32).max().unwrap_or(0) as u32;
    f32::from_bits(bits.min(f32::INFINITY.to_bits()))
}
