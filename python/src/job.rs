//! Jobs, which work without the GIL while another thread watches them.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes};
use quantize::{Array, Binding, Metric, Options, Progress, Shard};
use serde_json::{from_value, to_string};

use crate::error::{Error, Result};
use crate::results::{Conversion, Statistics, texts};

#[derive(FromPyObject)]
enum Model {
    Content(PyBackedBytes),
    Path(PathBuf),
}

impl Model {
    fn open(self) -> Result<quantize::Model> {
        Ok(match self {
            Self::Content(bytes) => quantize::Model::from_bytes(bytes),
            Self::Path(path) => quantize::Model::open(path)?,
        })
    }
}

#[derive(FromPyObject)]
enum Input {
    Name(String),
    Position(usize),
}

fn binding(input: Option<Input>) -> Binding {
    match input {
        None => Binding::Auto,
        Some(Input::Name(name)) => Binding::Name(name),
        Some(Input::Position(position)) => Binding::Position(position),
    }
}

#[pyclass(module = "quantize._native")]
pub struct Data(quantize::Data);

#[pymethods]
impl Data {
    #[new]
    fn new() -> Self {
        Self(quantize::Data::new())
    }

    fn add_path(&mut self, input: Option<Input>, path: PathBuf) {
        self.0.add_path(binding(input), path);
    }

    fn add_class_names(&mut self, input: Option<Input>, names: Vec<String>) {
        self.0.add_class_names(binding(input), &names);
    }

    fn add_signature(&mut self, key: String, samples: &Self) {
        self.0.add_signature(key, samples.0.clone());
    }

    fn add_array(
        &mut self,
        input: Option<Input>,
        dtype: &str,
        shape: Vec<usize>,
        content: PyBackedBytes,
        spool: bool,
    ) -> Result<()> {
        let array = Array::new(dtype, &shape, content)?;
        if spool {
            self.0.spool_array(binding(input), &array)?;
        } else {
            self.0.add_array(binding(input), array);
        }
        Ok(())
    }
}

/// A stage, how many of its steps are done, and how many it has.
type Stage = (String, usize, usize);

#[derive(Default)]
struct Watch {
    stage: Mutex<Stage>,
    cancelled: AtomicBool,
}

impl Watch {
    fn stage(&self) -> MutexGuard<'_, Stage> {
        self.stage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Progress for Watch {
    fn begin(&self, stage: &str, steps: usize) {
        *self.stage() = (stage.to_owned(), 0, steps);
    }

    fn advance(&self) {
        self.stage().1 += 1;
    }

    fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

/// A function of the user's that scores a model, and the exception that it raised.
struct Scoring {
    function: Py<PyAny>,
    failure: Mutex<Option<PyErr>>,
}

impl Scoring {
    fn failure(&self) -> MutexGuard<'_, Option<PyErr>> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Metric for Scoring {
    fn score(&self, model: &[u8]) -> std::result::Result<f64, Box<dyn std::error::Error + Send + Sync>> {
        let score = Python::attach(|py| self.function.call1(py, (PyBytes::new(py, model),))?.extract(py));
        score.map_err(|error| {
            *self.failure() = Some(error);
            "it raised an exception".into()
        })
    }
}

/// An output's name, element type, shape and content.
type Output = (String, String, Vec<usize>, Py<PyByteArray>);

#[derive(IntoPyObject)]
#[expect(clippy::large_enum_variant, reason = "there is one for each job")]
enum Outcome {
    Converted(Conversion),
    /// The error's text, and the ruined model's report.
    Refused(String, String),
}

#[pyclass(frozen, module = "quantize._native")]
pub struct Job {
    job: quantize::Job,
    watch: Arc<Watch>,
    scoring: Option<Arc<Scoring>>,
}

impl Job {
    /// An exception in the metric comes back as itself.
    fn with_own_errors<T>(&self, result: std::result::Result<T, quantize::Error>) -> Result<T> {
        match self.scoring.as_ref().and_then(|scoring| scoring.failure().take()) {
            Some(error) => Err(Error::Raised(error)),
            None => Ok(result?),
        }
    }
}

#[pymethods]
impl Job {
    #[new]
    #[pyo3(signature = (model, options, data, validation, statistics, metric = None))]
    fn new(
        model: Model,
        options: &str,
        data: &Data,
        validation: &Data,
        statistics: Option<&Statistics>,
        metric: Option<Py<PyAny>>,
    ) -> Result<Self> {
        let watch = Arc::new(Watch::default());
        let mut job = quantize::Job::new(model.open()?).options(Options::from_json(options)?).data(data.0.clone());
        job = job.validation(validation.0.clone());
        if let Some(statistics) = statistics {
            job = job.statistics(statistics.0.clone());
        }
        let scoring = metric.map(|function| Arc::new(Scoring { function, failure: Mutex::default() }));
        if let Some(scoring) = &scoring {
            job = job.metric(scoring.clone());
        }
        Ok(Self { job: job.measure_layers(true).progress(watch.clone()), watch, scoring })
    }

    /// As JSON, with those of their recipe.
    #[staticmethod]
    fn resolved_options(options: &str) -> Result<String> {
        Ok(Options::from_json(options)?.resolved_json()?)
    }

    /// Refuses wrong options before any samples are read.
    #[staticmethod]
    fn check_options(options: &str) -> Result<()> {
        Ok(Options::from_json(options).map(drop)?)
    }

    fn stage(&self) -> Stage {
        self.watch.stage().clone()
    }

    fn cancel(&self) {
        self.watch.cancelled.store(true, Ordering::Relaxed);
    }

    fn convert(&self, py: Python<'_>) -> Result<Outcome> {
        Ok(match self.with_own_errors(py.detach(|| self.job.convert_or_refuse()))? {
            Ok(conversion) => Outcome::Converted(Conversion(conversion)),
            Err(refusal) => Outcome::Refused(refusal.error.to_string(), to_string(&refusal.report)?),
        })
    }

    fn inspect(&self, py: Python<'_>) -> Result<(String, Vec<String>)> {
        let inspection = py.detach(|| self.job.inspect())?;
        Ok((to_string(&inspection)?, texts(&inspection.warnings)))
    }

    fn run(&self, py: Python<'_>, kernels: &str) -> Result<(Vec<Output>, Vec<String>)> {
        let kernels = from_value(kernels.into())?;
        let outputs = py.detach(|| self.job.run(kernels))?;
        let output = |(name, array): (String, Array)| {
            (name, array.dtype().to_owned(), array.shape().to_vec(), PyByteArray::new(py, array.bytes()).unbind())
        };
        Ok((outputs.arrays.into_iter().map(output).collect(), texts(&outputs.warnings)))
    }

    /// The report, its warnings, and the error for a model that is past a limit.
    fn compare(&self, py: Python<'_>, converted: Model) -> Result<(String, Vec<String>, Option<String>)> {
        let converted = converted.open()?;
        let report = self.with_own_errors(py.detach(|| self.job.compare(&converted)))?;
        Ok((to_string(&report)?, texts(&report.warnings), report.check_limits().err().map(|error| error.to_string())))
    }

    fn calibrate(&self, py: Python<'_>, shard: &str) -> Result<Statistics> {
        let shard: Shard = shard.parse()?;
        Ok(Statistics(py.detach(|| self.job.calibrate(shard))?))
    }

    fn check_destinations(&self, paths: Vec<PathBuf>) -> Result<()> {
        Ok(self.job.check_destinations(&paths)?)
    }

    fn write_files(&self, py: Python<'_>, texts: Vec<(PathBuf, String)>) -> Result<()> {
        let files: Vec<_> = texts.iter().map(|(path, text)| (path.as_path(), text.as_bytes())).collect();
        Ok(py.detach(|| self.job.write_files(&files))?)
    }
}
