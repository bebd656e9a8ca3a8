//! Runs both models on the same samples, and compares their outputs.

use itertools::{Itertools, izip};
use quantize_graph::{Graph, Op, Port, Result, Tensor};
use quantize_quantizer::{Progress, Samples, is_quick, some_of};

use super::classes::by_class;
use super::evidence::{Evidence, MOST_FLATTERY, MOST_JUDGED_RUNS, confirm};
use super::noise::Noise;
use super::{Flip, OutputError, Pair, Report};
use crate::Options;
use crate::samples::{SampleSet, class_count, names};

#[derive(Clone, Default)]
pub(super) struct Tally {
    pub noise: Noise,
    /// For a vector, the place of the source's and of the converted model's greatest element in each sample.
    classes: Vec<[usize; 2]>,
}

/// The runs of the samples that check a model.
#[derive(Default)]
pub(crate) struct Checks {
    /// Those that give the figures.
    pub runs: Vec<usize>,
    /// Further ones, for a borderline verdict or a quick model.
    pub confirming: Vec<usize>,
    /// Whether nothing was fitted to `runs`. The confirming ones were fitted in any case.
    pub is_held_out: bool,
}

/// What a verdict rests on.
#[derive(Default)]
pub(crate) struct Basis {
    pub runs: Vec<usize>,
    /// Each output's error on the checked runs and the confirming ones that were made.
    pub(super) noises: Vec<Noise>,
}

impl Report {
    /// Fills in each output's error.
    pub(crate) fn measure_outputs(
        &mut self,
        pair: &Pair<'_>,
        samples: &SampleSet,
        Checks { runs, confirming, is_held_out }: &Checks,
        options: &Options,
        progress: &dyn Progress,
    ) -> Result<Basis> {
        let mut evidence = Evidence::new(pair, runs.len().min(MOST_JUDGED_RUNS) + confirming.len(), samples.batch())?;
        progress.begin("checking", runs.len());
        let totals = tally_and_read(pair, samples, runs, &mut evidence, progress)?;
        self.checked_indices = samples.numbers(runs);
        self.checked_samples = self.checked_indices.len();

        let mut figures = evidence.figures();
        let mut noises = totals.iter().map(|total| total.noise).collect_vec();
        let can_confirm = !confirming.is_empty();
        let is_borderline = can_confirm && evidence.is_borderline(&figures, self.checked_samples, options.floor());
        // A few held-out samples can miss a rare and large error, so a quick model always gets more.
        if is_borderline || (can_confirm && *is_held_out && is_quick(pair.source)) {
            progress.begin("confirming", confirming.len());
            let further = tally_and_read(pair, samples, confirming, &mut evidence, progress)?;
            noises.iter_mut().zip(further).for_each(|(noise, further)| noise.add(further.noise));
            let flattery = if is_borderline { MOST_FLATTERY } else { 0.0 };
            figures = if *is_held_out { confirm(figures, evidence.figures(), flattery) } else { evidence.figures() };
        }
        self.judged_samples = samples.numbers(&evidence.runs).len();

        self.outputs.clear();
        for (port, total, figure) in izip!(pair.source.visible_outputs(), totals, &figures) {
            let labels = labels_for(pair.source, port, samples, runs);
            let has_classes = labels.is_some() || holds_class_scores(pair.source, port);
            let mut output = OutputError::new(&port.name, total.noise, figure);
            output.top1_agreement = total.agreement().filter(|_| has_classes);
            output.set_accuracies(&total, labels, samples, runs);
            self.outputs.push(output);
        }
        let is_labelled = self.outputs.iter().any(|output| output.source_accuracy.is_some());
        self.labelled_samples = if is_labelled { self.checked_samples } else { 0 };
        Ok(Basis { runs: evidence.runs, noises })
    }

    /// Measures the accuracies again on every sample. The few that show the error say little about them.
    pub(crate) fn measure_accuracy(
        &mut self,
        pair: &Pair<'_>,
        samples: &SampleSet,
        progress: &dyn Progress,
    ) -> Result<()> {
        let runs = Vec::from_iter(0..samples.count());
        progress.begin("checking", runs.len());
        let totals = tally(pair, samples, &runs, progress)?;
        for (output, port, total) in izip!(&mut self.outputs, pair.source.visible_outputs(), totals) {
            output.set_accuracies(&total, labels_for(pair.source, port, samples, &runs), samples, &runs);
        }
        self.labelled_samples = samples.len();
        Ok(())
    }
}

/// Each output's total over `runs`.
pub(super) fn tally(
    pair: &Pair<'_>,
    samples: &SampleSet,
    runs: &[usize],
    progress: &dyn Progress,
) -> Result<Vec<Tally>> {
    pair.run(samples, runs, progress, |run, wanted, got| Tally::of_run(samples, run, wanted, got)).map(Tally::totals)
}

/// Like [`tally`], and adds as many of the runs to `evidence` as a verdict needs.
fn tally_and_read(
    pair: &Pair<'_>,
    samples: &SampleSet,
    runs: &[usize],
    evidence: &mut Evidence,
    progress: &dyn Progress,
) -> Result<Vec<Tally>> {
    let judged = some_of(runs, MOST_JUDGED_RUNS);
    let results = pair.run(samples, runs, progress, |run, wanted, got| {
        (Tally::of_run(samples, run, wanted, got), judged.contains(&run).then(|| evidence.read(wanted, got)))
    })?;
    let (tallies, readings): (Vec<_>, Vec<_>) = results.into_iter().unzip();
    for (&run, readings) in runs.iter().zip(readings) {
        readings.flatten().into_iter().for_each(|readings| evidence.add(run, readings));
    }
    evidence.gather(pair, samples, &judged, progress)?;
    Ok(Tally::totals(tallies))
}

fn labels_for(graph: &Graph, output: &Port, samples: &SampleSet, runs: &[usize]) -> Option<Vec<usize>> {
    samples.labels(runs, class_count(graph.ty(output.value), samples.batch())?)
}

/// The greatest of an embedding or of some coordinates means nothing. Without labels, only a softmax or the output's
/// name tells that it scores classes.
fn holds_class_scores(graph: &Graph, output: &Port) -> bool {
    let keeps_order = |op: &Op| matches!(op, Op::Reshape { .. } | Op::Quantize | Op::Dequantize | Op::FakeQuant(_));
    let mut makers = std::iter::successors(graph.producer(output.value), |node| graph.producer(node.input(0)));
    let maker = makers.find(|node| !keeps_order(&node.op));
    maker.is_some_and(|node| matches!(node.op, Op::Softmax { .. } | Op::LogSoftmax))
        || names(output).into_iter().any(speaks_of_classes)
}

fn speaks_of_classes(name: &str) -> bool {
    const TELLING_WORDS: [&str; 10] =
        ["logit", "logits", "prob", "probs", "probabilities", "class", "classes", "label", "labels", "classification"];
    let mut words = name.split(|letter: char| !letter.is_alphabetic());
    words.any(|word| TELLING_WORDS.iter().any(|telling| word.eq_ignore_ascii_case(telling)))
}

impl OutputError {
    fn set_accuracies(&mut self, total: &Tally, labels: Option<Vec<usize>>, samples: &SampleSet, runs: &[usize]) {
        let accuracy =
            |side: usize| share(total.classes.iter().zip(labels.as_ref()?).map(|(tops, label)| tops[side] == *label));
        (self.source_accuracy, self.converted_accuracy) = (accuracy(0), accuracy(1));
        let labels = labels.unwrap_or_default();
        self.classes = by_class(&total.classes, &labels);
        let flipped = izip!(samples.numbers(runs), labels, &total.classes).filter(|(.., tops)| tops[0] != tops[1]);
        let flip = |(sample, label, &[source_class, converted_class]): (_, _, &[usize; 2])| Flip {
            sample,
            file: samples.image_name(sample),
            label,
            source_class,
            converted_class,
        };
        self.flips = flipped.map(flip).collect();
    }
}

fn share(hits: impl ExactSizeIterator<Item = bool>) -> Option<f64> {
    let count = hits.len();
    (count > 0).then(|| hits.filter(|&hit| hit).count() as f64 / count as f64)
}

impl Tally {
    /// One for each output.
    fn of_run(samples: &SampleSet, run: usize, wanted: &[Tensor], got: &[Tensor]) -> Vec<Self> {
        let tally = |(wanted, got)| Self::of(wanted, got, samples.batch(), samples.len_of_run(run));
        wanted.iter().zip(got).map(tally).collect()
    }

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

    /// For each output. Runs are added in order, so that the sums do not depend on the threads.
    fn totals(runs: Vec<Vec<Self>>) -> Vec<Self> {
        let mut totals = vec![Self::default(); runs.first().map_or(0, Vec::len)];
        for tallies in runs {
            for (total, tally) in totals.iter_mut().zip(tallies) {
                total.noise.add(tally.noise);
                total.classes.extend(tally.classes);
            }
        }
        totals
    }

    fn agreement(&self) -> Option<f64> {
        share(self.classes.iter().map(|[wanted, got]| wanted == got))
    }
}

/// The first of the highest scores.
fn top(scores: &[f32]) -> usize {
    (0..scores.len()).fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
}
