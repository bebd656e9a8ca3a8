//! One node, as the function that translates it sees it: its arguments, and the types that PyTorch recorded.

use std::cell::Cell;

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Result, Tensor, TensorType, Trace, ValueId, shape};

use super::expression::{Symbols, evaluate};
use super::schema::{Argument, Graph, Node, Size, TensorMeta};
use crate::import::builder::Builder;
use crate::import::compose::sizes;

/// An argument, with what its names stand for.
#[derive(Clone)]
pub(super) enum Operand<'p> {
    None,
    Tensor(ValueId),
    Number(Number),
    Text(&'p str),
    Graph(&'p Graph),
    List(Vec<Operand<'p>>),
    Other,
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    Bool(bool),
    Int(i64),
    Float(f64),
}

impl Number {
    pub fn real(self) -> f64 {
        match self {
            Self::Bool(truth) => f64::from(u8::from(truth)),
            Self::Int(whole) => whole as f64,
            Self::Float(real) => real,
        }
    }

    /// In the type that PyTorch gives it.
    pub fn own_tensor(self) -> Tensor {
        self.tensor(match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F32,
        })
    }

    pub fn tensor(self, dtype: DType) -> Tensor {
        match self {
            Self::Int(whole) => Tensor::from_i64(TensorType::new(dtype, []), [whole]),
            other => Tensor::from_f64(dtype, [], [other.real()]),
        }
    }
}

/// Arguments that change no value: they concern devices, storage, gradients, or a choice of float precision.
const INERT_ARGUMENTS: [&str; 16] = [
    "cudnn_enable",
    "cudnn_enabled",
    "device",
    "half_to_float",
    "implicit",
    "layout",
    "memory_format",
    "momentum",
    "non_blocking",
    "out_dtype",
    "padding_idx",
    "path",
    "pin_memory",
    "scale_grad_by_freq",
    "sparse",
    "sparse_grad",
];

pub(super) struct Call<'p> {
    pub node: &'p Node,
    pub graph: &'p Graph,
    pub symbols: &'p Symbols,
    pub trace: Trace,
    /// One for each of the node's inputs, with whether it has been read.
    pub operands: Vec<(Operand<'p>, Cell<bool>)>,
}

impl<'p> Call<'p> {
    /// Refuses a node with an argument that its translation never looked at, so that no overload or later feature is
    /// dropped in silence.
    pub fn check_all_read(&self) -> Result<()> {
        for (input, (operand, is_read)) in self.node.inputs.iter().zip(&self.operands) {
            if !is_read.get() && !matches!(operand, Operand::None) && !INERT_ARGUMENTS.contains(&&*input.name) {
                return Err(Error::unsupported(format!("its argument {} is not supported", input.name)));
            }
        }
        Ok(())
    }

    pub fn ignore_all(&self) {
        self.operands.iter().for_each(|(_, is_read)| is_read.set(true));
    }

    /// The argument at `place`, which counts as read from now on.
    pub fn at(&self, place: usize) -> &Operand<'p> {
        let operand = self.operands.get(place).inspect(|(_, is_read)| is_read.set(true));
        operand.map_or(&Operand::None, |(operand, _)| operand)
    }

    /// An argument that has its default is left out, and so is `None`. `name` may list alternatives, as in `dim|dims`.
    pub fn named(&self, name: &str) -> &Operand<'p> {
        let place = self.node.inputs.iter().position(|input| name.split('|').contains(&&*input.name));
        place.map_or(&Operand::None, |place| self.at(place))
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(self.named(name), Operand::None)
    }

    /// The first argument, which is a tensor.
    pub fn x(&self) -> Result<ValueId> {
        self.tensor_at(0)
    }

    pub fn tensor_at(&self, place: usize) -> Result<ValueId> {
        self.at(place).tensor().ok_or_else(|| wrong(&format!("argument {place}"), "a tensor"))
    }

    pub fn tensor(&self, name: &str) -> Result<ValueId> {
        required(self.optional_tensor(name)?, name)
    }

    pub fn optional_tensor(&self, name: &str) -> Result<Option<ValueId>> {
        self.read(name, "a tensor", Operand::tensor)
    }

    pub fn tensors(&self, name: &str) -> Result<Vec<ValueId>> {
        required(self.read(name, "a list of tensors", |list| list.items().iter().map(Operand::tensor).collect())?, name)
    }

    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        self.read(name, "a whole number that is known before the model runs", Operand::int)
    }

    pub fn required_int(&self, name: &str) -> Result<i64> {
        required(self.int(name)?, name)
    }

    /// A size of at least 1.
    pub fn count(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let count = self.int(name)?.map(|count| sizes(&[count], name)).transpose()?.map(|count| count[0]);
        required(count.or(default), name)
            .and_then(|count| if count > 0 { Ok(count) } else { Err(wrong(name, "positive")) })
    }

    /// One number counts as a list of it.
    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.read(name, "whole numbers that are known before the model runs", |list| {
            list.items().iter().map(Operand::int).collect()
        })
    }

    pub fn required_ints(&self, name: &str) -> Result<Vec<i64>> {
        required(self.ints(name)?, name)
    }

    /// A size for each of `rank` axes, of which one may stand for all.
    pub fn sizes_by_axis(&self, name: &str, rank: usize) -> Result<Option<Vec<usize>>> {
        match &sizes(&self.ints(name)?.unwrap_or_default(), name)?[..] {
            [] => Ok(None),
            [all] => Ok(Some(vec![*all; rank])),
            each if each.len() == rank => Ok(Some(each.to_vec())),
            _ => Err(wrong(name, &format!("{rank} sizes"))),
        }
    }

    pub fn float(&self, name: &str) -> Result<Option<f64>> {
        self.read(name, "a number that is known before the model runs", |operand| operand.number().map(Number::real))
    }

    pub fn float_or(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.float(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.float(name)?.map_or(default, |number| number != 0.0))
    }

    pub fn text(&self, name: &str) -> Result<Option<&'p str>> {
        self.read(name, "text", |operand| if let Operand::Text(text) = operand { Some(*text) } else { None })
    }

    fn read<T>(&self, name: &str, wanted: &str, convert: impl FnOnce(&Operand<'p>) -> Option<T>) -> Result<Option<T>> {
        match self.named(name) {
            Operand::None => Ok(None),
            operand => convert(operand).map(Some).ok_or_else(|| wrong(name, wanted)),
        }
    }

    /// The axis of the first argument that `dim` names.
    pub fn axis(&self, b: &Builder, default: i64) -> Result<usize> {
        shape::axis(self.int("dim")?.unwrap_or(default), b.rank_of(self.x()?))
    }

    /// The type of the first result. PyTorch has worked it out from the operands' types, and from any `dtype`.
    pub fn dtype(&self) -> Result<DType> {
        self.named("dtype");
        self.result_meta()?.dtype.dtype()
    }

    /// The argument at `place`, which may be a number, as a tensor of the result's type.
    pub fn promoted(&self, b: &mut Builder, place: usize) -> Result<ValueId> {
        self.at(place).as_type(b, self.dtype()?)
    }

    pub fn result_meta(&self) -> Result<&'p TensorMeta> {
        self.meta_of(self.node.results().next())
    }

    /// What PyTorch recorded of the first argument.
    pub fn operand_meta(&self) -> Result<&'p TensorMeta> {
        self.meta_of(self.node.inputs.first().map(|input| &input.arg))
    }

    fn meta_of(&self, tensor: Option<&Argument>) -> Result<&'p TensorMeta> {
        let meta = tensor.and_then(Argument::name).and_then(|name| self.graph.tensor_values.get(name));
        meta.ok_or_else(|| Error::model("the archive does not give the type of one of its tensors"))
    }

    /// A recorded size or stride, at the sizes that were chosen for the inputs.
    pub fn recorded(&self, size: &Size) -> Result<usize> {
        let value = match size {
            Size::Fixed(_) => size.fixed(),
            Size::Open { expr_str, .. } => evaluate(expr_str, self.symbols).map(|value| value as usize),
        };
        value
            .filter(|&value| value <= TensorType::MAX_ELEMENTS)
            .ok_or_else(|| Error::unsupported("its strides are not known"))
    }
}

impl<'p> Operand<'p> {
    pub fn tensor(&self) -> Option<ValueId> {
        if let Self::Tensor(value) = self { Some(*value) } else { None }
    }

    pub fn number(&self) -> Option<Number> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }

    fn int(&self) -> Option<i64> {
        if let Self::Number(Number::Int(whole)) = self { Some(*whole) } else { None }
    }

    /// Those of a list, or else itself.
    pub fn items(&self) -> &[Operand<'p>] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    pub fn as_type(&self, b: &mut Builder, dtype: DType) -> Result<ValueId> {
        match self {
            Self::Tensor(value) => b.cast(*value, dtype),
            Self::Number(number) => Ok(b.literal(number.tensor(dtype))),
            _ => Err(wrong("operand", "a tensor or a real number")),
        }
    }
}

fn wrong(name: &str, wanted: &str) -> Error {
    Error::unsupported(format!("its {} must be {wanted}", name.split('|').next().unwrap_or(name)))
}

pub(super) fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| wrong(name, "given"))
}

/// The refusal of an argument's value.
pub(super) fn unsupported_mode(name: &str, value: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("its {name} {value} is not supported"))
}

pub(super) fn in_training() -> Error {
    Error::unsupported("it is in training mode; export the model after model.eval()")
}

/// Resolves axes that may count from the end.
pub(super) fn axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    axes.iter().map(|&axis| shape::axis(axis, rank)).collect()
}
