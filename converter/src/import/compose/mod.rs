//! Source ops that several formats share, spelled out once in our own ops.

mod attention;
mod basics;
mod blocks;
mod channels_first;
mod coding;
mod control;
mod division;
mod einsum;
mod fourier;
mod grid_sample;
mod indexing;
mod linear;
mod lookup;
mod math;
mod norms;
mod padding;
mod ranking;
mod recurrent;
mod regions;
mod resampling;
mod selection;
mod shapes;
mod slicing;
mod spatial;
mod transcendental;
mod volume;

pub(crate) use attention::{for_each_head, masked_softmax};
pub(crate) use basics::{compare_number, count_along, number_binary, scaled, select, table_size, tabulate};
pub(crate) use blocks::{depth_to_space, space_to_depth};
pub(crate) use channels_first::{
    Slide, convolve_channels_first, fold_windows, global, pool_channels_first, spatial_sizes, upsample_channels_first,
    with_channels_last,
};
pub(crate) use coding::{Coding, Rounded, spread};
pub(crate) use control::{Importer, Stepped, choose, condition, repeat, row};
pub(crate) use division::{floor_divide, remainder};
pub(crate) use einsum::einsum;
pub(crate) use fourier::{inverse_spectrum, magnitude, spectrum};
pub(crate) use grid_sample::{GridSampling, sample_grid};
pub(crate) use indexing::{
    addressed_rows, band_mask, flattened, from_start, pick, positions, scatter_combining, scatter_rows, take,
    take_elements, triangle_of, wrap_negative,
};
pub(crate) use linear::{dense, matmul};
pub(crate) use lookup::{bucketize, look_up, one_hot};
pub(crate) use math::{Nonlinearity, add_n, cumulative_product};
pub(crate) use norms::{inverse_root_mean_square, l2_normalize, mean_square, standardize};
pub(crate) use padding::{Border, pad_or_crop};
pub(crate) use quantize_passes::cosh;
pub(crate) use quantize_passes::loops::{MAX_UNROLLED_STEPS, from_the_end};
pub(crate) use ranking::top_k;
pub(crate) use recurrent::{Cell, CellKind, MaskedOutput, Recurred, Sweep, lstm_step, recur};
pub(crate) use regions::{Deformation, RoiAlign, align_regions, crop_and_resize, deformable_convolution};
pub(crate) use resampling::{Filter, ImageResizing, ResampledAxis, Resampling, ResizeFlags, multiply_along, resample};
pub(crate) use selection::{Survivors, corners_of, entry, indices_of_truths, range_between, unravel};
pub(crate) use shapes::{
    check_parts, chunks, concat, dimensions, expand_dims, inferred_shape, range, reshape_inferring, shape_tensor,
    sizes, squeeze, stack, unstack,
};
pub(crate) use slicing::{Span, StridedSlice, entries, slice_between, slice_spans, strided_slice};
pub(crate) use spatial::{Margins, Sliding, Upsampling, convolution, depthwise, pool, transposed_convolution};
pub(crate) use transcendental::{acos, asin, log_add_exp, log_sum_exp, tan};
pub(crate) use volume::{Descent, transposed_volume_convolution, volume_convolution, volume_pool};
