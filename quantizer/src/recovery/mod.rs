//! Wins back accuracy that plain min/max loses, with the same integer ops.
//!
//! Every technique here makes some model worse, so each is kept only if it helps on samples that were
//! held out of the fitting. If none does, the result is plain min/max.

mod equalize;
mod judge;
mod layout;
mod refit;
mod search;
mod sweep;
mod tuning;

pub(crate) use judge::{Judge, Score};
use quantize_graph::{Graph, Result};
pub(crate) use search::Candidate;
use search::Search;

use crate::calibration::{Detail, Observed, Observer};
use crate::ranges::Clipping;
use crate::samples::spread;
use crate::{Progress, Samples, Settings};

/// With fewer samples, a held-out few would say too little to choose by.
pub(crate) const LEAST_SAMPLES: usize = 12;

/// A fifth of the samples is held out, within these bounds.
const HELD_OUT: (usize, usize) = (4, 40);

/// A calibrated model and its judge: what every attempt to quantize it has in common.
pub(crate) struct Recovery<'a> {
    pub graph: &'a Graph,
    pub judge: Judge<'a>,
    pub progress: &'a dyn Progress,
    /// Whether the judge's samples are kept out of the fitting. If not, nothing but min/max is tried.
    pub holds_out: bool,
    samples: &'a dyn Samples,
    fitting: Vec<usize>,
    /// The statistics of two halves of the fitting samples.
    halves: [Observed; 2],
}

impl<'a> Recovery<'a> {
    pub fn new(
        graph: &'a Graph,
        samples: &'a dyn Samples,
        settings: &Settings,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let holds_out = settings.wants_recovery() && samples.count() >= LEAST_SAMPLES;
        let judged = spread(
            samples.count(),
            if holds_out { (samples.count() / 5).clamp(HELD_OUT.0, HELD_OUT.1) } else { HELD_OUT.1 },
        );
        let fitting: Vec<_> = (0..samples.count()).filter(|index| !(holds_out && judged.contains(index))).collect();
        let halves = match &settings.statistics {
            Some(statistics) => [statistics.for_graph(graph)?, statistics.for_graph(graph)?],
            None if settings.needs_ranges() => {
                progress.begin("calibrating", fitting.len());
                let observer = Observer::new(
                    graph,
                    Detail::needed_for(settings.method.and_then(Clipping::of).filter(|_| !holds_out)),
                )?;
                let half = |first| {
                    observer.observe(samples, &Vec::from_iter(fitting.iter().copied().skip(first).step_by(2)), progress)
                };
                [half(0)?, half(1)?]
            }
            None => Default::default(),
        };
        progress.begin("running the float model", 0);
        let judge = Judge::new(graph, samples, judged, progress)?;
        Ok(Self { graph, judge, progress, holds_out, samples, fitting, halves })
    }

    /// The best candidate that the effort finds, and the score of plain min/max.
    pub fn best(&self, settings: &Settings) -> Result<(Candidate, Score)> {
        Search::new(self, settings).run()
    }
}
