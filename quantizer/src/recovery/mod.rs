//! Wins back accuracy that plain min/max loses, in integers and at nearly the same latency.
//!
//! Every technique here makes some model worse, so each is kept only if it helps on samples that were
//! held out of the fitting. If none does, the result is plain min/max.

mod balance;
mod equalize;
mod gates;
pub(crate) mod goals;
mod judge;
mod refit;
mod search;
mod sweep;

use std::sync::OnceLock;

pub use gates::free_gates;
pub(crate) use judge::{Judge, Score};
use quantize_graph::{Graph, Result};
pub(crate) use search::Candidate;
use search::Search;

use crate::calibration::{Detail, Observed, Observer};
use crate::cost::affordable_samples;
use crate::ranges::Clipping;
use crate::samples::some_of;
use crate::sensitivity::Sensitivity;
use crate::{Effort, Override, Partition, Precision, Progress, Settings};

/// Outliers stay in the ranges while the other samples keep this figure, or lose less than this by them.
const FIGURE_WITH_OUTLIERS: f64 = 25.0;
const TOLERATED_LOSS: f64 = 3.0;

/// A calibrated model and its judge: what every attempt to quantize it has in common.
pub(crate) struct Recovery<'a> {
    pub graph: &'a Graph,
    /// If it holds no samples out, nothing but min/max is tried.
    pub partition: &'a Partition<'a>,
    pub judge: Judge<'a>,
    pub progress: &'a dyn Progress,
    /// Whether the outliers were left out of the ranges.
    pub clips_outliers: bool,
    observed: Observed,
    /// Measured when it is first needed.
    sensitivity: OnceLock<Option<Sensitivity>>,
}

impl<'a> Recovery<'a> {
    pub fn new(
        graph: &'a Graph,
        partition: &'a Partition<'a>,
        settings: &Settings,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let Partition { samples, ordinary, outliers, .. } = partition;
        let (observed, of_outliers) = match &settings.statistics {
            Some(statistics) => (statistics.for_graph(graph)?, None),
            None if settings.needs_ranges() => {
                progress.begin("calibrating", ordinary.len() + outliers.len());
                let clipping = settings.method.and_then(Clipping::of).filter(|_| !partition.holds_out());
                let observer = Observer::new(graph, Detail::needed_for(clipping))?;
                let of_outliers = (!outliers.is_empty()).then(|| observer.observe(*samples, outliers, progress));
                (observer.observe(*samples, ordinary, progress)?, of_outliers.transpose()?)
            }
            None => (Observed::default(), None),
        };
        progress.begin("running the float model", 0);
        let judge = Judge::new(graph, *samples, partition.checked(), progress)?;
        let mut recovery =
            Self { graph, partition, judge, progress, clips_outliers: false, observed, sensitivity: OnceLock::new() };
        if let Some(of_outliers) = of_outliers {
            recovery.admit_outliers(&of_outliers, settings);
        }
        Ok(recovery)
    }

    /// Widens the ranges to hold the outliers, unless that costs the other samples too much.
    fn admit_outliers(&mut self, of_outliers: &Observed, settings: &Settings) {
        // A recipe that states the layers which a search raised must come to the same ranges as that search.
        let overrides = settings.overrides.iter().map(|rule| Override { precision: None, ..rule.clone() }).collect();
        let settings = Settings { overrides, ..settings.clone() };
        // A plan that fails here is reported by the search that follows, if it fails there too.
        let figure = |recovery: &Self| {
            Search::new(recovery, &settings).minmax().map_or(f64::NEG_INFINITY, |score| score.lowest_figure())
        };
        let (narrow, without) = (self.observed.clone(), figure(self));
        self.observed = narrow.clone().merged(of_outliers);
        if figure(self) < FIGURE_WITH_OUTLIERS.min(without - TOLERATED_LOSS) {
            (self.observed, self.clips_outliers) = (narrow, true);
        }
    }

    /// The best candidate that the effort finds, and the score of plain min/max.
    pub fn best(&self, settings: &Settings) -> Result<(Candidate, Score)> {
        Search::new(self, settings).run()
    }

    /// By node index: the arithmetic that `settings` lead to.
    pub fn precisions(&self, settings: &Settings) -> Vec<Precision> {
        Search::new(self, settings).precisions
    }

    /// Some of the fitting samples, where more are better but cost time.
    fn affordable(&self, effort: Effort) -> Vec<usize> {
        let affordable = affordable_samples(self.graph);
        let count =
            if effort == Effort::Best { (4 * affordable).clamp(80, 512) } else { (affordable / 4).clamp(20, 64) };
        some_of(&self.partition.fitting, count)
    }

    fn sensitivity(&self, effort: Effort) -> Result<Option<&Sensitivity>> {
        if self.sensitivity.get().is_none() {
            let (observed, samples) = (
                (&self.observed, self.partition.ordinary.len()),
                (self.partition.samples, &self.affordable(effort)[..]),
            );
            let measured = Sensitivity::measure(self.graph, self.judge.goals(), observed, samples, self.progress)?;
            self.sensitivity.get_or_init(|| measured);
        }
        Ok(self.sensitivity.get().and_then(Option::as_ref))
    }
}
