//! How each of PyTorch's operators is spelled in our ops. Every file here holds a table of its own.
//!
//! One entry serves all overloads of an op, its in-place form such as `relu_`, and a view's copying form such as `t_copy`.

mod activation;
mod arithmetic;
mod attention;
mod control;
mod convolution;
mod creation;
mod index;
mod linear;
mod logic;
mod movement;
mod normalization;
mod numbers;
mod pool;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod views;
mod vision;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use quantize_graph::{Binary, Build, Result, Unary, ValueId};

use super::call::{Call, Number};
use super::view::Step;
use super::walk::{Failure, Item, Scope, Walker};
use crate::import::builder::Builder;
use crate::import::compose::Nonlinearity;

/// One result of a node.
pub(super) enum Given {
    Tensor(ValueId),
    /// It shares its elements with the first argument. With no steps, it is that argument.
    View(Vec<Step>),
    Item(Item),
}

/// What the suffix of an op's name says.
#[derive(Clone, Copy)]
pub(super) enum Effect {
    Plain,
    /// The result goes into the first argument.
    Writes,
    /// What would be a view is a tensor of its own.
    Copies,
}

#[derive(Clone, Copy)]
pub(super) enum Translation {
    /// A function of the one operand.
    Map(Nonlinearity),
    /// Of two operands, which are brought to the result's type.
    Arithmetic(Binary),
    One(fn(&mut Builder, &Call<'_>) -> Result<ValueId>),
    Many(fn(&mut Builder, &Call<'_>) -> Result<Vec<ValueId>>),
    View(fn(&Builder, &Call<'_>) -> Result<Vec<Step>>),
    /// Gives views, tensors or numbers, as its arguments decide.
    Mixed(fn(&mut Builder, &Call<'_>) -> Result<Vec<Given>>),
    /// Needs more than the builder: subgraphs, or what is known of quantization.
    Any(for<'p> fn(&mut Walker<'p>, &Call<'p>) -> Result<Vec<ValueId>, Failure>),
    /// Runs a graph on the very tensors that follow it.
    Inline,
    /// Python's arithmetic on sizes.
    Numeric,
    /// A check that concerns only PyTorch, or the values at run time.
    Nothing,
}

/// Operators outside ATen are named `library.op`.
type Table = &'static [(&'static str, Translation)];

static TRANSLATIONS: LazyLock<BTreeMap<&str, Translation>> = LazyLock::new(|| {
    let tables = [
        activation::OPS,
        arithmetic::OPS,
        attention::OPS,
        control::OPS,
        convolution::OPS,
        creation::OPS,
        index::OPS,
        linear::OPS,
        logic::OPS,
        movement::OPS,
        normalization::OPS,
        numbers::OPS,
        pool::OPS,
        quantized::OPS,
        recurrent::OPS,
        reduce::OPS,
        resize::OPS,
        views::OPS,
        vision::OPS,
    ];
    tables.into_iter().flatten().copied().collect()
});

/// In alphabetical order.
#[cfg(test)]
pub(crate) fn supported_ops() -> Vec<&'static str> {
    TRANSLATIONS.keys().copied().collect()
}

pub(super) fn translation(name: &str) -> Option<(Translation, Effect)> {
    if numbers::is_python_function(name) {
        return Some((Translation::Numeric, Effect::Plain));
    }
    let find = |name: &str, effect| Some((*TRANSLATIONS.get(name)?, effect));
    let is_view =
        |(translation, _): &(Translation, Effect)| matches!(translation, Translation::View(_) | Translation::Mixed(_));
    find(name, Effect::Plain)
        .or_else(|| find(in_place_form_of(name)?, Effect::Writes))
        .or_else(|| find(name.strip_suffix("_copy")?, Effect::Copies).filter(is_view))
}

/// The op whose result `name` writes into its first argument, if it does.
pub(super) fn in_place_form_of(name: &str) -> Option<&str> {
    match name {
        "__iand__" => Some("__and__"),
        "__ior__" => Some("__or__"),
        "__ixor__" => Some("__xor__"),
        _ if name.starts_with("__") => name.starts_with("__i").then_some(name),
        _ => name.strip_suffix('_').filter(|_| !numbers::is_python_function(name)),
    }
}

impl Translation {
    pub fn apply<'p>(self, walker: &mut Walker<'p>, call: &Call<'p>, scope: &Scope<'p>) -> Result<Vec<Given>, Failure> {
        let b = &mut walker.builder;
        let tensors = match self {
            Self::Map(function) => vec![call.promoted(b, 0).and_then(|x| function.apply(b, x))?],
            Self::Arithmetic(kind) => vec![arithmetic::binary(b, call, kind)?],
            Self::One(translate) => vec![translate(b, call)?],
            Self::Many(translate) => translate(b, call)?,
            Self::Any(translate) => translate(walker, call)?,
            Self::View(translate) => return Ok(vec![Given::View(translate(b, call)?)]),
            Self::Mixed(translate) => return Ok(translate(b, call)?),
            Self::Inline => return Ok(control::inline(walker, call, scope)?.into_iter().map(Given::Item).collect()),
            Self::Numeric => return Ok(vec![numbers::python_function(call)?]),
            Self::Nothing => {
                call.ignore_all();
                Vec::new()
            }
        };
        Ok(tensors.into_iter().map(Given::Tensor).collect())
    }
}

const fn builtin(kind: Unary) -> Translation {
    Translation::Map(Nonlinearity::Builtin(kind))
}

fn number(number: Number) -> Given {
    Given::Item(Item::Number(number))
}

/// `x` with `term` added, if there is one.
fn plus(b: &mut Builder, x: ValueId, term: Option<ValueId>) -> Result<ValueId> {
    term.map_or(Ok(x), |term| b.binary(Binary::Add, x, term))
}

/// `x · factor`, adding nothing for a factor of 1.
fn times(b: &mut Builder, x: ValueId, factor: f64) -> Result<ValueId> {
    if factor == 1.0 { Ok(x) } else { b.binary_number(Binary::Mul, x, factor) }
}

/// Runs `apply` on `x` with a batch axis, which PyTorch's layers can do without. With it, `x` has `rank` axes.
fn batched(
    b: &mut Builder,
    x: ValueId,
    rank: usize,
    apply: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let shape = b.shape_of(x);
    if shape.len() == rank {
        return apply(b, x);
    }
    if shape.len() + 1 != rank {
        return Err(quantize_graph::Error::model(format!("it needs {rank} axes, but has a tensor of shape {shape:?}")));
    }
    let result = b.reshape(x, &[&[1], &shape[..]].concat()).and_then(|x| apply(b, x))?;
    b.reshape(result, &b.shape_of(result)[1..])
}

/// The 2 of `max_pool2d`.
fn spatial_rank(call: &Call<'_>) -> usize {
    let name = super::trace::op_name(call.node);
    (1..=3).find(|rank| name.contains(&format!("{rank}d"))).unwrap_or(2)
}
