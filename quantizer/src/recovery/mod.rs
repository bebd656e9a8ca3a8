//! Wins back accuracy that plain min/max loses, in integers and at nearly the same latency.
//!
//! Every technique here makes some model worse, so each is kept only if it helps on samples that were
//! held out of the fitting. If none does, the result is plain min/max.

mod balance;
mod equalize;
mod gates;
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
use crate::samples::{some_of, spread};
use crate::sensitivity::Sensitivity;
use crate::{Effort, Progress, Samples, Settings};

/// With fewer samples, a held-out few would say too little to choose by.
pub(crate) const LEAST_SAMPLES: usize = 12;

/// A fifth of the samples is held out, within these bounds. The lower of the two caps is for slow models.
const FEWEST_HELD_OUT: usize = 4;
const MOST_HELD_OUT: (usize, usize) = (24, 40);

/// A calibrated model and its judge: what every attempt to quantize it has in common.
pub(crate) struct Recovery<'a> {
    pub graph: &'a Graph,
    pub judge: Judge<'a>,
    pub progress: &'a dyn Progress,
    /// Whether the judge's samples are kept out of the fitting. If not, nothing but min/max is tried.
    pub holds_out: bool,
    samples: &'a dyn Samples,
    fitting: Vec<usize>,
    /// Of the fitting samples.
    observed: Observed,
    /// Measured when it is first needed.
    sensitivity: OnceLock<Option<Sensitivity>>,
}

impl<'a> Recovery<'a> {
    pub fn new(
        graph: &'a Graph,
        samples: &'a dyn Samples,
        settings: &Settings,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let holds_out = settings.wants_recovery() && samples.count() >= LEAST_SAMPLES;
        let (judged, fitting) = split(graph, samples.count(), holds_out);
        let observed = match &settings.statistics {
            Some(statistics) => statistics.for_graph(graph)?,
            None if settings.needs_ranges() => {
                progress.begin("calibrating", fitting.len());
                let detail = Detail::needed_for(settings.method.and_then(Clipping::of).filter(|_| !holds_out));
                Observer::new(graph, detail)?.observe(samples, &fitting, progress)?
            }
            None => Observed::default(),
        };
        progress.begin("running the float model", 0);
        let judge = Judge::new(graph, samples, judged, progress)?;
        Ok(Self { graph, judge, progress, holds_out, samples, fitting, observed, sensitivity: OnceLock::new() })
    }

    /// The best candidate that the effort finds, and the score of plain min/max.
    pub fn best(&self, settings: &Settings) -> Result<(Candidate, Score)> {
        Search::new(self, settings).run()
    }

    /// Some of the fitting samples, where more are better but cost time.
    fn affordable(&self, effort: Effort) -> Vec<usize> {
        let affordable = affordable_samples(self.graph);
        let count =
            if effort == Effort::Best { (4 * affordable).clamp(80, 512) } else { (affordable / 4).clamp(20, 64) };
        some_of(&self.fitting, count)
    }

    fn sensitivity(&self, effort: Effort) -> Result<Option<&Sensitivity>> {
        if self.sensitivity.get().is_none() {
            let (observed, samples) =
                ((&self.observed, self.fitting.len()), (self.samples, &self.affordable(effort)[..]));
            let measured =
                Sensitivity::measure(self.graph, self.judge.goals(self.graph), observed, samples, self.progress)?;
            self.sensitivity.get_or_init(|| measured);
        }
        Ok(self.sensitivity.get().and_then(Option::as_ref))
    }
}

/// The samples to judge on, and those to fit to.
fn split(graph: &Graph, count: usize, holds_out: bool) -> (Vec<usize>, Vec<usize>) {
    let most = affordable_samples(graph).clamp(MOST_HELD_OUT.0, MOST_HELD_OUT.1);
    let judged = spread(count, if holds_out { (count / 5).clamp(FEWEST_HELD_OUT, most) } else { MOST_HELD_OUT.1 });
    let fitting = (0..count).filter(|index| !(holds_out && judged.contains(index))).collect();
    (judged, fitting)
}
