//! One spelling of the float model, and what has been measured on it.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use itertools::Itertools;
use quantize_graph::{Graph, Node, Result};

use super::gates::free_gates;
use super::{Recovery, made_once};
use crate::calibration::Observed;
use crate::samples::some_of;
use crate::selectors::{Matchers, Overrides};
use crate::sensitivity::Sensitivity;
use crate::transformer::{Respelling, norm_nodes, wide_nodes};
use crate::{Effort, Precision, Settings, Technique};

/// How many samples the means of a transformer's channels are taken on.
const SURVEYED_SAMPLES: usize = 8;

/// What is costly to measure is measured when it is first needed.
pub(super) struct Form {
    pub graph: Rc<Graph>,
    pub observed: Observed,
    /// Those that spelled it.
    pub steps: Vec<Technique>,
    /// By node index, or empty: whether it needs int16.
    pub is_wide: Vec<bool>,
    /// For the usual effort, and for the best.
    sensitivities: [OnceCell<Option<Sensitivity>>; 2],
    with_free_gates: OnceCell<Option<Box<Form>>>,
    /// With, by node index, the nodes that it was free to change.
    with_wide_stream: RefCell<Option<(Vec<bool>, Rc<Form>)>>,
}

impl Form {
    pub fn new(graph: Graph, observed: Observed) -> Self {
        Self::spelled_by(Vec::new(), graph, observed)
    }

    pub fn spelled_by(steps: Vec<Technique>, graph: Graph, observed: Observed) -> Self {
        Self {
            is_wide: if steps.contains(&Technique::Int16Stream) { wide_nodes(&graph) } else { Vec::new() },
            graph: Rc::new(graph),
            observed,
            steps,
            sensitivities: Default::default(),
            with_free_gates: OnceCell::new(),
            with_wide_stream: RefCell::default(),
        }
    }

    /// Absent if the model is too large.
    pub fn sensitivity(&self, recovery: &Recovery<'_>, effort: Effort) -> Result<Option<&Sensitivity>> {
        let cell = &self.sensitivities[usize::from(effort == Effort::Best)];
        made_once(cell, || self.sensitivity_on(recovery, &recovery.affordable(effort))).map(Option::as_ref)
    }

    pub fn sensitivity_on(&self, recovery: &Recovery<'_>, indices: &[usize]) -> Result<Option<Sensitivity>> {
        let (goals, partition) = (recovery.judge()?.goals_in(&self.graph), &recovery.partition);
        let (observed, samples) = ((&self.observed, recovery.calibrating.len()), (partition.samples, indices));
        Sensitivity::measure(&self.graph, goals, observed, samples, recovery.progress)
    }

    /// The form with the most channels to equalize, which may be this one.
    pub fn with_free_gates(&self, recovery: &Recovery<'_>, overrides: &Overrides) -> Result<&Self> {
        let freed = made_once(&self.with_free_gates, || Ok(free_gates(self, recovery, overrides)?.map(Box::new)))?;
        Ok(freed.as_deref().unwrap_or(self))
    }

    /// The norms that its [transformer's form](Self::with_wide_stream) would change. Without any, it has no such form.
    pub fn free_norm_nodes(&self, settings: &Settings) -> Vec<&Node> {
        let graph = &*self.graph;
        let is_possible = settings.allows(Technique::Int16Stream)
            && settings.target.has_int16_activations()
            && !graph.has_control_flow()
            && !graph.has_open_sizes();
        let mut nodes = if is_possible { norm_nodes(graph) } else { Vec::new() };
        let matchers = Matchers::new(&settings.selectors, graph);
        nodes.retain(|node| is_free(&matchers, settings, node));
        nodes
    }

    pub fn with_wide_stream(&self, recovery: &Recovery<'_>, settings: &Settings) -> Result<Rc<Self>> {
        let matchers = Matchers::new(&settings.selectors, &self.graph);
        let free = self.graph.nodes().map(|node| is_free(&matchers, settings, node)).collect_vec();
        if let Some((_, form)) = self.with_wide_stream.borrow().as_ref().filter(|(made_for, _)| *made_for == free) {
            return Ok(form.clone());
        }
        recovery.progress.begin("respelling the transformer", 0);
        let respelling = Respelling {
            graph: &self.graph,
            observed: &self.observed,
            samples: recovery.partition.samples,
            indices: &some_of(&recovery.partition.fitting, SURVEYED_SAMPLES),
            settings,
            is_free: &|_, node| is_free(&matchers, settings, node),
        };
        let (graph, steps) = respelling.run()?;
        // Saved statistics may be of more samples than are at hand.
        let observed = recovery.calibrate(&graph)?.merged(&self.observed.carried(&self.graph, &graph));
        let form = Rc::new(Self::spelled_by(steps, graph, observed));
        self.with_wide_stream.replace(Some((free, form.clone())));
        Ok(form)
    }
}

/// Whether `node` is to compute on integers, and no rule insists on int8 or on a range for it.
fn is_free(matchers: &Matchers<'_>, settings: &Settings, node: &Node) -> bool {
    settings.scheme.precision().integer_type().is_some()
        && matchers.precision_of(node).is_none_or(|precision| precision == Precision::Int16)
        && !matchers.pins(node)
}
