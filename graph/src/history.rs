//! Counts the patches that a graph has taken, and stops at a chosen one, so that a wrong rule can be found by bisection.

use crate::lockstep::Lockstep;
use crate::{Graph, Result, Trace};

/// A patch that was applied.
#[derive(Clone, Debug)]
pub struct AppliedPatch {
    /// The pass and the rule, as `pass/rule`.
    pub rule: String,
    /// Of the node that the rule matched.
    pub trace: Trace,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    patches: usize,
    /// The number of the last patch that may be applied.
    limit: Option<usize>,
    /// That patch, once it has been.
    last: Option<AppliedPatch>,
    /// Present if the model's sizes stay open.
    pub lockstep: Option<Lockstep>,
    /// The names of the layers that other signatures have too.
    pub shared_layers: Vec<String>,
}

impl History {
    pub fn is_at_limit(&self) -> bool {
        self.limit == Some(self.patches)
    }

    pub fn record(&mut self, pass: &str, rule: &str, trace: &Trace) {
        self.patches += 1;
        if self.is_at_limit() {
            self.last = Some(AppliedPatch { rule: format!("{pass}/{rule}"), trace: trace.clone() });
        }
    }
}

impl Graph {
    /// How many patches it has taken since it was imported.
    pub fn patch_count(&self) -> usize {
        self.history.patches
    }

    /// Makes this graph, which was rebuilt from `other`, go on counting where that one stopped.
    pub fn copy_history(&mut self, other: &Graph) {
        self.history = other.history.clone();
    }

    /// What `passes` make of this graph with their first `count` patches, and the last of those.
    pub fn after_patches(
        &self,
        count: usize,
        passes: impl FnOnce(&mut Graph) -> Result<()>,
    ) -> Result<(Graph, Option<AppliedPatch>)> {
        let mut graph = self.clone();
        graph.history = History { limit: Some(count), lockstep: self.history.lockstep.clone(), ..History::default() };
        let finished = passes(&mut graph);
        // At the limit, the driver ends the passes with an error.
        if !graph.history.is_at_limit() {
            finished?;
        }
        graph.prune()?;
        let last = std::mem::take(&mut graph.history).last;
        Ok((graph, last))
    }
}
