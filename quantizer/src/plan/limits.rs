//! The ratios of scales past which runtimes abort, refuse the model or leave their fast path.

use quantize_graph::{Binary, DType, Error, Node, Op, Reduction, Result, Tensor, Unary};

use super::NodePlan;

/// The largest factor by which a kernel is asked to scale up; XNNPACK stops at 256.
const MOST_GAIN: f32 = 250.0;

/// The finest output scale that `op` accepts. `scales` are its real operands', or for a layer its
/// input's and the largest of its weights'.
pub(super) fn least_output_scale(op: &Op, dtype: DType, scales: &[f32]) -> f32 {
    let (largest, product) = (scales.iter().copied().fold(0.0, f32::max), scales.iter().product::<f32>());
    match op {
        // The 64-bit accumulators of int16 layers take factors below 128.
        _ if op.weight_axis().is_some() => product / (MOST_GAIN / 2.0),
        Op::BatchMatMul { .. } | Op::Binary { kind: Binary::Mul | Binary::PRelu, .. } => product / (MOST_GAIN / 2.0),
        Op::Binary { kind: Binary::Add | Binary::Sub, .. } => largest / MOST_GAIN,
        Op::Binary { kind: Binary::SquaredDifference, .. } if dtype == DType::I16 => 4.1 * largest * largest,
        Op::Binary { kind: Binary::SquaredDifference, .. } => largest * largest / 4000.0,
        Op::Unary(Unary::HardSwish | Unary::LeakyRelu(_) | Unary::Abs) => largest / (MOST_GAIN / 2.0),
        Op::Reduce { kind: Reduction::Mean | Reduction::Sum, .. } => largest / MOST_GAIN,
        _ => 0.0,
    }
}

/// The finest input scale that `op` accepts. The int8 kernels of these ops shift their input left into a fixed-point
/// number with 26 or 27 fraction bits, and abort if the shift would be to the right.
pub(super) fn least_input_scale(op: &Op, dtype: DType) -> f32 {
    const LEAST: f32 = 1.0 / (1 << 24) as f32;
    match *op {
        _ if dtype != DType::I8 => 0.0,
        Op::Softmax { beta } if beta > 0.0 => LEAST / beta,
        Op::LogSoftmax | Op::Unary(Unary::Logistic | Unary::Tanh) => LEAST,
        _ => 0.0,
    }
}

/// Whether a layer that quantizes its input as it runs would overflow on these weights, which have a row for each output.
///
/// LiteRT's own x86 kernel sums each row in eight 16-bit lanes, two neighbours at a time. Every kernel sums the products
/// in 32 bits.
pub(super) fn overflows_dynamic_sums(weights: &Tensor) -> bool {
    const LANES: usize = 8;
    const INPUT_STEPS: i64 = 255;
    let length = weights.elements() / weights.shape()[0].max(1);
    let is_short = length * i8::MAX as usize <= LANES * (i16::MAX as usize - 2 * i8::MAX as usize);
    let Some(levels) = weights.values::<i8>().filter(|_| !is_short) else { return false };
    levels.chunks(length).any(|row| {
        let (mut lanes, mut magnitudes) = ([0i64; LANES], 0i64);
        for block in row.chunks(2 * LANES) {
            for (lane, pair) in lanes.iter_mut().zip(block.chunks(2)) {
                *lane += pair.iter().map(|&level| i64::from(level)).sum::<i64>();
            }
            magnitudes += block.iter().map(|&level| i64::from(level).abs()).sum::<i64>();
        }
        let of_one_sign = (magnitudes + lanes.iter().sum::<i64>().abs()) / 2;
        lanes.iter().any(|&lane| i16::try_from(lane).is_err()) || i32::try_from(of_one_sign * INPUT_STEPS).is_err()
    })
}

/// A scale that was learned or pinned cannot be widened, so a layer that needs more gain is refused.
pub(super) fn check_gain(node: &Node, step: &NodePlan) -> Result<()> {
    let gain = || {
        let weights = node.op.weight_axis().and(step.operands.get(1))?.ty().quantization.as_ref()?;
        let ((input, _), (output, _)) = (step.operands[0].ty().scale_and_zero()?, step.results[0].scale_and_zero()?);
        Some(input * weights.scales.iter().copied().fold(0.0, f32::max) / output)
    };
    match gain().filter(|&gain| gain >= 256.0) {
        Some(gain) => Err(Error::unsupported(format!(
            "a layer's output scale is {gain:.0} times finer than its products, and runtimes stop at 256"
        ))
        .at(&node.trace)
        .help("give it a wider range, or float precision, in a recipe")),
        None => Ok(()),
    }
}

/// The finest weight scale for a channel: its bias must fit the accumulator, and the kernel's
/// multiplier must not vanish.
pub(super) fn least_weight_scale(
    [activations, weights]: [DType; 2],
    bias: f32,
    input_scale: f32,
    output_scale: f32,
) -> f32 {
    // Half is left for bias correction.
    let most_bias = 2f32.powi(bias_bits(activations, weights) - 1);
    let least_gain = if activations == DType::I16 { 2f32.powi(-28) } else { 2f32.powi(-22) };
    (bias.abs() / most_bias).max(output_scale * least_gain) / input_scale
}

/// The bits that a bias's magnitude may fill, with room left for the sum of products.
pub(super) fn bias_bits(activations: DType, weights: DType) -> i32 {
    match (activations, weights) {
        // Vela holds 40 bits.
        (DType::I16, _) => 39,
        // XNNPACK leaves these weights in the high half of a byte, and multiplies the bias by 16 to match.
        (_, DType::I4) => 26,
        _ => 30,
    }
}

/// Weights that are not finite have an infinite scale.
pub(super) fn check_finite(node: &Node, step: &NodePlan) -> Result<()> {
    let weights = step.operands.get(1).and_then(|weights| weights.ty().quantization.as_deref());
    if weights.is_some_and(|weights| weights.scales.iter().any(|scale| !scale.is_finite())) {
        return Err(Error::model(format!("a weight of {} is infinite or NaN", node.op.name()))
            .at(&node.trace)
            .help("the file is damaged, or training diverged; copy or export the model again"));
    }
    Ok(())
}
