//! The order in which techniques are tried, and the guard that keeps only those that help.

use std::collections::HashSet;
use std::sync::Arc;

use quantize_graph::{Graph, Node, Result};

use super::equalize::equalize;
use super::refit::{Budget, FittedLayer};
use super::sweep::sweep;
use super::{Judge, Recovery, Score};
use crate::calibration::{Detail, Observed, Observer};
use crate::cost::affordable_samples;
use crate::plan::{Plan, assign_precisions};
use crate::ranges::{Clipping, Ranges, Saturation, input_ranges};
use crate::samples::some_of;
use crate::{Effort, Precision, Settings, Technique};

/// The least that is worth a histogram or a second opinion.
const FEW_SAMPLES: usize = 20;

/// Each takes 24 kB on every thread.
const MOST_HISTOGRAMS: usize = 4096;

/// The weights of clipping errors that are tried, from mild to bold.
const PENALTIES: [f64; 2] = [24.0, 2.0];

/// Ranges that gain this many decibels differ enough for the layers to be worth fitting again.
const WORTH_REFITTING: f64 = 0.7;

/// Smaller gains, in decibels, are as likely to be chance.
pub(super) const LEAST_GAIN: f64 = 0.03;

/// Everything that a plan is made from.
#[derive(Clone)]
pub(crate) struct Choices {
    /// The float graph, perhaps equalized.
    pub graph: Arc<Graph>,
    pub(super) ranges: Ranges,
    /// By node index; empty if no layer was fitted.
    pub(super) layers: Arc<Vec<Option<FittedLayer>>>,
    pub steps: Vec<Technique>,
}

impl Choices {
    pub(super) fn with_step(mut self, step: Technique) -> Self {
        if !self.steps.contains(&step) {
            self.steps.push(step);
        }
        self
    }
}

/// One way to quantize the model, and how it scored.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub choices: Choices,
    pub plan: Plan,
    pub score: Score,
}

impl Candidate {
    /// The guard: a challenger has to be better on the held-out samples.
    fn beats(&self, other: &Self) -> bool {
        self.score.overall > other.score.overall + LEAST_GAIN
    }

    fn or_better(self, challenger: Self) -> Self {
        if challenger.beats(&self) { challenger } else { self }
    }
}

pub(super) struct Search<'s> {
    pub recovery: &'s Recovery<'s>,
    pub settings: &'s Settings,
    observed: Observed,
    precisions: Vec<Precision>,
    plain: Choices,
}

impl<'s> Search<'s> {
    pub fn new(recovery: &'s Recovery<'s>, settings: &'s Settings) -> Self {
        let observed = recovery.halves[0].clone().merged(&recovery.halves[1]);
        let ranges = Ranges::new(recovery.graph, &observed, Saturation::Exact);
        let precisions = assign_precisions(recovery.graph, &ranges, settings);
        let plain =
            Choices { graph: Arc::new(recovery.graph.clone()), ranges, layers: Arc::default(), steps: Vec::new() };
        Self { recovery, settings, observed, precisions, plain }
    }

    pub fn run(&self) -> Result<(Candidate, Score)> {
        let (method, is_thorough) = (self.settings.method, self.settings.effort == Effort::Best);
        if !self.recovery.holds_out {
            let ranges =
                self.plain.ranges.clone().clipped(&self.plain.graph, &self.observed, method.and_then(Clipping::of));
            let only = self.judged(Choices { ranges, ..self.plain.clone() })?;
            return Ok((only.clone(), only.score));
        }
        let minmax = self.judged(self.plain.clone())?;
        let baseline = minmax.score.clone();
        let mut best = match method.and_then(Clipping::of) {
            Some(_) => self.judged(self.as_forced(self.plain.clone())?)?,
            None => minmax,
        };
        if !self.precisions.contains(&Precision::Int8) {
            let widened = self.fitted(self.informed(self.plain.clone(), &self.observed)?)?;
            return Ok((best.or_better(self.judged(widened)?), baseline));
        }

        // Fitting is the costly step, so the graph as it is only gets its turn if equalizing is in doubt.
        let mut starts = Vec::new();
        let mut is_in_doubt = true;
        if let Some((equalized, observed)) = self.equalized() {
            let unfitted = self.judged(self.informed(equalized, &observed)?)?;
            is_in_doubt = unfitted.score.overall <= best.score.overall;
            starts.push(unfitted.choices.clone());
            best = best.or_better(unfitted);
        }
        if is_in_doubt {
            starts.push(self.informed(self.plain.clone(), &self.observed)?);
        }
        for start in starts {
            best = best.or_better(self.judged(self.fitted(start)?)?);
        }
        if self.chooses_ranges() && self.precisions.len() <= MOST_HISTOGRAMS {
            best = self.with_best_ranges(best, is_thorough)?;
        }
        Ok((best, baseline))
    }

    fn chooses_ranges(&self) -> bool {
        self.settings.method.is_none()
            && self.settings.needs_ranges()
            && self.settings.allows(Technique::RangeSelection)
    }

    fn equalized(&self) -> Option<(Choices, Observed)> {
        if !self.settings.allows(Technique::Equalization) {
            return None;
        }
        let pinned: HashSet<_> =
            self.settings.overrides.iter().filter(|rule| rule.range.is_some()).flat_map(|rule| &rule.nodes).collect();
        // A pinned range is in the source's units.
        let is_free = |node: &Node| !pinned.contains(&node.id);
        let is_int8 = |node: &Node| self.precisions[node.id.index()] == Precision::Int8;
        let (graph, observed) =
            equalize(&self.plain.graph, &self.recovery.halves, &self.plain.ranges, is_free, is_int8)?;
        Some((Choices { graph: Arc::new(graph), ..self.plain.clone() }.with_step(Technique::Equalization), observed))
    }

    /// Takes ranges from `observed`, and from what is known of their consumers and of the inputs.
    fn informed(&self, choices: Choices, observed: &Observed) -> Result<Choices> {
        let Recovery { samples, fitting, .. } = self.recovery;
        if !self.chooses_ranges() {
            return self
                .as_forced(Choices { ranges: Ranges::new(&choices.graph, observed, Saturation::Exact), ..choices });
        }
        let mut ranges = Ranges::new(&choices.graph, observed, Saturation::Smooth);
        for (input, range) in input_ranges(&choices.graph, &ranges, *samples, fitting)? {
            ranges.choose(input, range);
        }
        Ok(Choices { ranges, ..choices }.with_step(Technique::RangeSelection))
    }

    /// Applies the user's `--method`, which no guard overrules.
    fn as_forced(&self, choices: Choices) -> Result<Choices> {
        let Some(clipping) = self.settings.method.and_then(Clipping::of).filter(|_| self.settings.needs_ranges())
        else {
            return Ok(choices);
        };
        let ranges = choices.ranges.clone().clipped(&choices.graph, &self.histograms(&choices.graph)?, Some(clipping));
        Ok(Choices { ranges, ..choices }.with_step(Technique::RangeSelection))
    }

    /// Clipping pays a little on every sample and costs a lot on a rare one, which the held-out few may
    /// not include. So it must also convince a second judge, with more samples, where that is affordable.
    fn with_best_ranges(&self, unclipped: Candidate, is_thorough: bool) -> Result<Candidate> {
        let (start, histograms) = (unclipped.choices.clone(), self.histograms(&unclipped.choices.graph)?);
        let Recovery { graph, samples, fitting, progress, .. } = self.recovery;
        let count = if is_thorough { self.many_samples() } else { affordable_samples(graph) };
        let second =
            Judge::new(graph, *samples, some_of(fitting, if count < FEW_SAMPLES { 0 } else { count }), *progress)?;

        let (before, mut best, mut second_opinion) = (unclipped.score.overall, unclipped, None);
        for penalty in PENALTIES {
            let ranges = start.ranges.clone().clipped(&start.graph, &histograms, Some(Clipping::Mse { penalty }));
            let challenger = self.judged(Choices { ranges, ..start.clone() }.with_step(Technique::RangeSelection))?;
            if challenger.score.overall < best.score.overall - 0.1 {
                break;
            }
            if !second.indices().is_empty() && challenger.beats(&best) {
                let opinion =
                    |candidate: &Candidate| second.score(&start.graph, &candidate.plan).map(|score| score.overall);
                let (held, challenging) = (second_opinion.map_or_else(|| opinion(&best), Ok)?, opinion(&challenger)?);
                if challenging <= held {
                    break;
                }
                second_opinion = Some(challenging);
            }
            best = best.or_better(challenger);
        }
        if is_thorough {
            let tuned = self.tuned(best.choices.clone(), &start.ranges, &histograms, &second)?;
            best = best.or_better(self.judged(tuned)?);
        }
        if best.score.overall > before + if is_thorough { 0.0 } else { WORTH_REFITTING } {
            best = best.clone().or_better(self.judged(self.fitted(best.choices)?)?);
        }
        Ok(best)
    }

    /// How many samples to take where more are better, but not needed.
    fn many_samples(&self) -> usize {
        let affordable = affordable_samples(self.recovery.graph);
        if self.settings.effort == Effort::Best {
            (4 * affordable).clamp(2 * FEW_SAMPLES, 256)
        } else {
            affordable.max(FEW_SAMPLES)
        }
    }

    fn histograms(&self, graph: &Graph) -> Result<Observed> {
        let Recovery { samples, fitting, progress, .. } = self.recovery;
        let indices = some_of(fitting, self.many_samples());
        progress.begin("choosing ranges", indices.len());
        Observer::new(graph, Detail::Histograms)?.observe(*samples, &indices, *progress)
    }

    fn fitted(&self, choices: Choices) -> Result<Choices> {
        if !self.settings.allows(Technique::BiasCorrection) {
            return Ok(choices);
        }
        let Recovery { samples, fitting, progress, .. } = self.recovery;
        let plan = self.plan(&Choices { layers: Arc::default(), ..choices.clone() })?;
        let layers = sweep(&choices.graph, &plan, *samples, fitting, &Budget::of(self.settings), *progress)?;
        let taken = [
            (layers.iter().any(Option::is_some), Technique::BiasCorrection),
            (layers.iter().flatten().any(|layer| layer.is_refitted), Technique::WeightRefit),
        ];
        let choices = Choices { layers: Arc::new(layers), ..choices };
        Ok(taken
            .into_iter()
            .filter(|(is_taken, _)| *is_taken)
            .fold(choices, |choices, (_, step)| choices.with_step(step)))
    }

    pub fn plan(&self, choices: &Choices) -> Result<Plan> {
        let fitted =
            |node: &Node| choices.layers.get(node.id.index())?.as_ref().map(|layer| (&layer.weights, &layer.bias[..]));
        Plan::new(&choices.graph, &self.precisions, &choices.ranges, self.settings, &fitted)
    }

    fn judged(&self, choices: Choices) -> Result<Candidate> {
        self.recovery.progress.begin("judging", 0);
        let plan = self.plan(&choices)?;
        let score = self.recovery.judge.score(&choices.graph, &plan)?;
        Ok(Candidate { choices, plan, score })
    }
}
