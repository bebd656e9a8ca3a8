//! The pipeline: import, simplify, quantize, write, then read back and check.

use std::path::{Path, PathBuf};
use std::time::Instant;

use bytes::Bytes;
use quantize_converter::{self as converter, ExportOptions, Format, PassOptions};
use quantize_graph::{Error, Result};
use quantize_quantizer::{Progress, Quantized, Samples};

use crate::model::is_quantized;
use crate::report::{Pair, Process, RaisedLayer, poor_accuracy};
use crate::samples::{Catalog, spread};
use crate::{Inspection, Job, Model, Options, Report, Rule, Warning, files};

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
    /// The content of the `.tflite` file.
    pub fn model(&self) -> &[u8] {
        &self.model
    }

    /// The text of a recipe that gives the same model from the same samples, without searching again.
    pub fn recipe(&self) -> &str {
        &self.recipe
    }

    /// Writes the model whole or not at all, and never over a file that the job read.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), crate::Error> {
        files::save(path.as_ref(), &self.model, &self.inputs).map_err(crate::Error)
    }
}

pub(crate) fn convert(job: &Job) -> Result<Conversion> {
    let start = Instant::now();
    let Job { options, watcher, .. } = job;

    watcher.begin("Reading the model", 0);
    let format = job.model.format()?;
    let catalog = Catalog::open(&job.data)?;
    let mut model = job.model.import(options, &catalog)?;
    if format == Format::TfLite && is_quantized(&model.graph) {
        return Err(Error::model(format!("{} is already quantized", job.model.name())).help(
            "convert the float model that it was made from; `quantize inspect`, `run` and `compare` take this one",
        ));
    }
    let mut warnings = std::mem::take(&mut model.warnings);
    let samples = catalog.bind(&model.graph, options, &mut warnings)?;
    if let Some(samples) = &samples {
        warnings.extend(quantize_quantizer::check_input_scale(&model.graph, samples)?);
    }
    watcher.advance()?;

    watcher.begin("Simplifying", 0);
    let passes = PassOptions { channels_last: options.channels_last, target: options.target() };
    let simplified = converter::simplify(&mut model.graph, &passes)?;
    warnings.extend(simplified.warnings);
    let samples = samples.map(|samples| samples.transposed(simplified.input_permutations));
    let float = std::mem::take(&mut model.graph);
    watcher.advance()?;

    let given = samples.as_ref().map(|samples| samples as &dyn Samples);
    let mut prepared = float.clone();
    quantize_quantizer::prepare(&mut prepared, options.scheme().inner())?;
    let mut quantized = quantize_quantizer::quantize(&prepared, given, &options.settings(&prepared)?, watcher)?;
    warnings.append(&mut quantized.warnings);

    watcher.begin("Writing", 0);
    model.graph = std::mem::take(&mut quantized.graph);
    let bytes = Bytes::from(converter::export(&model, &ExportOptions { strip_traces: options.strip_traces })?);
    drop(model);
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
        report.measure(&pair, samples, &checked, watcher)?;
        for (output, &sqnr) in report.outputs.iter_mut().zip(quantized.minmax_sqnr.iter().flatten()) {
            output.set_minmax_sqnr(sqnr);
        }
    }
    report.process = Some(Process {
        scheme: options.scheme(),
        ops_fused: simplified.ops_fused,
        samples: samples.as_ref().map_or(0, |samples| samples.len()),
        held_out: quantized.held_out,
        steps: quantized.steps.iter().map(ToString::to_string).collect(),
        raised: quantized.raised.iter().map(RaisedLayer::of).collect(),
        seconds: start.elapsed().as_secs_f64(),
    });
    warnings.extend(poor_accuracy(&report, options));
    report.warnings = Warning::all(warnings);
    Ok(Conversion { report, model: bytes, recipe: replay(options, &quantized).to_recipe(), inputs: job.inputs() })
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
