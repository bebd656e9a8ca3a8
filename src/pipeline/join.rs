//! The third stage: all signatures as one graph, so that they are quantized together and go on sharing their weights.

use itertools::{Itertools, izip};
use quantize_graph::{Error, Graph, Result, Vetoes, Warning};
use quantize_quantizer::{Precision, Settings};

use super::import::{Fingerprint, Imported};
use super::sharing::layers_scaled_apart;
use super::signatures::about;
use super::simplify::Verified;
use crate::samples::SampleSet;
use crate::{Job, Options, OutputError, Statistics, app};

pub(crate) struct Joined {
    /// Their samples and warnings have moved here.
    pub signatures: Vec<Verified>,
    pub simplified: Graph,
    /// What the result is measured against: the signatures that have samples.
    pub float: Graph,
    /// For each signature, whether it is among those.
    is_checked: Vec<bool>,
    pub samples: Option<SampleSet>,
    pub validation: Option<SampleSet>,
    /// The job's, and what open sizes add to them.
    pub settings: Settings,
    pub fingerprint: Fingerprint,
    pub warnings: Vec<Warning>,
}

impl Joined {
    /// `takes_ranges` says that statistics are made or used.
    pub fn new(job: &Job, statistics: Option<&Statistics>, takes_ranges: bool) -> Result<Self> {
        let imported = Imported::read_all(job, statistics, takes_ranges)?;
        let (fingerprint, mut settings) = (Fingerprint::of(&imported, takes_ranges), job.options.settings());
        statistics.map(|statistics| statistics.for_model(&fingerprint)).transpose()?;
        let mut warnings = Vec::new();
        settings.selectors.splice(..0, app::pin_pixel_ranges(&imported[0].literal, &job.options, &mut warnings));
        let needs_samples = statistics.is_none() && (takes_ranges || settings.needs_ranges());
        let is_checked = check_coverage(&imported, needs_samples, &mut warnings)?;
        let (mut signatures, are_several) = (Vec::<Verified>::new(), imported.len() > 1);
        let shared_layers = layers_scaled_apart(&imported.iter().map(|it| &it.literal.graph).collect_vec())?;
        for (signature, shared_layers) in izip!(imported, shared_layers) {
            let id = signature.id.clone();
            let mut verified = Verified::new(signature, &settings, shared_layers)
                .map_err(|error| if are_several { about(&id, error) } else { error })?;
            warnings.append(&mut verified.warnings);
            signatures.push(verified);
        }

        let validation = SampleSet::joined(signatures.iter_mut().filter_map(|signature| signature.validation.take()));
        let are_usable = validation.is_none() || signatures.iter().all(|signature| signature.samples.is_some());
        let samples = SampleSet::joined(signatures.iter_mut().filter_map(|signature| signature.samples.take()))
            .filter(|_| are_usable);
        let mut simplified =
            Graph::joined(&signatures.iter().map(|signature| (&signature.id, &signature.simplified)).collect_vec())?;
        let open_sizes = signatures.iter().filter_map(|signature| signature.open_sizes.as_ref()).collect_vec();
        let settings = settings.raising(
            open_sizes.iter().flat_map(|open| &open.float_layers).map(|name| (name.as_str(), Precision::Float32)),
        );
        if !open_sizes.is_empty() {
            let mut vetoes = Vetoes::default();
            open_sizes.iter().for_each(|open| vetoes.extend(&open.vetoes));
            simplified.keep_in_step(&vetoes);
        }
        let warnings = warnings.into_iter().unique_by(|warning| format!("{warning:?}")).collect();
        let mut joined = Self {
            signatures,
            simplified,
            float: Graph::new(),
            is_checked,
            samples,
            validation,
            settings,
            fingerprint,
            warnings,
        };
        joined.float = joined.join_checked(joined.signatures.iter().map(|signature| &signature.float.graph))?;
        Ok(joined)
    }

    /// Reads the labels, if there are any. They belong to the samples that check the first signature.
    pub fn label(&mut self, options: &Options) -> Result<()> {
        let first = izip!(&self.signatures, &self.is_checked).find(|(_, is_checked)| **is_checked);
        if let Some((samples, (first, _))) = self.validation.as_mut().or(self.samples.as_mut()).zip(first) {
            self.warnings.extend(samples.label(&first.float.graph, options)?);
            if options.max_drop.is_some() {
                self.warnings.extend(samples.label_by_subfolders(&first.float.graph));
            }
        }
        Ok(())
    }

    /// Says what the first signature's inputs and outputs mean. Labels tell the order of classes, so they come first.
    pub fn describe(&mut self, options: &Options) -> Result<()> {
        if options.task.is_some() && self.signatures.len() > 1 {
            return Err(Error::options("MediaPipe runs a model of one signature, and this has several")
                .help("choose one with --signature"));
        }
        app::describe(&mut self.signatures[0].float, [self.validation.as_ref(), self.samples.as_ref()], options)
    }

    /// The samples that ranges and weights may be fitted to. Signatures share weights, so each must have some.
    pub fn fitted_samples(&self) -> Option<&SampleSet> {
        self.samples.as_ref().filter(|_| !self.is_checked.contains(&false))
    }

    /// Each signature of `graph`, which is a form of the simplified one.
    pub fn split(&self, graph: &Graph) -> Result<Vec<Graph>> {
        let (mut inputs, mut outputs) = (0..0, 0..0);
        let next = |Verified { simplified: own, .. }: &Verified| {
            (inputs, outputs) =
                (inputs.end..inputs.end + own.inputs().len(), outputs.end..outputs.end + own.outputs().len());
            graph.signature(inputs.clone(), outputs.clone(), own)
        };
        self.signatures.iter().map(next).collect()
    }

    /// Of one graph for each signature, joins those that have samples.
    pub fn join_checked<'g>(&self, graphs: impl Iterator<Item = &'g Graph>) -> Result<Graph> {
        let checked = izip!(&self.signatures, graphs, &self.is_checked).filter(|(.., is_checked)| **is_checked);
        Graph::joined(&checked.map(|(signature, graph, _)| (&signature.id, graph)).collect_vec())
    }

    /// A form of the simplified graph, without the signatures that have no samples.
    pub fn checked_part(&self, graph: &Graph) -> Result<Graph> {
        if self.is_checked.contains(&false) { self.join_checked(self.split(graph)?.iter()) } else { Ok(graph.clone()) }
    }

    /// Holds each signature's figures to what its own rewriting allows, and keeps the labels to the first.
    pub fn bound_figures(&self, mut outputs: &mut [OutputError]) {
        let checked = izip!(&self.signatures, &self.is_checked).filter(|(_, is_checked)| **is_checked);
        for (place, (signature, _)) in checked.enumerate() {
            let own = outputs.split_off_mut(..signature.float.graph.visible_outputs().len()).unwrap_or_default();
            signature.reference.bound_figures(own);
            own.iter_mut().filter(|_| place > 0).for_each(OutputError::forget_labels);
        }
    }
}

/// Which signatures the result is checked on. Without any samples, it is all and none.
fn check_coverage(signatures: &[Imported], needs_samples: bool, warnings: &mut Vec<Warning>) -> Result<Vec<bool>> {
    let lacking = |has: fn(&Imported) -> bool| {
        let keys = signatures
            .iter()
            .filter(|signature| !has(signature))
            .filter_map(|signature| signature.id.key.as_ref())
            .collect_vec();
        Some(keys).filter(|keys| !keys.is_empty() && signatures.iter().any(has))
    };
    let remedy = |option: &str, key: &str| {
        format!("give some with {option} {key}:INPUT=PATH, or choose the others with --signature")
    };
    if let Some(keys) = lacking(|signature| signature.validation.is_some()) {
        let message = format!("no validation samples fit the signature {}", keys.iter().join(", "));
        return Err(Error::data(message).help(remedy("--validation", keys[0])));
    }
    let Some(keys) = lacking(|signature| signature.samples.is_some()) else { return Ok(vec![true; signatures.len()]) };
    let (fault, help) = (format!("no samples fit the signature {}", keys.iter().join(", ")), remedy("--data", keys[0]));
    if needs_samples {
        return Err(Error::data(format!("{fault}, and its ranges need some")).help(help));
    }
    let is_validated = signatures[0].validation.is_some();
    let unchecked = if is_validated { "" } else { "it was not checked, and " };
    warnings.push(Warning::new(format!("{fault}, so {unchecked}the samples of the others only check them")).help(help));
    Ok(signatures.iter().map(|signature| is_validated || signature.samples.is_some()).collect())
}
