//! Pools of one to three dimensions.

use std::ops::Range;

use itertools::Itertools;
use quantize_graph::{Build, Error, Pool, Reduction, Result, Tensor, ValueId};

use super::Translation::One;
use super::convolution::slides;
use super::{Table, batched, spatial_rank, times};
use crate::import::builder::Builder;
use crate::import::compose::{
    Slide, check_parts, global, multiply_along, pool_channels_first, spatial_sizes, table_size,
};
use crate::import::torch::call::{Call, required};

const AVERAGE: super::Translation = One(|b, call| windowed(b, call, Pool::Average));
const MAXIMUM: super::Translation = One(|b, call| windowed(b, call, Pool::Max));
const ADAPTIVE_AVERAGE: super::Translation = One(|b, call| adaptive(b, call, Pool::Average));
const ADAPTIVE_MAXIMUM: super::Translation = One(|b, call| adaptive(b, call, Pool::Max));

/// The indices of the maxima are refused if anything reads them.
pub(super) const OPS: Table = &[
    ("_adaptive_avg_pool2d", ADAPTIVE_AVERAGE),
    ("_adaptive_avg_pool3d", ADAPTIVE_AVERAGE),
    ("adaptive_avg_pool1d", ADAPTIVE_AVERAGE),
    ("adaptive_avg_pool2d", ADAPTIVE_AVERAGE),
    ("adaptive_avg_pool3d", ADAPTIVE_AVERAGE),
    ("adaptive_max_pool1d", ADAPTIVE_MAXIMUM),
    ("adaptive_max_pool2d", ADAPTIVE_MAXIMUM),
    ("adaptive_max_pool3d", ADAPTIVE_MAXIMUM),
    ("avg_pool1d", AVERAGE),
    ("avg_pool2d", AVERAGE),
    ("avg_pool3d", AVERAGE),
    ("max_pool1d", MAXIMUM),
    ("max_pool1d_with_indices", MAXIMUM),
    ("max_pool2d", MAXIMUM),
    ("max_pool2d_with_indices", MAXIMUM),
    ("max_pool3d", MAXIMUM),
    ("max_pool3d_with_indices", MAXIMUM),
];

fn windowed(b: &mut Builder, call: &Call<'_>, kind: Pool) -> Result<ValueId> {
    let rank = spatial_rank(call);
    let kernel = required(call.sizes_by_axis("kernel_size", rank)?, "kernel_size")?;
    let (rounds_up, divisor) = (call.flag("ceil_mode", false)?, call.float("divisor_override")?);
    let counts_pads = call.flag("count_include_pad", kind == Pool::Average)? || divisor.is_some();
    if divisor.is_some() && rounds_up {
        return Err(Error::unsupported("divisor_override and ceil_mode are not supported together"));
    }
    let pooled = batched(b, call.x()?, rank + 2, |b, x| {
        let slides = slides(call, &spatial_sizes(b, x)?, &kernel, &kernel)?;
        pool_channels_first(b, x, kind, &slides, rounds_up, counts_pads)
    })?;
    let taps: f64 = kernel.iter().map(|&size| size as f64).product();
    times(b, pooled, divisor.map_or(1.0, |divisor| taps / divisor))
}

fn adaptive(b: &mut Builder, call: &Call<'_>, kind: Pool) -> Result<ValueId> {
    let rank = spatial_rank(call);
    let wanted =
        required(call.sizes_by_axis("output_size", rank)?.filter(|wanted| !wanted.contains(&0)), "output_size")?;
    let reduction = if kind == Pool::Max { Reduction::Max } else { Reduction::Mean };
    table_size(&wanted)?;
    batched(b, call.x()?, rank + 2, |b, x| {
        let image = spatial_sizes(b, x)?;
        if wanted.iter().all(|&size| size == 1) {
            return global(b, reduction, x);
        }
        let windows = image.iter().zip(&wanted).map(|(&length, &count)| adaptive_windows(length, count)).collect_vec();
        let even: Option<Vec<_>> =
            windows.iter().zip(&image).map(|(windows, &length)| even_slide(windows, length)).collect();
        match even {
            Some(slides) => pool_channels_first(b, x, kind, &slides, false, false),
            None => {
                (2..).zip(&windows).try_fold(x, |x, (axis, windows)| reduce_windows(b, x, axis, windows, reduction))
            }
        }
    })
}

fn adaptive_windows(length: usize, count: usize) -> Vec<Range<usize>> {
    (0..count).map(|at| at * length / count..((at + 1) * length).div_ceil(count)).collect()
}

/// The plain pool that has these windows, if they are of one size and evenly spaced.
fn even_slide(windows: &[Range<usize>], length: usize) -> Option<Slide> {
    let kernel = windows.iter().map(Range::len).all_equal_value().ok()?;
    let stride = match windows.iter().tuple_windows().map(|(this, next)| next.start - this.start).all_equal_value() {
        Err(None) => kernel,
        stride => stride.ok().filter(|&stride| stride > 0)?,
    };
    Some(Slide { length, kernel, stride, dilation: 1, pads: [0; 2] })
}

fn reduce_windows(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    windows: &[Range<usize>],
    reduction: Reduction,
) -> Result<ValueId> {
    if reduction == Reduction::Mean {
        let shape = [windows.len(), b.shape_of(x)[axis]];
        let share = |at: usize| {
            if windows[at / shape[1]].contains(&(at % shape[1])) {
                1.0 / windows[at / shape[1]].len() as f32
            } else {
                0.0
            }
        };
        return multiply_along(b, x, axis, Tensor::new(shape, (0..table_size(&shape)?).map(share).collect()));
    }
    check_parts(windows.len())?;
    let reduce = |window: &Range<usize>| {
        b.narrow(x, axis, window.start, window.len()).and_then(|part| b.reduce(reduction, part, &[axis], true))
    };
    let parts: Vec<_> = windows.iter().map(reduce).try_collect()?;
    b.concat(&parts, axis)
}
