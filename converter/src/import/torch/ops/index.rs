//! Operators that read or write elements by index.

use itertools::Itertools;
use quantize_graph::{Binary, Build, DType, Error, Op, Result, Tensor, TensorType, ValueId, shape};

use super::Translation::One;
use super::movement::along_dim_or_flat;
use super::{Table, times};
use crate::import::builder::Builder;
use crate::import::compose::{flattened, from_start, positions, scatter_rows, select, take, take_elements};
use crate::import::torch::call::{Call, Operand, unsupported_mode};

pub(super) const OPS: Table = &[
    ("_unsafe_index", One(index)),
    ("_unsafe_index_put", One(index_put)),
    ("embedding", One(|b, call| take(b, call.x()?, 0, call.tensor("indices")?))),
    ("gather", One(|b, call| take_elements(b, call.x()?, call.tensor("index")?, call.axis(b, 0)?))),
    ("index", One(index)),
    ("index_add", One(|b, call| write_along(b, call, true))),
    ("index_copy", One(|b, call| write_along(b, call, false))),
    ("index_fill", One(|b, call| write_along(b, call, false))),
    ("index_put", One(index_put)),
    ("index_select", One(index_select)),
    ("one_hot", One(one_hot)),
    ("scatter", One(|b, call| scatter(b, call, call.text("reduce")?))),
    ("scatter_add", One(|b, call| scatter(b, call, Some("add")))),
    ("take_along_dim", One(take_along)),
];

fn index_select(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (indices, axis) = (flattened(b, call.tensor("index")?)?, call.axis(b, 0)?);
    let indices = from_start(b, indices, &[b.shape_of(call.x()?)[axis]])?;
    take(b, call.x()?, axis, indices)
}

/// Unlike `gather`, it broadcasts along the other axes.
fn take_along(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let ((x, axis), mut indices) = (along_dim_or_flat(b, call)?, call.tensor("indices")?);
    if !call.has("dim") {
        indices = flattened(b, indices)?;
    }
    let (own, wanted) = (b.shape_of(x), b.shape_of(indices));
    if own.len() != wanted.len() {
        return Err(Error::model("its indices and its operand differ in rank"));
    }
    let widened = |shape: &[usize]| {
        (0..own.len()).map(|at| if at == axis { shape[at] } else { own[at].max(wanted[at]) }).collect_vec()
    };
    let (x, indices) = (b.broadcast_to(x, &widened(&own))?, b.broadcast_to(indices, &widened(&wanted))?);
    take_elements(b, x, indices, axis)
}

fn one_hot(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (indices, [on, off]) = (call.x()?, [1i32, 0].map(|value| b.literal(Tensor::scalar(value))));
    let op = Op::OneHot { depth: call.count("num_classes", None)?, axis: b.rank_of(indices) };
    b.add(op, &[indices, on, off]).and_then(|rows| b.cast(rows, call.dtype()?))
}

/// What `x[indices]` addresses, where some axes have a tensor of indices.
struct Addressed {
    /// The axes that have indices, and then the others.
    order: Vec<usize>,
    indexed: usize,
    /// For each combination of indices, its row among all of those axes' elements.
    rows: ValueId,
    /// Where the axes of `rows` stand in the result: in the place of the indexed ones if those are neighbours, else first.
    place: usize,
}

impl Addressed {
    fn new(b: &mut Builder, x: ValueId, given: &[Option<ValueId>]) -> Result<Self> {
        let (shape, mut by_axis) = (b.shape_of(x), Vec::new());
        for indices in given {
            match *indices {
                Some(mask) if matches!(b.dtype_of(mask), DType::Bool | DType::U8) => {
                    by_axis.extend(places_of_truths(b, mask)?.into_iter().map(Some))
                }
                indices => by_axis.push(indices),
            }
        }
        let indexed = by_axis.iter().positions(Option::is_some).collect_vec();
        if indexed.is_empty() || by_axis.len() > shape.len() {
            return Err(Error::model(format!("its indices do not fit a tensor of shape {shape:?}")));
        }
        let mut rows = None;
        for (&axis, indices) in indexed.iter().zip(by_axis.into_iter().flatten()) {
            let indices =
                from_start(b, indices, &shape[axis..=axis]).and_then(|indices| b.cast(indices, DType::I32))?;
            let earlier = rows.map(|rows| b.binary_number(Binary::Mul, rows, shape[axis] as f64)).transpose()?;
            rows = Some(super::plus(b, indices, earlier)?);
        }
        let place = if indexed[indexed.len() - 1] - indexed[0] < indexed.len() { indexed[0] } else { 0 };
        let order = indexed.iter().copied().chain((0..shape.len()).filter(|axis| !indexed.contains(axis))).collect();
        Ok(Self { order, indexed: indexed.len(), rows: rows.expect("some axis is indexed"), place })
    }

    /// The sizes of the axes without indices.
    fn rest(&self, shape: &[usize]) -> Vec<usize> {
        shape::permuted(shape, &self.order[self.indexed..])
    }

    /// `x` with the indexed axes as one, at `place` among the others.
    fn table(&self, b: &mut Builder, x: ValueId, place: usize) -> Result<ValueId> {
        let ((indexed, others), shape) = (self.order.split_at(self.indexed), b.shape_of(x));
        let mut joined = self.rest(&shape);
        joined.insert(place, shape::permuted(&shape, indexed).iter().product());
        b.transpose(x, &[&others[..place], indexed, &others[place..]].concat()).and_then(|x| b.reshape(x, &joined))
    }

    fn write(&self, b: &mut Builder, x: ValueId, values: ValueId, adds: bool) -> Result<ValueId> {
        let (shape, picked) = (b.shape_of(x), b.shape_of(self.rows));
        let (rest, own) = (self.rest(&shape), self.place..self.place + picked.len());
        let seen = [&rest[..self.place], &picked, &rest[self.place..]].concat();
        let rows_first = own.clone().chain((0..seen.len()).filter(|axis| !own.contains(axis))).collect_vec();
        let updates = b.broadcast_to(values, &seen).and_then(|values| b.transpose(values, &rows_first))?;
        let written = self.table(b, x, 0).and_then(|table| scatter_rows(b, table, self.rows, updates, adds))?;
        b.reshape(written, &shape::permuted(&shape, &self.order))
            .and_then(|written| b.transpose(written, &shape::inverse(&self.order)))
    }
}

/// For each axis of a constant `mask`, the indices at which it is true.
fn places_of_truths(b: &mut Builder, mask: ValueId) -> Result<Vec<ValueId>> {
    let computed = || {
        Error::unsupported("its mask is computed at run time, and so would the shape of its result be; use torch.where")
    };
    let known = b.constant_of(mask).cloned().ok_or_else(computed)?;
    let truths = known.to_i64().into_iter().positions(|truth| truth != 0).collect_vec();
    let along = |(&size, stride): (&usize, usize)| {
        b.literal(Tensor::from_i64(
            TensorType::new(DType::I32, [truths.len()]),
            truths.iter().map(|at| (at / stride % size) as i64),
        ))
    };
    Ok(known.shape().iter().zip(shape::strides(known.shape())).map(along).collect())
}

fn indices_of(call: &Call<'_>) -> Vec<Option<ValueId>> {
    call.named("indices").items().iter().map(Operand::tensor).collect()
}

fn index(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let addressed = Addressed::new(b, call.x()?, &indices_of(call))?;
    let table = addressed.table(b, call.x()?, addressed.place)?;
    take(b, table, addressed.place, addressed.rows)
}

fn index_put(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let (x, indices, adds) = (call.x()?, indices_of(call), call.flag("accumulate", false)?);
    let values = call.named("values").as_type(b, call.dtype()?)?;
    // `x[mask] = value` needs no count of the truths.
    let skipped = indices.iter().take_while(|indices| indices.is_none()).count();
    if let [Some(mask)] = indices[skipped..]
        && b.dtype_of(mask) == DType::Bool
        && let Some(trailing) = b.rank_of(x).checked_sub(skipped + b.rank_of(mask))
        && (b.rank_of(values) <= trailing || b.type_of(values).elements() == 1)
    {
        let mask = b.reshape(mask, &[b.shape_of(mask), vec![1; trailing]].concat())?;
        let values = if b.rank_of(values) > trailing { b.reshape(values, &[])? } else { values };
        let values = super::plus(b, values, adds.then_some(x))?;
        return select(b, mask, values, x);
    }
    Addressed::new(b, x, &indices)?.write(b, x, values, adds)
}

fn write_along(b: &mut Builder, call: &Call<'_>, adds: bool) -> Result<ValueId> {
    let (x, mut indices) = (call.x()?, vec![None; call.axis(b, 0)?]);
    indices.push(Some(flattened(b, call.tensor("index")?)?));
    let values = call
        .named("source|value")
        .as_type(b, call.dtype()?)
        .and_then(|values| times(b, values, call.float_or("alpha", 1.0)?))?;
    Addressed::new(b, x, &indices)?.write(b, x, values, adds)
}

fn scatter(b: &mut Builder, call: &Call<'_>, reduction: Option<&str>) -> Result<ValueId> {
    if let Some(other) = reduction.filter(|&reduction| reduction != "add") {
        return Err(unsupported_mode("reduce", other));
    }
    let (x, indices, source) = (call.x()?, call.tensor("index")?, call.named("src|value").as_type(b, call.dtype()?)?);
    let shape = b.shape_of(indices);
    let updates = match b.rank_of(source) {
        0 => b.broadcast_to(source, &shape)?,
        rank => b.slice(source, &vec![0; rank], &shape)?,
    };
    let (places, flat) = (positions(b, x, indices, call.axis(b, 0)?)?, flattened(b, x)?);
    scatter_rows(b, flat, places, updates, reduction.is_some()).and_then(|written| b.reshape(written, &b.shape_of(x)))
}
