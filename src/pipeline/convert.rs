//! A conversion: import, quantize, write, then read back and check. A ruined model is mended, or refused.

use std::time::Instant;

use quantize_graph::{Result, Warning};
use quantize_quantizer::{Aim, Quantized, Quantizer, RUINED_BELOW, Samples};

use super::check::Checker;
use super::notices::{mending_notice, outlier_notice};
use super::transformers::with_dynamic_blocks;
use super::write::{Written, write};
use super::{Conversion, Joined, Refusal, refusal};
use crate::report::{Basis, Process, RaisedLayer, poor_accuracy};
use crate::{Job, Microcontroller, Options, Report, Rule, Statistics, language};

/// One quantized model, from its making to its check.
struct Attempt {
    quantized: Quantized,
    written: Written,
    report: Report,
    basis: Basis,
    /// Whether raising layers was tried, since the first attempt was ruined.
    tried_mending: bool,
}

/// A transformer that is dynamic by our choice is mended below this figure, since that choice was for accuracy.
const ACCURATE: f64 = 20.0;

pub(crate) fn convert(job: &Job) -> Result<Result<Conversion, Refusal>> {
    if language::is_language_model(&job.model) {
        return language::convert(job);
    }
    let start = Instant::now();
    let saved = job.options.stats.as_ref().map(Statistics::open).transpose().map_err(|error| error.0)?;
    let statistics = job.statistics.as_deref().or(saved.as_ref()).filter(|_| job.options.needs_ranges());
    let joined = Joined::new(job, statistics, statistics.is_some())?;
    let Some((job, notice)) = with_dynamic_blocks(job, &joined) else {
        return quantize_and_check(job, joined, statistics, start);
    };
    // The passes go by the precisions, and a recipe that states these must give the same model.
    drop(joined);
    let mut joined = Joined::new(&job, None, false)?;
    joined.warnings.push(notice);
    quantize_and_check(&job, joined, None, start)
}

fn quantize_and_check(
    job: &Job,
    mut joined: Joined,
    statistics: Option<&Statistics>,
    start: Instant,
) -> Result<Result<Conversion, Refusal>> {
    let options = &job.options;
    let ranges = statistics.map(|statistics| statistics.for_model(&joined.fingerprint)).transpose()?;
    joined.label(options)?;
    joined.describe(options)?;
    let mut warnings = std::mem::take(&mut joined.warnings);
    if let Some(samples) = &joined.samples
        && options.needs_ranges()
        && statistics.is_none()
    {
        samples.preload(&job.watcher)?;
    }

    let samples = joined.fitted_samples().map(|samples| samples as &dyn Samples);
    let mut quantizer = Quantizer::new(&joined.simplified, samples, ranges, &joined.settings, &job.watcher)?;
    let checker = Checker::new(job, &joined, &mut quantizer, &mut warnings)?;
    let Attempt { mut quantized, written, mut report, basis, tried_mending } =
        best_attempt(job, &joined, quantizer, &checker, &mut warnings)?;

    checker.examine(&mut report, &quantized, &written)?;
    checker.check_float16(&written, &mut warnings)?;
    let searched_sqnr = report.lowest_sqnr();
    warnings.extend(checker.seek_second_opinions(&mut report, &basis, &written)?);
    let given = joined.samples.as_ref().map_or(0, |samples| samples.len());
    report.process = Some(Process {
        scheme: options.scheme(),
        ops_fused: joined.signatures.iter().map(|signature| signature.ops_fused).sum(),
        samples: statistics.map_or(given, |saved| saved.samples() as usize),
        settled_after: quantized.settled_after,
        held_out: checker.is_held_out(),
        validated: joined.validation.is_some(),
        steps: quantized.steps.iter().map(|step| step.name().to_owned()).collect(),
        raised: quantized.raised.iter().map(RaisedLayer::of).collect(),
        microcontroller: Microcontroller::of(&written.lowered, options.target())?,
        estimated_milliseconds: options.target().milliseconds(&written.lowered),
        seconds: start.elapsed().as_secs_f64(),
    });
    report.advise(options, searched_sqnr);
    warnings.append(&mut quantized.warnings);
    warnings.extend(poor_accuracy(&report, options));
    report.warnings = crate::Warning::all(warnings);

    if let Some(error) = refusal::past_limit(&report, options) {
        return Ok(Err(Refusal { error: crate::Error(error), report: Box::new(report) }));
    }
    if report.is_poor(options) && !options.allow_poor {
        let error = crate::Error(refusal::explain(&report, &joined, options, tried_mending));
        return Ok(Err(Refusal { error, report: Box::new(report) }));
    }
    let recipe = replay(options, &quantized, &report).to_recipe();
    Ok(Ok(Conversion { bundle_opening: None, report, model: written.bytes, recipe, inputs: job.inputs() }))
}

/// The model that the options ask for or, if that is ruined and may be mended, the mended one.
fn best_attempt<'a>(
    job: &Job,
    joined: &Joined,
    quantizer: Quantizer<'a>,
    checker: &Checker<'a>,
    warnings: &mut Vec<Warning>,
) -> Result<Attempt> {
    let options = &job.options;
    let attempt = |aim: Option<Aim>, runs: &[usize]| -> Result<Attempt> {
        let raising = aim.map(|aim| checker.raising(aim, runs)).transpose()?;
        let keeps_score = |mut quantized: Quantized| checker.keeps_score(&write(job, joined, &mut quantized)?);
        let mut quantized = quantizer.quantize(raising.as_ref(), checker.has_score().then_some(&keeps_score))?;
        if let Some(samples) = &joined.samples
            && !quantized.clipped_outliers.is_empty()
        {
            quantized.warnings.push(outlier_notice(samples, &quantized.clipped_outliers));
        }
        let written = write(job, joined, &mut quantized)?;
        let (report, basis) = checker.check(&written)?;
        Ok(Attempt { quantized, written, report, basis, tried_mending: aim == Some(Aim::Mended) })
    };

    let aim = options.min_sqnr.map(Aim::Sqnr).or(checker.has_score().then_some(Aim::Accepted));
    let first = attempt(aim, checker.runs())?;
    let is_inaccurate = first.report.worst_output().is_some_and(|worst| worst.judged_sqnr < ACCURATE);
    let needs_mending = first.report.is_poor(options) || (options.has_our_precisions && is_inaccurate);
    if !(needs_mending && aim.is_none() && options.may_mend() && joined.fitted_samples().is_some()) {
        return Ok(first);
    }
    let mended = attempt(Some(Aim::Mended), &first.basis.runs)?;
    if mended.report.is_poor(options) {
        return Ok(Attempt { tried_mending: true, ..first });
    }
    warnings.extend(mending_notice(&first.report, &mended.quantized, options.scheme()));
    Ok(mended)
}

/// Options that state what the search for precisions chose, in place of that search.
fn replay(options: &Options, quantized: &Quantized, report: &Report) -> Options {
    let rules = options.rules.iter().cloned().chain(quantized.raised.iter().map(Rule::raising)).collect();
    // The recipe has no aim to set a lower floor with.
    let is_under_floor = report.worst_output().is_some_and(|worst| worst.judged_sqnr < RUINED_BELOW);
    let allow_poor = options.allow_poor || is_under_floor;
    Options { scheme: Some(options.scheme()), min_sqnr: None, max_drop: None, allow_poor, rules, ..options.clone() }
}
