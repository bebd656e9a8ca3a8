//! Lowers a figure that owes too much to the luck of a few samples, or to one way of rounding.

use quantize_engine::Kernels;
use quantize_graph::{DType, Graph, Result, Warning};
use quantize_quantizer::{Progress, is_quick};

use super::noise::Noise;
use super::outputs::tally;
use super::{Basis, Pair, Report};
use crate::samples::SampleSet;

/// In decibels. A smaller gap between two figures is common, and changes no decision.
const TELLING_GAP: f64 = 5.0;

impl Report {
    /// Holds the figures from the checked samples against those from all that the verdict rests on.
    pub(crate) fn allow_for_rare_errors(&mut self, basis: &Basis) -> Option<Warning> {
        let lowered = self.lower_to(&basis.noises)?;
        let message = "the held-out samples missed some large errors, so these figures count the fitted samples too";
        Some(Warning::new(message).listing(lowered).help("more samples give steadier figures"))
    }

    /// Holds the figures from the target's usual kernels against those from kernels that round otherwise. Only a quick
    /// model is run again: in a large one, a single op's rounding is one error among very many.
    pub(crate) fn allow_for_other_rounding(
        &mut self,
        mut pair: Pair<'_>,
        samples: &SampleSet,
        runs: &[usize],
        progress: &dyn Progress,
    ) -> Result<Vec<Warning>> {
        let mut warnings = Vec::new();
        if !is_quick(pair.source) || !has_int8_activations(pair.converted) {
            return Ok(warnings);
        }
        for (kernels, name) in [(Kernels::Reference, "the reference kernels"), (Kernels::NearerXnnpack, "XNNPACK")] {
            pair.kernels = kernels;
            progress.begin("confirming", runs.len());
            let noises: Vec<Noise> = tally(&pair, samples, runs, progress)?.iter().map(|total| total.noise).collect();
            let warning = Warning::new(format!("this model is sensitive to rounding, so these figures follow {name}"))
                .help("measure it on the device, or raise its precision with --min-sqnr");
            warnings.extend(self.lower_to(&noises).map(|lowered| warning.listing(lowered)));
        }
        Ok(warnings)
    }

    /// Gives each output its figures from `noises`, where those are far worse. Describes those outputs, if there are any.
    fn lower_to(&mut self, noises: &[Noise]) -> Option<Vec<String>> {
        let mut lowered = Vec::new();
        for (output, noise) in self.outputs.iter_mut().zip(noises) {
            if noise.sqnr() < output.sqnr - TELLING_GAP {
                lowered.push(format!("{}: {:.1} dB, in place of {:.1}", output.name, noise.sqnr(), output.sqnr));
                output.sqnr = noise.sqnr();
                output.max_error = output.max_error.max(noise.max_error);
                // It was measured the first way, so the two no longer compare.
                output.minmax_sqnr = None;
            }
        }
        (!lowered.is_empty()).then_some(lowered)
    }
}

fn has_int8_activations(graph: &Graph) -> bool {
    graph.nodes().flat_map(|node| &node.outputs).any(|&output| graph.ty(output).dtype == DType::I8)
}
