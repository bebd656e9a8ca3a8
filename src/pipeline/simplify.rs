//! Rewrites an imported graph, and checks that it still computes the same.

use quantize_converter::{self as converter, PassOptions, Simplified};
use quantize_graph::{Graph, Result, Warning};
use quantize_quantizer::{self as quantizer, Progress, Samples, Scheme};

use super::plausibility::refusal;
use super::verify::{Mismatch, Reference, Replay, check};
use crate::Job;
use crate::samples::Catalog;

pub(super) struct Simplifier<'a> {
    pub job: &'a Job,
    pub catalog: &'a Catalog,
    pub passes: PassOptions,
    /// Also readies the graph for this scheme.
    pub scheme: Option<Scheme>,
}

/// What became of a literal graph.
pub(super) struct Checked {
    pub simplified: Simplified,
    /// The simplified graph, readied for the scheme.
    pub prepared: Graph,
    pub reference: Reference,
}

impl Simplifier<'_> {
    /// Simplifies `graph`, which is as imported, and holds the result against what it gave before.
    pub fn run(mut self, graph: &mut Graph, samples: Option<&dyn Samples>) -> Result<Checked> {
        let mut warnings = Vec::new();
        let mut reference = Reference::of(graph, samples, &mut warnings)?;
        loop {
            self.job.watcher.poll()?;
            let mut simplified = converter::simplify(graph, &self.passes)?;
            let mut prepared = graph.clone();
            self.prepare(&mut prepared)?;

            reference.follow_layout(&simplified);
            let replay = Replay { import: &|| self.import(), rewrite: &|graph| self.rewrite_as_checked(graph) };
            let checked = if self.prepares_exactly() { &prepared } else { &*graph };
            let mismatch = check(&mut reference, checked, &replay, &self.job.watcher)?;
            if mismatch.is_some() && !self.passes.keep_tails {
                // The samples may have just shown that the faintest values matter.
                self.passes.keep_tails = true;
                *graph = self.import()?;
                continue;
            }
            warnings.extend(mismatch.map(|mismatch| self.refuse_or_warn(mismatch)).transpose()?);
            simplified.warnings.extend(warnings);
            return Ok(Checked { simplified, prepared, reference });
        }
    }

    /// `run` and `compare` have no scheme, and no `--allow-poor` to suggest.
    fn refuse_or_warn(&self, mismatch: Mismatch) -> Result<Warning> {
        match mismatch.into_error() {
            error if self.job.options.allow_poor => Ok(error.into()),
            error if self.scheme.is_some() => Err(refusal(error)),
            error => Err(error),
        }
    }

    /// Reads the model again. Keeping the first copy would hold all its weights twice.
    fn import(&self) -> Result<Graph> {
        Ok(self.job.model.import(&self.job.options, self.catalog)?.graph)
    }

    fn prepare(&self, graph: &mut Graph) -> Result<()> {
        self.scheme.map_or(Ok(()), |scheme| quantizer::prepare(graph, scheme, self.passes.target))
    }

    /// For integer activations, `prepare` tames masks and the like on purpose. That is part of quantizing, and is
    /// measured with it, against the checked graph.
    fn prepares_exactly(&self) -> bool {
        !matches!(self.scheme, Some(Scheme::Int8 | Scheme::Int16x8))
    }

    fn rewrite_as_checked(&self, graph: &mut Graph) -> Result<()> {
        converter::simplify(graph, &self.passes)?;
        if self.prepares_exactly() { self.prepare(graph) } else { Ok(()) }
    }
}
