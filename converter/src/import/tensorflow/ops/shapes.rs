//! Ops that read shapes, make tensors from them, or rearrange whole tensors.

use quantize_graph::{Build, DType, Error, Op, PadMode, Result, Tensor, TensorType, ValueId, shape};

use super::Translate::{Many, One};
use super::{Node, Ops, int32, integer, known_axes, known_axis, known_pairs, known_sizes, single};
use crate::import::builder::Builder;
use crate::import::compose::{self, expand_dims, reshape_inferring, shape_tensor, sizes, squeeze, stack, unstack};
use crate::import::tensorflow::attributes::Attributes;

pub(super) const OPS: Ops = &[
    ("Shape ShapeN VariableShape", Many(shapes)),
    ("Size", One(size)),
    ("Rank", One(|b, n| Ok(int32(b, b.rank_of(n.x()?))))),
    ("BroadcastArgs", One(broadcast_shapes)),
    ("InvertPermutation", One(invert_permutation)),
    ("Range", One(range)),
    ("Fill", One(|b, n| n.operands().and_then(|[shape, x]| broadcast(b, x, shape)))),
    ("ZerosLike", One(|b, n| fill_like(b, n.x()?, 0.0))),
    ("OnesLike", One(|b, n| fill_like(b, n.x()?, 1.0))),
    ("BroadcastTo", One(|b, n| n.operands().and_then(|[x, shape]| broadcast(b, x, shape)))),
    ("Tile", One(tile)),
    ("Reshape", One(|b, n| n.operands().and_then(|[x, to]| reshape_inferring(b, x, &b.known_integers(to, "shape")?)))),
    ("Squeeze", One(|b, n| squeeze(b, n.x()?, &n.or("squeeze_dims", Vec::new())?))),
    ("ExpandDims", One(|b, n| n.operands().and_then(|[x, axis]| expand_dims(b, x, integer(b, axis, "axis")?)))),
    ("Transpose ConjugateTranspose", One(transpose)),
    ("ReverseV2", One(reverse)),
    ("Roll", One(roll)),
    ("Pack", One(|b, n| stack(b, &n.operands, n.or("axis", 0)?))),
    ("Unpack", Many(|b, n| unstack(b, n.x()?, n.or("axis", 0)?))),
    ("Concat", One(|b, n| concat(b, n.operands.split_first()))),
    ("ConcatV2", One(|b, n| concat(b, n.operands.split_last()))),
    ("Split", Many(split_evenly)),
    ("SplitV", Many(split)),
    ("Pad PadV2", One(pad)),
    ("MirrorPad", One(mirror_pad)),
];

fn shapes(b: &mut Builder, node: &Node<'_>) -> Result<Vec<ValueId>> {
    let dtype = node.dtype_or("out_type", DType::I32)?;
    Ok(node.operands.iter().map(|&x| shape_tensor(b, x, dtype)).collect())
}

fn size(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let size = int32(b, b.type_of(node.x()?).elements());
    b.cast(size, node.dtype_or("out_type", DType::I32)?)
}

/// A constant vector with the element type of `like`.
fn vector(b: &mut Builder, numbers: &[usize], like: ValueId) -> ValueId {
    let ty = TensorType::new(b.dtype_of(like), [numbers.len()]);
    b.literal(Tensor::from_i64(ty, numbers.iter().map(|&number| number as i64)))
}

fn broadcast_shapes(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [left, right] = node.operands()?;
    let shape = shape::broadcast(&known_sizes(b, left, "shape")?, &known_sizes(b, right, "shape")?)?;
    Ok(vector(b, &shape, left))
}

fn invert_permutation(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let permutation = known_sizes(b, node.x()?, "permutation")?;
    if permutation.iter().any(|&index| index >= permutation.len()) {
        return Err(Error::model("its operand is not a permutation"));
    }
    Ok(vector(b, &shape::inverse(&permutation), node.x()?))
}

fn range(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    compose::range_between(b, node.operands()?, None)
}

fn broadcast(b: &mut Builder, x: ValueId, shape: ValueId) -> Result<ValueId> {
    b.broadcast_to(x, &known_sizes(b, shape, "shape")?)
}

fn fill_like(b: &mut Builder, x: ValueId, number: f64) -> Result<ValueId> {
    let number = b.number(number, x);
    b.broadcast_to(number, &b.shape_of(x))
}

fn tile(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, multiples] = node.operands()?;
    b.add(Op::Tile { multiples: known_sizes(b, multiples, "multiples")? }, &[x])
}

fn transpose(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, permutation] = node.operands()?;
    b.transpose(x, &known_axes(b, permutation, x)?)
}

fn reverse(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, axes] = node.operands()?;
    known_axes(b, axes, x)?.into_iter().try_fold(x, |x, axis| b.add(Op::Reverse { axis }, &[x]))
}

fn roll(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, shifts, axes] = node.operands()?;
    known_axes(b, axes, x)?.into_iter().zip(b.known_integers(shifts, "shift")?).try_fold(x, |x, (axis, shift)| {
        let size = b.shape_of(x)[axis];
        let wrapped = shift.rem_euclid(size.max(1) as i64) as usize;
        if wrapped == 0 {
            return Ok(x);
        }
        let parts = b.split(x, axis, &[size - wrapped, wrapped])?;
        b.concat(&[parts[1], parts[0]], axis)
    })
}

fn concat(b: &mut Builder, operands: Option<(&ValueId, &[ValueId])>) -> Result<ValueId> {
    let Some((&axis, parts @ &[first, ..])) = operands else { return Err(Error::model("it has nothing to join")) };
    let filled: Vec<_> = parts.iter().copied().filter(|&part| b.type_of(part).elements() > 0).collect();
    b.concat(if filled.is_empty() { parts } else { &filled }, known_axis(b, axis, first)?)
}

fn split_evenly(b: &mut Builder, node: &Node<'_>) -> Result<Vec<ValueId>> {
    let ([axis, x], count) = (node.operands()?, node.required::<usize>("num_split")?);
    compose::check_parts(count)?;
    let axis = known_axis(b, axis, x)?;
    b.split(x, axis, &vec![b.shape_of(x)[axis] / count; count])
}

/// One size may be −1, for all the rest.
fn split(b: &mut Builder, node: &Node<'_>) -> Result<Vec<ValueId>> {
    let [x, parts, axis] = node.operands()?;
    let (mut parts, axis) = (b.known_integers(parts, "sizes")?, known_axis(b, axis, x)?);
    let rest = parts.iter().fold(b.shape_of(x)[axis] as i64, |rest, &size| rest.saturating_sub(size.max(0)));
    if let Some(unknown) = parts.iter_mut().find(|size| **size == -1) {
        *unknown = rest;
    }
    b.split(x, axis, &sizes(&parts, "sizes")?)
}

fn pad(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, amounts] = node.operands()?;
    let filler = node.operands.get(2).map_or(Ok(Tensor::scalar(0.0f32)), |&value| single(b, value, "padding value"))?;
    let number = filler.to_f32()[0];
    if filler.dtype().is_integer() && number as i64 != filler.to_i64()[0] {
        return Err(Error::unsupported("its padding value is too large"));
    }
    b.pad(x, &known_pairs(b, amounts, "padding")?, PadMode::Constant(number))
}

fn mirror_pad(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, amounts] = node.operands()?;
    let mode = node.choice("mode", &[("REFLECT", PadMode::Reflect), ("SYMMETRIC", PadMode::Symmetric)])?;
    b.pad(x, &known_pairs(b, amounts, "padding")?, mode)
}
