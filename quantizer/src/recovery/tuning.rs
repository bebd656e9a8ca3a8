//! Chooses ranges by their effect on the outputs, for one stretch of the network after another.

use itertools::Itertools;
use quantize_graph::Result;

use super::Judge;
use super::search::{Choices, LEAST_GAIN, Search};
use crate::Technique;
use crate::calibration::{Observed, is_activation};
use crate::ranges::{Clipping, Ranges};

/// Each stretch costs a few runs of the whole model on the samples.
const STRETCHES: usize = 16;

impl Search<'_> {
    /// `judge` has fitting samples, so that the held-out ones can still tell whether it helped.
    pub(super) fn tuned(
        &self,
        mut choices: Choices,
        unclipped: &Ranges,
        histograms: &Observed,
        judge: &Judge<'_>,
    ) -> Result<Choices> {
        let (recovery, graph) = (self.recovery, choices.graph.clone());
        let score = |choices: &Choices| judge.score(&graph, &self.plan(choices)?).map(|score| score.overall);
        let options = [None, Some(8.0), Some(1.0)].map(|penalty| {
            unclipped.clone().clipped(&graph, histograms, penalty.map(|penalty| Clipping::Mse { penalty }))
        });

        let differs = |value: &_| is_activation(&graph, *value) && !options[0].agrees_with(&options[2], *value);
        let values = graph.value_ids().filter(differs).collect_vec();
        let stretches = values.chunks(values.len().div_ceil(STRETCHES).max(1));
        recovery.progress.begin("tuning ranges", stretches.len());
        let mut best = score(&choices)?;
        for stretch in stretches {
            for option in &options {
                if stretch.iter().all(|&value| choices.ranges.agrees_with(option, value)) {
                    continue;
                }
                let mut trial = choices.clone();
                stretch.iter().for_each(|&value| trial.ranges.copy(option, value));
                let scored = score(&trial)?;
                if scored > best + LEAST_GAIN {
                    (choices, best) = (trial.with_step(Technique::RangeSelection), scored);
                }
            }
            recovery.progress.advance()?;
        }
        Ok(choices)
    }
}
