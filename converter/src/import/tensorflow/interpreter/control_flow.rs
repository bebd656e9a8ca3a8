//! Calls are inlined, and conditions on constants take their branch. Other branches, and loops, stay what they are.

use std::rc::Rc;

use prost::Message;
use quantize_graph::{Build, Comparison, Detection, Error, Op, Result, Tensor, ValueId};
use quantize_schemas::tensorflow::attr_value::{ListValue, Value};
use quantize_schemas::tensorflow::{FunctionDef, NameAttrList, NodeDef};

use super::lists::List;
use super::rules::Rule::Structure;
use super::rules::{Made, Rules};
use super::{Call, Datum, Interpreter};
use crate::import::builder::Builder;
use crate::import::compose::{self, Importer, MAX_UNROLLED_STEPS, Stepped};
use crate::import::tensorflow::attributes::{Attributes, FunctionName};
use crate::import::tensorflow::body::Body;
use crate::import::tensorflow::ops::post_process;
use crate::import::tensorflow::text_format;

/// This also bounds our own recursion.
const MAX_CALL_DEPTH: usize = 64;

pub(super) const RULES: Rules = &[
    (
        "PartitionedCall StatefulPartitionedCall",
        Structure(|run, call| run.call(call.def.required::<FunctionName<'_>>("f")?.0, call)),
    ),
    ("If StatelessIf", Structure(branch)),
    ("Case StatelessCase", Structure(case)),
    ("While StatelessWhile", Structure(repeat)),
];

impl<'m> Interpreter<'m> {
    /// Inlines `function`. Its nodes are named after the call, less the part that every call has.
    pub(super) fn call(&mut self, function: &'m str, call: &Call<'m, '_>) -> Result<Vec<Datum<'m>>> {
        if let Some(options) =
            self.library.get(function).map(|function| detection_options(function)).transpose()?.flatten()
        {
            let operands: Vec<_> = self.load_all(&call.operands)?.iter().map(Datum::tensor).collect::<Result<_>>()?;
            let results = self.within(call.trace, |builder| post_process(builder, &options, &operands))?;
            return Ok(results.into_iter().map(Datum::Tensor).collect());
        }
        let name = call.def.name.as_str();
        let name = if self.depth == 0 { name.trim_end_matches(|c: char| c == '_' || c.is_ascii_digit()) } else { name };
        let scope = match name.strip_suffix("StatefulPartitionedCall").or(name.strip_suffix("PartitionedCall")) {
            Some(telling) => format!("{}{telling}", call.scope),
            None => format!("{}{}/", call.scope, call.def.name),
        };
        self.invoke(function, &call.operands, &scope)
    }

    fn invoke(&mut self, function: &'m str, arguments: &[Datum<'m>], scope: &str) -> Result<Vec<Datum<'m>>> {
        if self.depth == MAX_CALL_DEPTH {
            let message = format!("function {function} calls itself, or calls nest more than {MAX_CALL_DEPTH} deep");
            return Err(self.fatal.insert(Error::unsupported(message)).clone());
        }
        if !self.functions.contains_key(function) {
            self.functions.insert(function, Rc::new(Body::of_function(function, &self.library)?));
        }
        let body = Rc::clone(&self.functions[function]);
        self.spend(1 + body.results.len() / 32);
        self.depth += 1;
        let results = self.run(&body, arguments, scope);
        self.depth -= 1;
        results
    }

    /// Runs `steer`, whose own ops stand for the node of `call`.
    pub(super) fn steering<T>(&mut self, call: &Call<'m, '_>, steer: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.builder.set_trace(call.trace.clone());
        let steered = steer(self);
        self.builder.set_trace(outer);
        steered
    }

    /// One boolean, which may be constant.
    pub(super) fn condition(&mut self, datum: &Datum<'m>) -> Result<ValueId> {
        let value = self.load(datum)?.tensor()?;
        compose::condition(&mut self.builder, value)
    }

    /// Takes the side that a constant `condition` says, or else both.
    fn choose(&mut self, condition: ValueId, side: &dyn Fn(&mut Self, bool) -> Made<'m>) -> Made<'m> {
        match self.builder.graph().truth(condition) {
            Some(taken) => side(self, taken),
            None => compose::choose(self, condition, side),
        }
    }
}

impl<'m> Importer for Interpreter<'m> {
    type Datum = Datum<'m>;

    fn builder(&mut self) -> &mut Builder {
        &mut self.builder
    }

    fn is_same(&mut self, a: &Datum<'m>, b: &Datum<'m>) -> bool {
        match (a, b) {
            (Datum::Tensor(a), Datum::Tensor(b)) => self.builder.is_same(a, b),
            (Datum::Variable(a), Datum::Variable(b)) => a == b,
            (Datum::Strings(a), Datum::Strings(b)) => a == b,
            (Datum::Complex(a), Datum::Complex(b)) => a == b,
            (Datum::List(a), Datum::List(b)) => Rc::ptr_eq(a, b),
            _ => false,
        }
    }

    fn is_lost(datum: &Datum<'m>) -> bool {
        datum.failure().is_some()
    }

    fn packed(&mut self, datum: &Datum<'m>, other: &Datum<'m>) -> Result<ValueId> {
        match (datum, other) {
            (Datum::List(list), Datum::List(other)) => {
                let hint = other.item_type(&self.builder);
                list.stacked(&mut self.builder, hint)
            }
            _ => datum.tensor(),
        }
    }

    fn unpacked(value: ValueId, like: &Datum<'m>) -> Datum<'m> {
        if let Datum::List(_) = like { Datum::List(Rc::new(List::Stacked(value))) } else { Datum::Tensor(value) }
    }
}

fn branch<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Made<'m> {
    run.steering(call, |run| {
        let condition = run.condition(call.operand(0)?)?;
        run.choose(condition, &|run, taken| {
            let FunctionName(side) = call.def.required(if taken { "then_branch" } else { "else_branch" })?;
            run.invoke(side, &call.operands[1..], call.scope)
        })
    })
}

fn case<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Made<'m> {
    let index = run.load(call.operand(0)?)?.tensor()?;
    run.steering(call, |run| case_from(run, call, index, 0))
}

/// Chooses among the branches from `first` on. An index out of range takes the last.
fn case_from<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>, index: ValueId, first: usize) -> Made<'m> {
    let branches = &call.def.required::<&ListValue>("branches")?.func;
    let invoke = |run: &mut Interpreter<'m>, place: usize| {
        let taken = branches.get(place).or(branches.last()).ok_or_else(|| Error::model("it has no branches"))?;
        run.invoke(&taken.name, &call.operands[1..], call.scope)
    };
    if let Some(&[known]) = run.builder.constant_of(index).map(Tensor::to_i64).as_deref() {
        return invoke(run, usize::try_from(known).unwrap_or(usize::MAX));
    }
    if first + 1 >= branches.len() {
        return invoke(run, first);
    }
    if first == MAX_CALL_DEPTH {
        return Err(Error::unsupported(format!("it chooses among more than {MAX_CALL_DEPTH} branches at run time")));
    }
    let number = run.builder.number(first as f64, index);
    let is_first = run.builder.add(Op::Compare(Comparison::Equal), &[index, number])?;
    run.choose(is_first, &|run, taken| if taken { invoke(run, first) } else { case_from(run, call, index, first + 1) })
}

/// Where loops are unrolled, that goes on for as long as the condition is constant.
fn repeat<'m>(run: &mut Interpreter<'m>, call: &Call<'m, '_>) -> Made<'m> {
    let (FunctionName(condition), FunctionName(body)) = (call.def.required("cond")?, call.def.required("body")?);
    let mut lost = None;
    let mut ask = |run: &mut Interpreter<'m>, state: &[Datum<'m>]| match &run.invoke(condition, state, call.scope)?[..]
    {
        [answer] => {
            lost = answer.failure().or(lost);
            run.condition(answer)
        }
        _ => Err(Error::model("its condition does not give one value")),
    };
    let results = run.steering(call, |run| {
        let mut state = call.operands.clone();
        for iteration in 0..=MAX_UNROLLED_STEPS {
            let (before, goes_on) = (run.builder.constant_kilobytes(), ask(run, &state)?);
            match run.builder.graph().truth(goes_on) {
                Some(false) => return Ok(state),
                Some(true) if run.options.unrolls_loops => state = run.invoke(body, &state, call.scope)?,
                _ => {
                    let step = |run: &mut Interpreter<'m>, _, current: &[Datum<'m>]| {
                        let next = run.invoke(body, current, call.scope)?;
                        Ok(Stepped { goes_on: Some(ask(run, &next)?), next, rows: Vec::new() })
                    };
                    return compose::repeat(run, Some(goes_on), None, &state, step).map(|(last, _)| last);
                }
            }
            // The first iteration also loads the weights.
            if iteration > 0 {
                run.spend(run.builder.constant_kilobytes() - before);
            }
        }
        Err(Error::unsupported(format!("it has to be unrolled, and loops more than {MAX_UNROLLED_STEPS} times"))
            .help("convert the model for a shorter sequence, and carry the state from call to call"))
    });
    lost.map_or(results, |failure| Ok(vec![Datum::Failed(failure); call.operands.len()]))
}

/// The Object Detection API tags a function that gives only zeros with the op that is to replace it, and its attributes.
fn detection_options(function: &FunctionDef) -> Result<Option<NodeDef>> {
    let tag = match function.attr.get("_implements").and_then(|tag| tag.value.as_ref()) {
        Some(Value::Func(tag)) => NameAttrList::clone(tag),
        Some(Value::S(text)) if String::from_utf8_lossy(text).contains(Detection::NAME) => {
            let binary = text_format::to_binary(text, "tensorflow.NameAttrList")?;
            NameAttrList::decode(&binary[..]).map_err(|error| Error::model(format!("its tag is damaged: {error}")))?
        }
        _ => return Ok(None),
    };
    Ok((tag.name == Detection::NAME).then(|| NodeDef { attr: tag.attr, ..NodeDef::default() }))
}
