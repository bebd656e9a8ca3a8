//! The user's own limits on what a conversion may cost, and whether a model keeps them.

use quantize_graph::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::Report;
use crate::Options;

/// Without `max_drop`, a metric may lose this share of the float model's score.
const USUAL_SHARE_OF_METRIC: f64 = 0.01;

/// A limit that the user set, and how the converted model stands to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limit {
    /// What is measured, in words.
    pub measure: String,
    /// The float model's score, unless the measure is of the difference from it.
    pub source: Option<f64>,
    /// The converted model's.
    pub converted: f64,
    /// The least that it may be.
    pub least: f64,
    /// Whether it is at least that.
    pub holds: bool,
}

impl Limit {
    fn new(measure: String, source: Option<f64>, converted: f64, least: f64) -> Self {
        // Both are sums of rounded terms, and exactly the allowed drop is allowed.
        let holds = converted >= least - 1e-9 * least.abs();
        Self { measure, source, converted, least, holds }
    }

    pub(crate) fn on_metric(source: f64, converted: f64, options: &Options) -> Self {
        let allowed = options.max_drop.unwrap_or(USUAL_SHARE_OF_METRIC * source.abs());
        Self::new("the metric".to_owned(), Some(source), converted, source - allowed)
    }

    pub(crate) fn describe(&self) -> String {
        let Self { measure, source, converted, least, .. } = self;
        let before = source.map(|source| format!(", against {} in float", number(source))).unwrap_or_default();
        format!("{measure} is {}{before}, and must be at least {}", number(*converted), number(*least))
    }
}

/// With five digits that count, and no zeros at the end.
fn number(value: f64) -> String {
    format!("{value:.4e}").parse::<f64>().unwrap_or(value).to_string()
}

impl Report {
    /// An error if the model is past one of its [`limits`](Self::limits).
    pub fn check_limits(&self) -> Result<(), crate::Error> {
        let Some(broken) = self.limits.iter().find(|limit| !limit.holds) else { return Ok(()) };
        let error = Error::new(ErrorKind::Accuracy, format!("the model is past its limit: {}", broken.describe()));
        Err(crate::Error(error.help("convert with the same --min-sqnr or --max-drop, which raises layers to keep it")))
    }

    /// The limits on a score, which give the verdict in the place of decibels.
    pub(crate) fn score_limits(&self) -> impl Iterator<Item = &Limit> {
        self.limits.iter().filter(|limit| limit.source.is_some())
    }

    /// For each output that has labels.
    pub(crate) fn limit_accuracy(&mut self, max_drop: f64) -> Result<()> {
        let limit = |output: &super::OutputError| {
            let (source, converted) = (100.0 * output.source_accuracy?, 100.0 * output.converted_accuracy?);
            let measure = format!("the top-1 accuracy of {} in percent", output.name);
            Some(Limit::new(measure, Some(source), converted, source - max_drop))
        };
        let limits: Vec<_> = self.outputs.iter().filter_map(limit).collect();
        if limits.is_empty() {
            return Err(needs_labels());
        }
        self.limits.extend(limits);
        Ok(())
    }

    pub(crate) fn limit_sqnr(&mut self, least: f64) {
        let worst = self.outputs.iter().min_by(|a, b| a.sqnr.total_cmp(&b.sqnr));
        let limit = worst.map(|it| Limit::new(format!("the SQNR of {} in dB", it.name), None, it.sqnr, least));
        self.limits.extend(limit);
    }
}

pub(crate) fn needs_labels() -> Error {
    Error::data("--max-drop needs samples with labels, and an output that scores their classes")
        .help("give --labels, which belong to the --validation samples if there are any; in Python, metric= can take their place")
}
