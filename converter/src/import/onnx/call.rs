//! One node, as the function that translates it sees it: operands, attributes and opset.

use std::cell::Cell;
use std::rc::Rc;

use quantize_graph::{Build, Error, Result, Trace, ValueId, shape};
use quantize_schemas::onnx::attribute_proto::AttributeType;
use quantize_schemas::onnx::{AttributeProto, GraphProto, NodeProto};

use crate::import::builder::Builder;
use crate::import::compose::sizes;

/// What a name in the model stands for.
#[derive(Clone)]
pub(super) enum Item {
    Tensor(ValueId),
    /// Sequences exist only during import: their length and order are constant.
    Sequence(Rc<[ValueId]>),
    /// An optional operand that is left out.
    Absent,
    /// A constant that we cannot hold, and why.
    Unusable(Rc<Error>),
    /// The result of a node that was refused.
    Refused,
}

impl Item {
    pub fn tensor(&self) -> Result<ValueId> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Unusable(error) => Err(Error::clone(error)),
            Self::Sequence(_) => Err(Error::unsupported("it has a sequence where only a tensor is supported")),
            Self::Absent | Self::Refused => Err(Error::model("a tensor that it needs is missing")),
        }
    }
}

/// Attributes that change nothing here: they concern training, 8-bit floats, or a choice of float
/// precision where we always use float32.
const INERT_ATTRIBUTES: [&str; 9] = [
    "consumed_inputs",
    "momentum",
    "precision",
    "ratio",
    "round_mode",
    "saturate",
    "seed",
    "softmax_precision",
    "stash_type",
];

#[derive(Clone)]
pub(super) struct Call<'m> {
    pub node: &'m NodeProto,
    pub trace: Trace,
    pub opset: i64,
    pub items: Vec<Item>,
    /// Each with whether it has been read.
    attributes: Vec<(&'m str, &'m AttributeProto, Cell<bool>)>,
}

impl<'m> Call<'m> {
    pub fn new(
        node: &'m NodeProto,
        trace: Trace,
        opset: i64,
        items: Vec<Item>,
        attributes: impl Iterator<Item = (&'m str, &'m AttributeProto)>,
    ) -> Self {
        let attributes = attributes.map(|(name, value)| (name, value, Cell::new(false))).collect();
        Self { node, trace, opset, items, attributes }
    }

    /// The same call on another first operand.
    pub fn with_first(&self, x: ValueId) -> Self {
        Self {
            items: [Item::Tensor(x)].into_iter().chain(self.items.iter().skip(1).cloned()).collect(),
            ..self.clone()
        }
    }

    /// Refuses a node with an attribute that its translation never looked at, so that a feature of
    /// a later opset cannot be dropped in silence.
    pub fn check_all_read(&self) -> Result<()> {
        match self.attributes.iter().find(|(name, _, read)| !read.get() && !INERT_ATTRIBUTES.contains(name)) {
            Some((name, ..)) => Err(Error::unsupported(format!("its attribute {name} is not supported"))),
            None => Ok(()),
        }
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        self.optional(index)?.ok_or_else(|| Error::model(format!("its input {index} is missing")))
    }

    pub fn optional(&self, index: usize) -> Result<Option<ValueId>> {
        self.items.get(index).filter(|item| !matches!(item, Item::Absent)).map(Item::tensor).transpose()
    }

    /// All of them, and at least one.
    pub fn inputs(&self) -> Result<Vec<ValueId>> {
        (0..self.items.len().max(1)).map(|index| self.input(index)).collect()
    }

    pub fn sequence(&self, index: usize) -> Result<&[ValueId]> {
        match self.items.get(index) {
            Some(Item::Sequence(values)) => Ok(values),
            _ => Err(Error::model(format!("its input {index} is not a sequence"))),
        }
    }

    /// A constant operand's integers; `what` names it in errors.
    pub fn known(&self, builder: &Builder, index: usize, what: &str) -> Result<Vec<i64>> {
        builder.known_integers(self.input(index)?, what)
    }

    /// A constant operand that is one integer, if it is given.
    pub fn known_scalar(&self, builder: &Builder, index: usize, what: &str) -> Result<Option<i64>> {
        self.optional(index)?.map(|value| known_scalar(builder, value, what)).transpose()
    }

    /// Integers that were the attribute `name` in early opsets, and are now a constant operand.
    pub fn ints_or_input(&self, builder: &Builder, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        match self.optional(index)? {
            Some(value) => builder.known_integers(value, name).map(Some),
            None => Ok(self.ints(name)?.map(<[i64]>::to_vec)),
        }
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&'m str, &'m AttributeProto)> {
        self.attributes.iter().inspect(|(.., read)| read.set(true)).map(|&(name, value, _)| (name, value))
    }

    pub fn attribute(&self, name: &str, ty: AttributeType) -> Result<Option<&'m AttributeProto>> {
        let Some((_, value, read)) = self.attributes.iter().find(|(known, ..)| *known == name) else {
            return Ok(None);
        };
        read.set(true);
        if value.r#type() != ty {
            return Err(Error::model(format!("its attribute {name} is not of type {}", ty.as_str_name())));
        }
        Ok(Some(value))
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        Ok(self.attribute(name, AttributeType::Int)?.map(AttributeProto::i))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// A positive integer, which is required unless it has a `default`.
    pub fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        match self.int(name)? {
            Some(count @ 1..=0x7fff_ffff) => Ok(count as usize),
            Some(count) => Err(Error::model(format!("its {name} cannot be {count}"))),
            None => required(default, name),
        }
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.attribute(name, AttributeType::Float)?.map_or(default, AttributeProto::f))
    }

    pub fn text(&self, name: &str, default: &'static str) -> Result<&'m str> {
        self.attribute(name, AttributeType::String)?.map_or(Ok(default), |value| utf8(value.s()))
    }

    pub fn texts(&self, name: &str) -> Result<Vec<&'m str>> {
        let texts = self.attribute(name, AttributeType::Strings)?.into_iter().flat_map(|value| &value.strings);
        texts.map(|text| utf8(text)).collect()
    }

    pub fn ints(&self, name: &str) -> Result<Option<&'m [i64]>> {
        Ok(self.attribute(name, AttributeType::Ints)?.map(|value| &value.ints[..]))
    }

    pub fn floats(&self, name: &str) -> Result<&'m [f32]> {
        Ok(self.attribute(name, AttributeType::Floats)?.map_or(&[], |value| &value.floats))
    }

    /// `length` sizes, each `default` if the attribute is left out.
    pub fn sizes(&self, name: &str, length: usize, default: usize) -> Result<Vec<usize>> {
        match self.ints(name)? {
            None | Some([]) => Ok(vec![default; length]),
            Some(values) if values.len() == length => sizes(values, name),
            Some(values) => Err(Error::model(format!("its {name} should be {length} sizes, not {values:?}"))),
        }
    }

    /// Like [`Call::sizes`], for strides and dilations: at least 1, which is also the default.
    pub fn steps(&self, name: &str, length: usize) -> Result<Vec<usize>> {
        let steps = self.sizes(name, length, 1)?;
        if steps.contains(&0) { Err(Error::model(format!("its {name} cannot be 0"))) } else { Ok(steps) }
    }

    pub fn graph(&self, name: &str) -> Result<&'m GraphProto> {
        required(self.attribute(name, AttributeType::Graph)?.and_then(|value| value.g.as_deref()), name)
    }

    /// The axis of the first operand that the attribute `axis` names.
    pub fn axis(&self, builder: &Builder, default: i64) -> Result<usize> {
        shape::axis(self.int("axis")?.unwrap_or(default), builder.rank_of(self.input(0)?))
    }
}

fn utf8(text: &[u8]) -> Result<&str> {
    std::str::from_utf8(text).map_err(|_| Error::model("one of its attributes is not UTF-8"))
}

pub(super) fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| Error::model(format!("its {name} is missing")))
}

pub(super) fn known_scalar(builder: &Builder, value: ValueId, what: &str) -> Result<i64> {
    match builder.known_integers(value, what)?[..] {
        [only] => Ok(only),
        _ => Err(Error::model(format!("its {what} must be one number"))),
    }
}

/// The refusal of an attribute's value.
pub(super) fn unsupported_mode(name: &str, value: &str) -> Error {
    Error::unsupported(format!("its {name} {value} is not supported"))
}

/// Resolves axes that may count from the end, and must be distinct.
pub(super) fn axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for &axis in axes {
        let axis = shape::axis(axis, rank)?;
        if resolved.contains(&axis) {
            return Err(Error::model(format!("it names axis {axis} twice")));
        }
        resolved.push(axis);
    }
    Ok(resolved)
}
