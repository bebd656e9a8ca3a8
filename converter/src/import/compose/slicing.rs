//! Slices as Python writes them.

use quantize_graph::{Binary, Build, Comparison, Error, Op, Result, ValueId};

use crate::import::builder::Builder;

/// `start:stop:step` along one axis. Bounds may be negative, or beyond the ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub start: Option<i64>,
    pub stop: Option<i64>,
    pub step: i64,
}

impl Span {
    pub const ALL: Self = Self { start: None, stop: None, step: 1 };

    /// The lowest index taken from an axis of `size`, and how many are taken.
    pub fn resolve(self, size: usize) -> (usize, usize) {
        let (size, stride) = (size as i64, self.step.unsigned_abs());
        let (low, high) = if self.step > 0 { (0, size) } else { (-1, size - 1) };
        let bound = |index: i64| if index < 0 { index + size } else { index }.clamp(low, high);
        let (from, to) = if self.step > 0 { (low, high) } else { (high, low) };
        let (start, stop) = (self.start.map_or(from, bound), self.stop.map_or(to, bound));
        let count = (((stop - start) * self.step.signum()).max(0) as u64).div_ceil(stride) as i64;
        match count {
            0 => (0, 0),
            _ => (start.min(start + (count - 1) * self.step) as usize, count as usize),
        }
    }
}

/// Slices `x` with one span for each axis.
pub(crate) fn slice_spans(b: &mut impl Build, x: ValueId, spans: &[Span]) -> Result<ValueId> {
    let shape = b.shape_of(x);
    if spans.len() != shape.len() || spans.iter().any(|span| span.step == 0) {
        return Err(Error::model(format!("a slice of shape {shape:?} has a step of 0, or the wrong number of axes")));
    }
    let (begin, size): (Vec<_>, Vec<_>) = spans.iter().zip(&shape).map(|(span, &size)| span.resolve(size)).unzip();
    let has_steps = |count: usize| count > 1 || b.has_open_sizes();
    let stride = |(span, &count): (&Span, &usize)| if has_steps(count) { span.step.unsigned_abs() as usize } else { 1 };
    let step = spans.iter().zip(&size).map(stride).collect();
    let reversed: Vec<_> = (0..shape.len()).filter(|&axis| spans[axis].step < 0 && has_steps(size[axis])).collect();
    let takes_all = size == shape && !b.has_open_sizes();
    let sliced = if takes_all { x } else { b.add(Op::Slice { begin, step, size }, &[x])? };
    reversed.into_iter().try_fold(sliced, |x, axis| b.add(Op::Reverse { axis }, &[x]))
}

/// The operands and masks of TensorFlow's and TFLite's strided slice.
#[derive(Clone, Debug, Default)]
pub(crate) struct StridedSlice {
    pub begin: Vec<i64>,
    pub end: Vec<i64>,
    pub strides: Vec<i64>,
    pub begin_mask: i64,
    pub end_mask: i64,
    pub ellipsis_mask: i64,
    pub new_axis_mask: i64,
    pub shrink_axis_mask: i64,
}

pub(crate) fn strided_slice(b: &mut impl Build, x: ValueId, slice: &StridedSlice) -> Result<ValueId> {
    let (shape, entries) = (b.shape_of(x), slice.begin.len());
    let has = |mask: i64, entry: usize| entry < 64 && mask >> entry & 1 == 1;
    let takes_axis = |entry: &usize| !has(slice.ellipsis_mask | slice.new_axis_mask, *entry);
    let ellipses = (0..entries).filter(|&entry| has(slice.ellipsis_mask, entry)).count();
    let spare_axes = shape.len().checked_sub((0..entries).filter(takes_axis).count());
    let Some(spare_axes) =
        spare_axes.filter(|_| ellipses <= 1 && [slice.end.len(), slice.strides.len()] == [entries; 2])
    else {
        return Err(Error::model(format!("its bounds do not fit a tensor of shape {shape:?}")));
    };

    // For each axis of the result, the axis of `x` that it is, unless it is new.
    let (mut spans, mut kept) = (Vec::new(), Vec::new());
    for entry in 0..entries {
        let axis = spans.len();
        if has(slice.ellipsis_mask, entry) {
            spans.resize(axis + spare_axes, Span::ALL);
            kept.extend((axis..spans.len()).map(Some));
        } else if has(slice.new_axis_mask, entry) {
            kept.push(None);
        } else if has(slice.shrink_axis_mask, entry) {
            let index = if has(slice.begin_mask, entry) { 0 } else { slice.begin[entry] };
            let index = quantize_graph::shape::axis(index, shape[axis])
                .map_err(|_| Error::model(format!("index {index} is outside axis {axis} of shape {shape:?}")))?;
            spans.push(Span { start: Some(index as i64), stop: Some(index as i64 + 1), step: 1 });
        } else {
            let start = Some(slice.begin[entry]).filter(|_| !has(slice.begin_mask, entry));
            let stop = Some(slice.end[entry]).filter(|_| !has(slice.end_mask, entry));
            spans.push(Span { start, stop, step: slice.strides[entry] });
            kept.push(Some(axis));
        }
    }
    kept.extend((spans.len()..shape.len()).map(Some));
    spans.resize(shape.len(), Span::ALL);
    let sliced = slice_spans(b, x, &spans)?;
    let sizes = b.shape_of(sliced);
    b.reshape(sliced, &kept.iter().map(|axis| axis.map_or(1, |axis| sizes[axis])).collect::<Vec<_>>())
}

/// A strided slice whose `bounds` are still tensors. Where it takes one index, as in `x[:, t]`, that may be computed.
pub(crate) fn slice_between(
    b: &mut Builder,
    mut x: ValueId,
    bounds: [ValueId; 2],
    mut slice: StridedSlice,
) -> Result<ValueId> {
    if bounds.iter().all(|&bound| b.constant_of(bound).is_some()) {
        [slice.begin, slice.end] = [b.known_integers(bounds[0], "start")?, b.known_integers(bounds[1], "end")?];
        return strided_slice(b, x, &slice);
    }
    let [begins, ends] = bounds.map(|bound| entries(b, bound));
    let (begins, ends) = (begins?, ends?);
    let has = |mask: i64, entry: usize| entry < 64 && mask >> entry & 1 == 1;
    let axes_among = |entries: std::ops::Range<usize>| {
        entries.filter(|&entry| !has(slice.ellipsis_mask | slice.new_axis_mask, entry)).count()
    };
    for (entry, (&begin, &end)) in begins.iter().zip(&ends).enumerate() {
        if b.constant_of(begin).is_some() || !has(slice.shrink_axis_mask, entry) {
            slice.begin.extend(b.known_integers(begin, "start")?);
            slice.end.extend(b.known_integers(end, "end")?);
            continue;
        }
        let follows_ellipsis = (0..entry).any(|earlier| has(slice.ellipsis_mask, earlier));
        let axis =
            if follows_ellipsis { -(axes_among(entry..begins.len()) as i64) } else { axes_among(0..entry) as i64 };
        let axis = quantize_graph::shape::axis(axis, b.rank_of(x))?;
        let index = from_start(b, begin, b.shape_of(x)[axis])?;
        x = b.add(Op::Gather { axis, batch_dims: 0 }, &[x, index])?;
        slice.begin.push(0);
        slice.end.push(1);
    }
    strided_slice(b, x, &slice)
}

/// Each element of a vector, which is constant if it was before the vector was joined.
pub(crate) fn entries(b: &mut Builder, vector: ValueId) -> Result<Vec<ValueId>> {
    let joined = b.graph().producer(vector).filter(|maker| matches!(maker.op, Op::Concat { .. }));
    let mut entries = Vec::new();
    for part in joined.map_or(vec![vector], |concat| concat.inputs.clone()) {
        for place in 0..b.type_of(part).elements().min(64) {
            entries.push(b.narrow(part, 0, place, 1)?);
        }
    }
    Ok(entries)
}

/// A negative `index` counts from the end of an axis of `size`.
fn from_start(b: &mut Builder, index: ValueId, size: usize) -> Result<ValueId> {
    let zero = b.number(0.0, index);
    let is_negative = b.add(Op::Compare(Comparison::Less), &[index, zero])?;
    let shift =
        b.cast(is_negative, b.dtype_of(index)).and_then(|flag| b.binary_number(Binary::Mul, flag, size as f64))?;
    b.binary(Binary::Add, index, shift)
}
