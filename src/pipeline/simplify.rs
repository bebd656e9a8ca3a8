//! The second stage: a signature simplified, and held against the one that was imported.

use quantize_converter::{DeclaredInputs, Format, ImportOptions, MaskTrial, Module};
use quantize_graph::{Error, Graph, Result, SignatureId, Warning};
use quantize_passes::{self as passes, PassOptions, Simplified};
use quantize_quantizer::{Progress, Samples, Settings};

use super::import::{Imported, idle_columns};
use super::notices::unmeasured_notices;
use super::open_sizes::{OpenSizes, Probes};
use super::plausibility::refusal;
use super::signatures::Opened;
use super::verify::{Mismatch, Reference, Replay, check};
use crate::Job;
use crate::samples::SampleSet;

pub(crate) struct Verified {
    pub id: SignatureId,
    /// It knows no target yet.
    pub simplified: Graph,
    /// That, without the ops that the target lacks. It is held against `reference`, and the result is measured against it.
    pub float: Module,
    /// In the layout of those two.
    pub samples: Option<SampleSet>,
    pub validation: Option<SampleSet>,
    pub reference: Reference,
    pub(super) open_sizes: Option<OpenSizes>,
    pub ops_fused: usize,
    pub warnings: Vec<Warning>,
}

impl Verified {
    pub(super) fn new(imported: Imported, settings: &Settings, shared_layers: Vec<String>) -> Result<Self> {
        let Imported { id, job, literal: mut float, samples, validation, mut warnings } = imported;
        job.watcher.begin("simplifying", 0);
        let options = PassOptions {
            channels_last: job.options.is_channels_last(),
            assume_sizable_norms: settings.needs_ranges(),
            keep_tails: false,
            shared_layers,
        };
        let probes = Probes::find(&job, &float)?;
        warnings.extend(probes.as_ref().and_then(|probes| probes.warning.clone()));
        let simplifier = Simplifier::new(&job, &float, options, Some(settings));
        let checking = samples.as_ref().or(validation.as_ref()).map(|samples| samples as &dyn Samples);
        simplifier.check_masks(&float, checking)?;
        warnings.extend(unmeasured_notices(&float.graph));
        let (Rewritten { simplified, expanded, done }, reference, open_sizes) =
            simplifier.run(std::mem::take(&mut float.graph), checking, probes.as_ref())?;
        float.graph = expanded;
        if job.options.channels_last && !done.changes_layout() {
            warnings
                .push(Warning::new("--channels-last changes nothing: no input or output is a channels-first image"));
        }
        warnings.extend(done.warnings);
        let [samples, validation] =
            [samples, validation].map(|set| set.map(|set| set.transposed(done.input_permutations.clone())));
        job.watcher.advance()?;
        Ok(Self {
            id,
            simplified,
            float,
            samples,
            validation,
            reference,
            open_sizes,
            ops_fused: done.ops_fused,
            warnings,
        })
    }
}

/// A model to run on samples: a `.tflite` op for op, and any other simplified and checked.
pub(crate) struct Loaded {
    pub model: Module,
    pub samples: SampleSet,
    pub reference: Reference,
    pub warnings: Vec<Warning>,
}

impl Loaded {
    pub fn new(opened: &mut Opened) -> Result<Self> {
        opened.bring_samples_to_size()?;
        let (mut model, Opened { job, catalog, .. }) = (std::mem::take(&mut opened.literal), &*opened);
        let mut warnings = std::mem::take(&mut model.warnings);
        warnings.extend(idle_columns(&job.options, &[catalog]));
        let samples = catalog.bind_required(&model.graph, &job.options, &mut warnings)?;
        if job.model.format()? == Format::TfLite {
            return Ok(Self { model, samples, reference: Reference::default(), warnings });
        }
        let simplifier = Simplifier::new(job, &model, PassOptions::default(), None);
        simplifier.check_masks(&model, Some(&samples))?;
        let (rewritten, reference, _) = simplifier.run(std::mem::take(&mut model.graph), Some(&samples), None)?;
        warnings.extend(rewritten.done.warnings);
        Ok(Self { model: Module { graph: rewritten.simplified, ..model }, samples, reference, warnings })
    }
}

struct Simplifier<'a> {
    job: &'a Job,
    /// With the shapes that they were imported with.
    inputs: DeclaredInputs,
    options: PassOptions,
    /// Absent where the graph is only to be run.
    settings: Option<&'a Settings>,
}

/// What became of a literal graph.
struct Rewritten {
    simplified: Graph,
    expanded: Graph,
    done: Simplified,
}

impl<'a> Simplifier<'a> {
    fn new(job: &'a Job, literal: &Module, options: PassOptions, settings: Option<&'a Settings>) -> Self {
        Self { job, inputs: literal.declared_inputs.clone(), options, settings }
    }

    /// Rewrites `graph`, which is as imported, and holds the result against what it gave before. So it does at the other
    /// sizes of `probes`.
    fn run(
        mut self,
        mut graph: Graph,
        samples: Option<&dyn Samples>,
        probes: Option<&Probes<'_>>,
    ) -> Result<(Rewritten, Reference, Option<OpenSizes>)> {
        let mut warnings = Vec::new();
        let mut reference = Reference::of(&graph, samples, &mut warnings)?;
        // Some may have come from the samples, and not from the options.
        let states = graph.states().to_vec();
        loop {
            self.job.watcher.poll()?;
            let open_sizes = probes
                .zip(self.settings)
                .map(|(probes, settings)| OpenSizes::settle(probes, &self.options, settings))
                .transpose()?;
            let import = || match probes.zip(open_sizes.as_ref()) {
                Some((probes, open_sizes)) => Ok(open_sizes.in_step(&probes.example)),
                None => self.import(),
            };
            if probes.is_some() || self.options.keep_tails {
                graph = import()?;
                states[graph.states().len()..].iter().for_each(|state| graph.add_state(state.clone()));
            }
            let (mut rewritten, mut mismatch) = self.rewrite_and_check(&mut graph, &mut reference, &import)?;
            if let Some((probes, open_sizes)) = probes.zip(open_sizes.as_ref()).filter(|_| mismatch.is_none()) {
                mismatch = self.check_other_sizes(probes, open_sizes, &mut warnings)?;
            }
            if mismatch.is_some() && !self.options.keep_tails {
                // The samples may have just shown that the faintest values matter.
                self.options.keep_tails = true;
                continue;
            }
            warnings.extend(mismatch.map(|mismatch| self.refuse_or_warn(mismatch)).transpose()?);
            rewritten.done.warnings.extend(warnings);
            return Ok((rewritten, reference, open_sizes));
        }
    }

    /// `import` gives `graph` again.
    fn rewrite_and_check(
        &self,
        graph: &mut Graph,
        reference: &mut Reference,
        import: &dyn Fn() -> Result<Graph>,
    ) -> Result<(Rewritten, Option<Mismatch>)> {
        let rewritten = self.rewrite(graph)?;
        reference.follow_layout(&rewritten.done);
        let replay = Replay { import, rewrite: &|graph| self.rewrite(graph).map(drop) };
        Ok((rewritten, check(reference, graph, &replay, &self.job.watcher)?))
    }

    /// Against fresh imports that know nothing of open sizes.
    fn check_other_sizes(
        &self,
        probes: &Probes<'_>,
        open_sizes: &OpenSizes,
        warnings: &mut Vec<Warning>,
    ) -> Result<Option<Mismatch>> {
        for probe in probes.withheld() {
            let mut reference = Reference::of(&probes.fresh_import(probe)?, None, warnings)?;
            let import = || Ok(open_sizes.in_step(&probe.graph));
            if let (_, Some(mismatch)) = self.rewrite_and_check(&mut import()?, &mut reference, &import)? {
                return Ok(Some(mismatch));
            }
        }
        Ok(None)
    }

    /// Takes `graph` through every rewrite that must not change what it computes. On the way to integers, masks and the
    /// like are tamed on purpose. That is part of quantizing, and is measured with it.
    fn rewrite(&self, graph: &mut Graph) -> Result<Rewritten> {
        let mut done = passes::simplify(graph, &self.options)?;
        let simplified = graph.clone();
        if let Some(settings) = self.settings {
            done.warnings.extend(settings.expand_missing(graph)?);
        }
        let expanded = graph.clone();
        if let Some(settings) = self.settings.filter(|settings| !settings.needs_ranges()) {
            settings.expand_for_precisions(graph)?;
        }
        Ok(Rewritten { simplified, expanded, done })
    }

    /// `run` and `compare` have no scheme, and no `--allow-poor` to suggest.
    fn refuse_or_warn(&self, mismatch: Mismatch) -> Result<Warning> {
        match mismatch.into_error() {
            error if self.job.options.allow_poor => Ok(error.into()),
            error if self.settings.is_some() => Err(refusal(error)),
            error => Err(error),
        }
    }

    /// See [`MaskTrial`].
    fn check_masks(&self, literal: &Module, samples: Option<&dyn Samples>) -> Result<()> {
        if !literal.assigns_under_masks {
            return Ok(());
        }
        let exact = Reference::of(&self.import_for(Some(MaskTrial::Exact))?, samples, &mut Vec::new())?;
        if exact.is_met_by(&self.import_for(Some(MaskTrial::Padded))?) {
            return Ok(());
        }
        Err(Error::unsupported(
            "the model assigns under a mask, and the rows that masks select may depend on each other",
        )
        .help("write y[mask] = f(x[mask]) as where(mask, f(x), y) in the source"))
    }

    /// Reads the model again. Keeping the first copy would hold all its weights twice.
    fn import(&self) -> Result<Graph> {
        self.import_for(None)
    }

    fn import_for(&self, mask_trial: Option<MaskTrial>) -> Result<Graph> {
        let shape_hint =
            |name: &str, _: Option<&[Option<usize>]>| self.inputs.0[self.inputs.position(name)?].shape.clone();
        let base = ImportOptions { shape_hint: Some(&shape_hint), mask_trial, ..ImportOptions::default() };
        Ok(self.job.model.import_with(&self.job.options, base)?.graph)
    }
}
