//! How each ONNX operator is spelled in our ops. Every file here holds a table of its own.

mod activation;
mod arithmetic;
mod attention;
mod classical;
mod constant;
mod control;
mod convolution;
mod fourier;
mod fused;
mod grid_sample;
mod index;
mod linear;
mod movement;
mod normalization;
mod pool;
mod quantized;
mod random;
mod recurrent;
mod reduce;
mod regions;
mod resize;
mod selection;
mod sequence;
mod transcendental;
mod unrolling;
mod window;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use quantize_graph::{Binary, Build, Error, Result, Unary, ValueId};

pub(super) use self::selection::MaskedAssignments;
use super::call::{Call, Item};
use super::walk::{Scope, Walker, is_standard};
use crate::import::builder::Builder;
use crate::import::compose::{Nonlinearity, number_binary, scaled, table_size, tabulate};

#[derive(Clone, Copy)]
pub(super) enum Translation {
    /// A function of the one operand.
    Map(Nonlinearity),
    Arithmetic(Binary),
    One(fn(&mut Builder, &Call<'_>) -> Result<ValueId>),
    /// Only picks or rearranges its first operand's elements, so that quantized ones keep their meaning.
    Moves(fn(&mut Builder, &Call<'_>) -> Result<ValueId>),
    Many(fn(&mut Builder, &Call<'_>) -> Result<Vec<ValueId>>),
    /// Needs more than the builder: subgraphs, sequences, stored data or what is known of quantization.
    Any(for<'m> fn(&mut Walker<'m>, &Call<'m>, &Scope<'m, '_>) -> Result<Vec<Item>>),
}

/// Operators outside the standard domain are named `domain.Type`.
type Table = &'static [(&'static str, Translation)];

static TRANSLATIONS: LazyLock<BTreeMap<&str, Translation>> = LazyLock::new(|| {
    let tables = [
        activation::OPS,
        arithmetic::OPS,
        attention::OPS,
        classical::OPS,
        constant::OPS,
        control::OPS,
        convolution::OPS,
        fourier::OPS,
        fused::OPS,
        grid_sample::OPS,
        index::OPS,
        linear::OPS,
        movement::OPS,
        normalization::OPS,
        pool::OPS,
        quantized::OPS,
        random::OPS,
        recurrent::OPS,
        reduce::OPS,
        regions::OPS,
        resize::OPS,
        selection::OPS,
        sequence::OPS,
        transcendental::OPS,
    ];
    tables.into_iter().flatten().copied().collect()
});

/// In alphabetical order.
#[cfg(test)]
pub(crate) fn supported_ops() -> Vec<&'static str> {
    TRANSLATIONS.keys().copied().collect()
}

pub(super) fn translation(domain: &str, op_type: &str) -> Option<Translation> {
    let name = if is_standard(domain) { op_type } else { &format!("{domain}.{op_type}") };
    TRANSLATIONS.get(name).copied()
}

impl Translation {
    pub fn apply<'m>(self, walker: &mut Walker<'m>, call: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Item>> {
        let outer = walker.builder.set_trace(call.trace.clone());
        let results = self.results(walker, call, scope);
        walker.builder.set_trace(outer);
        // An error in a subgraph already cites the node that it arose in.
        results.map_err(|error| if error.details.is_empty() { error.at(&call.trace) } else { error })
    }

    fn results<'m>(self, walker: &mut Walker<'m>, call: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Item>> {
        let b = &mut walker.builder;
        match self {
            Self::Map(function) => one(function.apply(b, call.input(0)?)),
            Self::Arithmetic(kind) => one(b.binary(kind, call.input(0)?, call.input(1)?)),
            Self::One(translate) => one(translate(b, call)),
            Self::Moves(translate) => one(quantized::moved(walker, call, translate)),
            Self::Many(translate) => Ok(translate(b, call)?.into_iter().map(Item::Tensor).collect()),
            Self::Any(translate) => translate(walker, call, scope),
        }
    }
}

const fn builtin(kind: Unary) -> Translation {
    Translation::Map(Nonlinearity::Builtin(kind))
}

fn one(value: Result<ValueId>) -> Result<Vec<Item>> {
    Ok(vec![Item::Tensor(value?)])
}

/// The shape of `x`, which must have `N` axes; `what` names it in the error.
fn shape_of<const N: usize>(b: &Builder, x: ValueId, what: &str) -> Result<[usize; N]> {
    let shape = b.shape_of(x);
    shape[..].try_into().map_err(|_| Error::model(format!("its {what} should have {N} axes, not the shape {shape:?}")))
}
