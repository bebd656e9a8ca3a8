//! Loops that are followed step by step, so that all that their counters decide is constant.

use itertools::Itertools;
use quantize_graph::{Build, DType, Error, Result, Tensor, TensorType, Trace, ValueId};
use quantize_schemas::onnx::GraphProto;

use super::control::{Scan, Scanned};
use crate::import::builder::Builder;
use crate::import::compose::{MAX_UNROLLED_STEPS, stack, unstack};
use crate::import::onnx::call::{Call, Item, known_scalar};
use crate::import::onnx::walk::{Scope, Walker};

/// A loop's body, the state that it carries, and what each step has added to each of its other outputs.
struct Unrolling<'m> {
    body: &'m GraphProto,
    state: Vec<Item>,
    gathered: Vec<Vec<ValueId>>,
    steps: usize,
}

impl<'m> Unrolling<'m> {
    fn new(call: &Call<'m>, state: Vec<Item>) -> Result<Self> {
        let body = call.graph("body")?;
        let gathered = body.output.len().checked_sub(state.len());
        let gathered = vec![Vec::new(); gathered.ok_or_else(|| Error::model("its body has too few outputs"))?];
        Ok(Self { body, state, gathered, steps: 0 })
    }

    /// Returns whether the whole body could be imported.
    fn step(
        &mut self,
        walker: &mut Walker<'m>,
        call: &Call<'m>,
        scope: &Scope<'m, '_>,
        inputs: &[Item],
    ) -> Result<bool> {
        if self.steps == MAX_UNROLLED_STEPS {
            return Err(too_many_steps(None));
        }
        let frames = call.trace.sources().flat_map(|source| source.frames.clone()).collect();
        let caller = Trace::new(&format!("{}/{}", call.trace.joined_names(), self.steps), call.node.op_type(), frames);
        let before = walker.builder.constant_kilobytes();
        let mut results = walker.subgraph(self.body, scope.inner(caller, true), inputs)?;
        // The first step also loads the weights.
        if self.steps > 0 {
            walker.spend(walker.builder.constant_kilobytes() - before)?;
        }
        if results.iter().any(|result| matches!(result, Item::Refused)) {
            return Ok(false);
        }
        for (gathered, result) in self.gathered.iter_mut().zip(results.split_off(self.state.len())) {
            gathered.push(result.tensor()?);
        }
        (self.state, self.steps) = (results, self.steps + 1);
        Ok(true)
    }

    /// The final state, then each gathered output stacked.
    fn finish(self, b: &mut Builder) -> Result<Vec<Item>> {
        let stacked = self.gathered.iter().map(|parts| match parts[..] {
            [] => Err(Error::unsupported("it runs for no steps, so the shapes of its results are unknown")),
            _ => stack(b, parts, 0).map(Item::Tensor),
        });
        self.state.into_iter().map(Ok).chain(stacked).collect()
    }
}

/// `stated` is their number, if it is known before the loop runs.
fn too_many_steps(stated: Option<i64>) -> Error {
    let steps = stated.map_or(String::new(), |steps| format!("{steps} steps, "));
    Error::unsupported(format!("it runs for {steps}more than {MAX_UNROLLED_STEPS} steps, the most that are unrolled"))
        .help("export it for a shorter sequence, and carry the state from call to call")
}

fn refused(call: &Call<'_>) -> Result<Vec<Item>> {
    Ok(vec![Item::Refused; call.node.output.len()])
}

/// Whether only the trip count can end a loop with this body.
pub(super) fn hands_condition_on(body: &GraphProto) -> bool {
    let (Some(taken), Some(given)) = (body.input.get(1), body.output.first()) else { return false };
    let mut copies = body.node.iter().filter(|node| node.op_type() == "Identity");
    taken.name() == given.name() || copies.any(|node| node.input == [taken.name()] && node.output == [given.name()])
}

/// The condition is carried as the first part of the state.
pub(super) fn repeat<'m>(walker: &mut Walker<'m>, call: &Call<'m>, scope: &Scope<'m, '_>) -> Result<Vec<Item>> {
    let trips = call.known_scalar(&walker.builder, 0, "trip count")?.unwrap_or(i64::MAX);
    let condition = call.optional(1)?;
    let always = walker.builder.literal(Tensor::from_i64(TensorType::new(DType::Bool, []), [1]));
    let state = [Item::Tensor(condition.unwrap_or(always))].into_iter().chain(call.items.iter().skip(2).cloned());
    let mut unrolling = Unrolling::new(call, state.collect())?;
    for trip in 0..trips {
        if known_scalar(&walker.builder, unrolling.state[0].tensor()?, "condition")? == 0 {
            // The specification and ONNX Runtime disagree on whether such a loop stops.
            if condition.is_none() {
                return Err(Error::unsupported("its body ends the loop, but it has no condition"));
            }
            break;
        }
        if trips > MAX_UNROLLED_STEPS as i64 && hands_condition_on(unrolling.body) {
            return Err(too_many_steps(Some(trips)));
        }
        let inputs = [&[Item::Tensor(walker.builder.literal(Tensor::scalar(trip)))], &unrolling.state[..]].concat();
        if !unrolling.step(walker, call, scope, &inputs)? {
            return refused(call);
        }
    }
    Ok(unrolling.finish(&mut walker.builder)?.split_off(1))
}

pub(super) fn scan<'m>(
    walker: &mut Walker<'m>,
    call: &Call<'m>,
    scope: &Scope<'m, '_>,
    scan: &Scan<'_>,
) -> Result<Vec<Item>> {
    let slices = scan.scanned.iter().map(|&Scanned { tensor, axis, is_backwards }| {
        let slices = unstack(&mut walker.builder, tensor, axis as i64)?;
        Ok(if is_backwards { slices.into_iter().rev().collect() } else { slices })
    });
    let slices: Vec<Vec<_>> = slices.collect::<Result<_>>()?;
    let mut unrolling = Unrolling::new(call, scan.state.to_vec())?;
    for step in 0..scan.steps {
        let inputs = unrolling.state.iter().cloned().chain(slices.iter().map(|slices| Item::Tensor(slices[step])));
        let inputs = inputs.collect_vec();
        if !unrolling.step(walker, call, scope, &inputs)? {
            return refused(call);
        }
    }
    unrolling.finish(&mut walker.builder)
}
