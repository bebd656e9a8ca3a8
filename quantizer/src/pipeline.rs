//! Calibrate, plan, insert quantize and dequantize pairs, lower.

use quantize_graph::{Graph, Result};

use crate::calibration::{Detail, Observed, Observer};
use crate::lower::lower;
use crate::plan::{Plan, assign_precisions, float_warning};
use crate::qdq::insert_qdq;
use crate::ranges::{Ranges, Saturation};
use crate::samples::spread;
use crate::{Progress, Quantized, Samples, Settings};

/// Quantizes a [prepared](crate::prepare) graph. Work is spread over the current rayon pool, whose
/// size changes no result.
pub fn quantize(
    graph: &Graph,
    samples: Option<&dyn Samples>,
    settings: &Settings,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let all: Vec<_> = (0..samples.map_or(0, Samples::count)).collect();
    let observed = match (&settings.statistics, samples) {
        (Some(statistics), _) => statistics.for_graph(graph)?,
        (None, Some(samples)) if settings.scheme.precision().integer_type().is_some() => {
            progress.begin("calibrating", all.len());
            Observer::new(graph, Detail::Extremes)?.observe(samples, &all, progress)?
        }
        _ => Observed::default(),
    };
    let ranges = Ranges::new(graph, &observed, Saturation::Exact);
    let precisions = assign_precisions(graph, &ranges, settings);
    let plan = Plan::new(graph, &precisions, &ranges, settings)?;
    let qdq = insert_qdq(graph, &plan)?;
    Ok(Quantized {
        graph: if settings.keep_qdq { qdq.into_runnable()? } else { lower(&qdq)? },
        float_graph: graph.clone(),
        check_samples: spread(all.len(), 16),
        warnings: plan.warnings.into_iter().chain(float_warning(graph, &precisions, settings)).collect(),
        ..Quantized::default()
    })
}
