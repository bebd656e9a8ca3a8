//! Branches and loops.

use std::rc::Rc;

use itertools::Itertools;
use quantize_graph::{
    Binary, Build, Comparison, DType, Error, ErrorKind, MAX_COUNTED_STEPS, Op, Result, Tensor, ValueId, shape,
};

use super::Translation::Any;
use super::{Table, unrolling};
use crate::import::builder::Builder;
use crate::import::compose::{self, Importer, Stepped};
use crate::import::onnx::call::{Call, Item, known_scalar};
use crate::import::onnx::walk::{Scope, Walker};

pub(super) const OPS: Table = &[("If", Any(branch)), ("Loop", Any(repeat)), ("Scan", Any(scan))];

impl Importer for Walker<'_> {
    type Datum = Item;

    fn builder(&mut self) -> &mut Builder {
        &mut self.builder
    }

    fn is_same(&mut self, a: &Item, b: &Item) -> bool {
        match (a, b) {
            (Item::Tensor(a), Item::Tensor(b)) => self.builder.is_same(a, b),
            (Item::Sequence(a), Item::Sequence(b)) => Rc::ptr_eq(a, b),
            _ => false,
        }
    }

    fn is_lost(item: &Item) -> bool {
        matches!(item, Item::Refused)
    }

    fn packed(&mut self, item: &Item, _: &Item) -> Result<ValueId> {
        // Such an integer wraps around sooner than the one that holds it, and only its first readers would know.
        match item.tensor()? {
            value if self.widened.contains_key(&value) => {
                Err(Error::unsupported("it hands on an unsigned integer of over 8 bits"))
            }
            value => Ok(value),
        }
    }

    fn unpacked(value: ValueId, _: &Item) -> Item {
        Item::Tensor(value)
    }
}

fn branch<'m>(walker: &mut Walker<'m>, call: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Item>> {
    let (branches, condition) = ([call.graph("else_branch")?, call.graph("then_branch")?], call.input(0)?);
    let side = |walker: &mut Walker<'m>, taken: bool| {
        walker.subgraph(branches[usize::from(taken)], scope.inner(call.trace.clone(), false), &[])
    };
    if walker.builder.constant_of(condition).is_some() {
        return side(walker, known_scalar(&walker.builder, condition, "condition")? != 0);
    }
    let condition = compose::condition(&mut walker.builder, condition)?;
    compose::choose(walker, condition, side)
}

/// Imports one step of the body of `call`, whose first `carried` results are handed on.
fn step<'m>(
    walker: &mut Walker<'m>,
    call: &Call<'m>,
    scope: &Scope<'m, '_>,
    inputs: &[Item],
    carried: usize,
) -> Result<Stepped<Item>> {
    let mut next = walker.subgraph(call.graph("body")?, scope.inner(call.trace.clone(), true), inputs)?;
    if next.len() < carried {
        return Err(Error::model("its body has too few outputs"));
    }
    if next.iter().any(Walker::is_lost) {
        return Err(Error::unsupported("its body has an operator with no TFLite form"));
    }
    let rows = next.split_off(carried).iter().map(Item::tensor).try_collect()?;
    Ok(Stepped { next, goes_on: None, rows })
}

/// The condition is carried as the first part of the state.
fn repeat<'m>(walker: &mut Walker<'m>, call: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Item>> {
    let b = &walker.builder;
    let (trips, condition) = (call.optional(0)?, call.optional(1)?);
    let computed_trips = trips.filter(|&trips| b.constant_of(trips).is_none());
    let stated = if computed_trips.is_some() { None } else { call.known_scalar(b, 0, "trip count")? };
    let never_begins =
        stated.is_some_and(|trips| trips <= 0) || condition.and_then(|value| b.graph().truth(value)) == Some(false);
    if let Some(trips) = stated.filter(|&trips| trips > MAX_COUNTED_STEPS as i64 && !never_begins)
        && unrolling::hands_condition_on(call.graph("body")?)
    {
        return Err(Error::unsupported(format!("it has {trips} steps, and the limit is {MAX_COUNTED_STEPS}")));
    }
    if never_begins || (walker.unrolls_loops && computed_trips.is_none()) {
        match unrolling::repeat(walker, call, scope) {
            Err(error) if error.kind == ErrorKind::Unsupported && !never_begins => {}
            unrolled => return unrolled,
        }
    }

    let (b, gathers) = (&mut walker.builder, call.graph("body")?.output.len() + 1 > call.items.len().max(2));
    let always = b.literal(Tensor::from_f64(DType::Bool, [], [1.0]));
    let first = compose::condition(b, condition.unwrap_or(always)).and_then(|first| b.reshape(first, &[]))?;
    let before_limit = |b: &mut Builder, goes_on: ValueId, done: ValueId| match computed_trips {
        Some(trips) => {
            let trips = b.reshape(trips, &[])?;
            let has_more = b
                .cast(done, b.dtype_of(trips))
                .and_then(|done| b.add(Op::Compare(Comparison::Less), &[done, trips]))?;
            b.binary(Binary::LogicalAnd, goes_on, has_more)
        }
        None => Ok(goes_on),
    };
    let none_done = b.literal(Tensor::scalar(0));
    let begins = before_limit(b, first, none_done)?;
    // Exporters state the greatest integer for a loop that only its condition ends.
    let steps = stated.filter(|&trips| trips < i64::from(i32::MAX)).map(|trips| trips as usize);
    let initial = [Item::Tensor(first)].into_iter().chain(call.items.iter().skip(2).cloned()).collect_vec();
    let (mut last, stacked) = compose::repeat(walker, Some(begins), steps, &initial, |walker, number, current| {
        let inputs = [&[Item::Tensor(walker.builder.cast(number, DType::I64)?)], current].concat();
        let mut stepped = step(walker, call, scope, &inputs, current.len())?;
        let b = &mut walker.builder;
        let goes_on = compose::condition(b, stepped.next[0].tensor()?).and_then(|goes_on| b.reshape(goes_on, &[]))?;
        let is_always = b.graph().truth(goes_on) == Some(true);
        // The specification and ONNX Runtime disagree on whether such a loop stops.
        if condition.is_none() && !is_always {
            return Err(Error::unsupported("its body ends the loop, but it has no condition"));
        }
        if gathers && !(is_always && steps.is_some() && b.graph().truth(begins) == Some(true)) {
            return Err(Error::unsupported(
                "the number of its steps, and so the shape of its results, is computed at run time",
            ));
        }
        // A step that runs finds its condition true.
        stepped.next[0] = Item::Tensor(first);
        let done = b.binary_number(Binary::Add, number, 1.0)?;
        Ok(Stepped { goes_on: Some(before_limit(b, goes_on, done)?), ..stepped })
    })?;
    Ok(last.drain(1..).chain(stacked.into_iter().map(Item::Tensor)).collect())
}

pub(super) struct Scan<'c> {
    pub state: &'c [Item],
    pub scanned: Vec<Scanned>,
    pub steps: usize,
}

pub(super) struct Scanned {
    pub tensor: ValueId,
    pub axis: usize,
    pub is_backwards: bool,
}

impl<'c> Scan<'c> {
    fn of(b: &Builder, call: &'c Call<'_>) -> Result<Self> {
        if call.opset < 9 {
            return Err(Error::unsupported("its batched form of opset 8 is not supported"));
        }
        let states = call.items.len().checked_sub(call.count("num_scan_inputs", None)?);
        let (state, scanned) =
            call.items.split_at(states.ok_or_else(|| Error::model("it has fewer inputs than it scans"))?);
        let scanned = scanned.iter().enumerate().map(|(index, item)| {
            let tensor = item.tensor()?;
            let axis = shape::axis(listed(call, "scan_input_axes", index)?, b.rank_of(tensor))?;
            Ok(Scanned { tensor, axis, is_backwards: listed(call, "scan_input_directions", index)? == 1 })
        });
        let scanned: Vec<_> = scanned.collect::<Result<_>>()?;
        let steps = scanned.iter().map(|it| b.shape_of(it.tensor)[it.axis]).all_equal_value();
        Ok(Self {
            state,
            steps: steps.map_err(|_| Error::model("the tensors that it scans differ in length"))?,
            scanned,
        })
    }
}

/// An entry of an attribute that lists a number for each tensor, and is all zeros by default.
fn listed(call: &Call<'_>, name: &'static str, index: usize) -> Result<i64> {
    Ok(call.ints(name)?.unwrap_or_default().get(index).copied().unwrap_or(0))
}

fn scan<'m>(walker: &mut Walker<'m>, call: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Item>> {
    let scan = Scan::of(&walker.builder, call)?;
    let is_unrolled = walker.unrolls_loops || !(1..=MAX_COUNTED_STEPS).contains(&scan.steps);
    let mut results = if is_unrolled {
        unrolling::scan(walker, call, scope, &scan)?
    } else {
        scan_by_loop(walker, call, scope, &scan)?
    };
    for (index, result) in results.iter_mut().skip(scan.state.len()).enumerate() {
        let (axis, is_backwards) =
            (listed(call, "scan_output_axes", index)?, listed(call, "scan_output_directions", index)? == 1);
        let (Item::Tensor(stacked), b) = (result, &mut walker.builder) else { continue };
        let ordered = if is_backwards { b.add(Op::Reverse { axis: 0 }, &[*stacked])? } else { *stacked };
        let mut order = (1..b.rank_of(ordered)).collect_vec();
        order.insert(shape::axis(axis, order.len() + 1)?, 0);
        *stacked = b.transpose(ordered, &order)?;
    }
    Ok(results)
}

fn scan_by_loop<'m>(
    walker: &mut Walker<'m>,
    call: &Call<'m>,
    scope: &Scope<'m, '_>,
    scan: &Scan<'_>,
) -> Result<Vec<Item>> {
    let (last, stacked) = compose::repeat(walker, None, Some(scan.steps), scan.state, |walker, number, current| {
        let (mut inputs, b) = (current.to_vec(), &mut walker.builder);
        for &Scanned { tensor, axis, is_backwards } in &scan.scanned {
            let index = if is_backwards { compose::from_the_end(b, number, scan.steps)? } else { number };
            inputs.push(Item::Tensor(compose::row(b, tensor, axis, index)?));
        }
        step(walker, call, scope, &inputs, current.len())
    })?;
    Ok(last.into_iter().chain(stacked.into_iter().map(Item::Tensor)).collect())
}
