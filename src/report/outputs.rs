//! Runs both models on the same samples, and compares their outputs.

use itertools::{Itertools, izip};
use quantize_graph::{Port, Result, Tensor};
use quantize_quantizer::{Progress, Samples};
use rayon::prelude::*;

use super::noise::Noise;
use super::{OutputError, Pair, Report};
use crate::samples::{SampleSet, class_count};

/// How many runs are held at once, per thread.
const RUNS_PER_THREAD: usize = 8;

#[derive(Clone, Default)]
struct Tally {
    noise: Noise,
    /// For a vector of scores, the source's and the converted model's top class of each sample.
    classes: Vec<[usize; 2]>,
}

impl Report {
    /// Fills in each output's error on the given `runs` of `samples`.
    pub(crate) fn measure_outputs(
        &mut self,
        pair: &Pair<'_>,
        samples: &SampleSet,
        runs: &[usize],
        progress: &dyn Progress,
    ) -> Result<()> {
        progress.begin("checking", runs.len());
        let programs = (!pair.source.is_large() || pair.judge.is_some()).then(|| pair.programs()).transpose()?;
        let compare = |run: usize, wanted: &[Tensor], got: &[Tensor]| -> Result<Vec<Tally>> {
            progress.advance()?;
            let tally = |(wanted, got)| Tally::of(wanted, got, samples.batch(), samples.len_of_run(run));
            Ok(wanted.iter().zip(&pair.source_outputs(got)?).map(tally).collect())
        };
        let mut totals = vec![Tally::default(); pair.source.outputs().len()];
        for runs in runs.chunks(RUNS_PER_THREAD * rayon::current_num_threads()) {
            let tallies: Result<Vec<_>> = match &programs {
                Some((source, converted)) => {
                    let sessions = || (source.session(), converted.session());
                    let tallies = runs.par_iter().map_init(sessions, |(source, converted), &run| {
                        let inputs = samples.get(run)?;
                        let wanted = pair.judge.as_ref().map_or_else(|| source.run(&inputs), |judge| judge(&inputs))?;
                        compare(run, &wanted, &converted.run(&pair.converted_inputs(&inputs)?)?)
                    });
                    tallies.collect()
                }
                None => {
                    let [wanted, got] = pair.run_by_node(runs.iter().map(|&run| samples.get(run)).try_collect()?)?;
                    izip!(runs, wanted, got).map(|(&run, wanted, got)| compare(run, &wanted, &got)).collect()
                }
            };
            // Added in order, so that the sums do not depend on the threads.
            for tallies in tallies? {
                for (total, tally) in totals.iter_mut().zip(tallies) {
                    total.noise.add(tally.noise);
                    total.classes.extend(tally.classes);
                }
            }
        }
        self.checked_samples = runs.iter().map(|&run| samples.len_of_run(run)).sum();
        let error = |(port, total): (&Port, &Tally)| {
            let classes = class_count(pair.source.ty(port.value), samples.batch());
            OutputError::of(&port.name, total, classes.and_then(|classes| samples.labels(runs, classes)))
        };
        self.outputs = pair.source.outputs().iter().zip(&totals).map(error).collect();
        let is_labelled = self.outputs.iter().any(|output| output.source_accuracy.is_some());
        self.labelled_samples = if is_labelled { self.checked_samples } else { 0 };
        Ok(())
    }

    /// Measures the accuracies again on every sample. The few that show the error say little about them.
    pub(crate) fn measure_accuracy(
        &mut self,
        pair: &Pair<'_>,
        samples: &SampleSet,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut whole = self.clone();
        whole.measure_outputs(pair, samples, &Vec::from_iter(0..samples.count()), progress)?;
        self.labelled_samples = whole.labelled_samples;
        for (output, whole) in self.outputs.iter_mut().zip(whole.outputs) {
            (output.source_accuracy, output.converted_accuracy) = (whole.source_accuracy, whole.converted_accuracy);
        }
        Ok(())
    }
}

impl OutputError {
    fn of(name: &str, Tally { noise, classes }: &Tally, labels: Option<Vec<usize>>) -> Self {
        let accuracy =
            |side: usize| share(classes.iter().zip(labels.as_ref()?).map(|(tops, label)| tops[side] == *label));
        Self {
            name: name.to_owned(),
            sqnr: noise.sqnr(),
            minmax_sqnr: None,
            max_error: noise.max_error,
            top1_agreement: share(classes.iter().map(|[wanted, got]| wanted == got)),
            source_accuracy: accuracy(0),
            converted_accuracy: accuracy(1),
        }
    }
}

fn share(hits: impl ExactSizeIterator<Item = bool>) -> Option<f64> {
    let count = hits.len();
    (count > 0).then(|| hits.filter(|&hit| hit).count() as f64 / count as f64)
}

impl Tally {
    /// Of one run, whose first `samples` of `batch` count.
    fn of(wanted: &Tensor, got: &Tensor, batch: usize, samples: usize) -> Self {
        let classes = class_count(wanted.ty(), batch);
        let length = if wanted.shape().first() == Some(&batch) {
            wanted.elements() / batch * samples
        } else {
            wanted.elements()
        };
        let (wanted, got) = (&wanted.to_f32()[..length], &got.to_f32());
        let tops = |classes| wanted.chunks(classes).zip(got.chunks(classes)).map(|(a, b)| [top(a), top(b)]).collect();
        Self { noise: Noise::between(wanted, got), classes: classes.map(tops).unwrap_or_default() }
    }
}

/// The first of the highest scores.
fn top(scores: &[f32]) -> usize {
    (0..scores.len()).fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
}
