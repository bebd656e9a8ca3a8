//! The ops that Vela compiles for an Ethos-U. It leaves the others to the CPU.

use super::Target;
use crate::{Binary, DType, Op, Padding, Pool, Reduction, Resize, TensorType, Unary, Window};

impl Target {
    /// Whether the NPU has `op` for activations of `dtype`, in at least some shapes.
    pub fn npu_has(self, op: &Op, dtype: DType) -> bool {
        let (is_u85, is_int8) = (self == Self::EthosU85, dtype == DType::I8);
        let has = match op {
            Op::Unary(Unary::Elu | Unary::Gelu | Unary::GeluTanh | Unary::HardSwish) => is_int8,
            Op::Unary(Unary::Abs | Unary::Exp | Unary::Log | Unary::Rsqrt | Unary::Logistic | Unary::Tanh) => true,
            Op::Unary(Unary::LeakyRelu(_)) => true,
            Op::Binary {
                kind: Binary::Add | Binary::Sub | Binary::Mul | Binary::Maximum | Binary::Minimum, ..
            } => true,
            Op::Binary { kind: Binary::PRelu | Binary::SquaredDifference, .. } => true,
            Op::Reduce { kind: Reduction::Mean | Reduction::Sum | Reduction::Max | Reduction::Min, .. } => true,
            Op::BatchMatMul { .. } => is_u85 || is_int8,
            Op::Binary { kind: Binary::Div, .. } | Op::Gather { .. } | Op::Select | Op::Reverse { .. } => is_u85,
            Op::Pool { .. } | Op::Clamp { .. } | Op::Softmax { .. } | Op::ArgMax { .. } | Op::Resize { .. } => true,
            Op::Reshape { .. } | Op::Transpose { .. } | Op::Slice { .. } | Op::Concat { .. } | Op::Split { .. } => true,
            Op::Pad { .. } | Op::Tile { .. } | Op::Quantize => true,
            _ => op.weight_axis().is_some(),
        };
        self.is_npu() && has
    }

    /// The NPU's rule on shapes and attributes that `op` breaks, if any.
    pub fn npu_rule(self, op: &Op, inputs: &[&TensorType], output: &TensorType) -> Option<&'static str> {
        let (is_u55, x) = (self == Self::EthosU55, &inputs[0].shape[..]);
        let is_far = |window: &Window| window.stride.iter().any(|&stride| stride > 3);
        let is_plain = |window: &Window| window.padding == Padding::Valid && window.dilation == [1, 1];
        Some(match op {
            _ if !self.is_npu() => return None,
            Op::DepthwiseConv2d { window, .. } if is_u55 && is_far(window) => "a depthwise stride must be 3 or less",
            Op::Conv2d { window, .. } | Op::Pool { window, .. } if is_u55 && is_far(window) && !is_plain(window) => {
                "a stride above 3 needs VALID padding and no dilation"
            }
            Op::Pool { kind: Pool::Average, size, window, .. } if !is_plain(window) && size[0].max(size[1]) > 8 => {
                "an average pool with SAME padding must be 8×8 or less"
            }
            Op::Pool { size, .. } if size[0] > 256 || size[0].saturating_mul(size[1]) > 1 << 16 => {
                "a pool must be at most 256 high, and 65,536 in area"
            }
            Op::TransposeConv { window, size, .. } => return transposed_rule(window, x, &inputs[1].shape, *size),
            Op::Resize { kind, size, align_corners, half_pixel_centers } => {
                let less = usize::from(*align_corners);
                let factor = |axis: usize| {
                    let (from, to) = (x[axis + 1] - less, size[axis] - less);
                    to.checked_div(from).filter(|factor| factor * from == to).unwrap_or(usize::from(to == from))
                };
                let is_line = |axis: usize| x[axis + 1] == 1 && size[axis] == 1;
                let factors = [0, 1].map(|axis| factor(if is_line(axis) { 1 - axis } else { axis }));
                let is_bilinear = *kind == Resize::Bilinear;
                match factors {
                    _ if x[1..3] == [1, 1] => return None,
                    [2, 2] => return None,
                    _ if is_u55 && is_bilinear && *half_pixel_centers => "a half-pixel bilinear resize must be by 2",
                    [4, 4] | [8, 8] => return None,
                    _ if is_u55 => "a resize must be by 2, 4 or 8 along both axes",
                    _ if is_bilinear && !factors.iter().all(|factor| factor.is_power_of_two()) => {
                        "a bilinear resize must be by a power of two"
                    }
                    _ => return None,
                }
            }
            Op::Reduce { kind: Reduction::Mean, axes, .. } => return mean_rule(x, axes),
            Op::ArgMax { axis, .. } if is_u55 && (axis + 1 != x.len() || x[*axis] > 127) => {
                "ARG_MAX must be along a last axis of 127 or less"
            }
            Op::Softmax { .. } if output.elements() / x[x.len() - 1].max(1) >= 1 << 16 => {
                "a softmax must have fewer than 65,536 rows"
            }
            Op::Slice { step, .. }
                if step.iter().rev().enumerate().any(|(back, &step)| step > 1 && !matches!(back, 1 | 2)) =>
            {
                "a slice may only skip rows and columns"
            }
            Op::Gather { axis, batch_dims } if axis != batch_dims => {
                "GATHER must be along the first axis after its batch axes"
            }
            _ => return None,
        })
    }
}

fn transposed_rule(window: &Window, x: &[usize], weights: &[usize], size: [usize; 2]) -> Option<&'static str> {
    let is_line = |axis: usize| x[axis + 1] == 1 && weights[axis + 1] == 1;
    let natural = [0, 1].map(|axis| match window.padding {
        Padding::Same => x[axis + 1] * window.stride[axis],
        Padding::Valid => (x[axis + 1] - 1) * window.stride[axis] + weights[axis + 1],
    });
    match window.stride {
        _ if size != natural => Some("a transposed convolution must have no output padding"),
        [1, 1] | [2, 2] => None,
        [1, 2] if is_line(0) => None,
        [2, 1] if is_line(1) => None,
        _ => Some("a transposed convolution's stride must be 1×1 or 2×2"),
    }
}

fn mean_rule(x: &[usize], axes: &[usize]) -> Option<&'static str> {
    let image = &x[x.len().saturating_sub(3)..];
    if x[..x.len() - image.len()].iter().any(|&size| size > 1) {
        Some("MEAN needs a batch of 1")
    } else if axes.iter().any(|&axis| x[axis] >= 4096) {
        Some("MEAN needs axes shorter than 4096")
    } else if axes.contains(&(x.len() - 1)) && image.len() == 3 && !image.contains(&1) {
        Some("MEAN over channels needs a height or width of 1")
    } else {
        None
    }
}
