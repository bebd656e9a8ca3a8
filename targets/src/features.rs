//! What builtins learned after they came. The table of builtins names one of these functions in each row.

use quantize_graph::DType::{self, Bool, F16, F32, I4, I8, I16, I32, I64};
use quantize_graph::{Activation, Granularity, Op, TensorType};

use crate::builtins::Since;

/// Whether each later feature is used, and when it came.
pub(crate) type Features = Vec<(bool, Since)>;

/// An op with its types.
#[derive(Clone, Copy)]
pub(crate) struct Usage<'a> {
    op: &'a Op,
    x: &'a TensorType,
    /// The weights, or the other operand, or else `x` again.
    second: &'a TensorType,
    output: &'a TensorType,
}

impl<'a> Usage<'a> {
    pub fn new(op: &'a Op, inputs: &[&'a TensorType], output: &'a TensorType) -> Self {
        Self { op, x: inputs[0], second: inputs.get(1).unwrap_or(&inputs[0]), output }
    }

    fn is(self, dtype: DType) -> bool {
        self.x.dtype == dtype
    }

    fn is_unquantized(self, dtype: DType) -> bool {
        self.is(dtype) && !self.x.is_quantized()
    }

    fn is_hybrid(self) -> bool {
        self.is(F32) && self.second.is_quantized()
    }

    fn has_four_bits(self) -> bool {
        self.second.dtype == I4
    }

    fn has_many_scales(self) -> bool {
        crate::boards::has_many_scales(self.second)
    }

    fn has_blocks(self) -> bool {
        let granularity = self.second.quantization.as_ref().map(|quantization| quantization.granularity);
        self.has_many_scales() && matches!(granularity, Some(Granularity::Block(_)))
    }

    fn broadcasts_five_axes(self) -> bool {
        self.x.shape != self.second.shape && self.output.rank() > 4
    }
}

pub(crate) fn nothing(_: Usage<'_>) -> Features {
    Vec::new()
}

pub(crate) fn convolution(it: Usage<'_>) -> Features {
    vec![
        (it.is_hybrid(), (2, 114)),
        (it.is_hybrid() && it.has_many_scales(), (5, 204)),
        (it.x.shape[3] != it.second.shape[3], (6, 209)),
        (it.has_four_bits(), (7, 214)),
    ]
}

pub(crate) fn depthwise(it: Usage<'_>) -> Features {
    let is_dilated = matches!(it.op, Op::DepthwiseConv2d { window, .. } if window.dilation != [1, 1]);
    vec![
        (is_dilated, (2, 112)),
        (it.is_hybrid(), (4, 202)),
        (it.is_hybrid() && it.has_many_scales(), (6, 203)),
        (it.has_four_bits(), (7, 214)),
    ]
}

pub(crate) fn dense(it: Usage<'_>) -> Features {
    vec![
        (it.x.rank() != 2, (5, 200)),
        (it.is_hybrid(), (9, 203)),
        // Up to 2.9 a scale for each channel gives garbage, and no earlier version keeps those releases out.
        (it.has_four_bits() || it.has_many_scales(), (10, 214)),
        (it.has_four_bits() && it.has_many_scales() && it.is(I8), (10, 220)),
        (it.is_hybrid() && it.has_many_scales(), (12, 217)),
        (it.has_four_bits() && it.is(I16), (13, 218)),
        (it.has_blocks(), (12, 220)),
    ]
}

pub(crate) fn transposed_convolution(it: Usage<'_>) -> Features {
    vec![(it.op.activation() != Some(Activation::None), (4, 213)), (it.is_hybrid(), (3, 217))]
}

pub(crate) fn matrix_product(it: Usage<'_>) -> Features {
    vec![(it.is_hybrid(), (4, 205)), (it.has_many_scales(), (4, 217))]
}

pub(crate) fn embedding(it: Usage<'_>) -> Features {
    vec![(it.has_four_bits() || it.has_many_scales(), (4, 218)), (it.has_blocks(), (4, 220))]
}

pub(crate) fn quantize(it: Usage<'_>) -> Features {
    vec![(it.output.dtype == I16, (2, 115)), (it.output.scale_and_zero().is_none(), (3, 207))]
}

pub(crate) fn dequantize(it: Usage<'_>) -> Features {
    vec![(it.is(F16), (3, 115)), (it.has_many_scales(), (5, 207)), (it.has_four_bits(), (6, 218))]
}

pub(crate) fn cast(it: Usage<'_>) -> Features {
    vec![(it.output.dtype == I8, (3, 208)), (it.is(F16) || it.output.dtype == F16, (5, 212))]
}

pub(crate) fn add(it: Usage<'_>) -> Features {
    vec![(it.is(I64), (4, 206)), (it.is_unquantized(I16), (5, 213))]
}

pub(crate) fn sub(it: Usage<'_>) -> Features {
    vec![(it.broadcasts_five_axes(), (3, 203)), (it.is(I64), (4, 204))]
}

pub(crate) fn mul(it: Usage<'_>) -> Features {
    let [x, second, output] =
        [it.x, it.second, it.output].map(|ty| ty.scale_and_zero().map_or(f32::NAN, |(scale, _)| scale));
    vec![(x * second >= output, (3, 115)), (it.is(I64), (5, 206)), (it.is_unquantized(I16), (7, 213))]
}

pub(crate) fn div(it: Usage<'_>) -> Features {
    vec![(it.broadcasts_five_axes(), (2, 203))]
}

pub(crate) fn extreme(it: Usage<'_>) -> Features {
    vec![(it.broadcasts_five_axes(), (3, 203))]
}

pub(crate) fn floor_div(it: Usage<'_>) -> Features {
    vec![(it.is(F32), (2, 114)), (it.is(I8) || it.is(I16), (3, 213))]
}

pub(crate) fn floor_mod(it: Usage<'_>) -> Features {
    vec![(it.is(I8) || it.is(I16), (2, 213))]
}

pub(crate) fn abs(it: Usage<'_>) -> Features {
    vec![(it.is_unquantized(I16), (4, 206)), (it.is(I32), (5, 212))]
}

pub(crate) fn sign(it: Usage<'_>) -> Features {
    vec![(it.is(I32), (2, 212))]
}

pub(crate) fn position(it: Usage<'_>) -> Features {
    vec![(it.is(Bool), (3, 209))]
}

pub(crate) fn pad(it: Usage<'_>) -> Features {
    vec![(it.x.rank() > 4, (4, 206)), (it.is(Bool), (5, 220))]
}

pub(crate) fn slice(it: Usage<'_>) -> Features {
    vec![(it.x.rank() > 4, (5, 205))]
}

pub(crate) fn strided_slice(it: Usage<'_>) -> Features {
    vec![(it.is(Bool), (3, 201)), (it.x.rank() > 4, (4, 202))]
}

pub(crate) fn split(it: Usage<'_>) -> Features {
    vec![(it.is(I32), (3, 114))]
}

pub(crate) fn reverse(it: Usage<'_>) -> Features {
    vec![(it.is(Bool), (2, 202))]
}

pub(crate) fn transpose(it: Usage<'_>) -> Features {
    let rank = it.x.rank();
    vec![(it.is(Bool), (3, 115)), (rank > 4, (4, 203)), (rank > 5, (6, 212)), (rank > 6, (8, 222))]
}

pub(crate) fn gather(it: Usage<'_>) -> Features {
    let has_batch_axes = matches!(it.op, Op::Gather { batch_dims: 1.., .. });
    vec![(it.is(Bool), (3, 115)), (has_batch_axes, (5, 205)), (it.is(I4), (7, 215))]
}

pub(crate) fn gather_nd(it: Usage<'_>) -> Features {
    vec![(it.is(Bool), (5, 216))]
}

pub(crate) fn bilinear(it: Usage<'_>) -> Features {
    vec![(matches!(it.op, Op::Resize { half_pixel_centers: true, .. }), (3, 202))]
}

pub(crate) fn nearest(it: Usage<'_>) -> Features {
    vec![(!matches!(it.op, Op::Resize { half_pixel_centers: false, align_corners: false, .. }), (3, 203))]
}

pub(crate) fn blocks(it: Usage<'_>) -> Features {
    vec![(it.x.rank() != 4, (3, 203))]
}
