//! Runs both models on the same samples, and compares their outputs.

use quantize_engine::Program;
use quantize_graph::{Graph, Result, Tensor};
use quantize_quantizer::{Progress, Samples};
use rayon::prelude::*;

use super::noise::Noise;
use super::{OutputError, Pair, Report};
use crate::samples::SampleSet;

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
    pub(crate) fn measure(
        &mut self,
        pair: &Pair<'_>,
        samples: &SampleSet,
        runs: &[usize],
        progress: &dyn Progress,
    ) -> Result<()> {
        progress.begin("Checking", runs.len());
        let (source, converted) =
            rayon::join(|| Program::new(pair.source, pair.kernels), || Program::new(pair.converted, pair.kernels));
        let (source, converted) = (source?, converted?);
        let mut totals = vec![Tally::default(); pair.source.outputs().len()];
        for runs in runs.chunks(RUNS_PER_THREAD * rayon::current_num_threads()) {
            let tallies = runs.par_iter().map_init(
                || (source.session(), converted.session()),
                |(source, converted), &run| {
                    let inputs = samples.get(run)?;
                    let wanted = source.run(&inputs)?;
                    let got = pair.source_outputs(&converted.run(&pair.converted_inputs(&inputs)?)?)?;
                    progress.advance()?;
                    let tally = |(wanted, got)| Tally::of(wanted, got, samples.batch(), samples.len_of_run(run));
                    Ok(wanted.iter().zip(&got).map(tally).collect())
                },
            );
            // Added in order, so that the sums do not depend on the threads.
            for tallies in tallies.collect::<Result<Vec<Vec<Tally>>>>()? {
                for (total, tally) in totals.iter_mut().zip(tallies) {
                    total.noise.add(tally.noise);
                    total.classes.extend(tally.classes);
                }
            }
        }
        self.checked_samples = runs.iter().map(|&run| samples.len_of_run(run)).sum();
        self.outputs = errors(pair.source, &totals);
        Ok(())
    }
}

fn errors(source: &Graph, totals: &[Tally]) -> Vec<OutputError> {
    let ports = source.outputs().iter().zip(totals);
    ports
        .map(|(port, Tally { noise, classes })| OutputError {
            name: port.name.clone(),
            sqnr: noise.sqnr(),
            minmax_sqnr: None,
            max_error: noise.max_error,
            top1_agreement: share(classes.iter().map(|[wanted, got]| wanted == got)),
        })
        .collect()
}

fn share(hits: impl ExactSizeIterator<Item = bool>) -> Option<f64> {
    let count = hits.len();
    (count > 0).then(|| hits.filter(|&hit| hit).count() as f64 / count as f64)
}

/// How many classes an output of `shape` scores, if it is one vector for each sample of the batch.
fn class_count(shape: &[usize], batch: usize) -> Option<usize> {
    let sample = if shape.len() > 1 && shape[0] == batch {
        &shape[1..]
    } else if batch == 1 {
        shape
    } else {
        return None;
    };
    let mut sizes = sample.iter().copied().filter(|&size| size != 1);
    sizes.next().filter(|&classes| classes > 1 && sizes.next().is_none())
}

impl Tally {
    /// Of one run, whose first `samples` of `batch` count.
    fn of(wanted: &Tensor, got: &Tensor, batch: usize, samples: usize) -> Self {
        let has_scores = wanted.dtype().is_float() || wanted.ty().is_quantized();
        let classes = class_count(wanted.shape(), batch).filter(|_| has_scores);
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
