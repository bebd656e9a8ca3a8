//! The pipeline: prepare, quantize, write, then read back and check.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bytes::Bytes;
use quantize_converter::{self as converter, CArray, ExportOptions};
use quantize_graph::{Error, Graph, Result};
use quantize_quantizer::{self as quantizer, Progress, Quantized, Samples, Settings, Technique, spread};

use crate::pipeline::Prepared;
use crate::report::{Pair, Process, RaisedLayer, poor_accuracy};
use crate::samples::Catalog;
use crate::{Inspection, Job, Microcontroller, Model, Options, Report, Rule, Statistics, Warning, files};

/// How many samples check a result, where the quantizer set none aside.
const CHECK_SAMPLES: usize = 16;

/// A converted model, and what is known about it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversion {
    /// What the conversion did, and what it cost in accuracy.
    pub report: Report,
    model: Bytes,
    recipe: String,
    inputs: Vec<PathBuf>,
}

impl Conversion {
    /// Puts a conversion together again, as after its parts were sent to another process.
    #[doc(hidden)]
    pub fn from_parts(model: Vec<u8>, report: Report, recipe: String) -> Self {
        Self { report, model: model.into(), recipe, inputs: Vec::new() }
    }

    /// The content of the `.tflite` file.
    pub fn model(&self) -> &[u8] {
        &self.model
    }

    /// The text of a recipe that gives the same model from the same samples, without searching again.
    pub fn recipe(&self) -> &str {
        &self.recipe
    }

    /// Writes the model whole or not at all, and never over a file that the job read.
    ///
    /// A path that ends in `.cc`, `.cpp` or `.c` gets the model as a C array, and a header beside it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), crate::Error> {
        let mut staged = files::Staged::default();
        let mut stage = |(path, bytes): (PathBuf, Cow<'_, [u8]>)| {
            files::check_destination(&path, &self.inputs).and_then(|()| staged.add(&path, &bytes))
        };
        let result = self.files(path.as_ref()).and_then(|files| files.into_iter().try_for_each(&mut stage));
        result.and_then(|()| staged.commit()).map_err(crate::Error)
    }

    /// The files that saving to `path` writes.
    pub(crate) fn files(&self, path: &Path) -> Result<Vec<(PathBuf, Cow<'_, [u8]>)>> {
        let Some(header_path) = header_of(path) else { return Ok(vec![(path.to_owned(), self.model().into())]) };
        let CArray { source, header } =
            CArray::new(&path.file_stem().unwrap_or_default().to_string_lossy(), &self.model)?;
        Ok(vec![(path.to_owned(), source.into_bytes().into()), (header_path, header.into_bytes().into())])
    }
}

/// The header that goes with `path`, if that names C or C++ source.
pub(crate) fn header_of(path: &Path) -> Option<PathBuf> {
    matches!(path.extension()?.to_str()?, "cc" | "cpp" | "c").then(|| path.with_extension("h"))
}

pub(crate) fn convert(job: &Job) -> Result<Conversion> {
    let start = Instant::now();
    let Job { options, watcher, .. } = job;
    let saved = options.stats.as_ref().map(Statistics::open).transpose().map_err(|error| error.0)?;
    let statistics = job.statistics.as_deref().or(saved.as_ref()).filter(|_| options.needs_ranges());

    let mut prepared = Prepared::new(job, statistics, statistics.is_some())?;
    let mut settings = options.settings(&prepared.graph)?;
    settings.statistics = statistics.map(|statistics| statistics.for_model(&mut prepared, watcher)).transpose()?;
    let Prepared { float: mut model, graph, mut samples, reference, ops_fused, mut warnings, .. } = prepared;
    if let Some(samples) = samples.as_mut().filter(|_| options.labels.is_some()) {
        samples.label(&graph, options)?;
    }

    let given = samples.as_ref().map(|samples| samples as &dyn Samples);
    let mut quantized = quantize(&graph, given, &settings, job)?;
    warnings.append(&mut quantized.warnings);
    converter::avoid_runtime_faults(&mut quantized.graph)?;
    warnings.extend(converter::check_target(&quantized.graph, settings.target, settings.runtime)?);

    watcher.begin("writing", 0);
    let float = std::mem::replace(&mut model.graph, std::mem::take(&mut quantized.graph));
    let bytes = Bytes::from(converter::export(&model, &ExportOptions { strip_traces: options.strip_traces })?);
    let result = Model::from_bytes(bytes.clone());
    let written = result.import(&Options::default(), &Catalog::default()).map_err(unreadable)?.graph;
    watcher.advance()?;

    let mut report = Report::new(Inspection::of(&job.model, &float)?, Inspection::of(&result, &written)?);
    if let Some(samples) = &samples {
        let checked = match &quantized.check_samples[..] {
            [] => spread(samples.count(), CHECK_SAMPLES),
            chosen => chosen.to_vec(),
        };
        let pair = Pair::in_order(&float, &written, options);
        report.measure_outputs(&pair, samples, &checked, watcher)?;
        reference.bound_figures(&mut report.outputs);
        if options.labels.is_some() {
            report.measure_accuracy(&pair, samples, watcher)?;
        }
        for (output, &sqnr) in report.outputs.iter_mut().zip(quantized.minmax_sqnr.iter().flatten()) {
            output.set_minmax_sqnr(sqnr);
        }
        check_reached(&report, options)?;
        if job.measures_layers || (report.is_poor(options) && !float.is_large()) {
            // The written graph may have lost its traces. Two runs are enough to name the worst layers.
            let pair = Pair::in_order(&quantized.float_graph, &model.graph, options);
            let runs = if job.measures_layers { &checked[..] } else { &checked[..checked.len().min(2)] };
            report.measure_layers(&pair, samples, runs, watcher)?;
        }
    }
    report.process = Some(Process {
        scheme: options.scheme(),
        ops_fused,
        samples: statistics.map_or(samples.map_or(0, |samples| samples.len()), |saved| saved.samples() as usize),
        held_out: quantized.held_out,
        steps: quantized.steps.iter().map(|step| step.name().to_owned()).collect(),
        raised: quantized.raised.iter().map(RaisedLayer::of).collect(),
        microcontroller: Microcontroller::of(&model.graph, settings.target),
        seconds: start.elapsed().as_secs_f64(),
    });
    report.advise(options);
    warnings.extend(poor_accuracy(&report, options));
    report.warnings = Warning::all(warnings);
    Ok(Conversion { report, model: bytes, recipe: replay(options, &quantized).to_recipe(), inputs: job.inputs() })
}

/// Ops that were added for equalization's sake stay only if the guard keeps equalization.
fn quantize(graph: &Graph, samples: Option<&dyn Samples>, settings: &Settings, job: &Job) -> Result<Quantized> {
    // A rule that selects by op would match the added ops, and miss those that they replace.
    let may_add_ops = job.options.rules.iter().all(|rule| rule.op.is_none());
    let freed = samples
        .filter(|_| may_add_ops)
        .map(|samples| quantizer::free_gates(graph, samples, settings, &job.watcher))
        .transpose()?;
    if let Some(freed) = freed.flatten() {
        let quantized = quantizer::quantize(&freed, samples, &job.options.settings(&freed)?, &job.watcher)?;
        if quantized.steps.contains(&Technique::Equalization) {
            return Ok(quantized);
        }
    }
    quantizer::quantize(graph, samples, settings, &job.watcher)
}

/// The search measures a form of the model; what counts is the written one against the source.
fn check_reached(report: &Report, options: &Options) -> Result<()> {
    match report.worst_output().zip(options.min_sqnr).filter(|(worst, wanted)| worst.sqnr < wanted - 0.1) {
        Some((worst, wanted)) => {
            let message =
                format!("{wanted} dB is out of reach: the best is {:.1} dB for output {}", worst.sqnr, worst.name);
            Err(Error::new(quantize_graph::ErrorKind::Accuracy, message).help("ask for less, or use --scheme float16"))
        }
        None => Ok(()),
    }
}

fn unreadable(error: Error) -> Error {
    Error {
        details: error.details,
        ..Error::internal(format!("the converted model does not read back: {}", error.message))
    }
}

/// Options that state what the search for precisions chose, in place of that search.
fn replay(options: &Options, quantized: &Quantized) -> Options {
    let rules = options.rules.iter().cloned().chain(quantized.raised.iter().map(Rule::raising)).collect();
    Options { scheme: Some(options.scheme()), min_sqnr: None, rules, ..options.clone() }
}
