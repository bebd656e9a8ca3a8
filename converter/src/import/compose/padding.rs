//! Padding of any width, in any mode.

use itertools::{Itertools, izip};
use quantize_graph::{Build, Error, PadMode, Result, ValueId};

use super::{Span, pick, sizes, slice_spans};
use crate::import::builder::Builder;

#[derive(Clone, Copy)]
pub(crate) enum Border {
    Constant(f32),
    Reflect,
    Edge,
    Wrap,
}

/// `amounts` has the elements before and after each axis. Negative ones crop.
pub(crate) fn pad_or_crop(b: &mut Builder, x: ValueId, amounts: &[[i64; 2]], border: Border) -> Result<ValueId> {
    let (x, amounts) = crop_negative(b, x, amounts)?;
    let shape = b.shape_of(x);
    let widest = |limit: &dyn Fn(usize) -> usize| {
        izip!(&amounts, &shape).all(|(pads, &size)| pads[0].max(pads[1]) <= limit(size))
    };
    let source: fn(i64, i64) -> i64 = match border {
        Border::Constant(filler) => return b.pad(x, &amounts, PadMode::Constant(filler)),
        Border::Reflect if widest(&|size| size.saturating_sub(1)) => return b.pad(x, &amounts, PadMode::Reflect),
        Border::Edge if widest(&|size| size.min(1)) => return b.pad(x, &amounts, PadMode::Symmetric),
        Border::Reflect => |at, size| size - 1 - (at.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs(),
        Border::Edge => |at, size| at.clamp(0, size - 1),
        Border::Wrap => i64::rem_euclid,
    };
    izip!(0.., &amounts, shape).try_fold(x, |x, (axis, &[before, after], size)| match size {
        _ if [before, after] == [0, 0] => Ok(x),
        0 => Err(Error::model("it has no elements to repeat")),
        _ => pick(b, x, axis, before + size + after, |at| source(at as i64 - before as i64, size as i64)),
    })
}

/// Returns what is left of `x`, and the padding that is left to do.
fn crop_negative(b: &mut Builder, x: ValueId, amounts: &[[i64; 2]]) -> Result<(ValueId, Vec<[usize; 2]>)> {
    let cropped = |amounts: &[i64; 2]| amounts.map(|amount| amount.min(0).unsigned_abs() as u128).iter().sum::<u128>();
    if amounts.iter().zip(b.shape_of(x)).any(|(amounts, size)| cropped(amounts) > size as u128) {
        return Err(Error::unsupported("its negative pads crop more than the whole tensor"));
    }
    let span = |&[before, after]: &[i64; 2]| Span {
        start: Some(before.saturating_neg().max(0)),
        stop: (after < 0).then_some(after),
        step: 1,
    };
    let cropped = slice_spans(b, x, &amounts.iter().map(span).collect_vec())?;
    let added = sizes(&amounts.as_flattened().iter().map(|&amount| amount.max(0)).collect_vec(), "padding")?;
    Ok((cropped, added.as_chunks().0.to_vec()))
}
