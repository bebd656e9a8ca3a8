//! The first stage: the model as its file has it, and samples that fit it.

use std::collections::BTreeMap;

use quantize_converter::{Format, Module};
use quantize_graph::{Error, Result, Warning};
use quantize_quantizer::Progress;

use super::plausibility::{self, Given};
use crate::samples::{Catalog, SampleSet};
use crate::statistics::model_hash;
use crate::{Job, Options, Statistics};

pub(crate) struct Imported {
    pub(super) literal: Module,
    pub(super) catalog: Catalog,
    /// In the source's layout.
    pub(super) samples: Option<SampleSet>,
    pub(super) validation: Option<SampleSet>,
    pub fingerprint: Fingerprint,
    pub(super) warnings: Vec<Warning>,
}

/// What ties statistics to their model.
#[derive(Clone, PartialEq)]
pub(crate) struct Fingerprint {
    /// Empty unless statistics are made or used.
    pub hash: String,
    /// In the source's layout.
    pub input_shapes: BTreeMap<String, Vec<usize>>,
}

impl Imported {
    /// `needs_hash` asks for a pass over all of the weights.
    pub fn read(job: &Job, statistics: Option<&Statistics>, needs_hash: bool) -> Result<Self> {
        let Job { options, watcher, .. } = job;
        watcher.begin("reading the model", 0);
        let format = job.model.format()?;
        let mut catalog = Catalog::open(&job.data, options)?;
        catalog.known_shapes.extend(statistics.into_iter().flat_map(|statistics| statistics.input_shapes().clone()));
        let mut validation = Catalog::open(&job.validation_data(), options).map_err(about_validation)?;
        (catalog.is_beside_images, validation.is_beside_images) = (validation.has_images(), catalog.has_images());
        let gives_shapes = if job.data.is_empty() && statistics.is_none() { &validation } else { &catalog };
        let mut literal = job.model.import(options, gives_shapes)?;
        let source = &literal.graph;
        if format == Format::TfLite && source.value_ids().any(|value| source.ty(value).is_quantized()) {
            return Err(Error::model(format!("{} is already quantized", job.model.name())).help(
                "convert the float model that it was made from; `quantize inspect`, `run` and `compare` take this one",
            ));
        }
        let input_shapes =
            source.inputs().iter().map(|port| (port.name.clone(), source.shape(port.value).to_vec())).collect();
        let hash = if needs_hash { model_hash(&job.model, source) } else { String::new() };
        let mut warnings = std::mem::take(&mut literal.warnings);
        warnings.extend(idle_columns(options, &[&catalog, &validation]));
        let samples = catalog.bind(source, options, &mut warnings)?;
        let given = Given { model: &literal, samples: samples.as_ref(), statistics, takes_ranges: needs_hash };
        plausibility::check(&given, options, &mut warnings)?;
        let all = Options { samples: None, ..options.clone() };
        let validation = validation.bind(source, &all, &mut warnings).map_err(about_validation)?;
        if let Some(validation) = &validation {
            plausibility::check_validation(validation, &literal, options, &mut warnings).map_err(about_validation)?;
        }
        watcher.advance()?;
        Ok(Self { literal, catalog, samples, validation, fingerprint: Fingerprint { hash, input_shapes }, warnings })
    }
}

pub(super) fn idle_columns(options: &Options, catalogs: &[&Catalog]) -> Option<Warning> {
    let is_idle = !options.columns.is_empty() && !catalogs.iter().any(|catalog| catalog.has_tables());
    is_idle.then(|| Warning::new("--columns was not applied: it is for tables, and no samples are in one"))
}

fn about_validation(error: Error) -> Error {
    error.context("--validation")
}
