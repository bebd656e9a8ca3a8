//! Ops that pick elements out of a tensor, or put them into one.

use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Reduction, Result, Tensor, Unary, ValueId, shape};
use quantize_schemas::tensorflow::attr_value::ListValue;

use super::Translate::{Many, One};
use super::{Node, Ops, integer, known_axis, known_size, known_sizes};
use crate::import::builder::Builder;
use crate::import::compose::{self, StridedSlice, expand_dims, sizes};
use crate::import::tensorflow::attributes::Attributes;

pub(super) const OPS: Ops = &[
    ("Slice", One(slice)),
    ("StridedSlice", One(strided_slice)),
    ("Gather GatherV2 ResourceGather", One(gather)),
    ("GatherNd ResourceGatherNd", One(|b, node| b.add(Op::GatherNd, &node.operands))),
    ("ScatterNd", One(scatter)),
    ("TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate", One(scatter_into)),
    ("Bucketize", One(|b, node| compose::bucketize(b, node.x()?, &node.required::<&ListValue>("boundaries")?.f))),
    ("DenseBincount", One(count_bins)),
    ("OneHot", One(one_hot)),
    ("TopK TopKV2", Many(top_k)),
    ("MatrixBandPart", One(band)),
];

/// A size of −1 reaches to the end.
fn slice(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, begin, size] = node.operands()?;
    let (begin, mut size) = (known_sizes(b, begin, "start")?, b.known_integers(size, "size")?);
    for ((size, &first), whole) in size.iter_mut().zip(&begin).zip(b.shape_of(x)).filter(|((size, _), _)| **size == -1)
    {
        *size = whole as i64 - first as i64;
    }
    b.slice(x, &begin, &sizes(&size, "size")?)
}

fn strided_slice(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, begin, end, strides] = node.operands()?;
    let slice = StridedSlice {
        begin: Vec::new(),
        end: Vec::new(),
        strides: b.known_integers(strides, "strides")?,
        begin_mask: node.or("begin_mask", 0)?,
        end_mask: node.or("end_mask", 0)?,
        ellipsis_mask: node.or("ellipsis_mask", 0)?,
        new_axis_mask: node.or("new_axis_mask", 0)?,
        shrink_axis_mask: node.or("shrink_axis_mask", 0)?,
    };
    compose::slice_between(b, x, [begin, end], slice)
}

/// Without an axis, it gathers along the first one after the batch axes.
fn gather(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [table, indices] = node.operands()?;
    let batch_dims = match node.or::<i64>("batch_dims", 0)? {
        from_end @ ..0 => shape::axis(from_end, b.rank_of(indices))?,
        count => count as usize,
    };
    let axis = node.operands.get(2).map_or(Ok(batch_dims), |&axis| known_axis(b, axis, table))?;
    b.add(Op::Gather { axis, batch_dims }, &[table, indices])
}

fn scatter(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [indices, updates, shape] = node.operands()?;
    b.add(Op::ScatterNd { shape: known_sizes(b, shape, "shape")? }, &[indices, updates])
}

fn scatter_into(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, indices, updates] = node.operands()?;
    let (table, rows) = compose::addressed_rows(b, x, indices, 0)?;
    let written = match node.op.trim_start_matches("TensorScatter") {
        "Max" => compose::scatter_combining(b, table, rows, updates, Reduction::Max),
        "Min" => compose::scatter_combining(b, table, rows, updates, Reduction::Min),
        "Sub" => b.unary(Unary::Neg, updates).and_then(|updates| compose::scatter_rows(b, table, rows, updates, true)),
        kind => compose::scatter_rows(b, table, rows, updates, kind == "Add"),
    };
    b.reshape(written?, &b.shape_of(x))
}

fn count_bins(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, bins, weights] = node.operands()?;
    let mut hits = compose::one_hot(b, x, known_size(b, bins, "size")?)?;
    if b.type_of(weights).elements() > 0 {
        let weights = b.cast(weights, DType::F32).and_then(|weights| expand_dims(b, weights, -1))?;
        hits = b.binary(Binary::Mul, hits, weights)?;
    }
    let kind = if node.flag("binary_output")? { Reduction::Max } else { Reduction::Sum };
    b.reduce(kind, hits, &[shape::axis(-1, b.rank_of(x))?], false)
        .and_then(|counts| b.cast(counts, b.dtype_of(weights)))
}

fn one_hot(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [indices, depth, on, off] = node.operands()?;
    let indices = if b.dtype_of(indices) == DType::I64 { indices } else { b.cast(indices, DType::I32)? };
    let axis = shape::axis(node.or("axis", -1)?, b.rank_of(indices) + 1)?;
    b.add(Op::OneHot { depth: known_size(b, depth, "depth")?, axis }, &[indices, on, off])
}

fn top_k(b: &mut Builder, node: &Node<'_>) -> Result<Vec<ValueId>> {
    let k = node.operands.get(1).map_or_else(|| node.required("k"), |&k| known_size(b, k, "k"))?;
    let mut results = b.add_multi(Op::TopK { k }, &[node.x()?])?;
    results[1] = b.cast(results[1], node.dtype_or("index_type", DType::I32)?)?;
    Ok(results)
}

/// Zeroes each matrix outside a band around its diagonal. A negative width leaves that side whole.
fn band(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, below, above] = node.operands()?;
    let [.., rows, columns] = b.shape_of(x)[..] else { return Err(Error::model("it needs a matrix")) };
    let [rows, columns] = [rows, columns]
        .map(|count| compose::range(b, &Tensor::scalar(0i32), &Tensor::scalar(count as i32), &Tensor::scalar(1i32)));
    let (rows, columns) = (expand_dims(b, rows?, 1)?, columns?);
    let zero = b.number(0.0, x);
    [(below, rows, columns), (above, columns, rows)].into_iter().try_fold(x, |x, (width, far, near)| {
        let width = integer(b, width, "band's width")?;
        if width < 0 {
            return Ok(x);
        }
        let edge = b.binary_number(Binary::Sub, far, width as f64)?;
        let is_inside = b.add(Op::Compare(Comparison::LessEqual), &[edge, near])?;
        b.add(Op::Select, &[is_inside, x, zero])
    })
}
