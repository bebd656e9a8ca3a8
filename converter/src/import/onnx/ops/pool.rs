//! Pools of one to three dimensions.

use quantize_graph::{Binary, Build, DType, Error, Pool, Reduction, Result, Unary, ValueId};

use super::Translation::{Moves, One};
use super::window::{AutoPad, slides};
use super::{Table, scaled};
use crate::import::builder::Builder;
use crate::import::compose::{global, pool_channels_first, spatial_sizes};
use crate::import::onnx::call::{Call, required};

pub(super) const OPS: Table = &[
    ("AveragePool", One(|b, call| average_pool(b, call, call.input(0)?))),
    ("GlobalAveragePool", One(|b, call| global(b, Reduction::Mean, call.input(0)?))),
    ("GlobalLpPool", One(|b, call| norm(b, call, |b, powers| global(b, Reduction::Sum, powers)))),
    ("GlobalMaxPool", One(|b, call| global(b, Reduction::Max, call.input(0)?))),
    ("LpPool", One(lp_pool)),
    ("MaxPool", Moves(max_pool)),
];

fn max_pool(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    // It only concerns the indices, which are refused if anything reads them.
    call.int("storage_order")?;
    let (dtype, x) = (b.dtype_of(call.input(0)?), b.cast(call.input(0)?, DType::F32)?);
    windowed(b, call, x, Pool::Max, false).and_then(|pooled| b.cast(pooled, dtype))
}

pub(super) fn average_pool(b: &mut Builder, call: &Call<'_>, x: ValueId) -> Result<ValueId> {
    windowed(b, call, x, Pool::Average, call.flag("count_include_pad", false)?)
}

fn lp_pool(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    if call.flag("ceil_mode", false)? {
        return Err(Error::unsupported("its ceil_mode is not supported"));
    }
    let taps = kernel(b, call, call.input(0)?)?.iter().map(|&size| size as f32).product();
    norm(b, call, |b, powers| windowed(b, call, powers, Pool::Average, true).and_then(|mean| scaled(b, mean, taps)))
}

/// `sum(|x|^p)^(1/p)`.
fn norm(
    b: &mut Builder,
    call: &Call<'_>,
    sum: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let power = call.count("p", Some(2))? as f64;
    let powers = b.unary(Unary::Abs, call.input(0)?).and_then(|x| b.binary_number(Binary::Pow, x, power))?;
    sum(b, powers).and_then(|sum| b.binary_number(Binary::Pow, sum, 1.0 / power))
}

fn kernel(b: &Builder, call: &Call<'_>, x: ValueId) -> Result<Vec<usize>> {
    required(call.ints("kernel_shape")?, "kernel_shape")?;
    call.steps("kernel_shape", spatial_sizes(b, x)?.len())
}

fn windowed(b: &mut Builder, call: &Call<'_>, x: ValueId, kind: Pool, counts_pads: bool) -> Result<ValueId> {
    let slides = slides(b, call, x, &kernel(b, call, x)?)?;
    let rounds_up = call.flag("ceil_mode", false)? && AutoPad::of(call)? == AutoPad::Off;
    pool_channels_first(b, x, kind, &slides, rounds_up, counts_pads)
}
