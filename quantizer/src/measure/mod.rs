//! The one measure of error, which the guard, the search for precisions and the verdict share.
//!
//! SQNR pooled over all elements and samples can be fooled both ways. A regressor at 101,300 ± 50 scores 59 dB
//! as a constant. Scores beside pixel coordinates can all be zero at 44 dB. A few outliers hide the ruin of every
//! other sample, and one borderline pick of an arg-max looks like ruin. So each output gets the lowest of
//! several figures:
//!
//! - each part of a joined output is judged apart ([`parts`]);
//! - pooled and on the median sample, about zero and about the source's mean ([`figure`]);
//! - where the model picks by an arg-max, a top-k or a threshold, the scores are judged, and the picks as
//!   sets ([`picks`]).

mod figure;
mod parts;
mod picks;
mod subject;
#[cfg(test)]
mod tests;

pub(crate) use figure::signal_with_offset;
pub use figure::{Fault, Figure};
use itertools::Itertools;
pub(crate) use parts::only_assembles;
pub use parts::{is_probability, joined_parts};
use picks::Pick;
pub use picks::given_picks;
use quantize_graph::{Graph, Result, Tensor, ValueId};
use subject::{Excerpt, Subject};

/// A model with a lower figure is ruined: its error is more than a fifth of its signal.
pub const RUINED_BELOW: f64 = 14.0;

/// Float32 itself resolves no more.
pub const BEST_DECIBELS: f64 = 140.0;

/// How many elements of one tensor are read over all samples, and the bounds for each sample.
const ELEMENTS_IN_ALL: usize = 1 << 22;
const ELEMENTS_PER_SAMPLE: (usize, usize) = (1 << 12, 1 << 16);

/// Knows which tensors of a model to judge, and how.
pub struct Measure {
    /// The outputs, then the scores and the result of each pick.
    subjects: Vec<Subject>,
    picks: Vec<Pick>,
}

/// What the measure keeps of one run of one model.
#[derive(Clone)]
pub struct Reading(Vec<Excerpt>);

impl Measure {
    /// For about `runs` runs of the float graph `source`, each on `batch` samples.
    pub fn new(source: &Graph, runs: usize, batch: usize) -> Result<Self> {
        Self::with(picks::find(source), source, runs, batch)
    }

    /// Takes the outputs as numbers, for a converted graph whose picks cannot be told from its source's.
    pub fn without_picks(source: &Graph, runs: usize, batch: usize) -> Result<Self> {
        Self::with(Vec::new(), source, runs, batch)
    }

    fn with(picks: Vec<Pick>, source: &Graph, runs: usize, batch: usize) -> Result<Self> {
        let most = (ELEMENTS_IN_ALL / (runs * batch).max(1)).clamp(ELEMENTS_PER_SAMPLE.0, ELEMENTS_PER_SAMPLE.1);
        let outputs = source.visible_outputs().iter().map(|port| Subject::output(source, port.value, batch, most));
        let mut subjects: Vec<Subject> = outputs.try_collect()?;
        subjects.extend(picks.iter().flat_map(|pick| Subject::scores_and_picks(source, pick, batch, most)));
        Ok(Self { subjects, picks })
    }

    /// Whether the graphs must be run in their probed forms.
    pub fn has_picks(&self) -> bool {
        !self.picks.is_empty()
    }

    /// The tensors of `source` that are read: its outputs, then the scores and the result of each pick.
    pub(crate) fn tensors(&self, source: &Graph) -> Vec<ValueId> {
        let picks = self.picks.iter().flat_map(|pick| [pick.scores, pick.result]);
        source.visible_outputs().iter().map(|port| port.value).chain(picks).collect()
    }

    /// `source`, with the scores and the result of each pick as further outputs.
    pub fn probe_source(&self, source: &Graph) -> Result<Graph> {
        source.cut_at(&self.tensors(source).into_iter().map(|value| (String::new(), value)).collect_vec())
    }

    /// `converted` with the same further outputs, going on from the source's picks, which it takes as further
    /// inputs. Absent if it does not pick as the source does.
    pub fn probe_converted(&self, converted: &Graph) -> Result<Option<Graph>> {
        let theirs = picks::find(converted);
        let is_alike = theirs.len() == self.picks.len() && theirs.iter().zip(&self.picks).all(|(a, b)| a.is_like(b));
        is_alike.then(|| picks::probed(converted, &theirs)).transpose()
    }

    /// Those among the `results` of the probed source that are picks.
    pub fn picks_among(&self, results: &[Tensor]) -> Vec<Tensor> {
        (0..self.picks.len()).map(|pick| results[self.scores_of(pick) + 1].clone()).collect()
    }

    /// `results` are the outputs of a probed graph, in the source's order and layout.
    pub fn read(&self, results: &[Tensor]) -> Reading {
        Reading(self.subjects.iter().zip(results).map(|(subject, tensor)| subject.excerpt(tensor)).collect())
    }

    /// A figure for each output, from the source's readings and the converted model's on the same samples.
    pub fn figures(&self, wanted: &[Reading], got: &[Reading]) -> Vec<Figure> {
        let comparison = |subject: usize| {
            let [wanted, got] = [&wanted[..got.len()], got].map(|runs| runs.iter().map(|run| &run.0[subject]));
            self.subjects[subject].compare(wanted, got)
        };
        let mut figures = (0..self.output_count()).map(|output| comparison(output).figure()).collect_vec();
        for (place, pick) in self.picks.iter().enumerate() {
            let (scores, result) = (comparison(self.scores_of(place)), comparison(self.scores_of(place) + 1));
            let figure = pick.figure(&scores, &result);
            for &output in &pick.outputs {
                figures[output].include(&figure);
            }
        }
        figures
    }

    fn output_count(&self) -> usize {
        self.subjects.len() - 2 * self.picks.len()
    }

    /// The place of a pick's scores among the subjects. Its result follows.
    fn scores_of(&self, pick: usize) -> usize {
        self.output_count() + 2 * pick
    }
}

/// The ratio of two sums of squares.
pub fn decibels(signal: f64, noise: f64) -> f64 {
    if noise == 0.0 { BEST_DECIBELS } else { (10.0 * (signal / noise).log10()).clamp(-BEST_DECIBELS, BEST_DECIBELS) }
}

/// The noise, as a share of the signal, that a figure stands for.
pub fn noise_share(decibels: f64) -> f64 {
    10f64.powf(-decibels / 10.0)
}
