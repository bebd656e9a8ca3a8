//! The ops that Vela compiles for an Ethos-U. It leaves the others to the CPU.

use itertools::Itertools;
use quantize_graph::{DType, Graph, Node, Op, Padding, Pool, Reduction, Resize, Window};

use crate::builtins::builtin;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Npu {
    U55,
    U85,
}

impl Npu {
    /// Whether it has `op` for activations of `dtype`, in at least some shapes.
    pub fn has(self, op: &Op, dtype: DType) -> bool {
        match self {
            Self::U55 => builtin(op).ethos.u55.has(dtype),
            Self::U85 => builtin(op).ethos.u85.has(dtype),
        }
    }

    /// The rule that the quantized weights of `node` break, if any.
    pub fn weight_rule(self, graph: &Graph, node: &Node) -> Option<&'static str> {
        const MOST_SUM: u64 = 127 << 16;
        let (axis, weights) = (node.op.weight_axis()?, graph.constant(node.input(1))?);
        let channels = weights.shape()[axis];
        let has_wide_sums = self == Self::U85 && graph.ty(node.input(0)).dtype == DType::I16;
        if has_wide_sums || weights.elements() / channels <= 1 << 16 {
            return None;
        }
        let (run, mut sums) = (weights.shape()[axis + 1..].iter().product(), vec![0; channels]);
        for (levels, channel) in weights.values::<i8>()?.chunks(run).zip((0..channels).cycle()) {
            sums[channel] += levels.iter().map(|level| u64::from(level.unsigned_abs())).sum::<u64>();
        }
        sums.iter().any(|&sum| sum > MOST_SUM).then_some("one channel's weights must add up to 8,323,072 or less")
    }

    /// The rule on shapes and attributes that `node` breaks, if any.
    pub fn broken_rule(self, graph: &Graph, node: &Node) -> Option<&'static str> {
        let (op, inputs, output) = (&node.op, graph.types(&node.inputs), graph.ty(node.output()));
        let (is_u55, x) = (self == Self::U55, &inputs[0].shape[..]);
        let is_far = |window: &Window| window.stride.iter().any(|&stride| stride > 3);
        let is_plain = |window: &Window| window.padding == Padding::Valid && window.dilation == [1, 1];
        Some(match op {
            Op::Transpose { permutation } if is_u55 => return transpose_rule(x, permutation),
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

fn transpose_rule(x: &[usize], permutation: &[usize]) -> Option<&'static str> {
    const MOST: usize = 1 << 16;
    let outer = x.len().saturating_sub(3);
    let is_one_image = x[..outer].iter().all(|&size| size == 1) && permutation[..outer].iter().copied().eq(0..outer);
    let multiplied = if is_one_image { 1 } else { x.len() - 2 };
    let product: usize = x.iter().sorted().rev().take(multiplied).product();
    (product > MOST).then_some("a transpose's longest axes must multiply to 65,536 or less")
}

fn transposed_rule(window: &Window, x: &[usize], weights: &[usize], size: [usize; 2]) -> Option<&'static str> {
    let is_line = |axis: usize| x[axis + 1] == 1 && weights[axis + 1] == 1;
    let natural = [0, 1].map(|axis| match window.padding {
        Padding::Same => x[axis + 1] * window.stride[axis],
        Padding::Valid => (x[axis + 1] - 1) * window.stride[axis] + weights[axis + 1],
    });
    match window.stride {
        _ if size != natural => Some("a transposed convolution must have no output padding"),
        [down, across] if window.padding == Padding::Valid && (weights[1] < down || weights[2] < across) => {
            Some("a transposed convolution's kernel must be as long as its stride")
        }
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
