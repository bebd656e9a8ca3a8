//! Scores a plan against the float model.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_engine::{Kernels, Program, Session};
use quantize_graph::{Error, Graph, Result, Tensor, TensorType, ValueId};
use rayon::prelude::*;

use crate::calibration::{Observed, Observer};
use crate::lower::lower;
use crate::measure::{BEST_DECIBELS, Figure, Measure, Reading, decibels, given_picks, noise_share};
use crate::plan::Plan;
use crate::qdq::insert_qdq;
use crate::sensitivity::Goal;
use crate::sensitivity::outputs::{OutputPart, goals, output_parts, thinned};
use crate::{Progress, Samples};

/// How a plan fares, in decibels.
#[derive(Clone, Debug)]
pub(crate) struct Score {
    /// The plain SQNR of each output, as the user is told.
    pub outputs: Vec<f64>,
    /// Each output by the measure of error.
    pub figures: Vec<Figure>,
    /// The one figure to steer by: the mean over outputs and their parts, with softmaxes softened.
    pub overall: f64,
    /// The noise of all outputs together, each as a share of its signal.
    pub noise: f64,
    /// The share of that noise that each sample has.
    shares: Vec<f64>,
}

impl Score {
    /// The standard error of the difference between two scores on the same samples, in decibels.
    pub fn chance_difference(&self, other: &Self) -> f64 {
        let squares: f64 = self.shares.iter().zip(&other.shares).map(|(own, theirs)| (own - theirs).powi(2)).sum();
        10.0 * (1.0 + squares.sqrt()).log10()
    }

    pub fn lowest_sqnr(&self) -> f64 {
        self.outputs.iter().copied().fold(BEST_DECIBELS, f64::min)
    }

    pub fn lowest_figure(&self) -> f64 {
        self.figures.iter().map(|figure| figure.decibels).fold(BEST_DECIBELS, f64::min)
    }
}

/// A model with state runs on its own state for this many frames before the one that is judged.
const LEAD_IN_FRAMES: usize = 48;

/// The float model's whole outputs are kept for the final check, if they fit in this.
const MOST_KEPT_BYTES: usize = 128 << 20;

/// What a graph takes beside the samples, or in their place.
#[derive(Default)]
struct Given {
    states: Vec<Vec<(usize, Tensor)>>,
    takes_picks: bool,
}

pub(crate) struct Judge<'a> {
    /// The form whose tensors the parts and the goals are.
    graph: Graph,
    samples: &'a dyn Samples,
    indices: Vec<usize>,
    progress: &'a dyn Progress,
    measure: Measure,
    parts: Vec<OutputPart>,
    goals: Vec<Goal>,
    /// These three are by sample: what the measure read, what the source picked, and the [`Judge::plain`] values.
    readings: Vec<Reading>,
    picks: Vec<Vec<Tensor>>,
    expected: Vec<Vec<Vec<f32>>>,
    /// The float model's whole outputs, by the index of their sample, until the final check takes them.
    outputs: HashMap<usize, Vec<Tensor>>,
}

impl<'a> Judge<'a> {
    pub fn new(
        graph: &Graph,
        samples: &'a dyn Samples,
        indices: Vec<usize>,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        Ok(Self::observing(graph, None, samples, indices, progress)?.0)
    }

    /// With an `observer` of `graph`, the same runs give the statistics of its samples.
    pub fn observing(
        graph: &Graph,
        observer: Option<&Observer<'_>>,
        samples: &'a dyn Samples,
        indices: Vec<usize>,
        progress: &'a dyn Progress,
    ) -> Result<(Self, Observed)> {
        let mut judge = Self {
            graph: graph.clone(),
            measure: Measure::new(graph, indices.len(), samples.batch())?,
            parts: output_parts(graph),
            samples,
            indices,
            progress,
            goals: Vec::new(),
            readings: Vec::new(),
            picks: Vec::new(),
            expected: Vec::new(),
            outputs: HashMap::new(),
        };
        let measured = judge.measure.tensors(graph);
        let (logits, parts) = (judge.logits(), judge.parts.iter().map(|part| part.value));
        let taps = measured.iter().chain(&logits).copied().chain(parts).collect_vec();
        let output_bytes: usize = graph.visible_outputs().iter().map(|port| graph.ty(port.value).bytes()).sum();
        let keeps_outputs = observer.is_some() && output_bytes * judge.indices.len() <= MOST_KEPT_BYTES;
        let digest = |results: &[Tensor]| {
            let (measured, taps) = results.split_at(measured.len());
            let (logits, parts) = taps.split_at(logits.len());
            let outputs = &measured[..graph.visible_outputs().len()];
            (
                judge.measure.read(measured),
                judge.measure.picks_among(measured),
                Self::plain(outputs, logits),
                keeps_outputs.then(|| outputs.to_vec()),
                parts.iter().map(thinned).collect(),
            )
        };
        let (observed, runs) = match observer {
            Some(observer) => observer.observe_and_read(samples, &judge.indices, &taps, digest, progress)?,
            None => {
                let tapped = graph.cut_at(&taps.iter().map(|&tap| (String::new(), tap)).collect_vec())?;
                let (count, given) = (judge.indices.len(), &Given::default());
                (
                    Observed::default(),
                    judge.run(&tapped, Kernels::Reference, count, given, |_, results| digest(results))?,
                )
            }
        };
        let (outputs, parts): (Vec<Option<_>>, Vec<Vec<Vec<f32>>>);
        (judge.readings, judge.picks, judge.expected, outputs, parts) = runs.into_iter().multiunzip();
        judge.outputs = judge.indices.iter().copied().zip(outputs.into_iter().flatten()).collect();
        judge.goals = goals(graph, &judge.parts, &parts);
        Ok((judge, observed))
    }

    /// Gives up the outputs that it kept, if they are what `graph` computes.
    pub fn take_outputs(&mut self, graph: &Graph) -> HashMap<usize, Vec<Tensor>> {
        let outputs = std::mem::take(&mut self.outputs);
        // Integer results depend on whose kernels round them.
        let is_float = graph.value_ids().all(|value| !graph.ty(value).is_quantized());
        if is_float && graph.is_same_computation(&self.graph) { outputs } else { HashMap::new() }
    }

    /// `graph` is any form of the one that the judge was made for, here and in the next two.
    pub fn goals_in(&self, graph: &Graph) -> Vec<Goal> {
        let goal = |goal: &Goal| Some(Goal { value: graph.counterpart(&self.graph, goal.value)?, ..*goal });
        self.goals.iter().filter_map(goal).collect()
    }

    pub fn score(&self, graph: &Graph, plan: &Plan) -> Result<Score> {
        self.score_on(graph, plan, self.indices.len())
    }

    /// Scores on the first `count` samples only.
    pub fn score_on(&self, graph: &Graph, plan: &Plan, count: usize) -> Result<Score> {
        let outputs = graph.visible_outputs().len();
        let logits: Option<Vec<_>> =
            self.logits().into_iter().map(|value| graph.counterpart(&self.graph, value)).collect();
        let logits = logits.ok_or_else(|| Error::internal("a rewrite lost the logits of an output"))?;
        let quantized = lower(&insert_qdq(graph, plan, &logits)?)?;
        let given = Given { states: self.own_states(&quantized, plan.kernels, count)?, takes_picks: false };
        let runs = self.run(&quantized, plan.kernels, count, &given, |sample, results| {
            let (outputs, logits) = (&results[..outputs], &results[graph.outputs().len()..]);
            let pairs = self.expected[sample].iter().zip(Self::plain(outputs, logits));
            (pairs.map(|(expected, got)| signal_and_noise(expected, &got)).collect_vec(), self.measure.read(outputs))
        })?;
        let (energies, mut readings): (Vec<_>, Vec<_>) = runs.into_iter().unzip();
        if self.measure.has_picks() {
            let probed = self.measure.probe_converted(&lower(&insert_qdq(graph, plan, &[])?)?)?;
            let probed =
                probed.ok_or_else(|| Error::internal("the quantized model does not pick as its source does"))?;
            readings =
                self.run(&probed, plan.kernels, count, &Given { takes_picks: true, ..given }, |_, results| {
                    self.measure.read(results)
                })?;
        }
        let sqnr = |place: usize| {
            let [signal, noise] = [0, 1].map(|which| energies.iter().map(|sample| sample[place][which]).sum());
            decibels(signal, noise)
        };
        let figures = self.measure.figures(&self.readings, &readings);
        let mut softened = (outputs..).map(sqnr);
        let mut steering = Vec::new();
        for (output, figure) in figures.iter().enumerate() {
            let parts = self.parts.iter().filter(|part| part.output == output);
            let parts = parts.map(|part| part.logits.and_then(|_| softened.next()).unwrap_or_else(|| figure.mean()));
            steering.push(mean(&parts.collect_vec()).unwrap_or_else(|| figure.mean()));
        }
        let noise = steering.iter().copied().map(noise_share).chain(figures.iter().map(Figure::noise)).sum();
        let overall = mean(&steering).unwrap_or(BEST_DECIBELS);
        Ok(Score {
            outputs: (0..outputs).map(sqnr).collect(),
            figures,
            overall,
            noise,
            shares: noise_shares(&energies),
        })
    }

    /// For each sample, the states that `quantized` comes to by itself over the frames before it, by the places of their inputs.
    fn own_states(&self, quantized: &Graph, kernels: Kernels, count: usize) -> Result<Vec<Vec<(usize, Tensor)>>> {
        let states = quantized.states();
        if states.is_empty() {
            return Ok(Vec::new());
        }
        let program = Program::new(quantized, kernels)?;
        let lead_in = |session: &mut Session<'_>, &index: &usize| {
            let mut outputs: Option<Vec<Tensor>> = None;
            let frames = self.samples.lead_in(index, LEAD_IN_FRAMES)?.into_iter().chain([self.samples.get(index)?]);
            let mut frames = frames.map(|frame| as_inputs(frame, quantized)).peekable();
            let mut inputs = Vec::new();
            while let Some(frame) = frames.next() {
                inputs = frame;
                outputs.iter().for_each(|outputs| quantized.feed_back(states, outputs, &mut inputs));
                outputs = frames.peek().map(|_| session.run(&inputs)).transpose()?;
            }
            self.progress
                .poll()
                .map(|()| states.iter().map(|state| (state.input, inputs[state.input].clone())).collect())
        };
        self.indices[..count.min(self.indices.len())].par_iter().map_init(|| program.session(), lead_in).collect()
    }

    fn logits(&self) -> Vec<ValueId> {
        self.parts.iter().filter_map(|part| part.logits).collect()
    }

    /// The values whose plain SQNR is taken.
    fn plain(outputs: &[Tensor], logits: &[Tensor]) -> Vec<Vec<f32>> {
        outputs.iter().map(thinned).chain(logits.iter().map(|logits| thinned(&softened(logits)))).collect()
    }

    fn run<T: Send>(
        &self,
        graph: &Graph,
        kernels: Kernels,
        count: usize,
        given: &Given,
        digest: impl Fn(usize, &[Tensor]) -> T + Sync,
    ) -> Result<Vec<T>> {
        let program = Program::new(graph, kernels)?;
        let indices = &self.indices[..count.min(self.indices.len())];
        let share = indices.len().div_ceil(rayon::current_num_threads()).max(1);
        let digests = indices.par_iter().enumerate().with_min_len(share).map_init(
            || program.session(),
            |session, (sample, &index)| {
                let mut inputs = as_inputs(self.samples.get(index)?, graph);
                for (input, state) in given.states.get(sample).into_iter().flatten() {
                    inputs[*input] = state.clone();
                }
                if given.takes_picks {
                    inputs.extend(given_picks(graph, &self.picks[sample]));
                }
                let results = session.run(&inputs)?;
                self.progress.poll()?;
                Ok(digest(sample, &results))
            },
        );
        digests.collect()
    }
}

fn as_inputs(sample: Vec<Tensor>, graph: &Graph) -> Vec<Tensor> {
    sample.into_iter().zip(graph.inputs()).map(|(tensor, port)| as_type(tensor, graph.ty(port.value))).collect()
}

/// A float sample as an integer input takes it.
pub(super) fn as_type(sample: Tensor, ty: &TensorType) -> Tensor {
    if sample.ty() == ty { sample } else { Tensor::quantize(ty.clone(), &sample.to_f32()) }
}

/// The cube roots of the probabilities. The probabilities themselves move on only the few samples
/// that the model is unsure of, which is too little to steer by.
fn softened(logits: &Tensor) -> Tensor {
    const LEAST_LOG: f32 = -10.0;
    let mut values = logits.to_f32().into_owned();
    for row in values.chunks_mut(logits.shape().last().map_or(1, |&width| width.max(1))) {
        let peak = row.iter().copied().fold(f32::MIN, f32::max);
        let log_total = peak + row.iter().map(|logit| (logit - peak).exp()).sum::<f32>().ln();
        row.iter_mut().for_each(|logit| *logit = ((*logit - log_total).max(LEAST_LOG) / 3.0).exp());
    }
    Tensor::vector(values)
}

fn signal_and_noise(expected: &[f32], got: &[f32]) -> [f64; 2] {
    let finite = expected.iter().zip(got).filter(|(expected, _)| expected.is_finite());
    finite.fold([0.0; 2], |[signal, noise], (&expected, &got)| {
        let error = if got.is_finite() { got - expected } else { f32::MAX };
        [signal + f64::from(expected).powi(2), noise + f64::from(error).powi(2)]
    })
}

/// For each sample, its mean share of the noise of each tensor. `energies` has a signal and a noise for each of both.
fn noise_shares(energies: &[Vec<[f64; 2]>]) -> Vec<f64> {
    let places = 0..energies.first().map_or(0, Vec::len);
    let totals = places.map(|place| energies.iter().map(|sample| sample[place][1]).sum::<f64>()).collect_vec();
    let share = |sample: &Vec<[f64; 2]>| {
        let noisy = sample.iter().zip(&totals).filter(|(_, total)| **total > 0.0);
        mean(&noisy.map(|([_, noise], total)| noise / total).collect_vec()).unwrap_or(0.0)
    };
    energies.iter().map(share).collect()
}

fn mean(figures: &[f64]) -> Option<f64> {
    (!figures.is_empty()).then(|| figures.iter().sum::<f64>() / figures.len() as f64)
}
