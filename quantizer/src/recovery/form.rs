//! One spelling of the float model, and what has been measured on it.

use std::cell::OnceCell;
use std::rc::Rc;

use quantize_graph::{Graph, Result};

use super::gates::free_gates;
use super::{Recovery, made_once};
use crate::Effort;
use crate::calibration::Observed;
use crate::selectors::Overrides;
use crate::sensitivity::Sensitivity;

/// What is costly to measure is measured when it is first needed.
pub(super) struct Form {
    pub graph: Rc<Graph>,
    pub observed: Observed,
    sensitivity: OnceCell<Option<Sensitivity>>,
    with_free_gates: OnceCell<Option<Box<Form>>>,
}

impl Form {
    pub fn new(graph: Graph, observed: Observed) -> Self {
        Self { graph: Rc::new(graph), observed, sensitivity: OnceCell::new(), with_free_gates: OnceCell::new() }
    }

    /// Absent if the model is too large.
    pub fn sensitivity(&self, recovery: &Recovery<'_>, effort: Effort) -> Result<Option<&Sensitivity>> {
        made_once(&self.sensitivity, || self.sensitivity_on(recovery, &recovery.affordable(effort))).map(Option::as_ref)
    }

    pub fn sensitivity_on(&self, recovery: &Recovery<'_>, indices: &[usize]) -> Result<Option<Sensitivity>> {
        let (goals, partition) = (recovery.judge()?.goals_in(&self.graph), &recovery.partition);
        let (observed, samples) = ((&self.observed, partition.ordinary.len()), (partition.samples, indices));
        Sensitivity::measure(&self.graph, goals, observed, samples, recovery.progress)
    }

    /// The form with the most channels to equalize, which may be this one.
    pub fn with_free_gates(&self, recovery: &Recovery<'_>, overrides: &Overrides) -> Result<&Self> {
        let freed = made_once(&self.with_free_gates, || Ok(free_gates(self, recovery, overrides)?.map(Box::new)))?;
        Ok(freed.as_deref().unwrap_or(self))
    }
}
