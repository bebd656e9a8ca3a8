//! The order in which techniques are tried, and the guard that keeps only those that help.

use std::collections::HashMap;
use std::sync::Arc;

use quantize_graph::{Graph, Node, Result};

use super::balance::{Balance, Caution, Problem};
use super::equalize::{Classes, Rounding, equalize, twin_dead_channels};
use super::refit::{Budget, FittedLayer};
use super::sweep::sweep;
use super::{Recovery, Score};
use crate::calibration::{Detail, Observed, Observer};
use crate::plan::{Plan, assign_precisions};
use crate::ranges::{Clipping, Range, Ranges, Saturation, input_ranges};
use crate::{Effort, Partition, Precision, RUINED_BELOW, Settings, Technique};

/// The usual weights of errors, then the others that `--effort best` tries. Refitting removes part of the weights'.
const CAUTIONS: [Caution; 3] = [
    Caution { clipping: 1.0, weights: 0.5 },
    Caution { clipping: 6.0, weights: 1.0 },
    Caution { clipping: 0.3, weights: 0.25 },
];

/// A gain in decibels that leaves no doubt.
const CLEAR_GAIN: f64 = 2.0;

/// Smaller gains, in decibels, are as likely to be chance.
const LEAST_GAIN: f64 = 0.03;

/// Everything that a plan is made from.
#[derive(Clone)]
pub(crate) struct Choices {
    /// The float graph, perhaps equalized.
    pub graph: Arc<Graph>,
    ranges: Ranges,
    /// By node index; empty if no layer was fitted.
    layers: Arc<Vec<Option<FittedLayer>>>,
    pub steps: Vec<Technique>,
}

impl Choices {
    fn with_step(mut self, step: Technique) -> Self {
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
    /// The guard: a challenger has to be better on the held-out samples, and may not ruin one output for the rest.
    fn or_better(self, challenger: Self) -> Self {
        let (held, offered) = (self.score.lowest_figure(), challenger.score.lowest_figure());
        let decides_ruin = (held < RUINED_BELOW) != (offered < RUINED_BELOW) && (held - offered).abs() > CLEAR_GAIN;
        let is_better =
            if decides_ruin { offered > held } else { challenger.score.overall > self.score.overall + LEAST_GAIN };
        if is_better { challenger } else { self }
    }
}

pub(super) struct Search<'s> {
    recovery: &'s Recovery<'s>,
    settings: &'s Settings,
    pub precisions: Vec<Precision>,
    plain: Choices,
}

impl<'s> Search<'s> {
    pub fn new(recovery: &'s Recovery<'s>, settings: &'s Settings) -> Self {
        let ranges = Ranges::new(recovery.graph, &recovery.observed, Saturation::Exact);
        let precisions = assign_precisions(recovery.graph, &ranges, settings);
        let plain =
            Choices { graph: Arc::new(recovery.graph.clone()), ranges, layers: Arc::default(), steps: Vec::new() };
        Self { recovery, settings, precisions, plain }
    }

    pub fn run(&self) -> Result<(Candidate, Score)> {
        let (clipping, observed) = (self.settings.method.and_then(Clipping::of), &self.recovery.observed);
        if !self.recovery.partition.holds_out() {
            let ranges = self.plain.ranges.clone().clipped(&self.plain.graph, observed, clipping);
            let only = self.judged(Choices { ranges, ..self.plain.clone() })?;
            return Ok((only.clone(), only.score));
        }
        let minmax = self.judged(self.plain.clone())?;
        let baseline = minmax.score.clone();
        let mut best = match clipping {
            Some(_) => self.judged(self.as_forced(self.plain.clone())?)?,
            None => minmax,
        };
        let (start, is_thorough) = (best.score.overall, self.settings.effort == Effort::Best);
        for caution in CAUTIONS.into_iter().take(if is_thorough { CAUTIONS.len() } else { 1 }) {
            let Some(balanced) = self.balanced(caution)? else { break };
            best = best.or_better(self.judged(self.fitted(balanced)?)?);
        }
        // Fitting is the costly step, so the graph as it is only gets its turn if balancing is in doubt.
        if best.score.overall < start + CLEAR_GAIN {
            best = best.or_better(self.judged(self.fitted(self.informed(self.plain.clone(), observed)?)?)?);
        }
        Ok((best, baseline))
    }

    /// The score of plain min/max.
    pub fn minmax(&self) -> Result<Score> {
        Ok(self.judged(self.plain.clone())?.score)
    }

    fn chooses_ranges(&self) -> bool {
        self.settings.method.is_none()
            && self.settings.needs_ranges()
            && self.settings.allows(Technique::RangeSelection)
    }

    /// Equalizes channels and chooses ranges, as far as the settings allow either.
    fn balanced(&self, caution: Caution) -> Result<Option<Choices>> {
        let (graph, equalizes) = (self.recovery.graph, self.settings.allows(Technique::Equalization));
        // Learned scales are int8 under any scheme, with no calibration to balance by.
        let is_calibrated = self.settings.needs_ranges() && self.precisions.contains(&Precision::Int8);
        if !(is_calibrated && (equalizes || self.chooses_ranges())) {
            return Ok(None);
        }
        let Some(sensitivity) = self.recovery.sensitivity(self.settings.effort)? else { return Ok(None) };
        let pinned = self.settings.pinned_nodes();
        let is_free = |node: &Node| equalizes && !pinned.contains(&node.id);
        let classes = &Classes::new(graph, is_free);
        let is_int8 = &|node: &Node| self.precisions[node.id.index()] == Precision::Int8;
        self.recovery.progress.begin("balancing channels and ranges", 0);
        let Balance { gains, ranges } =
            Problem { graph, classes, sensitivity, is_int8, caution }.solve(self.chooses_ranges());

        let (mut graph, observed) = equalize(graph, &self.recovery.observed, classes, &gains);
        let chosen: HashMap<_, _> = ranges.iter().copied().collect();
        let rounding = Rounding {
            range: &|value| {
                chosen.get(&value).copied().or_else(|| Some(observed.of(value)?.range())).unwrap_or(Range::ALL)
            },
            amplifications: &|value| {
                let channels = sensitivity.amplifications(value).zip(classes.of(value));
                channels.map(|(amplification, &class)| amplification / gains[class].powi(2)).collect()
            },
        };
        let has_twins = twin_dead_channels(&mut graph, &rounding, |node| is_free(node) && is_int8(node));
        let is_changed = has_twins || gains.iter().any(|&gain| gain != 1.0);
        let steps = Vec::from_iter(is_changed.then_some(Technique::Equalization));
        let mut choices = self.informed(Choices { graph: Arc::new(graph), steps, ..self.plain.clone() }, &observed)?;
        ranges.into_iter().for_each(|(value, range)| choices.ranges.choose(value, range));
        Ok(Some(choices))
    }

    /// Takes ranges from `observed`, and from what is known of their consumers and of the inputs.
    fn informed(&self, choices: Choices, observed: &Observed) -> Result<Choices> {
        let Partition { samples, fitting, .. } = self.recovery.partition;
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

    fn histograms(&self, graph: &Graph) -> Result<Observed> {
        let Recovery { partition, progress, .. } = self.recovery;
        let indices = self.recovery.affordable(self.settings.effort);
        progress.begin("choosing ranges", indices.len());
        Observer::new(graph, Detail::Histograms)?.observe(partition.samples, &indices, *progress)
    }

    fn fitted(&self, choices: Choices) -> Result<Choices> {
        if !self.settings.allows(Technique::BiasCorrection) {
            return Ok(choices);
        }
        let Recovery { partition: Partition { samples, fitting, .. }, progress, .. } = self.recovery;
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

    fn plan(&self, choices: &Choices) -> Result<Plan> {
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
