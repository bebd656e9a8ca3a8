//! Integer kernels that give wrong results on some shapes.

use quantize_graph::{Node, Op, Reduction, Resize};

use super::Sparing;
use crate::Precision;

/// The kernels sum int16 in 32 bits.
const MOST_INT16_TERMS: usize = 1 << 16;

/// Half of what 32 bits hold, for inputs unlike the samples.
const MOST_INT32_SUM: f32 = (1 << 30) as f32;
const INT8_STEPS: f32 = 255.0;

/// How far, in pixels of its input, a bilinear resize may sample from the right place. On white noise that is about
/// 30 dB for int8, and 48 dB for int16.
const TOLERABLE_DRIFT: [f64; 2] = [1.0 / 32.0, 1.0 / 256.0];

pub(super) fn spare_faulty_kernels(sparing: &mut Sparing<'_>) {
    for node in sparing.graph.nodes() {
        if is_faulty(sparing, node) {
            sparing.keep_in_float(node);
        }
    }
}

fn is_faulty(sparing: &Sparing<'_>, node: &Node) -> bool {
    let (graph, is_int16) = (sparing.graph, sparing.precision(node) == Precision::Int16);
    match node.op {
        Op::Reduce { kind: Reduction::Mean | Reduction::Sum, ref axes, .. } if is_int16 => {
            // An open innermost axis is in float already.
            let may_grow = graph.has_open_sizes() && *axes != [graph.shape(node.input(0)).len() - 1];
            may_grow
                || graph.ty(node.input(0)).elements()
                    > graph.ty(node.output()).elements().saturating_mul(MOST_INT16_TERMS)
        }
        // A layer's weights get a scale that keeps its sums in 32 bits. Two activations have no such freedom.
        Op::BatchMatMul { .. } if !is_int16 => {
            let [left, right] = [0, 1].map(|operand| sparing.width(node.input(operand)) / INT8_STEPS);
            left * right > 0.0 && sparing.magnitude(node.output()) > MOST_INT32_SUM * left * right
        }
        Op::Resize { kind: Resize::Bilinear, size, align_corners, .. } => {
            let from = &graph.shape(node.input(0))[1..3];
            from.iter()
                .zip(size)
                .any(|(&from, to)| drift(from, to, align_corners) > TOLERABLE_DRIFT[usize::from(is_int16)])
        }
        _ => false,
    }
}

/// The integer kernels round their step to ten fraction bits, and its error adds up along the axis.
fn drift(from: usize, to: usize, align_corners: bool) -> f64 {
    const STEPS_PER_PIXEL: f64 = 1024.0;
    if from <= 1 || to <= 1 {
        return 0.0;
    }
    let corner = usize::from(align_corners);
    let step = (from - corner) as f64 / (to - corner) as f64;
    (step - (step * STEPS_PER_PIXEL).round() / STEPS_PER_PIXEL).abs() * to as f64
}
