//! TensorFlow's ops on plain tensors, each spelled out in ours.

mod convolution;
mod detection;
mod fake_quant;
mod image;
mod indexing;
mod layout;
mod linear;
mod math;
mod shapes;
mod volume;

use std::ops::Deref;

use quantize_graph::{Build, DType, Error, Result, Tensor, ValueId, shape};
use quantize_schemas::tensorflow::NodeDef;

pub(super) use self::detection::post_process;
use super::attributes::{Attributes, TypeCode};
use super::tensor::dtype;
use crate::import::builder::Builder;
use crate::import::compose::{dimensions, sizes};

#[derive(Clone, Copy)]
pub(super) enum Translate {
    One(fn(&mut Builder, &Node<'_>) -> Result<ValueId>),
    Many(fn(&mut Builder, &Node<'_>) -> Result<Vec<ValueId>>),
}

/// Translations, each with the names of its ops, separated by spaces.
type Ops = &'static [(&'static str, Translate)];

pub(super) fn all() -> impl Iterator<Item = &'static (&'static str, Translate)> {
    [
        convolution::OPS,
        detection::OPS,
        fake_quant::OPS,
        image::OPS,
        indexing::OPS,
        linear::OPS,
        math::OPS,
        shapes::OPS,
        volume::OPS,
    ]
    .into_iter()
    .flatten()
}

/// A node, with the values of its operands.
pub(super) struct Node<'m> {
    def: &'m NodeDef,
    operands: Vec<ValueId>,
}

impl Deref for Node<'_> {
    type Target = NodeDef;

    fn deref(&self) -> &NodeDef {
        self.def
    }
}

impl<'m> Node<'m> {
    pub fn new(def: &'m NodeDef, operands: Vec<ValueId>) -> Self {
        Self { def, operands }
    }

    /// The first `N` operands.
    fn operands<const N: usize>(&self) -> Result<[ValueId; N]> {
        let too_few = || Error::model(format!("it needs {N} inputs, but has {}", self.operands.len()));
        self.operands.first_chunk().copied().ok_or_else(too_few)
    }

    fn x(&self) -> Result<ValueId> {
        self.operands().map(|[x]| x)
    }

    fn dtype_or(&self, attribute: &str, default: DType) -> Result<DType> {
        self.optional(attribute)?.map_or(Ok(default), |TypeCode(code)| dtype(code))
    }
}

pub(super) fn int32(b: &mut Builder, number: usize) -> ValueId {
    b.literal(Tensor::scalar(number as i32))
}

/// A constant operand with one element; `what` names it in the error.
pub(super) fn integer(b: &Builder, operand: ValueId, what: &str) -> Result<i64> {
    Ok(single(b, operand, what)?.to_i64()[0])
}

fn single(b: &Builder, operand: ValueId, what: &str) -> Result<Tensor> {
    let tensor = b.known(operand, what)?;
    if tensor.elements() == 1 { Ok(tensor) } else { Err(Error::model(format!("its {what} is not a single number"))) }
}

fn known_size(b: &Builder, operand: ValueId, what: &str) -> Result<usize> {
    Ok(sizes(&[integer(b, operand, what)?], what)?[0])
}

fn known_sizes(b: &Builder, operand: ValueId, what: &str) -> Result<Vec<usize>> {
    sizes(&b.known_integers(operand, what)?, what)
}

/// A height and a width.
fn known_extent(b: &Builder, operand: ValueId) -> Result<[usize; 2]> {
    known_sizes(b, operand, "size")?.try_into().map_err(|_| Error::model("its size is not two numbers"))
}

/// Amounts before and after, for each axis.
fn known_pairs(b: &Builder, operand: ValueId, what: &str) -> Result<Vec<[usize; 2]>> {
    Ok(known_sizes(b, operand, what)?.as_chunks().0.to_vec())
}

/// The axis of `x` that `operand` names.
fn known_axis(b: &Builder, operand: ValueId, x: ValueId) -> Result<usize> {
    shape::axis(integer(b, operand, "axis")?, b.rank_of(x))
}

fn known_axes(b: &Builder, operand: ValueId, x: ValueId) -> Result<Vec<usize>> {
    b.known_integers(operand, "axes")?.into_iter().map(|axis| shape::axis(axis, b.rank_of(x))).collect()
}
