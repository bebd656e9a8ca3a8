//! Source ops that several formats share, spelled out once in our own ops.

mod einsum;
mod linear;
mod math;
mod recurrent;
mod shapes;
mod slicing;
mod spatial;
mod volume;

pub(crate) use einsum::einsum;
pub(crate) use linear::{dense, matmul};
pub(crate) use math::{Nonlinearity, add_n, along_last_axis, standardize};
pub(crate) use recurrent::{Cell, CellKind, MAX_STEPS, unroll};
pub(crate) use shapes::{
    check_parts, dimensions, expand_dims, range, reshape_inferring, shape_tensor, sizes, squeeze, stack, unstack,
};
pub(crate) use slicing::{Span, StridedSlice, slice_spans, strided_slice};
pub(crate) use spatial::{Margins, Sliding, Upsampling, convolution, depthwise, pool, transposed_convolution};
pub(crate) use volume::{Descent, volume_convolution};
