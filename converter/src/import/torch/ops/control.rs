//! Operators that call graphs: branches, loops, and the blocks of `no_grad` and `autocast`.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Result, ValueId};

use super::Table;
use super::Translation::{Any, Inline};
use crate::import::builder::Builder;
use crate::import::compose::{Importer, Stepped, choose, condition, repeat};
use crate::import::torch::call::{Call, Operand};
use crate::import::torch::memory::Causes;
use crate::import::torch::schema::{Argument, Graph};
use crate::import::torch::walk::{Failure, Item, Scope, Walker, item};

pub(super) const OPS: Table = &[
    ("higher_order.cond", Any(branch)),
    ("higher_order.while_loop", Any(repeat_while)),
    ("higher_order.wrap_with_autocast", Inline),
    ("higher_order.wrap_with_set_grad_enabled", Inline),
];

/// What comes before the graph sets a mode that changes no float32 value.
pub(super) fn inline<'p>(walker: &mut Walker<'p>, call: &Call<'p>, scope: &Scope<'p>) -> Result<Vec<Item>> {
    call.ignore_all();
    let mut arguments =
        call.node.inputs.iter().map(|input| &input.arg).skip_while(|argument| !matches!(argument, Argument::Graph(_)));
    let Some(Argument::Graph(graph)) = arguments.next() else { return Err(Error::model("it has no graph")) };
    let arguments = arguments.map(|argument| item(argument, scope)).try_collect()?;
    walker.subgraph(graph, arguments, &Default::default())
}

/// A walker inside a branch or a loop, whose graphs may not write to their arguments.
struct Inside<'w, 'p> {
    walker: &'w mut Walker<'p>,
    call: &'w Call<'p>,
    /// What a graph's result was lost for. The node's own are then lost too.
    lost: Causes,
}

impl Importer for Inside<'_, '_> {
    type Datum = ValueId;

    fn builder(&mut self) -> &mut Builder {
        &mut self.walker.builder
    }

    fn is_same(&mut self, a: &ValueId, b: &ValueId) -> bool {
        self.walker.builder.is_same(a, b)
    }

    fn packed(&mut self, datum: &ValueId, _: &ValueId) -> Result<ValueId> {
        Ok(*datum)
    }

    fn unpacked(value: ValueId, _: &ValueId) -> ValueId {
        value
    }
}

impl<'p> Inside<'_, 'p> {
    /// Runs the graph at `place` among the node's arguments, on `values` and then on the node's list of `others`.
    fn run(&mut self, place: usize, values: &[ValueId], others: usize) -> Result<Vec<ValueId>> {
        let graph: &Graph = match self.call.at(place) {
            Operand::Graph(graph) => graph,
            _ => return Err(Error::model("it has no graph")),
        };
        let mut arguments = Vec::new();
        for operand in
            values.iter().map(|&value| Operand::Tensor(value)).chain(self.call.at(others).items().iter().cloned())
        {
            arguments.push(match operand {
                Operand::Tensor(value) => Item::Tensor(self.walker.memory.own(value)),
                Operand::Number(number) => Item::Number(number),
                _ => return Err(Error::unsupported("it hands on something that is neither a tensor nor a number")),
            });
        }
        let results = self.walker.subgraph(graph, arguments.clone(), &self.call.trace)?;
        if arguments
            .iter()
            .any(|argument| matches!(argument, &Item::Tensor(handle) if self.walker.memory.is_written(handle)))
        {
            return Err(Error::unsupported("its graph writes to its arguments"));
        }
        self.lost = self.walker.causes_among(&results);
        results.iter().map(|result| self.walker.value(result).map_err(Failure::into_error)).collect()
    }

    fn explain(self, error: Error) -> Failure {
        if self.lost.is_empty() { error.into() } else { Failure::Lost(self.lost) }
    }

    fn goes_on(&mut self, values: &[ValueId]) -> Result<ValueId> {
        let answer = self.run(0, values, 3)?.pop().ok_or_else(|| Error::model("its condition gives nothing"))?;
        condition(self.builder(), answer)
    }
}

/// `(condition, if_true, if_false, arguments)`.
fn branch<'p>(walker: &mut Walker<'p>, call: &Call<'p>) -> Result<Vec<ValueId>, Failure> {
    call.ignore_all();
    let b = &mut walker.builder;
    let truth = call.at(0).as_type(b, DType::Bool).and_then(|truth| condition(b, truth))?;
    let known = b.graph().truth(truth);
    let mut inside = Inside { walker, call, lost: Causes::default() };
    let side = |inside: &mut Inside<'_, 'p>, is_true: bool| inside.run(if is_true { 1 } else { 2 }, &[], 3);
    let results = match known {
        Some(is_true) => side(&mut inside, is_true),
        None => choose(&mut inside, truth, side),
    };
    results.map_err(|error| inside.explain(error))
}

/// `(condition, body, carried, others)`.
fn repeat_while<'p>(walker: &mut Walker<'p>, call: &Call<'p>) -> Result<Vec<ValueId>, Failure> {
    let first_value = |operand: &Operand<'_>| match operand {
        Operand::Number(number) => Ok(walker.builder.literal(number.own_tensor())),
        other => other
            .tensor()
            .ok_or_else(|| Error::unsupported("it carries something that is neither a tensor nor a number")),
    };
    let initial = call.at(2).items().iter().map(first_value).collect::<Result<Vec<_>>>()?;
    let mut inside = Inside { walker, call, lost: Causes::default() };
    let step = |inside: &mut Inside<'_, 'p>, _, current: &[ValueId]| {
        let next = inside.run(1, current, 3)?;
        Ok(Stepped { goes_on: Some(inside.goes_on(&next)?), next, rows: Vec::new() })
    };
    let last = inside.goes_on(&initial).and_then(|begins| repeat(&mut inside, Some(begins), None, &initial, step));
    last.map(|(last, _)| last).map_err(|error| inside.explain(error))
}
