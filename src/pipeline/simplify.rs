//! The second stage: the model simplified, and held against the one that was imported.

use quantize_converter::{Format, Module};
use quantize_graph::{Graph, Result, Warning};
use quantize_passes::{self as passes, PassOptions, Simplified};
use quantize_quantizer::{Progress, Samples, Settings};

use super::import::{Imported, idle_columns};
use super::plausibility::refusal;
use super::verify::{Mismatch, Reference, Replay, check};
use crate::samples::{Catalog, SampleSet};
use crate::{Job, Options};

pub(crate) struct Verified {
    /// It knows no target yet.
    pub simplified: Graph,
    /// That, without the ops that the target lacks. It is held against `reference`, and the result is measured against it.
    pub float: Module,
    /// In the layout of those two.
    pub samples: Option<SampleSet>,
    pub validation: Option<SampleSet>,
    pub reference: Reference,
    pub ops_fused: usize,
    pub warnings: Vec<Warning>,
}

impl Verified {
    pub fn new(job: &Job, imported: Imported, settings: &Settings) -> Result<Self> {
        let Imported { literal: mut float, catalog, samples, validation, mut warnings, .. } = imported;
        job.watcher.begin("simplifying", 0);
        let options = PassOptions {
            channels_last: job.options.channels_last,
            assume_sizable_norms: settings.needs_ranges(),
            keep_tails: false,
        };
        let simplifier = Simplifier { job, catalog: &catalog, options, settings: Some(settings) };
        let probes = samples.as_ref().or(validation.as_ref()).map(|samples| samples as &dyn Samples);
        let (Rewritten { simplified, expanded, done }, reference) =
            simplifier.run(std::mem::take(&mut float.graph), probes)?;
        float.graph = expanded;
        warnings.extend(done.warnings);
        let [samples, validation] =
            [samples, validation].map(|set| set.map(|set| set.transposed(done.input_permutations.clone())));
        job.watcher.advance()?;
        Ok(Self { simplified, float, samples, validation, reference, ops_fused: done.ops_fused, warnings })
    }

    /// Reads the labels, if there are any. They belong to the samples that check the result.
    pub fn label(&mut self, options: &Options) -> Result<()> {
        if let Some(samples) = self.validation.as_mut().or(self.samples.as_mut()) {
            self.warnings.extend(samples.label(&self.float.graph, options)?);
        }
        Ok(())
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
        let Module { graph, mut warnings, .. } = job.model.import(&job.options, catalog)?;
        warnings.extend(idle_columns(&job.options, &[catalog]));
        let samples = catalog.bind_required(&graph, &job.options, &mut warnings)?;
        if job.model.format()? == Format::TfLite {
            return Ok(Self { graph, samples, reference: Reference::default(), warnings });
        }
        let simplifier = Simplifier { job, catalog, options: PassOptions::default(), settings: None };
        let (rewritten, reference) = simplifier.run(graph, Some(&samples))?;
        warnings.extend(rewritten.done.warnings);
        Ok(Self { graph: rewritten.simplified, samples, reference, warnings })
    }
}

struct Simplifier<'a> {
    job: &'a Job,
    catalog: &'a Catalog,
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

impl Simplifier<'_> {
    /// Rewrites `graph`, which is as imported, and holds the result against what it gave before.
    fn run(mut self, mut graph: Graph, samples: Option<&dyn Samples>) -> Result<(Rewritten, Reference)> {
        let mut warnings = Vec::new();
        let mut reference = Reference::of(&graph, samples, &mut warnings)?;
        // Some may have come from the samples, and not from the options.
        let states = graph.states().to_vec();
        loop {
            self.job.watcher.poll()?;
            let mut rewritten = self.rewrite(&mut graph)?;
            reference.follow_layout(&rewritten.done);
            let replay = Replay { import: &|| self.import(), rewrite: &|graph| self.rewrite(graph).map(drop) };
            let mismatch = check(&mut reference, &graph, &replay, &self.job.watcher)?;
            if mismatch.is_some() && !self.options.keep_tails {
                // The samples may have just shown that the faintest values matter.
                self.options.keep_tails = true;
                graph = self.import()?;
                states[graph.states().len()..].iter().for_each(|state| graph.add_state(state.clone()));
                continue;
            }
            warnings.extend(mismatch.map(|mismatch| self.refuse_or_warn(mismatch)).transpose()?);
            rewritten.done.warnings.extend(warnings);
            return Ok((rewritten, reference));
        }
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

    /// Reads the model again. Keeping the first copy would hold all its weights twice.
    fn import(&self) -> Result<Graph> {
        Ok(self.job.model.import(&self.job.options, self.catalog)?.graph)
    }
}
