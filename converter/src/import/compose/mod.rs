//! Source ops that several formats share, spelled out once in our own ops.

mod control;
mod division;
mod einsum;
mod fourier;
mod linear;
mod math;
mod norms;
mod recurrent;
mod shapes;
mod slicing;
mod spatial;
mod transcendental;
mod volume;

pub(crate) use control::{Importer, Stepped, choose, condition, repeat, row};
pub(crate) use division::{floor_divide, remainder};
pub(crate) use einsum::einsum;
pub(crate) use fourier::{inverse_spectrum, magnitude, spectrum};
pub(crate) use linear::{dense, matmul};
pub(crate) use math::{Nonlinearity, add_n};
pub(crate) use norms::{l2_normalize, standardize};
pub(crate) use quantize_passes::cosh;
pub(crate) use quantize_passes::loops::{MAX_UNROLLED_STEPS, from_the_end};
pub(crate) use recurrent::{Cell, CellKind, MaskedOutput, Recurred, Sweep, recur};
pub(crate) use shapes::{
    check_parts, dimensions, expand_dims, range, reshape_inferring, shape_tensor, sizes, squeeze, stack, unstack,
};
pub(crate) use slicing::{Span, StridedSlice, entries, slice_between, slice_spans, strided_slice};
pub(crate) use spatial::{Margins, Sliding, Upsampling, convolution, depthwise, pool, transposed_convolution};
pub(crate) use transcendental::{acos, asin, log_add_exp, log_sum_exp, tan};
pub(crate) use volume::{Descent, volume_convolution};
