//! Reductions, running sums and searches along axes.

use quantize_graph::{Binary, Build, DType, Error, Op, Reduction, Result, Unary, ValueId, shape};

use super::Translation::{Many, One};
use super::{Table, number_binary};
use crate::import::builder::Builder;
use crate::import::compose::{self, expand_dims, log_sum_exp, sizes};
use crate::import::onnx::call::{Call, known_scalar};

pub(super) const OPS: Table = &[
    ("ArgMax", One(|b, call| search(b, call, |axis| Op::ArgMax { axis, dtype: DType::I64 }))),
    ("ArgMin", One(|b, call| search(b, call, |axis| Op::ArgMin { axis, dtype: DType::I64 }))),
    ("CumProd", One(cumulative_product)),
    ("CumSum", One(cumulative_sum)),
    ("ReduceL1", One(|b, call| b.unary(Unary::Abs, call.input(0)?).and_then(|x| reduce(b, call, Reduction::Sum, x)))),
    ("ReduceL2", One(|b, call| sum_of_squares(b, call).and_then(|sum| b.unary(Unary::Sqrt, sum)))),
    ("ReduceLogSum", One(|b, call| plain(b, call, Reduction::Sum).and_then(|sum| b.unary(Unary::Log, sum)))),
    (
        "ReduceLogSumExp",
        One(|b, call| log_sum_exp(b, call.input(0)?, &reduced_axes(b, call)?, call.flag("keepdims", true)?)),
    ),
    ("ReduceMax", One(|b, call| plain(b, call, Reduction::Max))),
    ("ReduceMean", One(|b, call| plain(b, call, Reduction::Mean))),
    ("ReduceMin", One(|b, call| plain(b, call, Reduction::Min))),
    ("ReduceProd", One(|b, call| plain(b, call, Reduction::Product))),
    ("ReduceSum", One(|b, call| plain(b, call, Reduction::Sum))),
    ("ReduceSumSquare", One(sum_of_squares)),
    ("TopK", Many(top_k)),
];

fn reduced_axes(b: &Builder, call: &Call<'_>) -> Result<Vec<usize>> {
    let (shape, spares_all) = (b.shape_of(call.input(0)?), call.flag("noop_with_empty_axes", false)?);
    let axes = match &call.ints_or_input(b, "axes", 1)?.unwrap_or_default()[..] {
        [] if !spares_all => (0..shape.len()).collect(),
        stated => stated.iter().map(|&axis| shape::axis(axis, shape.len())).collect::<Result<Vec<_>>>()?,
    };
    if shape.contains(&0) && b.constant_of(call.input(0)?).is_none() {
        return Err(Error::unsupported(format!("its operand of shape {shape:?} is empty")));
    }
    Ok(axes)
}

fn reduce(b: &mut Builder, call: &Call<'_>, kind: Reduction, x: ValueId) -> Result<ValueId> {
    let kind = match (kind, b.dtype_of(x)) {
        (Reduction::Max, DType::Bool) => Reduction::Any,
        (Reduction::Min, DType::Bool) => Reduction::All,
        _ => kind,
    };
    b.reduce(kind, x, &reduced_axes(b, call)?, call.flag("keepdims", true)?)
}

fn plain(b: &mut Builder, call: &Call<'_>, kind: Reduction) -> Result<ValueId> {
    reduce(b, call, kind, call.input(0)?)
}

fn sum_of_squares(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    b.binary(Binary::Mul, x, x).and_then(|squares| reduce(b, call, Reduction::Sum, squares))
}

fn search(b: &mut Builder, call: &Call<'_>, op: fn(usize) -> Op) -> Result<ValueId> {
    let (x, axis) = (call.input(0)?, call.axis(b, 0)?);
    let found = if call.flag("select_last_index", false)? {
        let from_end = b.add(Op::Reverse { axis }, &[x]).and_then(|x| b.add(op(axis), &[x]))?;
        number_binary(b, Binary::Sub, b.shape_of(x)[axis] as f64 - 1.0, from_end)?
    } else {
        b.add(op(axis), &[x])?
    };
    if call.flag("keepdims", true)? { expand_dims(b, found, axis as i64) } else { Ok(found) }
}

fn cumulative_sum(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let axis = shape::axis(known_scalar(b, call.input(1)?, "axis")?, b.rank_of(x))?;
    b.add(Op::Cumsum { axis, exclusive: call.flag("exclusive", false)?, reverse: call.flag("reverse", false)? }, &[x])
}

fn cumulative_product(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let x = call.input(0)?;
    let axis = shape::axis(known_scalar(b, call.input(1)?, "axis")?, b.rank_of(x))?;
    compose::cumulative_product(b, x, axis, call.flag("exclusive", false)?, call.flag("reverse", false)?)
}

fn top_k(b: &mut Builder, call: &Call<'_>) -> Result<Vec<ValueId>> {
    let (x, axis, largest) = (call.input(0)?, call.axis(b, -1)?, call.flag("largest", true)?);
    // Sorted results also serve where any order would.
    call.int("sorted")?;
    let k = match call.known_scalar(b, 1, "k")? {
        Some(k) => sizes(&[k], "k")?[0],
        None => call.count("k", None)?,
    };
    compose::top_k(b, x, axis, k, largest)
}
