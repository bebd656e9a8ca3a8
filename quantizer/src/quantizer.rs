//! The one way in: expand, calibrate, search, insert quantize and dequantize pairs, lower.

use std::cell::OnceCell;

use quantize_graph::{Graph, Result, Tensor, Warning};

use crate::lower::lower;
use crate::plan::float_warning;
use crate::qdq::insert_qdq;
use crate::recovery::{Candidate, Found, Recovery, made_once};
use crate::{Partition, Progress, Quantized, Raised, Raising, Samples, Settings, Statistics, mixed};

static NO_SAMPLES: Vec<Vec<Tensor>> = Vec::new();

/// A calibrated model, which can be quantized for one aim after another. They share its calibration and its first search.
///
/// Work is spread over the current rayon pool, whose size changes no result.
pub struct Quantizer<'a> {
    settings: &'a Settings,
    recovery: Recovery<'a>,
    /// The best model with nothing raised.
    unraised: OnceCell<Found>,
    /// Those that hold whatever the aim.
    warnings: Vec<Warning>,
}

impl<'a> Quantizer<'a> {
    /// Ranges come from `statistics` if there are any, and otherwise from `samples`.
    pub fn new(
        simplified: &'a Graph,
        samples: Option<&'a dyn Samples>,
        statistics: Option<&Statistics>,
        settings: &'a Settings,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let mut warnings = Vec::new();
        let recovery =
            Recovery::new(simplified, samples.unwrap_or(&NO_SAMPLES), statistics, settings, progress, &mut warnings)?;
        if samples.is_some() {
            warnings.extend(recovery.partition.shortage(recovery.graph(), settings));
            if settings.wants_recovery() && !settings.recovers(recovery.graph()) {
                let warning = Warning::new("the model is so large that no accuracy recovery was tried");
                warnings.push(warning.help("--effort best tries it, in several times the model's size of memory"));
            }
        }
        Ok(Self { settings, recovery, unraised: OnceCell::new(), warnings })
    }

    /// The role of each sample, if there are any.
    pub fn partition(&self) -> Option<&Partition<'a>> {
        Some(&self.recovery.partition).filter(|partition| partition.samples.count() > 0)
    }

    /// `accepts` is the caller's own test, which a model that is raised must pass as well.
    pub fn quantize(
        &self,
        raising: Option<&Raising<'a>>,
        accepts: Option<&dyn Fn(Quantized) -> Result<bool>>,
    ) -> Result<Quantized> {
        let Self { settings, recovery, .. } = self;
        let unraised = made_once(&self.unraised, || recovery.search(settings))?;
        let Some(raising) = raising else { return self.lowered(unraised.candidate.clone(), Vec::new(), unraised) };
        let test = accepts.map(|accepts| {
            move |candidate: &Candidate, raised| accepts(self.lowered(candidate.clone(), raised, unraised)?)
        });
        let test = test.as_ref().map(|test| test as mixed::Test<'_>);
        let (candidate, raised) = mixed::raise(recovery, unraised.clone(), raising, test, settings)?;
        self.lowered(candidate, raised, unraised)
    }

    fn lowered(
        &self,
        Candidate { choices, plan }: Candidate,
        raised: Vec<Raised>,
        unraised: &Found,
    ) -> Result<Quantized> {
        let Self { settings, recovery, .. } = self;
        let qdq = insert_qdq(&choices.graph, &plan, &[])?;
        let stuck = float_warning(&choices.graph, &choices.assignment, settings);
        Ok(Quantized {
            graph: if settings.keep_qdq { qdq.into_runnable()? } else { lower(&qdq)? },
            float_graph: Graph::clone(&choices.graph),
            settled_after: recovery.has_settled_early().then_some(recovery.calibrating.len()),
            clipped_outliers: if recovery.clips_outliers { recovery.partition.outliers.clone() } else { Vec::new() },
            minmax_sqnr: unraised.score_of_minmax.as_ref().map(|score| score.outputs.clone()),
            steps: choices.steps,
            raised,
            warnings: plan.warnings.into_iter().chain(stuck).chain(self.warnings.iter().cloned()).collect(),
        })
    }
}
