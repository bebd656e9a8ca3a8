//! Carries statistics over to another form of their graph, and fills in the tensors that only that form has.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use quantize_graph::{Graph, Identity, Op, Result, ValueId, Warning};

use super::bounds::{Bound, Fit};
use super::{Observed, TensorStatistics, is_activation};

/// Where a tensor gets its statistics from if it has none: from samples if there are any, or else from a bound.
pub(crate) struct Fallback<'a> {
    measure: Option<&'a dyn Fn() -> Result<Observed>>,
    /// What that gave, once it was needed.
    measured: Option<Observed>,
    /// The tensors that it was asked for.
    served: BTreeSet<ValueId>,
}

impl<'a> Fallback<'a> {
    pub fn new(measure: Option<&'a dyn Fn() -> Result<Observed>>) -> Self {
        Self { measure, measured: None, served: BTreeSet::new() }
    }

    pub(super) fn serve(&mut self, value: ValueId, bound: Option<Bound>) -> Result<Option<Bound>> {
        self.served.insert(value);
        let Some(measure) = self.measure else { return Ok(bound) };
        if self.measured.is_none() {
            self.measured = Some(measure()?);
        }
        Ok(self.measured.as_ref().and_then(|measured| measured.of(value)).cloned().map(Bound::observed))
    }

    pub(super) fn has_served(&self, value: ValueId) -> bool {
        self.served.contains(&value)
    }

    pub(super) fn warning(&self, graph: &Graph) -> Option<Warning> {
        let origin = if self.measure.is_some() { "come from --data" } else { "follow from their operands'" };
        let warning =
            Warning::new(format!("the statistics are of another graph, so the ranges of these layers {origin}"))
                .listing(self.served.iter().map(|&value| graph.label(value)).dedup())
                .help("calibrate again, with this release and these options");
        (!self.served.is_empty()).then_some(warning)
    }
}

impl Observed {
    /// What these statistics, which are of `own`, say of the tensors of `other`.
    pub fn carried(&self, own: &Graph, other: &Graph) -> Self {
        let known = self.by_identity(own);
        Self(other.value_ids().map(|value| known.get(other.identity(value)?).cloned()).collect())
    }

    /// Should tensors share an identity, its statistics cover them all.
    pub(crate) fn by_identity<'g>(&self, graph: &'g Graph) -> HashMap<&'g Identity, TensorStatistics> {
        let mut known = HashMap::<_, TensorStatistics>::new();
        for (identity, tensor) in graph.value_ids().filter_map(|value| graph.identity(value).zip(self.of(value))) {
            known.entry(identity).and_modify(|other| other.merge(tensor)).or_insert_with(|| tensor.clone());
        }
        known
    }

    /// A function of one tensor takes the image of that tensor's extremes, with no run of the model.
    pub fn with_images(self, graph: &Graph) -> Result<Self> {
        self.filled(graph, |value, bound| {
            let is_function = graph.producer(value).is_some_and(|node| matches!(node.op, Op::Unary(_)));
            Ok(bound.filter(|bound| is_function && bound.fit == Fit::ByChannel))
        })
    }

    /// A tensor that not even `fallback` can serve stays without statistics.
    pub fn completed(self, graph: &Graph, fallback: &mut Fallback<'_>) -> Result<Self> {
        self.filled(graph, |value, bound| fallback.serve(value, bound.filter(|bound| bound.fit != Fit::Loose)))
    }

    /// Asks `fill` for each activation that has no statistics, offering the bound that follows from its operands.
    fn filled(
        mut self,
        graph: &Graph,
        mut fill: impl FnMut(ValueId, Option<Bound>) -> Result<Option<Bound>>,
    ) -> Result<Self> {
        let mut known = HashMap::new();
        // Operands come before their readers.
        for value in graph.value_ids().filter(|&value| is_activation(graph, value)) {
            let bound = match self.0[value.index()].take() {
                Some(statistics) => Some(Bound::observed(statistics)),
                None => fill(value, Bound::from_operands(graph, value, &known))?,
            };
            known.extend(bound.map(|bound| (value, bound)));
        }
        Ok(Self::of_bounds(graph, known))
    }

    pub(super) fn of_bounds(graph: &Graph, mut bounds: HashMap<ValueId, Bound>) -> Self {
        Self(graph.value_ids().map(|value| Some(bounds.remove(&value)?.statistics)).collect())
    }
}
