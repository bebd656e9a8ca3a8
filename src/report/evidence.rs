//! Gathers what the measure of error needs from runs of both models.

use quantize_graph::{Graph, Result, Tensor};
use quantize_quantizer::{Figure, Measure, Progress, Reading};

use super::Pair;
use crate::samples::SampleSet;

/// More runs change no verdict, and their readings take memory.
pub(crate) const MOST_JUDGED_RUNS: usize = 256;

/// On one sample a figure may be off by about this many decibels, and on more by this over the root of their number.
const DOUBT_OF_ONE_SAMPLE: f64 = 16.0;

const JACKKNIFE_GROUPS: usize = 8;
/// With eight groups, a figure is too high by this many standard errors about one time in twenty.
const SAFE_STANDARD_ERRORS: f64 = 2.0;

/// How many decibels fitted samples may add to a figure from unseen ones. A larger gap may be overfitting.
pub(super) const MOST_FLATTERY: f64 = 2.0;

pub(super) struct Evidence {
    measure: Measure,
    /// For a model that picks: the source and the converted graph, as the measure needs them run.
    probed: Option<[Graph; 2]>,
    pub runs: Vec<usize>,
    wanted: Vec<Reading>,
    got: Vec<Reading>,
}

impl Evidence {
    /// For up to `runs` runs, each on `batch` samples.
    pub fn new(pair: &Pair<'_>, runs: usize, batch: usize) -> Result<Self> {
        let mut measure = Measure::new(pair.source, runs, batch)?;
        let mut probed = None;
        if measure.has_picks() {
            match measure.probe_converted(pair.converted)? {
                Some(converted) => probed = Some([measure.probe_source(pair.source)?, converted]),
                None => measure = Measure::without_picks(pair.source, runs, batch)?,
            }
        }
        Ok(Self { measure, probed, runs: Vec::new(), wanted: Vec::new(), got: Vec::new() })
    }

    /// Reads the outputs of a run that was made anyway, unless the measure needs more than those.
    pub fn read(&self, wanted: &[Tensor], got: &[Tensor]) -> Option<[Reading; 2]> {
        self.probed.is_none().then(|| [wanted, got].map(|outputs| self.measure.read(outputs)))
    }

    pub fn add(&mut self, run: usize, [wanted, got]: [Reading; 2]) {
        self.runs.push(run);
        self.wanted.push(wanted);
        self.got.push(got);
    }

    /// Makes those of `runs` that it has no reading of.
    pub fn gather(
        &mut self,
        pair: &Pair<'_>,
        samples: &SampleSet,
        runs: &[usize],
        progress: &dyn Progress,
    ) -> Result<()> {
        let runs: Vec<usize> = runs.iter().copied().filter(|run| !self.runs.contains(run)).collect();
        if runs.is_empty() {
            return Ok(());
        }
        progress.begin("confirming", runs.len());
        let probed = self.probed.as_ref().map(|[source, converted]| pair.probed(source, converted, &self.measure));
        let read = |_, wanted: &[Tensor], got: &[Tensor]| [wanted, got].map(|results| self.measure.read(results));
        let readings = probed.as_ref().unwrap_or(pair).run(samples, &runs, progress, read)?;
        drop(probed);
        runs.into_iter().zip(readings).for_each(|(run, readings)| self.add(run, readings));
        Ok(())
    }

    pub fn figures(&self) -> Vec<Figure> {
        self.measure.figures(&self.wanted, &self.got)
    }

    /// Whether other samples might well put the lowest of `figures`, from so many `samples`, on the other side of `floor`.
    pub fn is_borderline(&self, figures: &[Figure], samples: usize, floor: f64) -> bool {
        let margin = lowest(figures) - floor;
        // A refusal is always worth the further runs. A pass is not, if the samples agree on it.
        margin.abs() < DOUBT_OF_ONE_SAMPLE / (samples as f64).sqrt()
            && (self.runs.len() < JACKKNIFE_GROUPS || margin < SAFE_STANDARD_ERRORS * self.standard_error())
    }

    /// Of the lowest figure, by the delete-a-group jackknife.
    fn standard_error(&self) -> f64 {
        let without = |group: usize| {
            let others = |readings: &[Reading]| -> Vec<Reading> {
                let kept = readings.iter().enumerate().filter(|(place, _)| place % JACKKNIFE_GROUPS != group);
                kept.map(|(_, reading)| reading.clone()).collect()
            };
            lowest(&self.measure.figures(&others(&self.wanted), &others(&self.got)))
        };
        let (estimates, count) = (Vec::from_iter((0..JACKKNIFE_GROUPS).map(without)), JACKKNIFE_GROUPS as f64);
        let mean = estimates.iter().sum::<f64>() / count;
        (estimates.iter().map(|estimate| (estimate - mean).powi(2)).sum::<f64>() * (count - 1.0) / count).sqrt()
    }
}

fn lowest(figures: &[Figure]) -> f64 {
    figures.iter().map(|figure| figure.decibels).fold(f64::INFINITY, f64::min)
}

/// For each output, its figure from all samples, unless the fitted ones among them add more than `flattery`.
pub(super) fn confirm(unseen: Vec<Figure>, all: Vec<Figure>, flattery: f64) -> Vec<Figure> {
    let believed =
        |(unseen, all): (Figure, Figure)| if all.decibels > unseen.decibels + flattery { unseen } else { all };
    unseen.into_iter().zip(all).map(believed).collect()
}
