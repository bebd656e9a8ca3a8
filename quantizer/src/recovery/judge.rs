//! Scores a plan against the float model, on samples that nothing was fitted to.

use itertools::Itertools;
use quantize_engine::{Kernels, Program};
use quantize_graph::{Graph, Op, Result, Tensor, ValueId};
use rayon::prelude::*;

use crate::calibration::is_activation;
use crate::lower::lower;
use crate::plan::{Plan, joined_parts};
use crate::qdq::insert_qdq;
use crate::sensitivity::Goal;
use crate::{Progress, Samples};

/// Larger tensors are compared on evenly spaced elements, which bounds the judge's memory.
const MOST_ELEMENTS: usize = 1 << 18;

/// Signal to noise ratios in decibels.
#[derive(Clone, Debug)]
pub(crate) struct Score {
    /// Of each output, as the user is told.
    pub outputs: Vec<f64>,
    /// For each output, the mean over the parts that it is joined from, so that large numbers in
    /// one part hide no loss in another.
    pub parts: Vec<f64>,
    /// The one figure to steer by: the mean of `parts`, with softmaxes softened.
    pub overall: f64,
    /// The noise of all outputs and their parts together, each as a share of its signal.
    pub noise: f64,
}

impl Score {
    /// For no noise at all.
    pub const BEST: f64 = 140.0;
}

/// A part of an output.
struct Probe {
    output: usize,
    value: ValueId,
    /// The logits, if the part is a softmax.
    logits: Option<ValueId>,
}

pub(crate) struct Judge<'a> {
    samples: &'a dyn Samples,
    indices: Vec<usize>,
    progress: &'a dyn Progress,
    probes: Vec<Probe>,
    /// For each sample: the outputs, then each probe's value, then the softened logits.
    expected: Vec<Vec<Vec<f32>>>,
}

impl<'a> Judge<'a> {
    pub fn new(
        graph: &Graph,
        samples: &'a dyn Samples,
        indices: Vec<usize>,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let probe = |output, value| {
            let softmax = graph.producer(value).filter(|maker| maker.op == Op::Softmax { beta: 1.0 });
            Probe {
                output,
                value,
                logits: softmax.map(|softmax| softmax.input(0)).filter(|&logits| is_activation(graph, logits)),
            }
        };
        let parts = graph
            .outputs()
            .iter()
            .enumerate()
            .flat_map(|(output, port)| joined_parts(graph, port.value).into_iter().map(move |part| (output, part)));
        // The size of an error in a class's number means nothing, so its scores stand in for it.
        let scores = |part| {
            graph
                .producer(part)
                .filter(|maker| matches!(maker.op, Op::ArgMax { .. } | Op::ArgMin { .. }))
                .map_or(part, |maker| maker.input(0))
        };
        let probes = parts
            .map(|(output, part)| (output, scores(part)))
            .filter(|&(_, part)| is_activation(graph, part))
            .map(|(output, part)| probe(output, part))
            .collect();
        let mut judge = Self { samples, indices, progress, probes, expected: Vec::new() };
        let outputs = graph.outputs().iter().map(|port| port.value).chain(judge.taps());
        let tapped = graph.cut_at(&outputs.map(|value| (String::new(), value)).collect_vec())?;
        judge.expected = judge.run(&tapped, Kernels::Reference, judge.indices.len(), |_, readings| readings)?;
        Ok(judge)
    }

    /// Each part of an output counts by its own signal, as in a [`Score`].
    pub fn goals(&self, graph: &Graph) -> Vec<Goal> {
        let parts = self.probes.iter().map(|probe| probe.output).counts();
        let goal = |(position, probe): (usize, &Probe)| {
            let readings = self.expected.iter().map(|sample| &sample[graph.outputs().len() + position]);
            let squares = readings.flatten().filter(|value| value.is_finite()).map(|&value| f64::from(value).powi(2));
            let (sum, count) = squares.fold((0.0, 0.0), |(sum, count), square| (sum + square, count + 1.0));
            let signal = sum / count * (graph.ty(probe.value).elements() * parts[&probe.output]) as f64;
            Goal {
                value: probe.logits.unwrap_or(probe.value),
                signal: Some(signal as f32),
                is_logits: probe.logits.is_some(),
            }
        };
        self.probes.iter().enumerate().map(goal).collect()
    }

    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// `graph` is the one that the judge was made for, or an equalized form of it.
    pub fn score(&self, graph: &Graph, plan: &Plan) -> Result<Score> {
        self.score_on(graph, plan, self.indices.len())
    }

    /// Scores on the first `count` samples only.
    pub fn score_on(&self, graph: &Graph, plan: &Plan, count: usize) -> Result<Score> {
        let quantized = lower(&insert_qdq(graph, plan, &self.taps().collect_vec())?)?;
        let energies = self.run(&quantized, plan.kernels, count, |sample, readings| {
            readings
                .iter()
                .zip(&self.expected[sample])
                .map(|(got, expected)| signal_and_noise(expected, got))
                .collect_vec()
        })?;
        let sqnr = |reading: usize| {
            let [signal, noise] = [0, 1].map(|which| energies.iter().map(|sample| sample[reading][which]).sum::<f64>());
            if noise == 0.0 { Score::BEST } else { (10.0 * (signal / noise).log10()).clamp(-Score::BEST, Score::BEST) }
        };
        let count = graph.outputs().len();
        let outputs = (0..count).map(sqnr).collect_vec();
        let mut softened = count + self.probes.len()..;
        let plain = (count..count + self.probes.len()).map(sqnr).collect_vec();
        let steering = self
            .probes
            .iter()
            .zip(&plain)
            .map(|(probe, &plain)| probe.logits.and_then(|_| softened.next()).map_or(plain, sqnr))
            .collect_vec();
        let by_output = |figures: &[f64]| {
            let first_part = |output| self.probes.partition_point(|probe| probe.output < output);
            let parts = |output| &figures[first_part(output)..first_part(output + 1)];
            (0..count).map(|output| mean(parts(output)).unwrap_or(outputs[output])).collect_vec()
        };
        let noise = steering.iter().chain(&outputs).map(|sqnr| 10f64.powf(-sqnr / 10.0)).sum();
        Ok(Score {
            noise,
            parts: by_output(&plain),
            overall: mean(&by_output(&steering)).unwrap_or(Score::BEST),
            outputs,
        })
    }

    fn taps(&self) -> impl Iterator<Item = ValueId> {
        self.probes.iter().map(|probe| probe.value).chain(self.probes.iter().filter_map(|probe| probe.logits))
    }

    fn run<T: Send>(
        &self,
        graph: &Graph,
        kernels: Kernels,
        count: usize,
        digest: impl Fn(usize, Vec<Vec<f32>>) -> T + Sync,
    ) -> Result<Vec<T>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        let program = Program::new(graph, kernels)?;
        let first_logits = graph.outputs().len() - self.probes.iter().filter(|probe| probe.logits.is_some()).count();
        let read = |(position, tensor): (usize, &Tensor)| {
            if position < first_logits { thinned(&tensor.to_f32()) } else { thinned(&softened(tensor)) }
        };
        let indices = &self.indices[..count.min(self.indices.len())];
        let share = indices.len().div_ceil(rayon::current_num_threads()).max(1);
        let digests = indices.par_iter().enumerate().with_min_len(share).map_init(
            || program.session(),
            |session, (sample, &index)| {
                let inputs = self
                    .samples
                    .get(index)?
                    .into_iter()
                    .zip(graph.inputs())
                    .map(|(tensor, port)| as_type(tensor, graph.ty(port.value)));
                let results = session.run(&inputs.collect_vec())?;
                self.progress.poll()?;
                Ok(digest(sample, results.iter().enumerate().map(read).collect()))
            },
        );
        digests.collect()
    }
}

/// A float sample as an integer input takes it.
pub(super) fn as_type(sample: Tensor, ty: &quantize_graph::TensorType) -> Tensor {
    if sample.ty() == ty { sample } else { Tensor::quantize(ty.clone(), &sample.to_f32()) }
}

fn thinned(values: &[f32]) -> Vec<f32> {
    // A prime stride falls in step with no axis.
    let stride = [1, 7, 31, 211, 2003].into_iter().find(|stride| values.len() / stride <= MOST_ELEMENTS);
    values.iter().copied().step_by(stride.unwrap_or(10_007)).collect()
}

/// The cube roots of the probabilities. The probabilities themselves move on only the few samples
/// that the model is unsure of, which is too little to steer by.
fn softened(logits: &Tensor) -> Vec<f32> {
    const LEAST_LOG: f32 = -10.0;
    let mut values = logits.to_f32().into_owned();
    for row in values.chunks_mut(logits.shape().last().map_or(1, |&width| width.max(1))) {
        let peak = row.iter().copied().fold(f32::MIN, f32::max);
        let log_total = peak + row.iter().map(|logit| (logit - peak).exp()).sum::<f32>().ln();
        row.iter_mut().for_each(|logit| *logit = ((*logit - log_total).max(LEAST_LOG) / 3.0).exp());
    }
    values
}

fn signal_and_noise(expected: &[f32], got: &[f32]) -> [f64; 2] {
    let finite = expected.iter().zip(got).filter(|(expected, _)| expected.is_finite());
    finite.fold([0.0; 2], |[signal, noise], (&expected, &got)| {
        let error = if got.is_finite() { got - expected } else { f32::MAX };
        [signal + f64::from(expected).powi(2), noise + f64::from(error).powi(2)]
    })
}

fn mean(figures: &[f64]) -> Option<f64> {
    (!figures.is_empty()).then(|| figures.iter().sum::<f64>() / figures.len() as f64)
}
