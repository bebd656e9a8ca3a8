//! What the steps of a plan have given.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{Error, Result, ValueId};

use super::argument::Edge;
use super::call::{Mask, Signal};
use super::plan::Step;

#[derive(Default)]
pub(super) struct Results {
    by_step: HashMap<usize, Vec<Signal>>,
    /// Inputs that stand in for the result of a step.
    cuts: HashMap<(usize, usize), Signal>,
    /// Masked tensors that some layer has read, and whether it was one that may strip the mask.
    read: HashMap<ValueId, bool>,
}

impl Results {
    pub fn get(&self, edge: Edge) -> Result<Signal> {
        let results = self.by_step.get(&edge.step).map_or(&[][..], Vec::as_slice);
        let result = results.get(edge.output.unwrap_or(0)).filter(|_| edge.output.is_some() || results.len() == 1);
        let missing =
            || Error::model(format!("a layer with {} outputs is used as if it had another number", results.len()));
        let signal = self.cut(edge).or(result).copied().ok_or_else(missing)?;
        let is_stripped = self.read.get(&signal.value) == Some(&true);
        Ok(if is_stripped { Signal { mask: signal.mask.obscured(), ..signal } } else { signal })
    }

    /// MultiHeadAttention in Keras 3 `strips` the mask off its operands. Whether another layer that
    /// reads them sees it then depends on which of the two Keras happens to run first.
    pub fn record(&mut self, index: usize, step: &Step, results: Vec<Signal>, strips: bool) -> Result<()> {
        let operands: Vec<_> = step.operands().map(|edge| self.get(edge)).try_collect()?;
        let is_passed_on = |value| results.iter().any(|result| result.value == value);
        for operand in operands.iter().filter(|operand| operand.mask != Mask::None && !is_passed_on(operand.value)) {
            let was_stripped = self.read.entry(operand.value).or_insert(strips);
            if strips && !*was_stripped {
                return Err(Error::unsupported("it shares a masked input with another layer"));
            }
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
