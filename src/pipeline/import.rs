//! The first half of the pipeline, which converting and calibrating share: import, bind samples, simplify.

use std::collections::BTreeMap;

use quantize_converter::{self as converter, Format, PassOptions};
use quantize_graph::{Error, Graph, Result, Warning};
use quantize_quantizer::{Progress, Samples};

use super::plausibility::{self, Given};
use super::simplify::{Checked, Simplifier};
use super::verify::Reference;
use crate::samples::{Catalog, SampleSet};
use crate::statistics::model_hash;
use crate::{Job, Options, Statistics};

pub(crate) struct Prepared {
    /// Simplified, held against `reference`, and what the result is measured against.
    pub float: converter::Model,
    /// The same function, readied for the quantizer.
    pub graph: Graph,
    /// In the layout of those two.
    pub samples: Option<SampleSet>,
    pub validation: Option<SampleSet>,
    pub reference: Reference,
    /// In the source's layout.
    pub input_shapes: BTreeMap<String, Vec<usize>>,
    /// Of the model, if statistics are made or used.
    pub hash: String,
    pub ops_fused: usize,
    pub warnings: Vec<Warning>,
}

impl Prepared {
    /// `needs_hash` asks for a pass over all of the weights.
    pub fn new(job: &Job, statistics: Option<&Statistics>, needs_hash: bool) -> Result<Self> {
        let Job { options, watcher, .. } = job;
        watcher.begin("reading the model", 0);
        let format = job.model.format()?;
        let mut catalog = Catalog::open(&job.data, options)?;
        catalog.known_shapes.extend(statistics.into_iter().flat_map(|statistics| statistics.input_shapes().clone()));
        let mut validation = Catalog::open(&job.validation_data(), options).map_err(about_validation)?;
        (catalog.is_beside_images, validation.is_beside_images) = (validation.has_images(), catalog.has_images());
        let gives_shapes = if job.data.is_empty() && statistics.is_none() { &validation } else { &catalog };
        let mut float = job.model.import(options, gives_shapes)?;
        let source = &float.graph;
        if format == Format::TfLite && source.value_ids().any(|value| source.ty(value).is_quantized()) {
            return Err(Error::model(format!("{} is already quantized", job.model.name())).help(
                "convert the float model that it was made from; `quantize inspect`, `run` and `compare` take this one",
            ));
        }
        let input_shapes =
            source.inputs().iter().map(|port| (port.name.clone(), source.shape(port.value).to_vec())).collect();
        let hash = if needs_hash { model_hash(&job.model, source) } else { String::new() };
        let mut warnings = std::mem::take(&mut float.warnings);
        warnings.extend(idle_columns(options, &[&catalog, &validation]));
        let samples = catalog.bind(source, options, &mut warnings)?;
        let given = Given { model: &float, samples: samples.as_ref(), statistics, takes_ranges: needs_hash };
        plausibility::check(&given, options, &mut warnings)?;
        let all = Options { samples: None, ..options.clone() };
        let validation = validation.bind(source, &all, &mut warnings).map_err(about_validation)?;
        if let Some(validation) = &validation {
            plausibility::check_validation(validation, &float, options, &mut warnings).map_err(about_validation)?;
        }
        watcher.advance()?;

        watcher.begin("simplifying", 0);
        let passes = PassOptions {
            channels_last: options.channels_last,
            target: options.target(),
            assume_sizable_norms: options.needs_ranges(),
            keep_tails: false,
        };
        let simplifier = Simplifier { job, catalog: &catalog, passes, scheme: Some(options.scheme().inner()) };
        let probes = samples.as_ref().or(validation.as_ref()).map(|samples| samples as &dyn Samples);
        let Checked { simplified, prepared: graph, reference } = simplifier.run(&mut float.graph, probes)?;
        warnings.extend(simplified.warnings);
        let [samples, validation] =
            [samples, validation].map(|set| set.map(|set| set.transposed(simplified.input_permutations.clone())));
        watcher.advance()?;
        let ops_fused = simplified.ops_fused;
        Ok(Self { float, graph, samples, validation, reference, input_shapes, hash, ops_fused, warnings })
    }

    /// Reads the labels, if there are any. They belong to the samples that check the result.
    pub fn label(&mut self, options: &Options) -> Result<Option<Warning>> {
        self.validation
            .as_mut()
            .or(self.samples.as_mut())
            .map_or(Ok(None), |samples| samples.label(&self.graph, options))
    }
}

/// A model to run on samples: a `.tflite` op for op, and any other simplified and checked.
pub(crate) struct Loaded {
    pub graph: Graph,
    pub samples: SampleSet,
    pub reference: Reference,
    pub warnings: Vec<Warning>,
}

impl Loaded {
    pub fn new(job: &Job, catalog: &Catalog) -> Result<Self> {
        let converter::Model { mut graph, mut warnings, .. } = job.model.import(&job.options, catalog)?;
        warnings.extend(idle_columns(&job.options, &[catalog]));
        let samples = catalog.bind_required(&graph, &job.options, &mut warnings)?;
        if job.model.format()? == Format::TfLite {
            return Ok(Self { graph, samples, reference: Reference::default(), warnings });
        }
        let simplifier = Simplifier { job, catalog, passes: PassOptions::default(), scheme: None };
        let Checked { simplified, reference, .. } = simplifier.run(&mut graph, Some(&samples))?;
        warnings.extend(simplified.warnings);
        Ok(Self { graph, samples, reference, warnings })
    }
}

fn idle_columns(options: &Options, catalogs: &[&Catalog]) -> Option<Warning> {
    let is_idle = !options.columns.is_empty() && !catalogs.iter().any(|catalog| catalog.has_tables());
    is_idle.then(|| Warning::new("--columns was not applied: it is for tables, and no samples are in one"))
}

fn about_validation(error: Error) -> Error {
    error.context("--validation")
}
