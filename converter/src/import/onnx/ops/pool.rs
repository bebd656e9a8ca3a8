//! Pools of one to three dimensions.

use quantize_graph::{Binary, Build, DType, Error, Pool, Reduction, Result, Unary, ValueId};

use super::Translation::{Moves, One};
use super::window::{AutoPad, Slide, plane, slides, sliding, spatial_sizes, with_channels_last};
use super::{Table, scaled, shape_of};
use crate::import::builder::Builder;
use crate::import::compose::pool;
use crate::import::onnx::call::{Call, required};

pub(super) const OPS: Table = &[
    ("AveragePool", One(|b, call| average_pool(b, call, call.input(0)?))),
    ("GlobalAveragePool", One(|b, call| global(b, Reduction::Mean, call.input(0)?))),
    ("GlobalLpPool", One(|b, call| norm(b, call, |b, powers| global(b, Reduction::Sum, powers)))),
    ("GlobalMaxPool", One(|b, call| global(b, Reduction::Max, call.input(0)?))),
    ("LpPool", One(lp_pool)),
    ("MaxPool", Moves(max_pool)),
];

pub(super) fn global(b: &mut Builder, kind: Reduction, x: ValueId) -> Result<ValueId> {
    b.reduce(kind, x, &(2..b.rank_of(x)).collect::<Vec<_>>(), true)
}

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
    let pool_plane = |b: &mut Builder, x, stated: [Slide; 2]| {
        let needed = [trimmed(stated[0], rounds_up)?, trimmed(stated[1], rounds_up)?];
        let overhangs = (0..2).any(|axis| stated[axis].dilation > 1 && needed[axis].pads[1] > stated[axis].pads[1]);
        if counts_pads && overhangs {
            // ONNX's reference implementation and ONNX Runtime give different results for it.
            return Err(Error::unsupported("dilations, ceil_mode and count_include_pad are not supported together"));
        }
        let counted = |axis: usize| [stated[axis].pads[0], stated[axis].pads[1].min(needed[axis].pads[1])];
        let counted = if counts_pads { [0, 1].map(counted) } else { [[0; 2]; 2] };
        pool(b, kind, x, stated.map(|slide| slide.kernel), sliding(needed), counted)
    };
    with_channels_last(b, x, |b, x| {
        let [batch, depth, height, width, channels] = b.shape_of(x)[..] else {
            return pool_plane(b, x, plane(&slides));
        };
        // A volume is pooled layer by layer, and then across its layers.
        let layers = b.reshape(x, &[batch * depth, height, width, channels])?;
        let layers = pool_plane(b, layers, plane(&slides))?;
        let [_, height, width, _] = shape_of(b, layers, "layers")?;
        let columns = b.reshape(layers, &[batch, depth, height * width, channels])?;
        let pooled = pool_plane(b, columns, [slides[0], Slide::STILL])?;
        b.reshape(pooled, &[batch, b.shape_of(pooled)[1], height, width, channels])
    })
}

/// `slide` with just the padding at its end that its last window reaches.
fn trimmed(slide: Slide, rounds_up: bool) -> Result<Slide> {
    let Slide { length, stride, pads: [before, after], .. } = slide;
    let slack = if rounds_up { stride - 1 } else { 0 };
    let room = (length + before + after + slack).checked_sub(slide.span());
    let room =
        room.ok_or_else(|| Error::model(format!("a window of {} does not fit {length} pixels", slide.span())))?;
    let mut steps = room / stride + 1;
    // Rounding up never adds a window that starts past the image.
    if rounds_up && (steps - 1) * stride >= length + before {
        steps -= 1;
    }
    Ok(Slide { pads: [before, slide.padding_for(steps).saturating_sub(before)], ..slide })
}
