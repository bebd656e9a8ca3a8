//! The caller's own score of a model.

use std::sync::Arc;

use quantize_graph::{Error, ErrorKind, Result};

use crate::report::Limit;
use crate::{Job, Options, Scheme};

/// Scores a `.tflite`, given as its bytes. Higher is better.
///
/// Any function of that form is one. It is called on a thread of the job's own.
pub trait Metric: Send + Sync {
    /// An error ends the job.
    fn score(&self, model: &[u8]) -> Result<f64, Box<dyn std::error::Error + Send + Sync>>;
}

impl<F> Metric for F
where
    F: Fn(&[u8]) -> Result<f64, Box<dyn std::error::Error + Send + Sync>> + Send + Sync,
{
    fn score(&self, model: &[u8]) -> Result<f64, Box<dyn std::error::Error + Send + Sync>> {
        self(model)
    }
}

/// A job's metric, and what it makes of the model in float32.
pub(crate) struct Scorer {
    metric: Arc<dyn Metric>,
    of_float: f64,
}

impl Scorer {
    /// Absent if the job has no metric.
    pub fn of(job: &Job) -> Result<Option<Self>> {
        let Some(metric) = job.metric.clone() else { return Ok(None) };
        let options = Options {
            scheme: Some(Scheme::Float32),
            weight_bits: None,
            block_size: None,
            io: None,
            target: None,
            runtime_version: None,
            min_sqnr: None,
            max_drop: None,
            stats: None,
            allow_poor: true,
            rules: Vec::new(),
            ..job.options.clone()
        };
        let mut float = job.clone().options(options).measure_layers(false);
        (float.metric, float.statistics) = (None, None);
        let conversion = crate::pipeline::convert(&float)?.map_err(|refusal| refusal.error.0)?;
        match score(&*metric, conversion.model())? {
            of_float if of_float > f64::MIN => Ok(Some(Self { metric, of_float })),
            _ => Err(Error::data("the metric gives no finite score for the float model")
                .help("try it on a model of scheme float32")),
        }
    }

    pub fn limit(&self, model: &[u8], options: &Options) -> Result<Limit> {
        Ok(Limit::on_metric(self.of_float, score(&*self.metric, model)?, options))
    }
}

/// A score that is not finite counts as the worst.
fn score(metric: &dyn Metric, model: &[u8]) -> Result<f64> {
    let score =
        metric.score(model).map_err(|error| Error::new(ErrorKind::Data, format!("the metric failed: {error}")))?;
    Ok(if score.is_finite() { score } else { f64::MIN })
}
