//! The order in which techniques are tried, and the guard that keeps only those that help.

use std::collections::HashMap;
use std::rc::Rc;

use quantize_graph::{Graph, Node, Result};

use super::balance::{Balance, Caution, Problem};
use super::equalize::{Classes, Rounding, equalize, reuse_dead_channels};
use super::refit::{Budget, FittedLayer};
use super::sweep::sweep;
use super::{Form, Recovery, Score};
use crate::calibration::{Detail, Observed, Observer};
use crate::plan::{Assignment, Plan};
use crate::range::Range;
use crate::ranges::{Clipping, Ranges, Saturation, input_ranges};
use crate::selectors::{Matchers, Overrides};
use crate::sensitivity::Influence;
use crate::{Effort, Partition, Precision, RUINED_BELOW, Scheme, Settings, Technique};

/// The magnitudes that no gain of equalization takes out of float16.
const SAFE_IN_FLOAT16: std::ops::Range<f32> = 0.05..1000.0;

/// The usual weights of errors, then the others that `--effort best` tries. Refitting removes part of the weights'.
const CAUTIONS: [Caution; 3] = [
    Caution { clipping: 1.0, weights: 0.5 },
    Caution { clipping: 6.0, weights: 1.0 },
    Caution { clipping: 0.3, weights: 0.25 },
];

/// How much more clipping counts where calibration stopped early, and so has seen fewer of the extremes.
const WARINESS_OF_UNSEEN: f32 = 2.0;
/// A gain in decibels that leaves no doubt.
const CLEAR_GAIN: f64 = 2.0;

/// A transformer with this figure has no need of int16, which takes time.
const AMPLE_FIGURE: f64 = 25.0;
/// What recovery can be hoped to add to min/max in a model whose trouble is its stream.
const MOST_RECOVERED: f64 = 8.0;
/// Smaller gains, in decibels, are as likely to be chance.
const LEAST_GAIN: f64 = 0.03;

/// Everything that a plan is made from.
#[derive(Clone)]
pub(crate) struct Choices {
    /// The float graph, perhaps equalized.
    pub graph: Rc<Graph>,
    pub assignment: Rc<Assignment>,
    ranges: Ranges,
    /// By node index; empty if no layer was fitted.
    layers: Rc<Vec<Option<FittedLayer>>>,
    pub steps: Vec<Technique>,
    /// What balancing knew of the graph, if it was balanced.
    pub(super) influence: Option<Rc<Influence>>,
}

impl Choices {
    /// `nodes` are of the form that it was made from, to which recovery adds ops.
    fn has_floats_among(&self, form: &Form, nodes: &[&Node]) -> bool {
        let own = |node: &&Node| self.graph.producer(self.graph.counterpart(&form.graph, node.output())?);
        nodes.iter().filter_map(own).any(|node| self.assignment.precisions[node.id.index()].integer_type().is_none())
    }

    fn with_step(mut self, step: Technique) -> Self {
        if !self.steps.contains(&step) {
            self.steps.push(step);
        }
        self
    }
}

/// One way to quantize the model.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub choices: Choices,
    pub plan: Plan,
}

impl Candidate {
    /// The plan of the same graph and ranges for other precisions, with its weights plainly rounded.
    pub fn replanned(&self, settings: &Settings) -> Result<Plan> {
        let Choices { graph, ranges, .. } = &self.choices;
        let overrides = Matchers::new(&settings.selectors, graph).resolve(graph);
        Plan::new(graph, &Assignment::new(graph, &overrides, &[], ranges, settings), ranges, settings, &|_| None)
    }
}

/// What a search gives. It has scores if it had rivals to compare.
#[derive(Clone)]
pub(crate) struct Found {
    pub candidate: Candidate,
    pub score: Option<Score>,
    pub score_of_minmax: Option<Score>,
}

#[derive(Clone)]
struct Judged {
    candidate: Candidate,
    score: Score,
}

impl Judged {
    /// The guard: a challenger has to be better on the held-out samples, and may not ruin one output for the rest.
    fn or_better(self, challenger: Self) -> Self {
        let (held, offered) = (self.score.lowest_figure(), challenger.score.lowest_figure());
        let decides_ruin = (held < RUINED_BELOW) != (offered < RUINED_BELOW) && (held - offered).abs() > CLEAR_GAIN;
        let is_better =
            if decides_ruin { offered > held } else { challenger.score.overall > self.score.overall + LEAST_GAIN };
        if is_better { challenger } else { self }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Search<'s, 'a> {
    pub recovery: &'s Recovery<'a>,
    pub form: &'s Form,
    pub overrides: &'s Overrides,
    pub settings: &'s Settings,
}

impl Search<'_, '_> {
    pub fn run(&self) -> Result<Found> {
        let (clipping, observed) = (self.settings.method.and_then(Clipping::of), &self.form.observed);
        let plain = self.plain(self.form);
        if !self.recovery.partition.holds_out() {
            let ranges = plain.ranges.clone().clipped(&plain.graph, observed, clipping);
            let candidate = self.planned(Choices { ranges, ..plain })?;
            return Ok(Found { candidate, score: None, score_of_minmax: None });
        }
        let minmax = self.judged(plain)?;
        let score_of_minmax = Some(minmax.score.clone());
        let Judged { candidate, score } = self.in_best_form(minmax)?;
        Ok(Found { candidate, score: Some(score), score_of_minmax })
    }

    /// The graph as it is or, if it has norms, with a transformer's wide stream.
    fn in_best_form(&self, minmax: Judged) -> Result<Judged> {
        let norms = self.form.free_norm_nodes(self.settings);
        if norms.is_empty() {
            return self.improved(minmax);
        }
        let has_float_norms = minmax.candidate.choices.has_floats_among(self.form, &norms);
        let is_promising = !has_float_norms && minmax.score.lowest_figure() >= RUINED_BELOW;
        let mut own = if is_promising { self.improved(minmax)? } else { minmax };
        if is_promising && (own.score.lowest_figure() >= AMPLE_FIGURE || self.settings.scheme != Scheme::Int8) {
            return Ok(own);
        }

        let form = &*self.form.with_wide_stream(self.recovery, self.settings)?;
        let overrides = &Matchers::new(&self.settings.selectors, &form.graph).resolve(&form.graph);
        let search = Search { form, overrides, ..*self };
        let wide = search.improved(search.judged(search.plain(form))?)?;
        let offered = wide.score.lowest_figure();
        if !is_promising && offered < AMPLE_FIGURE.min(own.score.lowest_figure() + MOST_RECOVERED) {
            own = self.improved(own)?;
        }
        // Floats are what the scheme is to do without, and int16 is only slower.
        let held = own.score.lowest_figure();
        let spares_floats =
            has_float_norms && !wide.candidate.choices.has_floats_among(form, &form.free_norm_nodes(self.settings));
        let needed = if spares_floats { AMPLE_FIGURE.min(held - CLEAR_GAIN) } else { held + CLEAR_GAIN };
        Ok(if offered >= needed { wide } else { own })
    }

    /// The best effort starts from the usual one's result, and leaves it only for a gain that chance does not explain.
    fn improved(&self, minmax: Judged) -> Result<Judged> {
        let usual = Settings { effort: Effort::Balanced, ..self.settings.clone() };
        let mut best = Search { settings: &usual, ..*self }.with_usual_effort(minmax)?;
        if self.settings.effort != Effort::Best {
            return Ok(best);
        }
        let plain = self.plain(self.form);
        for caution in CAUTIONS {
            let balanced = self.balanced(&plain, caution)?;
            let has_variants = balanced.is_some();
            let choices = balanced.map_or_else(|| self.informed(plain.clone(), &self.form.observed), Ok)?;
            let challenger = self.judged(self.fitted(choices)?)?;
            let chance = challenger.score.chance_difference(&best.score);
            let gain = challenger.score.overall - best.score.overall;
            if gain > chance {
                best = best.or_better(challenger);
            }
            if gain.abs() <= chance || !has_variants {
                break;
            }
        }
        Ok(best)
    }

    fn with_usual_effort(&self, minmax: Judged) -> Result<Judged> {
        let plain = minmax.candidate.choices.clone();
        let mut best = match self.settings.method.and_then(Clipping::of) {
            Some(_) => self.judged(self.as_forced(plain.clone())?)?,
            None => minmax,
        };
        let start = best.score.overall;
        if let Some(balanced) = self.balanced(&plain, CAUTIONS[0])? {
            best = best.or_better(self.judged(self.fitted(balanced)?)?);
        }
        // Fitting is the costly step, so the graph as it is only gets its turn if balancing is in doubt.
        if best.score.overall < start + CLEAR_GAIN {
            best = best.or_better(self.judged(self.fitted(self.informed(plain, &self.form.observed)?)?)?);
        }
        Ok(best)
    }

    /// The score of plain min/max.
    pub fn minmax(&self) -> Result<Score> {
        Ok(self.judged(self.plain(self.form))?.score)
    }

    fn plain(&self, form: &Form) -> Choices {
        let ranges = Ranges::new(&form.graph, &form.observed, Saturation::Exact);
        let assignment = Rc::new(Assignment::new(&form.graph, self.overrides, &form.is_wide, &ranges, self.settings));
        Choices {
            graph: form.graph.clone(),
            assignment,
            ranges,
            layers: Rc::default(),
            steps: form.steps.clone(),
            influence: None,
        }
    }

    fn chooses_ranges(&self) -> bool {
        self.settings.method.is_none()
            && self.settings.needs_ranges()
            && self.settings.allows(Technique::RangeSelection)
    }

    /// Equalizes channels and chooses ranges, as far as the settings allow either.
    fn balanced(&self, plain: &Choices, caution: Caution) -> Result<Option<Choices>> {
        let equalizes = self.settings.allows(Technique::Equalization);
        // Learned scales are int8 under any scheme, with no calibration to balance by.
        let is_calibrated = self.settings.needs_ranges() && plain.assignment.precisions.contains(&Precision::Int8);
        if !(is_calibrated && (equalizes || self.chooses_ranges())) {
            return Ok(None);
        }
        let frees_gates = equalizes && self.settings.scheme == Scheme::Int8;
        let form = if frees_gates { self.form.with_free_gates(self.recovery, self.overrides)? } else { self.form };
        let Some(sensitivity) = form.sensitivity(self.recovery, self.settings.effort)? else { return Ok(None) };
        let (graph, plain) = (&*form.graph, self.plain(form));
        let magnitude = |node: &Node| form.observed.of(node.output()).map_or(1.0, |seen| seen.range().magnitude());
        let has_room = |node: &Node| !self.settings.target.is_gpu() || SAFE_IN_FLOAT16.contains(&magnitude(node));
        let is_free = |node: &Node| equalizes && !self.overrides.pins(graph, node) && has_room(node);
        let classes = &Classes::new(graph, is_free);
        let precisions = &plain.assignment.precisions;
        let is_int8 = &|node: &Node| precisions[node.id.index()] == Precision::Int8;
        self.recovery.progress.begin("balancing channels and ranges", 0);
        let wariness = if self.recovery.has_settled_early() { WARINESS_OF_UNSEEN } else { 1.0 };
        let caution = Caution { clipping: wariness * caution.clipping, ..caution };
        let Balance { gains, ranges } =
            Problem { graph, classes, sensitivity, is_int8, caution }.solve(self.chooses_ranges());

        let (mut graph, observed) = equalize(graph, &form.observed, classes, &gains);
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
        let has_copies = reuse_dead_channels(&mut graph, &rounding, |node| is_free(node) && is_int8(node));
        let is_changed = has_copies || gains.iter().any(|&gain| gain != 1.0);
        let influence = Influence::new(sensitivity, &form.graph, |value, channel| gains[classes.of(value)[channel]]);
        let choices = Choices { graph: Rc::new(graph), influence: Some(Rc::new(influence)), ..plain.clone() };
        let choices = if is_changed { choices.with_step(Technique::Equalization) } else { choices };
        let mut choices = self.informed(choices, &observed)?;
        ranges.into_iter().for_each(|(value, range)| choices.ranges.choose(value, range));
        Ok(Some(choices))
    }

    /// Takes ranges from `observed`, and from what is known of their consumers and of the inputs.
    fn informed(&self, choices: Choices, observed: &Observed) -> Result<Choices> {
        let Partition { samples, fitting, .. } = &self.recovery.partition;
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
        let plan = self.plan(&Choices { layers: Rc::default(), ..choices.clone() })?;
        let layers = sweep(&choices.graph, &plan, *samples, fitting, &Budget::of(self.settings), *progress)?;
        let taken = [
            (layers.iter().any(Option::is_some), Technique::BiasCorrection),
            (layers.iter().flatten().any(|layer| layer.is_refitted), Technique::WeightRefit),
        ];
        let choices = Choices { layers: Rc::new(layers), ..choices };
        Ok(taken
            .into_iter()
            .filter(|(is_taken, _)| *is_taken)
            .fold(choices, |choices, (_, step)| choices.with_step(step)))
    }

    fn plan(&self, choices: &Choices) -> Result<Plan> {
        let fitted =
            |node: &Node| choices.layers.get(node.id.index())?.as_ref().map(|layer| (&layer.weights, &layer.bias[..]));
        Plan::new(&choices.graph, &choices.assignment, &choices.ranges, self.settings, &fitted)
    }

    fn planned(&self, choices: Choices) -> Result<Candidate> {
        Ok(Candidate { plan: self.plan(&choices)?, choices })
    }

    fn judged(&self, choices: Choices) -> Result<Judged> {
        let judge = self.recovery.judge()?;
        self.recovery.progress.begin("judging", 0);
        let candidate = self.planned(choices)?;
        let score = judge.score(&candidate.choices.graph, &candidate.plan)?;
        Ok(Judged { score, candidate })
    }
}
