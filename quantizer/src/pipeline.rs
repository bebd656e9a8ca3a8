//! Calibrate, plan, recover accuracy, insert quantize and dequantize pairs, lower.

use quantize_graph::{Error, Graph, Result, Warning};

use crate::calibration::{Detail, Observed, Observer};
use crate::lower::lower;
use crate::plan::{Plan, assign_precisions, float_warning};
use crate::qdq::insert_qdq;
use crate::ranges::{Clipping, Ranges, Saturation};
use crate::recovery::{LEAST_SAMPLES, Recovery};
use crate::{Effort, Progress, Quantized, Samples, Settings, mixed};

/// Quantizes a [prepared](crate::prepare) graph. Work is spread over the current rayon pool, whose
/// size changes no result.
pub fn quantize(
    graph: &Graph,
    samples: Option<&dyn Samples>,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let is_too_large = graph.is_large() && !settings.needs_ranges() && settings.effort < Effort::Best;
    if is_too_large && samples.is_some() && settings.wants_recovery() && settings.min_sqnr.is_none() {
        let mut quantized = directly(graph, samples, settings, progress)?;
        let warning = Warning::new("the model is so large that no accuracy recovery was tried");
        quantized.warnings.push(warning.help("--effort best tries it, in several times the model's size of memory"));
        return Ok(quantized);
    }
    let is_too_few = samples.is_some_and(|samples| samples.count() < LEAST_SAMPLES);
    let mut quantized = match samples {
        Some(samples) if settings.min_sqnr.is_some() || (settings.wants_recovery() && !is_too_few) => {
            by_trial(graph, samples, settings, progress)?
        }
        None if settings.min_sqnr.is_some() => {
            return Err(Error::data("--min-sqnr needs samples to measure on")
                .help("give a few hundred typical inputs with --data"));
        }
        _ => directly(graph, samples, settings, progress)?,
    };
    if is_too_few && settings.wants_recovery() {
        let message = "there are too few samples to hold some out, so no accuracy recovery was tried, and the error figures are optimistic";
        quantized.warnings.push(
            Warning::new(message).help(format!("give at least {LEAST_SAMPLES} samples, and better a few hundred")),
        );
    }
    Ok(quantized)
}

/// Takes ranges straight from calibration, and measures nothing.
fn directly(
    graph: &Graph,
    samples: Option<&dyn Samples>,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let clipping = settings.method.and_then(Clipping::of);
    let observed = match (&settings.statistics, samples) {
        (Some(statistics), _) => statistics.for_graph(graph)?,
        (None, Some(samples)) if settings.needs_ranges() => {
            progress.begin("calibrating", samples.count());
            Observer::new(graph, Detail::needed_for(clipping))?.observe(
                samples,
                &Vec::from_iter(0..samples.count()),
                progress,
            )?
        }
        _ => Observed::default(),
    };
    let ranges = Ranges::new(graph, &observed, Saturation::Exact);
    let precisions = assign_precisions(graph, &ranges, settings);
    let plan = Plan::new(graph, &precisions, &ranges.clipped(graph, &observed, clipping), settings, &|_| None)?;
    finish(graph, plan, settings)
}

/// Runs candidates, and takes the best.
fn by_trial(graph: &Graph, samples: &dyn Samples, settings: &Settings, progress: &dyn Progress) -> Result<Quantized> {
    let recovery = Recovery::new(graph, samples, settings, progress)?;
    let (best, minmax) = recovery.best(settings)?;
    let (best, raised, settings) = match settings.min_sqnr {
        Some(wanted) => mixed::raise(&recovery, best, wanted, settings)?,
        None => (best, Vec::new(), settings.clone()),
    };
    Ok(Quantized {
        check_samples: recovery.judge.indices().to_vec(),
        held_out: recovery.holds_out,
        minmax_sqnr: Some(minmax.outputs).filter(|_| recovery.holds_out),
        steps: best.choices.steps,
        raised,
        ..finish(&best.choices.graph, best.plan, &settings)?
    })
}

fn finish(graph: &Graph, plan: Plan, settings: &Settings) -> Result<Quantized> {
    let qdq = insert_qdq(graph, &plan, &[])?;
    let stuck = float_warning(graph, &plan, settings);
    Ok(Quantized {
        graph: if settings.keep_qdq { qdq.into_runnable()? } else { lower(&qdq)? },
        float_graph: graph.clone(),
        warnings: plan.warnings.into_iter().chain(stuck).collect(),
        ..Quantized::default()
    })
}
