//! The first stage: the model as its file has it, and samples that fit it.

use std::collections::BTreeMap;

use itertools::Itertools;
use quantize_converter::{Format, Module};
use quantize_graph::{Error, Graph, Result, State, Warning};
use quantize_quantizer::Progress;

use super::plausibility::{self, Given};
use crate::samples::{Catalog, SampleSet};
use crate::statistics::model_hash;
use crate::{Job, Options, Statistics, states};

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
            source.visible_inputs().iter().map(|port| (port.name.clone(), source.shape(port.value).to_vec())).collect();
        let hash = if needs_hash { model_hash(&job.model, source) } else { String::new() };
        let mut warnings = std::mem::take(&mut literal.warnings);
        warnings.extend(idle_columns(options, &[&catalog, &validation]));
        let samples = bind_with_states(&catalog, &mut literal.graph, options, needs_hash, &mut warnings)?;
        let source = &literal.graph;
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

/// Where the samples leave a plain state at zero, it is carried as if `--state` had named it.
fn bind_with_states(
    catalog: &Catalog,
    graph: &mut Graph,
    options: &Options,
    takes_ranges: bool,
    warnings: &mut Vec<Warning>,
) -> Result<Option<SampleSet>> {
    let mut own_warnings = Vec::new();
    let samples = catalog.bind(graph, options, &mut own_warnings)?;
    let matter = takes_ranges || options.needs_ranges();
    let zeros =
        samples.as_ref().filter(|_| matter).map_or(Ok(Vec::new()), |samples| states::left_at_zero(graph, samples))?;
    let has_frames = zeros.len() + graph.states().len() < graph.inputs().len();
    if zeros.is_empty() || !has_frames {
        warnings.extend(own_warnings);
        return Ok(samples);
    }
    let spelled = states::spelled(graph, &zeros);
    if zeros.iter().all(|state| state.is_plain) {
        zeros.iter().for_each(|state| graph.add_state(State::of_app(graph, state.input, state.output)));
        let message =
            "the samples' states are all zero, so they were taken for frames in order, and the states carried";
        warnings.push(Warning::new(message).help(format!("say so with {spelled}, or give samples with real states")));
        return catalog.bind(graph, options, warnings);
    }
    let names = zeros.iter().map(|state| &graph.inputs()[state.input].name).sorted().join(", ");
    let fault = Error::data(format!(
        "{names} may be state, but is zero in every sample, so the model would fail on real states"
    ))
    .help(format!("name the outputs that are fed back, as with {spelled}, or give samples with real states"));
    warnings.extend(own_warnings);
    plausibility::refuse_or_warn(vec![fault], options, warnings).map(|()| samples)
}

pub(super) fn idle_columns(options: &Options, catalogs: &[&Catalog]) -> Option<Warning> {
    let is_idle = !options.columns.is_empty() && !catalogs.iter().any(|catalog| catalog.has_tables());
    is_idle.then(|| Warning::new("--columns was not applied: it is for tables, and no samples are in one"))
}

fn about_validation(error: Error) -> Error {
    error.context("--validation")
}
