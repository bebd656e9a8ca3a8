//! Judges a result, and says what to try next.

use itertools::Itertools;
use quantize_graph::Warning;

use super::suspects::Suspect;
use super::text::decibels;
use super::{OutputError, Report};
use crate::{Effort, Options, Precision, Scheme};

/// Below this the error is more than a sixth of the signal, and results tend to change visibly.
pub(super) const POOR_SQNR: f64 = 15.0;
/// Above this the error is under 6% of the signal.
pub(super) const GOOD_SQNR: f64 = 25.0;
/// With fewer samples, ranges tend to miss what the model meets later.
const FEW_SAMPLES: usize = 50;

impl Report {
    pub(crate) fn worst_output(&self) -> Option<&OutputError> {
        self.outputs.iter().min_by(|a, b| a.sqnr.total_cmp(&b.sqnr))
    }

    pub(crate) fn is_poor(&self, options: &Options) -> bool {
        let floor = options.min_sqnr.map_or(POOR_SQNR, |asked| asked.min(POOR_SQNR));
        self.worst_output().is_some_and(|worst| worst.sqnr < floor)
    }

    /// Fills in what to try next.
    pub(crate) fn advise(&mut self, options: &Options) {
        let Some(worst) = self.worst_output().map(|worst| worst.sqnr) else {
            self.advice = vec!["Give samples with `--data` to measure the error.".to_owned()];
            return;
        };
        let scheme = self.process.as_ref().map(|process| process.scheme);
        let has = |precision| self.layers.iter().any(|layer| layer.precision == precision);
        let is_int8 = scheme.map_or_else(|| has(Precision::Int8), |scheme| scheme == Scheme::Int8);
        let is_calibrated = matches!(scheme, Some(Scheme::Int8 | Scheme::Int16x8));
        let (is_good, goal) = (worst >= GOOD_SQNR, if worst < 18.0 { 20 } else { 30 });
        let raise =
            format!("`--min-sqnr {goal}` raises the precision of as few layers as it takes to reach {goal} dB.");
        let advice = [
            (is_good, "The error is small. Confirm it on your own task with `quantize compare` and held-out samples."),
            (!is_good, raise.as_str()),
            (
                !is_good && is_calibrated && options.effort != Some(Effort::Best),
                "`--effort best` spends longer on recovering accuracy, at no cost in size or speed.",
            ),
            (!is_good && options.per_tensor, "Leave out `--per-tensor`: a scale for each channel is far more exact."),
            (
                !is_good && options.weight_bits == Some(4),
                "`--weight-bits 8` rounds the weights more finely, as does `--block-size 32` with `--scheme dynamic`.",
            ),
            (
                !is_good && is_int8,
                "`--scheme int16x8` keeps the size and has 256 times finer activations, but runs slower.",
            ),
            (
                is_calibrated
                    && self.process.as_ref().is_some_and(|process| (1..FEW_SAMPLES).contains(&process.samples)),
                "Calibrate on more samples: one or two hundred that cover what the model will meet.",
            ),
            (
                worst < POOR_SQNR,
                "Check that the samples are scaled and ordered as in training (`--mean`, `--std`, `--bgr`).",
            ),
        ];
        self.advice = advice.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()).collect();
    }
}

pub(crate) fn poor_accuracy(report: &Report, options: &Options) -> Option<Warning> {
    let worst = report.worst_output().filter(|_| report.is_poor(options))?;
    let suspects = report.suspects().into_iter().map(|Suspect { layer, loss, .. }| {
        let location = layer.location.as_deref().unwrap_or_default();
        format!("{loss:4.1} dB lost in {} {}  {location}", layer.op, layer.name).trim_end().to_owned()
    });
    let lines = suspects.collect_vec();
    let blame = if lines.is_empty() { "" } else { "; these layers lose the most" };
    let warning = Warning::new(format!(
        "accuracy is poor: output {} has an SQNR of only {}{blame}",
        worst.name,
        decibels(worst.sqnr)
    ));
    Some(
        warning
            .listing(lines)
            .help("--min-sqnr 20 raises the precision of the layers at fault, and --report FILE.html shows them"),
    )
}
