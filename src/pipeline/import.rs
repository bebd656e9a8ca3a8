//! The first stage: the model as its file has it, and samples that fit it.

use std::collections::BTreeMap;

use itertools::{Itertools, izip};
use quantize_converter::{Format, Module};
use quantize_graph::{Error, Graph, Result, SignatureId, State, Warning};
use quantize_quantizer::Progress;

use super::plausibility::{self, Given};
use super::signatures::{Opened, Signatures, about, about_validation};
use crate::samples::{Catalog, Fit, SampleSet, check_all_used};
use crate::statistics::model_hash;
use crate::{Job, Options, Statistics, app, states};

/// One signature.
pub(super) struct Imported {
    pub id: SignatureId,
    pub job: Job,
    pub literal: Module,
    /// In the source's layout.
    pub samples: Option<SampleSet>,
    pub validation: Option<SampleSet>,
    pub warnings: Vec<Warning>,
}

/// What ties statistics to their model.
#[derive(Clone, PartialEq)]
pub(crate) struct Fingerprint {
    /// Empty unless statistics are made or used.
    pub hash: String,
    /// In the source's layout.
    pub input_shapes: BTreeMap<String, Vec<usize>>,
}

impl Fingerprint {
    /// `needs_hash` asks for a pass over all of the weights.
    pub(super) fn of(signatures: &[Imported], needs_hash: bool) -> Self {
        let mut input_shapes = BTreeMap::new();
        for Imported { id, literal: Module { graph, .. }, .. } in signatures {
            input_shapes.extend(
                graph.visible_inputs().iter().map(|port| (id.qualified(&port.name), graph.shape(port.value).to_vec())),
            );
        }
        let hashes = signatures
            .iter()
            .filter(|_| needs_hash)
            .map(|Imported { job, literal, .. }| model_hash(&job.model, &literal.graph) + &app::mark(&job.options));
        Self { hash: hashes.dedup().join(" "), input_shapes }
    }
}

impl Imported {
    /// `takes_ranges` says that statistics are made or used.
    pub fn read_all(job: &Job, statistics: Option<&Statistics>, takes_ranges: bool) -> Result<Vec<Self>> {
        job.watcher.begin("reading the model", 0);
        let mut opened = Signatures::of(job, statistics)?.open_all(Err)?;
        let are_several = opened.len() > 1;
        opened.iter_mut().try_for_each(Opened::bring_samples_to_size)?;
        if are_several {
            // `--mean` and `--std` are then meant for the images, in whichever signature.
            let has_images = opened.iter().any(|it| it.catalog.has_images() || it.validation.has_images());
            share_out_samples(&mut opened)?;
            opened
                .iter_mut()
                .for_each(|it| [it.catalog.is_beside_images, it.validation.is_beside_images] = [has_images; 2]);
        }
        let bind = |opened: Opened| {
            let id = opened.id.clone();
            Self::bind(opened, statistics, takes_ranges)
                .map_err(|error| if are_several { about(&id, error) } else { error })
        };
        let all: Vec<_> = opened.into_iter().map(bind).try_collect()?;
        if are_several {
            check_fit_for_one_file(&all, &job.options)?;
        }
        job.watcher.advance().map(|()| all)
    }

    fn bind(opened: Opened, statistics: Option<&Statistics>, takes_ranges: bool) -> Result<Self> {
        let Opened { id, job, mut literal, catalog, validation, .. } = opened;
        let (source, options) = (&literal.graph, &job.options);
        if job.model.format()? == Format::TfLite && source.value_ids().any(|value| source.ty(value).is_quantized()) {
            return Err(Error::model(format!("{} is already quantized", job.model.name())).help(
                "convert the float model that it was made from; `quantize inspect`, `run` and `compare` take this one",
            ));
        }
        let mut warnings = std::mem::take(&mut literal.warnings);
        warnings.extend(idle_columns(options, &[&catalog, &validation]));
        let samples = bind_with_states(&catalog, &mut literal.graph, options, takes_ranges, &mut warnings)?;
        let given = Given { model: &literal, samples: samples.as_ref(), statistics, takes_ranges };
        plausibility::check(&given, options, &mut warnings)?;
        let all = Options { samples: None, ..options.clone() };
        let validation = validation.bind(&literal.graph, &all, &mut warnings).map_err(about_validation)?;
        if let Some(validation) = &validation {
            plausibility::check_validation(validation, &literal, options, &mut warnings).map_err(about_validation)?;
        }
        Ok(Self { id, job, literal, samples, validation, warnings })
    }
}

/// Samples that name no signature go to those that they fit.
fn share_out_samples(signatures: &mut [Opened]) -> Result<()> {
    let mut fits: [Vec<Fit>; 2] = Default::default();
    for Opened { literal, catalog, validation, are_own, .. } in signatures {
        for (catalog, is_own, fits) in izip!([catalog, validation], *are_own, &mut fits) {
            fits.extend((!is_own).then(|| catalog.keep_fitting(&literal.graph)));
        }
    }
    check_all_used(&fits[0]).and_then(|()| check_all_used(&fits[1]).map_err(about_validation))
}

fn check_fit_for_one_file(signatures: &[Imported], options: &Options) -> Result<()> {
    let has_state =
        |signature: &Imported| signature.literal.assigns_variables || !signature.literal.graph.states().is_empty();
    let message = if options.is_for_microcontroller() {
        "a microcontroller runs one signature, and the model would have several"
    } else if signatures.iter().any(has_state) {
        "the model has state and would have several signatures, which cannot share it"
    } else {
        return Ok(());
    };
    let keys =
        signatures.iter().filter_map(|signature| signature.job.options.signature.as_ref()).unique().collect_vec();
    let help = match &keys[..] {
        [] | [_] => "give --size one value".to_owned(),
        keys => format!("convert each on its own, with --signature and one of: {}", keys.iter().join(", ")),
    };
    Err(Error::options(message).help(help))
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
