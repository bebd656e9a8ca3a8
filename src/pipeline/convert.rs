//! A conversion: import, quantize, write, then read back and check. A ruined model is mended, or refused.

use std::time::Instant;

use quantize_graph::{Result, Warning};
use quantize_quantizer::{Aim, Quantized, RUINED_BELOW};

use super::check::Checker;
use super::quantize::Quantizer;
use super::write::{Written, write};
use super::{Conversion, Prepared, Refusal, refusal};
use crate::error::counted;
use crate::report::{Basis, Process, RaisedLayer, poor_accuracy};
use crate::{Job, Microcontroller, Options, Report, Rule, Statistics};

/// One quantized model, from its making to its check.
struct Attempt {
    quantized: Quantized,
    written: Written,
    report: Report,
    basis: Basis,
}

pub(crate) fn convert(job: &Job) -> Result<Result<Conversion, Refusal>> {
    let (start, options) = (Instant::now(), &job.options);
    let saved = options.stats.as_ref().map(Statistics::open).transpose().map_err(|error| error.0)?;
    let statistics = job.statistics.as_deref().or(saved.as_ref()).filter(|_| options.needs_ranges());

    let mut prepared = Prepared::new(job, statistics, statistics.is_some())?;
    let mut settings = options.settings(&prepared.graph)?;
    settings.statistics = statistics.map(|statistics| statistics.for_model(&mut prepared, &job.watcher)).transpose()?;
    let mut warnings = std::mem::take(&mut prepared.warnings);
    warnings.extend(prepared.label(options)?);
    if let Some(samples) = prepared.samples.as_ref().filter(|_| options.needs_ranges() && statistics.is_none()) {
        samples.preload(&job.watcher)?;
    }

    let quantizer = Quantizer::new(job, &prepared, settings)?;
    let checker = Checker::new(job, &prepared, quantizer.partition(), &mut warnings)?;
    let attempt = |aim: Option<Aim>, runs: &[usize]| -> Result<Attempt> {
        let raising = aim.map(|aim| checker.raising(aim, runs)).transpose()?;
        let mut quantized = quantizer.quantize(raising.as_ref())?;
        let written = write(job, &prepared, &mut quantized)?;
        let (report, basis) = checker.check(&written)?;
        Ok(Attempt { quantized, written, report, basis })
    };

    let mut result = attempt(options.min_sqnr.map(Aim::Sqnr), checker.runs())?;
    let tries_mending = result.report.is_poor(options) && options.may_mend() && quantizer.partition().is_some();
    if tries_mending {
        let mended = attempt(Some(Aim::Mended), &result.basis.runs)?;
        if !mended.report.is_poor(options) {
            warnings.extend(mending_notice(&result.report, &mended.quantized));
            result = mended;
        }
    }

    let Attempt { mut quantized, written, mut report, basis } = result;
    checker.examine(&mut report, &quantized, &written)?;
    warnings.extend(checker.seek_second_opinions(&mut report, &basis, &written)?);
    let given = prepared.samples.as_ref().map_or(0, |samples| samples.len());
    report.process = Some(Process {
        scheme: options.scheme(),
        ops_fused: prepared.ops_fused,
        samples: statistics.map_or(given, |saved| saved.samples() as usize),
        held_out: checker.is_held_out(),
        validated: prepared.validation.is_some(),
        steps: quantized.steps.iter().map(|step| step.name().to_owned()).collect(),
        raised: quantized.raised.iter().map(RaisedLayer::of).collect(),
        microcontroller: Microcontroller::of(&written.lowered, options.target()),
        seconds: start.elapsed().as_secs_f64(),
    });
    report.advise(options);
    warnings.append(&mut quantized.warnings);
    warnings.extend(poor_accuracy(&report, options));
    report.warnings = crate::Warning::all(warnings);

    if report.is_poor(options) && !options.allow_poor {
        let error = crate::Error(refusal::explain(&report, &prepared, options, tries_mending));
        return Ok(Err(Refusal { error, report: Box::new(report) }));
    }
    let recipe = replay(options, &quantized, &report).to_recipe();
    Ok(Ok(Conversion { report, model: written.bytes, recipe, inputs: job.inputs() }))
}

fn mending_notice(ruined: &Report, mended: &Quantized) -> Option<Warning> {
    let worst = ruined.worst_output().filter(|_| !mended.raised.is_empty())?;
    let layers = counted(mended.raised.len(), "layer");
    let warning = Warning::new(format!("the precision of {layers} was raised, since in int8 {}", worst.describe()));
    Some(warning.help("--allow-poor leaves them in int8, and --min-sqnr sets another aim"))
}

/// Options that state what the search for precisions chose, in place of that search.
fn replay(options: &Options, quantized: &Quantized, report: &Report) -> Options {
    let rules = options.rules.iter().cloned().chain(quantized.raised.iter().map(Rule::raising)).collect();
    // The recipe has no aim to set a lower floor with.
    let is_under_floor = report.worst_output().is_some_and(|worst| worst.judged_sqnr < RUINED_BELOW);
    let allow_poor = options.allow_poor || is_under_floor;
    Options { scheme: Some(options.scheme()), min_sqnr: None, allow_poor, rules, ..options.clone() }
}
