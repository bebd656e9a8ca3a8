//! Wins back accuracy that plain min/max loses, in integers and at nearly the same latency.
//!
//! Every technique here makes some model worse, so each is kept only if it helps on samples that were
//! held out of the fitting. If none does, the result is plain min/max.

mod balance;
mod equalize;
mod form;
mod gates;
mod judge;
mod refit;
mod search;
mod settling;
mod steps;
mod sweep;

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use form::Form;
pub(crate) use judge::{Judge, Score};
use quantize_graph::{Graph, Identity, Result, Tensor, Warning};
pub use refit::round_compensating;
use search::Search;
pub(crate) use search::{Candidate, Found};
use settling::observe_until_settled;

use crate::calibration::{Detail, Fallback, Observed, Observer};
use crate::cost::affordable_samples;
use crate::plan::Assignment;
use crate::ranges::{Clipping, Ranges, Saturation};
use crate::samples::some_of;
use crate::selectors::{Matchers, Overrides};
use crate::sensitivity::Influence;
use crate::{Effort, Partition, Progress, Samples, Settings, Statistics};

/// Outliers stay in the ranges while the other samples keep this figure, or lose less than this by them.
const FIGURE_WITH_OUTLIERS: f64 = 25.0;
const TOLERATED_LOSS: f64 = 3.0;

/// A calibrated model and its judge: what every attempt to quantize it has in common.
pub(crate) struct Recovery<'a> {
    pub simplified: &'a Graph,
    /// If it holds no samples out, nothing but min/max is tried.
    pub partition: Partition<'a>,
    pub progress: &'a dyn Progress,
    /// Whether the outliers were left out of the ranges.
    pub clips_outliers: bool,
    /// The ordinary samples that the ranges are of: all, unless those settled sooner.
    pub calibrating: Vec<usize>,
    /// The one form that is calibrated. Any other takes its statistics from it.
    calibrated: Rc<Form>,
    judge: OnceCell<Judge<'a>>,
}

impl<'a> Recovery<'a> {
    /// Calibrates, unless there are `statistics`.
    pub fn new(
        simplified: &'a Graph,
        samples: &'a dyn Samples,
        statistics: Option<&Statistics>,
        settings: &Settings,
        progress: &'a dyn Progress,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let asked = settings.expanded(simplified)?;
        let matchers = Matchers::new(&settings.selectors, &asked);
        matchers.check(&asked, || settings.expanded_evenly(simplified, settings.scheme.precision()))?;
        let overrides = matchers.resolve(&asked);
        let is_as_asked = !settings.needs_ranges() || settings.selectors.is_empty();
        let graph = if is_as_asked { asked } else { settings.expanded_for_calibration(simplified)? };
        let partition = Partition::new(&graph, samples, settings, progress)?;
        let (mut calibrating, mut judge) = (partition.ordinary.clone(), OnceCell::new());
        let (observed, of_outliers) = match statistics {
            Some(statistics) => (statistics.for_graph(&graph, samples, progress, warnings)?, None),
            None if !settings.needs_ranges() || samples.count() == 0 => (Observed::default(), None),
            None if !partition.holds_out() => (observe_every_sample(&graph, samples, settings, progress)?, None),
            None => {
                let (observer, outliers) = (Observer::new(&graph, Detail::Extremes)?, &partition.outliers);
                progress.begin("calibrating", partition.ordinary.len() + outliers.len());
                let of_outliers =
                    (!outliers.is_empty()).then(|| observer.observe(samples, outliers, progress)).transpose()?;
                let (made, mut observed) =
                    Judge::observing(&graph, Some(&observer), samples, partition.checked(), progress)?;
                calibrating = observe_until_settled(&mut observed, &graph, &observer, &partition, settings, progress)?;
                judge = OnceCell::from(made);
                (observed, of_outliers)
            }
        };
        let calibrated = Rc::new(Form::new(graph, observed));
        let mut recovery =
            Self { simplified, partition, progress, clips_outliers: false, calibrating, calibrated, judge };
        if let Some(of_outliers) = of_outliers {
            recovery.admit_outliers(&of_outliers, &overrides, settings)?;
        }
        Ok(recovery)
    }

    /// Widens the ranges to hold the outliers, unless that costs the other samples too much.
    fn admit_outliers(&mut self, of_outliers: &Observed, overrides: &Overrides, settings: &Settings) -> Result<()> {
        // A recipe that states the layers which a search raised must come to the same ranges as that search.
        let overrides = overrides.without_precisions();
        let wide = Form::new(self.graph().clone(), self.calibrated.observed.clone().merged(of_outliers));
        self.judge()?;
        // A plan that fails here is reported by the search that follows, if it fails there too.
        let figure = |form: &Form| {
            let search = Search { recovery: self, form, overrides: &overrides, settings };
            search.minmax().map_or(f64::NEG_INFINITY, |score| score.lowest_figure())
        };
        self.clips_outliers = figure(&wide) < FIGURE_WITH_OUTLIERS.min(figure(&self.calibrated) - TOLERATED_LOSS);
        if !self.clips_outliers {
            self.calibrated = Rc::new(wide);
        }
        Ok(())
    }

    pub fn has_settled_early(&self) -> bool {
        self.calibrating.len() < self.partition.ordinary.len()
    }

    pub fn graph(&self) -> &Graph {
        &self.calibrated.graph
    }

    /// It scores on the samples that check a result.
    pub fn judge(&self) -> Result<&Judge<'a>> {
        made_once(&self.judge, || {
            self.progress.begin("running the float model", 0);
            Judge::new(self.graph(), self.partition.samples, self.partition.checked(), self.progress)
        })
    }

    pub fn take_outputs(&mut self, graph: &Graph) -> HashMap<usize, Vec<Tensor>> {
        self.judge.get_mut().map(|judge| judge.take_outputs(graph)).unwrap_or_default()
    }

    /// The best that the effort finds for the precisions of `settings`.
    pub fn search(&self, settings: &Settings) -> Result<Found> {
        let form = self.form_for(settings)?;
        let overrides = Matchers::new(&settings.selectors, &form.graph).resolve(&form.graph);
        Search { recovery: self, form: &form, overrides: &overrides, settings }.run()
    }

    /// What errors in the graph of `candidate` do to its outputs. Absent if it is too large to tell.
    pub fn influence(&self, candidate: &Candidate) -> Result<Option<Rc<Influence>>> {
        if let Some(known) = &candidate.choices.influence {
            return Ok(Some(known.clone()));
        }
        let (graph, indices) = (&*candidate.choices.graph, self.affordable(Effort::Balanced));
        self.progress.begin("calibrating", indices.len());
        let observed =
            Observer::new(graph, Detail::Extremes)?.observe(self.partition.samples, &indices, self.progress)?;
        let sensitivity = Form::new(graph.clone(), observed).sensitivity_on(self, &indices)?;
        Ok(sensitivity.map(|sensitivity| Rc::new(Influence::new(&sensitivity, graph, |_, _| 1.0))))
    }

    /// The tensors whose ops compute in float under `settings`.
    pub fn made_in_float(&self, settings: &Settings) -> Result<HashSet<Identity>> {
        let form = self.form_for(settings)?;
        let overrides = Matchers::new(&settings.selectors, &form.graph).resolve(&form.graph);
        let ranges = Ranges::new(&form.graph, &form.observed, Saturation::Exact);
        let Assignment { precisions, .. } = Assignment::new(&form.graph, &overrides, &[], &ranges, settings);
        let floats = form.graph.nodes().filter(|node| precisions[node.id.index()].integer_type().is_none());
        Ok(floats.filter_map(|node| form.graph.identity(node.output()).cloned()).collect())
    }

    /// The model as it is expanded for those precisions.
    fn form_for(&self, settings: &Settings) -> Result<Rc<Form>> {
        if settings.selectors.is_empty() {
            return Ok(self.calibrated.clone());
        }
        let graph = settings.expanded(self.simplified)?;
        if graph.has_same_tensors(self.graph()) {
            return Ok(self.calibrated.clone());
        }
        if !settings.needs_ranges() {
            return Ok(Rc::new(Form::new(graph, Observed::default())));
        }
        let measure = || self.calibrate(&graph);
        let mut fallback = Fallback::new((self.partition.samples.count() > 0).then_some(&measure));
        let carried = self.calibrated.observed.carried(self.graph(), &graph);
        let observed = carried.with_images(&graph)?.completed(&graph, &mut fallback)?;
        Ok(Rc::new(Form::new(graph, observed)))
    }

    /// The extremes of another form, on the samples that the first was calibrated on.
    fn calibrate(&self, graph: &Graph) -> Result<Observed> {
        let outliers = if self.clips_outliers { &[] } else { &self.partition.outliers[..] };
        let seen = [&self.calibrating, outliers].concat();
        self.progress.begin("calibrating", seen.len());
        Observer::new(graph, Detail::Extremes)?.observe(self.partition.samples, &seen, self.progress)
    }

    /// Some of the fitting samples, where more are better but cost time.
    fn affordable(&self, effort: Effort) -> Vec<usize> {
        let affordable = affordable_samples(self.graph());
        let count =
            if effort == Effort::Best { (4 * affordable).clamp(80, 512) } else { (affordable / 4).clamp(12, 64) };
        some_of(&self.partition.fitting, count)
    }
}

fn observe_every_sample(
    graph: &Graph,
    samples: &dyn Samples,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Observed> {
    let clips = settings.method.and_then(Clipping::of).is_some();
    let observer = Observer::new(graph, if clips { Detail::Histograms } else { Detail::Extremes })?;
    progress.begin("calibrating", samples.count());
    observer.observe(samples, &Vec::from_iter(0..samples.count()), progress)
}

/// What `cell` holds, which `make` gives if it is empty.
pub(crate) fn made_once<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(made) => Ok(made),
        None => make().map(|made| cell.get_or_init(|| made)),
    }
}
