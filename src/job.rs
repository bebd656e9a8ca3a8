//! A model with its options and samples, and the things that can be done with them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use quantize_graph::Result;

use crate::language::is_language_model;
use crate::progress::Watcher;
use crate::{
    Conversion, Data, Error, Inspection, Kernels, Metric, Model, Options, Outputs, Progress, Refusal, Report, Shard,
    Statistics, files,
};

/// A model with its options and samples.
#[derive(Clone)]
#[must_use]
pub struct Job {
    pub(crate) model: Model,
    pub(crate) options: Options,
    pub(crate) data: Data,
    validation: Data,
    pub(crate) statistics: Option<Arc<Statistics>>,
    pub(crate) metric: Option<Arc<dyn Metric>>,
    pub(crate) measures_layers: bool,
    pub(crate) watcher: Watcher,
}

impl Job {
    /// A job with default options and no samples.
    pub fn new(model: Model) -> Self {
        Self {
            model,
            options: Options::default(),
            data: Data::new(),
            validation: Data::new(),
            statistics: None,
            metric: None,
            measures_layers: false,
            watcher: Watcher::default(),
        }
    }

    /// Sets the options.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Sets the samples.
    pub fn data(self, data: Data) -> Self {
        Self { data, ..self }
    }

    /// Sets samples that are never fitted, as [`Options::validation`] does from files. They give a conversion's figures
    /// and its verdict, and [`Options::labels`] then belongs to them.
    pub fn validation(self, validation: Data) -> Self {
        Self { validation, ..self }
    }

    /// Sets saved calibration to convert from, as [`Options::stats`] does from a file.
    pub fn statistics(self, statistics: Statistics) -> Self {
        Self { statistics: Some(Arc::new(statistics)), ..self }
    }

    /// Sets a score that takes the place of labelled accuracy. It gives the verdict, and layers are raised until it is within
    /// [`Options::max_drop`] of the float32 model's, or else within 1% of that.
    pub fn metric(self, metric: Arc<dyn Metric>) -> Self {
        Self { metric: Some(metric), ..self }
    }

    /// Sets whether a conversion fills in [`Report::layers`], which takes some twenty more runs of the model.
    pub fn measure_layers(self, measures_layers: bool) -> Self {
        Self { measures_layers, ..self }
    }

    /// Sets who hears of progress, and may cancel.
    pub fn progress(self, progress: Arc<dyn Progress>) -> Self {
        Self { watcher: Watcher(Some(progress)), ..self }
    }

    /// Converts and quantizes the model, then reads the result back and checks it on some samples.
    ///
    /// A model that quantization ruins is mended where the options allow it, and is otherwise an error.
    pub fn convert(&self) -> Result<Conversion, Error> {
        self.convert_or_refuse()?.map_err(|refusal| refusal.error)
    }

    /// Like [`Job::convert`], but the error for a ruined model comes with that model's report.
    pub fn convert_or_refuse(&self) -> Result<Result<Conversion, Refusal>, Error> {
        self.perform(crate::pipeline::convert)
    }

    /// Describes the model's interface, ops and costs.
    pub fn inspect(&self) -> Result<Inspection, Error> {
        self.perform(crate::inspect::inspect)
    }

    /// Runs the model on every sample. Integer ops compute exactly what `kernels` do.
    pub fn run(&self, kernels: Kernels) -> Result<Outputs, Error> {
        self.perform(|job| crate::run::run(job, kernels))
    }

    /// Measures `converted`, from this or any other converter, against the job's model on every sample.
    /// [`Report::check_limits`] then says whether it keeps the limits of the options.
    pub fn compare(&self, converted: &Model) -> Result<Report, Error> {
        self.perform(|job| crate::compare::compare(job, converted))
    }

    /// Runs the float model on one shard of the samples, and notes what its tensors hold.
    pub fn calibrate(&self, shard: Shard) -> Result<Statistics, Error> {
        self.perform(|job| crate::statistics::calibrate(job, shard))
    }

    /// Refuses, before the work, paths that [`Job::write_files`] would refuse after it.
    #[doc(hidden)]
    pub fn check_destinations(&self, paths: &[PathBuf]) -> Result<(), Error> {
        files::check_destinations(paths.iter().map(PathBuf::as_path), &self.inputs()).map_err(Error)
    }

    /// Writes files, such as a report and a recipe: all of them whole or none, and never over one that the job reads.
    #[doc(hidden)]
    pub fn write_files(&self, contents: &[(&Path, &[u8])]) -> Result<(), Error> {
        files::save(contents, &self.inputs()).map_err(Error)
    }

    /// Does `work` on the job's own threads, with its recipe applied.
    fn perform<T: Send>(&self, work: impl FnOnce(&Job) -> Result<T> + Send) -> Result<T, Error> {
        // As much as a main thread has: parsers recurse, within their limits.
        const STACK_BYTES: usize = 8 << 20;
        let job = self.clone().options(self.options.resolved().map_err(Error)?);
        if !is_language_model(&job.model) {
            job.options.check_for_graph().map_err(Error)?;
        }
        let pool = rayon::ThreadPoolBuilder::new().num_threads(job.options.threads.unwrap_or(0));
        let pool = pool.stack_size(STACK_BYTES).build().map_err(|error| {
            Error(quantize_graph::Error::io(format!("cannot start threads: {error}")).help("use fewer, with --threads"))
        })?;
        pool.install(|| work(&job)).map_err(Error)
    }

    /// The validation samples, however they were given.
    pub(crate) fn validation_data(&self) -> Data {
        let mut data = self.validation.clone();
        self.options.validation.iter().for_each(|argument| data.add_argument(argument.as_os_str()));
        data
    }

    /// The files and folders that the job reads.
    pub(crate) fn inputs(&self) -> Vec<PathBuf> {
        let validation = self.validation_data();
        let paths = self.data.paths().chain(validation.paths()).chain(self.options.paths());
        paths.cloned().chain(self.model.files()).collect()
    }
}
