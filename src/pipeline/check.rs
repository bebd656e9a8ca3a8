//! The stage that runs the written model beside the float one.

use std::collections::HashMap;

use quantize_graph::{Error, ErrorKind, Result, Tensor, Warning};
use quantize_quantizer::{Aim, Progress, Quantized, Quantizer, Raising, Samples, count_copies, some_of, spread};

use super::plausibility::refuse_or_warn;
use super::verify::{Integers, seeded};
use super::write::Written;
use super::{Joined, float16};
use crate::metric::Scorer;
use crate::report::{Basis, Checks, MOST_JUDGED_RUNS, Pair, needs_labels};
use crate::samples::{SampleSet, convert};
use crate::{Inspection, Job, Options, Report};

/// Enough runs to name the layers at fault.
const RUNS_FOR_SUSPECTS: usize = 4;

pub(super) struct Checker<'a> {
    job: &'a Job,
    joined: &'a Joined,
    /// The user's validation samples, or else those that the model was made from.
    samples: Option<&'a SampleSet>,
    checks: Checks,
    /// What the float model is already known to give for some of them.
    known_outputs: HashMap<usize, Vec<Tensor>>,
    scorer: Option<Scorer>,
}

impl<'a> Checker<'a> {
    pub fn new(
        job: &'a Job,
        joined: &'a Joined,
        quantizer: &mut Quantizer<'_>,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self> {
        let (scorer, known_outputs) = (Scorer::of(job)?, quantizer.take_outputs(&joined.float));
        let Some(validation) = &joined.validation else {
            let checks = quantizer.partition().map(|partition| Checks {
                runs: partition.checked(),
                confirming: partition.confirming(),
                is_held_out: partition.holds_out() && !joined.samples.as_ref().is_some_and(SampleSet::repeats_runs),
            });
            let samples = joined.samples.as_ref();
            let unfitted = samples.map(|samples| Checks {
                runs: spread(samples.count(), MOST_JUDGED_RUNS),
                confirming: Vec::new(),
                is_held_out: true,
            });
            if job.options.max_drop.is_some() && scorer.is_none() && checks.is_some() {
                let warning =
                    Warning::new("--max-drop is held on the samples that the model is fitted to, which is optimistic");
                warnings.push(warning.help("give labelled samples of their own as --validation"));
            }
            let checks = checks.or(unfitted).unwrap_or_default();
            return Ok(Self { job, joined, samples, checks, known_outputs, scorer });
        };
        let fitted = joined.samples.as_ref();
        let copies = fitted.map_or(Ok(0), |fitted| count_copies(validation, fitted, &job.watcher))?;
        if copies > 0 {
            let message = format!("--data holds {copies} of the validation samples too, so the figures are optimistic");
            warnings.push(Warning::new(message).help("give each sample to only one of the two"));
        }
        let runs = Vec::from_iter(0..validation.count());
        let checks = Checks { runs, confirming: Vec::new(), is_held_out: copies == 0 };
        Ok(Self { job, joined, samples: Some(validation), checks, known_outputs: HashMap::new(), scorer })
    }

    pub fn runs(&self) -> &[usize] {
        &self.checks.runs
    }

    /// Whether the figures come from samples that nothing was fitted to.
    pub fn is_held_out(&self) -> bool {
        self.checks.is_held_out
    }

    /// Asks the quantizer to reach `aim` on some `runs` of the samples that will check it.
    pub fn raising(&self, aim: Aim, runs: &[usize]) -> Result<Raising<'a>> {
        let samples = self.samples.filter(|_| self.joined.fitted_samples().is_some()).ok_or_else(|| {
            let option = if aim == Aim::Accepted { "--max-drop or a metric" } else { "--min-sqnr" };
            Error::data(format!("{option} needs samples as --data, to fit and measure on"))
                .help("give a few hundred typical inputs with --data")
        })?;
        Ok(Raising { aim, samples, indices: some_of(runs, MOST_JUDGED_RUNS) })
    }

    /// Whether the user has a score of their own for the model to keep.
    pub fn has_score(&self) -> bool {
        self.scorer.is_some() || self.job.options.max_drop.is_some()
    }

    /// Whether the model keeps that score.
    pub fn keeps_score(&self, written: &Written) -> Result<bool> {
        let mut report = Report::new(written.inspection.clone(), written.inspection.clone());
        if let Some(samples) = self.samples.filter(|_| self.scorer.is_none()) {
            let (pair, checks) = (self.pair(written), Checks { runs: self.runs()[..1].to_vec(), ..Checks::default() });
            report.measure_outputs(&pair, samples, &checks, &self.job.options, &self.job.watcher)?;
        }
        self.limit_score(&mut report, written)?;
        Ok(report.limits.iter().all(|limit| limit.holds))
    }

    fn limit_score(&self, report: &mut Report, written: &Written) -> Result<()> {
        let Job { options, watcher, .. } = self.job;
        if let Some(scorer) = &self.scorer {
            watcher.begin("scoring", 0);
            report.limits.push(scorer.limit(&written.bytes, options)?);
        } else if let Some(points) = options.max_drop {
            let samples = self.samples.filter(|samples| samples.has_labels()).ok_or_else(needs_labels)?;
            if report.labelled_samples < samples.len() {
                report.measure_accuracy(&self.pair(written), samples, watcher)?;
            }
            report.limit_accuracy(points)?;
        }
        Ok(())
    }

    fn pair<'w>(&'w self, written: &'w Written) -> Pair<'w> {
        Pair::in_order(&self.joined.float, &written.read_back, &self.job.options).knowing(&self.known_outputs)
    }

    /// A report with each output's figures, and what its verdict rests on.
    pub fn check(&self, written: &Written) -> Result<(Report, Basis)> {
        let Job { model, options, watcher, .. } = self.job;
        let sources: Vec<_> = self.joined.signatures.iter().map(|signature| &signature.float).collect();
        let mut report = Report::new(Inspection::of(model, &sources)?, written.inspection.clone());
        let Some(samples) = self.samples else { return Ok((report, Basis::default())) };
        let basis = report.measure_outputs(&self.pair(written), samples, &self.checks, options, watcher)?;
        self.limit_score(&mut report, written)?;
        self.joined.bound_figures(&mut report.outputs);
        check_reached(&report, options)?;
        Ok((report, basis))
    }

    /// Adds what only the final model is worth measuring for: accuracy by the labels, and the layers.
    pub fn examine(&self, report: &mut Report, quantized: &Quantized, written: &Written) -> Result<()> {
        let Job { options, watcher, measures_layers, .. } = self.job;
        let (Some(samples), float) = (self.samples, &self.joined.float) else { return Ok(()) };
        if samples.has_labels() && self.runs().len() < samples.count() && report.labelled_samples < samples.len() {
            report.measure_accuracy(&self.pair(written), samples, watcher)?;
            self.joined.bound_figures(&mut report.outputs);
        }
        // The quantizer measured plain min/max on its own held-out samples.
        let minmax = quantized.minmax_sqnr.iter().flatten().filter(|_| self.joined.validation.is_none());
        report.outputs.iter_mut().zip(minmax).for_each(|(output, &sqnr)| output.set_minmax_sqnr(sqnr));
        if *measures_layers || (report.is_poor(options) && !float.is_large()) {
            let source = self.joined.checked_part(&quantized.float_graph)?;
            let pair = Pair::in_order(&source, &written.lowered, options);
            let runs = self.runs();
            let runs = if *measures_layers { runs } else { &runs[..runs.len().min(RUNS_FOR_SUSPECTS)] };
            report.measure_layers(&pair, samples, runs, watcher)?;
        }
        Ok(())
    }

    /// Refuses a model for the GPU that float16 cannot hold. On made-up inputs, it only warns.
    pub fn check_float16(&self, written: &Written, warnings: &mut Vec<Warning>) -> Result<()> {
        let (graph, options) = (&written.read_back, &self.job.options);
        if !options.target().is_gpu() {
            return Ok(());
        }
        let Some(samples) = self.samples else {
            warnings.extend(float16::fault(graph, seeded(graph, Integers::Ones))?.map(Warning::from));
            return Ok(());
        };
        let inputs = |&run: &usize| {
            samples.get(run)?.iter().zip(graph.inputs()).map(|(it, port)| convert(it, graph.ty(port.value))).collect()
        };
        let inputs = some_of(self.runs(), RUNS_FOR_SUSPECTS).iter().map(inputs).collect::<Result<_>>()?;
        refuse_or_warn(Vec::from_iter(float16::fault(graph, inputs)?), options, warnings)
    }

    /// Lowers the figures that further samples or other kernels do not bear out, and says so.
    pub fn seek_second_opinions(&self, report: &mut Report, basis: &Basis, written: &Written) -> Result<Vec<Warning>> {
        let Some(samples) = self.samples else { return Ok(Vec::new()) };
        let pair = self.pair(written);
        let of_samples = report.allow_for_rare_errors(basis);
        let of_kernels = report.allow_for_other_rounding(pair, samples, self.runs(), &self.job.watcher)?;
        Ok(of_samples.into_iter().chain(of_kernels).collect())
    }
}

/// The search measures a form of the model; what counts is the written one against the source.
fn check_reached(report: &Report, options: &Options) -> Result<()> {
    const SLACK: f64 = 0.1;
    let worst = report.outputs.iter().min_by(|a, b| a.sqnr.total_cmp(&b.sqnr));
    match worst.zip(options.min_sqnr).filter(|(worst, wanted)| worst.sqnr < wanted - SLACK) {
        Some((worst, wanted)) => {
            let message =
                format!("{wanted} dB is out of reach: the best is {:.1} dB for output {}", worst.sqnr, worst.name);
            Err(Error::new(ErrorKind::Accuracy, message).help("ask for less, or use --scheme float16"))
        }
        None => Ok(()),
    }
}
