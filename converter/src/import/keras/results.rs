//! What the steps of a plan have given.
//!
//! MultiHeadAttention may strip the masks off its operands. A layer that must run before it still sees them, and one
//! that must run after it does not. For any other, that depends on which of the two Keras happens to run first.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use quantize_graph::{Error, Result, ValueId};

use super::argument::Edge;
use super::call::{Mask, Signal};
use super::network::Network;
use super::plan::Plan;
use super::version::Habit;

#[derive(Default)]
pub(super) struct Results {
    by_step: HashMap<usize, Vec<Signal>>,
    /// Inputs that stand in for the result of a step.
    cuts: HashMap<(usize, usize), Signal>,
    /// The steps that have read each masked tensor.
    readers: HashMap<ValueId, Vec<usize>>,
    /// The step that stripped each tensor, and the edge that it got it by.
    stripped: HashMap<ValueId, (usize, Edge)>,
    /// The steps that the one being imported depends on, if it reads a stripped tensor.
    earlier: HashSet<usize>,
    /// The steps whose results it casts, where that may end their masks.
    recast: HashSet<usize>,
}

impl Results {
    /// Call this before the step `index` gets its operands.
    pub fn prepare(&mut self, network: &Network, plan: &Plan, index: usize) {
        let is_stripped = |edge| self.stored(edge).is_ok_and(|signal| self.stripped.contains_key(&signal.value));
        let reads_stripped = plan.steps[index].operands().any(is_stripped);
        self.earlier = if reads_stripped { plan.ancestors(index) } else { HashSet::new() };
        self.recast.clear();
        if network.version.has(Habit::CastsMayEndMasks) {
            let layer = |step: usize| &network.layers[plan.steps[step].layer];
            let sources = plan.steps[index].operands().map(|edge| edge.step);
            self.recast.extend(sources.filter(|&source| layer(index).recasts(layer(source))));
        }
    }

    pub fn get(&self, edge: Edge) -> Result<Signal> {
        let signal = self.stored(edge)?;
        let mask = match self.stripped.get(&signal.value) {
            None if !self.recast.contains(&edge.step) => signal.mask,
            Some((step, taken)) if taken.place() == edge.place() && self.earlier.contains(step) => Mask::None,
            _ => signal.mask.obscured(),
        };
        Ok(Signal { mask, ..signal })
    }

    fn stored(&self, edge: Edge) -> Result<Signal> {
        let results = self.by_step.get(&edge.step).map_or(&[][..], Vec::as_slice);
        let result = results.get(edge.output.unwrap_or(0)).filter(|_| edge.output.is_some() || results.len() == 1);
        let missing =
            || Error::model(format!("a layer with {} outputs is used as if it had another number", results.len()));
        self.cut(edge).or(result).copied().ok_or_else(missing)
    }

    /// Keeps the `results` of the step `index`, which `strips` the masks off its operands or not.
    pub fn record(&mut self, plan: &Plan, index: usize, results: Vec<Signal>, strips: bool) -> Result<()> {
        let operands: Vec<_> =
            plan.steps[index].operands().map(|edge| Ok((edge, self.get(edge)?))).try_collect::<_, _, Error>()?;
        for (edge, operand) in operands {
            let is_passed_on = results.iter().any(|result| result.value == operand.value);
            if operand.mask == Mask::None || is_passed_on || self.stripped.contains_key(&operand.value) {
                continue;
            }
            let readers = self.readers.entry(operand.value).or_default();
            if !strips {
                readers.push(index);
                continue;
            }
            let earlier = plan.ancestors(index);
            if !readers.iter().all(|reader| earlier.contains(reader)) {
                return Err(Error::unsupported("it shares a masked input with another layer"));
            }
            self.stripped.insert(operand.value, (index, edge));
        }
        self.by_step.insert(index, results);
        Ok(())
    }

    pub fn replace(&mut self, edge: Edge, input: Signal) {
        self.cuts.insert(edge.place(), input);
    }

    pub fn has_run(&self, step: usize) -> bool {
        self.by_step.contains_key(&step)
    }

    fn cut(&self, edge: Edge) -> Option<&Signal> {
        self.cuts.get(&edge.place())
    }

    pub fn has(&self, edge: Edge) -> bool {
        self.cut(edge).is_some() || self.by_step.contains_key(&edge.step)
    }
}
