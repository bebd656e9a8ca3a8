//! Measures any converted model against its source.

use quantize_graph::Result;
use quantize_quantizer::{Progress, Samples};

use crate::pipeline::Loaded;
use crate::report::{Checks, Pair, poor_accuracy};
use crate::samples::Catalog;
use crate::{Inspection, Job, Model, Options, Report, Warning};

pub(crate) fn compare(job: &Job, other: &Model) -> Result<Report> {
    let Job { options, watcher, .. } = job;
    watcher.begin("reading the models", 0);
    let catalog = Catalog::open(&job.data, options)?;
    let Loaded { graph: source, mut samples, reference, mut warnings } = Loaded::new(job, &catalog)?;
    let converted = other.load(&Options::default(), &catalog)?;
    warnings.extend(converted.warnings);
    let converted = converted.graph;

    warnings.extend(samples.label(&source, options)?);
    warnings.extend(samples.label_by_subfolders(&source));
    let pair = Pair::by_name(&source, &converted, options, &mut warnings)?;
    #[cfg(feature = "onnx-check")]
    let pair = crate::onnx_check::judged_by_tract(pair, &job.model)?;
    let checks = Checks { runs: (0..samples.count()).collect(), ..Checks::default() };

    let mut report = Report::new(Inspection::of(&job.model, &source)?, Inspection::of(other, &converted)?);
    report.measure_outputs(&pair, &samples, &checks, options, watcher)?;
    reference.bound_figures(&mut report.outputs);
    report.measure_layers(&pair, &samples, &checks.runs, watcher)?;
    report.advise(options);
    warnings.extend(poor_accuracy(&report, options));
    report.warnings = Warning::all(warnings);
    Ok(report)
}
