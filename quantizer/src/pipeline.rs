//! Calibrate, plan, recover accuracy, insert quantize and dequantize pairs, lower.

use quantize_graph::{Graph, Result, Warning};

use crate::calibration::{Detail, Observed, Observer};
use crate::lower::lower;
use crate::plan::{Plan, assign_precisions, float_warning};
use crate::qdq::insert_qdq;
use crate::ranges::{Clipping, Ranges, Saturation};
use crate::recovery::Recovery;
use crate::{Partition, Progress, Quantized, Raising, Samples, Settings, mixed};

/// Quantizes a [prepared](crate::prepare) graph. Work is spread over the current rayon pool, whose
/// size changes no result.
pub fn quantize(
    graph: &Graph,
    partition: Option<&Partition<'_>>,
    settings: &Settings,
    raising: Option<&Raising<'_>>,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let mut quantized = match partition {
        Some(partition) if partition.holds_out() || raising.is_some() => {
            by_trial(graph, partition, settings, raising, progress)?
        }
        _ => directly(graph, partition.map(|partition| partition.samples), settings, progress)?,
    };
    if partition.is_some() && settings.wants_recovery() && !settings.recovers(graph) {
        let warning = Warning::new("the model is so large that no accuracy recovery was tried");
        quantized.warnings.push(warning.help("--effort best tries it, in several times the model's size of memory"));
    }
    quantized.warnings.extend(partition.and_then(|partition| partition.shortage(graph, settings)));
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
fn by_trial(
    graph: &Graph,
    partition: &Partition<'_>,
    settings: &Settings,
    raising: Option<&Raising<'_>>,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let recovery = Recovery::new(graph, partition, settings, progress)?;
    let (best, minmax) = recovery.best(settings)?;
    let (best, raised, settings) = match raising {
        Some(raising) => mixed::raise(&recovery, best, raising, settings)?,
        None => (best, Vec::new(), settings.clone()),
    };
    Ok(Quantized {
        minmax_sqnr: Some(minmax.outputs).filter(|_| partition.holds_out()),
        clipped_outliers: if recovery.clips_outliers { partition.outliers.clone() } else { Vec::new() },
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
