//! Judges a result, and says what to try next.

use quantize_graph::Warning;
use quantize_quantizer::{Fault, Figure, RUINED_BELOW};
use quantize_targets::Floats;

use super::text::decibels;
use super::{OutputError, Report};
use crate::{Effort, Options, Precision, Scheme, Technique};

pub(super) const POOR_SQNR: f64 = RUINED_BELOW;
/// Above this the error is under 6% of the signal.
pub(super) const GOOD_SQNR: f64 = 25.0;
/// With fewer samples, ranges tend to miss what the model meets later.
const FEW_SAMPLES: usize = 50;

impl OutputError {
    /// Its judged figure, as a clause.
    pub(crate) fn describe(&self) -> String {
        let how = self.judged_by.as_ref().map(|how| format!(" {how}")).unwrap_or_default();
        format!("output {} has an SQNR of only {}{how}", self.name, decibels(self.judged_sqnr))
    }
}

/// What gave `figure`, to follow a number of decibels.
pub(super) fn in_words(figure: &Figure) -> Option<String> {
    let part = figure.part.as_ref().map(|part| format!("in {part}"));
    let how = match figure.fault {
        Fault::Noise => return part,
        Fault::Offset => "about its mean",
        Fault::MedianSample => "on the median sample",
        Fault::Picks => "by what is picked",
        Fault::Constant => "as it has become a constant",
        Fault::NotANumber => "as it holds NaN or infinity",
    };
    Some(part.map_or(how.to_owned(), |part| format!("{part}, {how}")))
}

impl Report {
    pub(crate) fn worst_output(&self) -> Option<&OutputError> {
        self.outputs.iter().min_by(|a, b| a.judged_sqnr.total_cmp(&b.judged_sqnr))
    }

    /// Whether the model is ruined by the measure of error. That says nothing where the user has a score of their own.
    pub(crate) fn is_poor(&self, options: &Options) -> bool {
        self.score_limits().next().is_none()
            && self.worst_output().is_some_and(|worst| worst.judged_sqnr < options.floor())
    }

    pub(crate) fn lowest_sqnr(&self) -> f64 {
        self.outputs.iter().map(|output| output.sqnr).fold(f64::INFINITY, f64::min)
    }

    /// Fills in what to try next. `searched_sqnr` is the figure that `--min-sqnr` would start from.
    pub(crate) fn advise(&mut self, options: &Options, searched_sqnr: f64) {
        let Some(worst) = self.worst_output().map(|worst| worst.judged_sqnr) else {
            self.advice = vec!["Give samples with `--data` to measure the error.".to_owned()];
            return;
        };
        if self.score_limits().next().is_some() {
            return;
        }
        let scheme = self.process.as_ref().map(|process| process.scheme);
        let has = |precision| self.layers.iter().any(|layer| layer.precision == precision);
        let is_int8 = scheme.map_or_else(|| has(Precision::Int8), |scheme| scheme == Scheme::Int8);
        let has_step = |step: Technique| self.process.as_ref().is_some_and(|it| it.steps.contains(&step.to_string()));
        let is_transformer = has_step(Technique::Int16Stream);
        let is_calibrated = matches!(scheme, Some(Scheme::Int8 | Scheme::Int16x8));
        let (is_good, wanted) = (worst >= GOOD_SQNR, if worst < 18.0 { 20.0 } else { 30.0 });
        // It aims at the plain SQNR, which may be far above the judged one.
        let goal = ((wanted + (searched_sqnr - worst).max(0.0)) / 5.0).round() * 5.0;
        let highest_goal = if options.integer_io().is_some() { 35.0 } else { 80.0 };
        let can_raise = goal <= highest_goal && scheme != Some(Scheme::Float32);
        let raise =
            format!("`--min-sqnr {goal}` raises the precision of the layers that cost least, to reach {goal} dB.");
        let advice = [
            (is_good, "The error is small. Confirm it on your own task with `quantize compare` and held-out samples."),
            (!is_good && can_raise, raise.as_str()),
            (
                !is_good && is_int8 && is_transformer && options.target().floats == Floats::Fast,
                "On a CPU, `--scheme dynamic` is faster and more accurate for a transformer.",
            ),
            (
                !is_good && is_calibrated && options.effort != Some(Effort::Best),
                "`--effort best` spends longer on recovering accuracy, at no cost in size or speed.",
            ),
            (!is_good && options.per_tensor, "Leave out `--per-tensor`: a scale for each channel is far more exact."),
            (!is_good && options.weight_bits == Some(4), "`--weight-bits 8` rounds the weights more finely."),
            (
                !is_good && is_int8 && options.weight_bits != Some(4) && !options.target().is_gpu(),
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
    let help = "--min-sqnr 20 raises the precision of the layers at fault, and --report FILE.html shows them";
    Some(Warning::new(format!("accuracy is poor: {}", worst.describe())).listing(report.suspect_lines()).help(help))
}
