//! Operators whose results share their elements with their operand, always or where its strides allow.

use itertools::{Itertools, izip};
use quantize_graph::{Build, Error, Result, shape};

use super::Translation::{Mixed, One, View};
use super::{Given, Table};
use crate::import::builder::Builder;
use crate::import::compose::{Span, check_parts, chunks, inferred_shape, sizes};
use crate::import::torch::call::{Call, Operand, axes, in_training, required};
use crate::import::torch::schema::{Size, TensorMeta};
use crate::import::torch::view::{Run, Step, follow};

pub(super) const OPS: Table = &[
    ("_to_copy", One(|b, call| call.promoted(b, 0))),
    ("_unsafe_view", View(|b, call| reshaped(b, call, &call.required_ints("size")?))),
    ("alias", View(same)),
    ("alpha_dropout", View(dropout)),
    ("as_strided", View(as_strided)),
    ("broadcast_to", View(expand)),
    ("chunk", Mixed(chunk)),
    ("clone", One(|_, call| call.x())),
    ("contiguous", Mixed(contiguous)),
    ("detach", View(same)),
    ("diagonal", View(diagonal)),
    ("dropout", View(dropout)),
    ("expand", View(expand)),
    ("expand_as", View(|b, call| Ok(vec![Step::Broadcast(shape_of_other(b, call)?)]))),
    ("feature_alpha_dropout", View(dropout)),
    ("feature_dropout", View(dropout)),
    ("flatten", Mixed(flatten)),
    ("lift_fresh", View(same)),
    ("mT", View(|b, call| swapped(b, call, [-2, -1]))),
    ("moveaxis", View(move_axes)),
    ("movedim", View(move_axes)),
    ("narrow", View(narrow)),
    ("native_dropout", View(dropout)),
    ("numpy_T", View(|b, call| Ok(vec![Step::Permute((0..b.rank_of(call.x()?)).rev().collect())]))),
    ("permute", View(|b, call| Ok(vec![Step::Permute(axes(&call.required_ints("dims")?, b.rank_of(call.x()?))?)]))),
    ("positive", View(same)),
    ("ravel", Mixed(|b, call| view_or_copy(b, call, vec![b.type_of(call.x()?).elements()]))),
    ("reshape", Mixed(|b, call| view_or_copy(b, call, inferred_shape(b, call.x()?, &call.required_ints("shape")?)?))),
    ("reshape_as", Mixed(|b, call| view_or_copy(b, call, shape_of_other(b, call)?))),
    ("select", View(select)),
    ("slice", View(|b, call| Ok(vec![Step::Slice(sliced(b, call)?)]))),
    ("split", Mixed(split)),
    ("split_with_sizes", Mixed(split)),
    ("squeeze", View(squeeze)),
    ("swapaxes", View(|b, call| swapped(b, call, [call.required_int("axis0")?, call.required_int("axis1")?]))),
    ("swapdims", View(transpose)),
    ("t", View(|b, call| swapped(b, call, [0, -1]))),
    ("tensor_split", Mixed(tensor_split)),
    ("to", Mixed(to)),
    ("transpose", View(transpose)),
    ("type_as", Mixed(to)),
    ("unbind", Mixed(unbind)),
    ("unflatten", View(unflatten)),
    ("unfold", View(unfold)),
    ("unsafe_chunk", Mixed(chunk)),
    ("unsafe_split", Mixed(split)),
    ("unsqueeze", View(unsqueeze)),
    ("view", View(|b, call| reshaped(b, call, &call.required_ints("size")?))),
    ("view_as", View(|b, call| Ok(vec![Step::Reshape(shape_of_other(b, call)?)]))),
];

fn same(_: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    call.x().map(|_| Vec::new())
}

fn dropout(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let (share, is_training) = (call.float_or("p", 0.0)?, call.flag("train", true)?);
    if is_training && share > 0.0 { Err(in_training()) } else { same(b, call) }
}

fn reshaped(b: &Builder, call: &Call<'_>, wanted: &[i64]) -> Result<Vec<Step>> {
    Ok(vec![Step::Reshape(inferred_shape(b, call.x()?, wanted)?)])
}

/// The size and the stride of each axis that is longer than 1, as they were in the export.
fn long_axes(meta: &TensorMeta) -> Vec<(usize, usize)> {
    let example = |size: &Size| size.example().unwrap_or(0);
    izip!(&meta.sizes, &meta.strides)
        .map(|(size, stride)| (example(size), example(stride)))
        .filter(|&(size, _)| size > 1)
        .collect()
}

/// A reshape gives a view unless it would join axes that do not follow each other in memory.
fn view_or_copy(b: &mut Builder, call: &Call<'_>, shape: Vec<usize>) -> Result<Vec<Given>> {
    let ends_of = |meta| {
        long_axes(meta).into_iter().scan(1usize, |count, (size, _)| {
            *count = count.saturating_mul(size);
            Some(*count)
        })
    };
    let (from, new_ends) = (call.operand_meta()?, ends_of(call.result_meta()?).collect_vec());
    let has_gaps = long_axes(from)
        .into_iter()
        .tuple_windows()
        .map(|((_, outer), (size, inner))| outer != inner.saturating_mul(size));
    let is_view = has_gaps.zip(ends_of(from)).all(|(has_gap, end)| !has_gap || new_ends.contains(&end));
    let steps = vec![Step::Reshape(shape)];
    Ok(vec![if is_view { Given::View(steps) } else { Given::Tensor(follow(b, call.x()?, &steps)?) }])
}

fn flatten(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    let mut shape = shape::with_rank(&b.shape_of(call.x()?), 1);
    let ends = axes(&[call.int("start_dim")?.unwrap_or(0), call.int("end_dim")?.unwrap_or(-1)], shape.len())?;
    let joined =
        shape.get(ends[0]..=ends[1]).ok_or_else(|| Error::model("its axes are out of order"))?.iter().product();
    shape.splice(ends[0]..=ends[1], [joined]);
    view_or_copy(b, call, shape)
}

/// The operand itself if the result has its type and its strides.
fn same_or_copy(b: &mut Builder, call: &Call<'_>, is_forced: bool) -> Result<Vec<Given>> {
    let (from, to, cast) = (call.operand_meta()?, call.result_meta()?, call.promoted(b, 0)?);
    let is_same = from.dtype == to.dtype && long_axes(from) == long_axes(to) && !is_forced;
    Ok(vec![if is_same { Given::View(Vec::new()) } else { Given::Tensor(cast) }])
}

fn contiguous(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    same_or_copy(b, call, false)
}

fn to(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    call.named("other");
    same_or_copy(b, call, call.flag("copy", false)?)
}

fn unflatten(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let (mut wanted, axis) = (b.shape_of(call.x()?).iter().map(|&size| size as i64).collect_vec(), call.axis(b, 0)?);
    wanted.splice(axis..=axis, call.required_ints("sizes")?);
    reshaped(b, call, &wanted)
}

/// An axis that is longer than 1 stays, and so does one that was in the export.
fn squeeze(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let (shape, meta) = (b.shape_of(call.x()?), call.operand_meta()?);
    let named = call.ints("dim")?.map(|named| axes(&named, shape.len().max(1))).transpose()?;
    let was_one = |axis: usize| meta.sizes.get(axis).and_then(Size::example).is_none_or(|size| size == 1);
    let goes =
        |axis: usize| shape[axis] == 1 && was_one(axis) && named.as_ref().is_none_or(|named| named.contains(&axis));
    Ok(vec![Step::Reshape((0..shape.len()).filter(|&axis| !goes(axis)).map(|axis| shape[axis]).collect())])
}

fn unsqueeze(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let mut shape = b.shape_of(call.x()?);
    shape.insert(shape::axis(call.required_int("dim")?, shape.len() + 1)?, 1);
    Ok(vec![Step::Reshape(shape)])
}

/// A size of −1 is the operand's own.
fn expand(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let wanted = call.required_ints("size")?;
    let own = shape::with_rank(&b.shape_of(call.x()?), wanted.len());
    let wanted = izip!(wanted, own).map(|(wanted, own)| if wanted == -1 { own as i64 } else { wanted }).collect_vec();
    Ok(vec![Step::Broadcast(sizes(&wanted, "size")?)])
}

fn transpose(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    swapped(b, call, [call.required_int("dim0")?, call.required_int("dim1")?])
}

fn swapped(b: &Builder, call: &Call<'_>, pair: [i64; 2]) -> Result<Vec<Step>> {
    let mut order = (0..b.rank_of(call.x()?)).collect_vec();
    if !order.is_empty() {
        let pair = axes(&pair, order.len())?;
        order.swap(pair[0], pair[1]);
    }
    Ok(vec![Step::Permute(order)])
}

fn move_axes(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let rank = b.rank_of(call.x()?);
    let (sources, places) =
        (axes(&call.required_ints("source")?, rank)?, axes(&call.required_ints("destination")?, rank)?);
    let mut order = (0..rank).filter(|axis| !sources.contains(axis)).collect_vec();
    for (place, source) in places.into_iter().zip(sources).sorted() {
        order.insert(place.min(order.len()), source);
    }
    Ok(vec![Step::Permute(order)])
}

/// What `dim`, `start`, `end` and `step` take of the first argument.
pub(super) fn sliced(b: &Builder, call: &Call<'_>) -> Result<Run> {
    let (axis, step) = (call.axis(b, 0)?, call.count("step", Some(1))?);
    let span = Span { start: call.int("start")?, stop: call.int("end")?, step: step as i64 };
    let (first, count) = span.resolve(b.shape_of(call.x()?)[axis]);
    Ok(Run { axis, first, count, step })
}

fn narrow(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let (axis, start) = (call.axis(b, 0)?, call.required_int("start")?);
    let first = if start < 0 { start + b.shape_of(call.x()?)[axis] as i64 } else { start };
    let [first, count] = [sizes(&[first], "start")?[0], sizes(&[call.required_int("length")?], "length")?[0]];
    Ok(vec![Step::Slice(Run { axis, first, count, step: 1 })])
}

pub(super) fn select(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let (shape, axis, index) = (b.shape_of(call.x()?), call.axis(b, 0)?, call.required_int("index")?);
    let first = shape::axis(index, shape[axis])
        .map_err(|_| Error::model(format!("index {index} is outside axis {axis} of shape {shape:?}")))?;
    Ok(element(shape, axis, first))
}

fn element(mut shape: Vec<usize>, axis: usize, first: usize) -> Vec<Step> {
    shape.remove(axis);
    vec![Step::Slice(Run { axis, first, count: 1, step: 1 }), Step::Reshape(shape)]
}

fn unbind(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    let (shape, axis) = (b.shape_of(call.x()?), call.axis(b, 0)?);
    check_count(call, shape[axis])?;
    Ok((0..shape[axis]).map(|first| Given::View(element(shape.clone(), axis, first))).collect())
}

/// The graph reads as many parts as there were in the export.
fn check_count(call: &Call<'_>, count: usize) -> Result<()> {
    check_parts(count)?;
    match call.node.results().count() {
        exported if exported == count => Ok(()),
        exported => {
            Err(Error::unsupported(format!("it gives {count} parts at these sizes, and gave {exported} in the export")))
        }
    }
}

fn parts(call: &Call<'_>, axis: usize, lengths: &[usize]) -> Result<Vec<Given>> {
    check_count(call, lengths.len())?;
    let starts = lengths.iter().scan(0, |end, &length| Some(std::mem::replace(end, *end + length)));
    Ok(starts
        .zip(lengths)
        .map(|(first, &count)| Given::View(vec![Step::Slice(Run { axis, first, count, step: 1 })]))
        .collect())
}

fn split(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    const SIZES: &str = "split_size|split_sizes";
    let (axis, given) = (call.axis(b, 0)?, sizes(&call.required_ints(SIZES)?, "sizes")?);
    let lengths = match call.named(SIZES) {
        Operand::List(_) => given,
        _ => chunks(b.shape_of(call.x()?)[axis], given[0])?,
    };
    parts(call, axis, &lengths)
}

fn chunk(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    let axis = call.axis(b, 0)?;
    let length = b.shape_of(call.x()?)[axis];
    parts(call, axis, &chunks(length, length.div_ceil(call.count("chunks", None)?))?)
}

fn tensor_split(b: &mut Builder, call: &Call<'_>) -> Result<Vec<Given>> {
    let axis = call.axis(b, 0)?;
    let length = b.shape_of(call.x()?)[axis];
    let Some(cuts) = call.ints("indices")? else {
        let count = call.count("sections", None)?;
        check_parts(count)?;
        return parts(
            call,
            axis,
            &(0..count).map(|part| length / count + usize::from(part < length % count)).collect_vec(),
        );
    };
    let bounds = [None].into_iter().chain(cuts.into_iter().map(Some)).chain([None]);
    let runs = bounds.tuple_windows().map(|(start, stop)| Span { start, stop, step: 1 }.resolve(length));
    Ok(runs.map(|(first, count)| Given::View(vec![Step::Slice(Run { axis, first, count, step: 1 })])).collect())
}

fn unfold(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let shape = b.shape_of(call.x()?);
    let (axis, size) = (shape::axis(call.required_int("dimension")?, shape.len())?, call.count("size", None)?);
    if size > shape[axis] {
        return Err(Error::model(format!("a window of {size} does not fit {} elements", shape[axis])));
    }
    Ok(vec![Step::Unfold { axis, size, step: call.count("step", None)? }])
}

/// In a matrix that is read row by row, a diagonal is a slice.
pub(super) fn diagonal(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let (shape, offset) = (b.shape_of(call.x()?), call.int("offset")?.unwrap_or(0));
    let pair = axes(&[call.int("dim1")?.unwrap_or(0), call.int("dim2")?.unwrap_or(1)], shape.len())?;
    let others = (0..shape.len()).filter(|axis| !pair.contains(axis)).collect_vec();
    let ([rows, columns], distance) = ([shape[pair[0]], shape[pair[1]]], offset.unsigned_abs() as usize);
    let (first, count) = match offset {
        0.. => (distance, rows.min(columns.saturating_sub(distance))),
        _ => (distance.saturating_mul(columns), columns.min(rows.saturating_sub(distance))),
    };
    let flat = [shape::permuted(&shape, &others), vec![rows * columns]].concat();
    let run = Run { axis: others.len(), first, count, step: columns + 1 };
    Ok(vec![Step::Permute([others, pair].concat()), Step::Reshape(flat), Step::Slice(run)])
}

/// The order of the axes from the longest stride to the shortest, if the elements leave no gaps and none repeats.
fn dense_order(shape: &[usize], strides: &[usize]) -> Option<Vec<usize>> {
    let (mut order, long) =
        ((0..shape.len()).collect_vec(), (0..shape.len()).filter(|&axis| shape[axis] > 1).collect_vec());
    let by_stride = long.iter().sorted_by_key(|&&axis| std::cmp::Reverse(strides[axis]));
    long.iter().zip(by_stride).for_each(|(&place, &axis)| order[place] = axis);
    let dense = shape::strides(&shape::permuted(shape, &order));
    long.iter().all(|&place| dense[place] == strides[order[place]]).then_some(order)
}

/// Its strides count in the operand's storage, which the operand must therefore fill.
pub(super) fn as_strided(b: &Builder, call: &Call<'_>) -> Result<Vec<Step>> {
    let (own_shape, meta) = (b.shape_of(call.x()?), call.operand_meta()?);
    let own_strides: Vec<_> = meta.strides.iter().map(|stride| call.recorded(stride)).try_collect()?;
    let (shape, strides) =
        (sizes(&call.required_ints("size")?, "size")?, sizes(&call.required_ints("stride")?, "stride")?);
    quantize_graph::TensorType::f32(shape.clone()).check()?;
    let (own_offset, elements) = (call.recorded(&meta.storage_offset)? as i64, own_shape.iter().product::<usize>());
    let offset =
        call.int("storage_offset")?.map_or(Some(0), |offset| usize::try_from(offset.checked_sub(own_offset)?).ok());
    let reach = izip!(&shape, &strides)
        .fold(0usize, |reach, (size, stride)| reach.saturating_add(size.saturating_sub(1) * stride));
    let fits = own_strides.len() == own_shape.len() && strides.len() == shape.len();
    let stored = fits.then(|| dense_order(&own_shape, &own_strides)).flatten();
    let inside = offset.filter(|offset| offset.saturating_add(reach) < elements);
    let (stored, offset) = required(stored.zip(inside), "window")
        .map_err(|_| Error::unsupported("it looks beyond its operand's own elements"))?;
    Ok(match dense_order(&shape, &strides).filter(|_| reach + 1 == elements) {
        Some(order) => vec![
            Step::Permute(stored),
            Step::Reshape(shape::permuted(&shape, &order)),
            Step::Permute(shape::inverse(&order)),
        ],
        None => vec![Step::Permute(stored), Step::Strided { shape, strides, offset }],
    })
}

/// The shape that the first argument is to take on.
fn shape_of_other(b: &Builder, call: &Call<'_>) -> Result<Vec<usize>> {
    call.x()?;
    Ok(b.shape_of(call.tensor("other")?))
}
