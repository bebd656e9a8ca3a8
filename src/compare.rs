//! Measures any converted model against its source.

use itertools::Itertools;
use quantize_converter::{DEFAULT_SIGNATURE, Format, Module, Pixels};
use quantize_graph::{DType, Error, Result};
use quantize_quantizer::{Progress, Samples};

use crate::metric::Scorer;
use crate::pipeline::{Loaded, Opened, Signatures, unmeasured_notices};
use crate::report::{Checks, Pair, poor_accuracy};
use crate::{Inspection, Job, Model, Options, Report, Warning};

pub(crate) fn compare(job: &Job, other: &Model) -> Result<Report> {
    let Job { options, watcher, .. } = job;
    watcher.begin("reading the models", 0);
    let mut opened = Signatures::of(job, None)?.open_first()?;
    let Loaded { model, mut samples, reference, mut warnings } = Loaded::new(&mut opened)?;
    let mut counterpart = counterpart(&opened, other)?;
    warnings.append(&mut counterpart.warnings);
    check_same_pixels(&model, &counterpart)?;
    let (source, converted) = (&model.graph, &counterpart.graph);

    warnings.extend(unmeasured_notices(source));
    warnings.extend(samples.label(source, options)?);
    warnings.extend(samples.label_by_subfolders(source));
    let pair = Pair::by_name(source, converted, options, &mut warnings)?;
    #[cfg(feature = "onnx-check")]
    let pair = crate::onnx_check::judged_by_tract(pair, &job.model)?;
    let checks = Checks { runs: (0..samples.count()).collect(), ..Checks::default() };

    let mut report = Report::new(Inspection::of(&job.model, &[&model])?, Inspection::of(other, &[&counterpart])?);
    report.measure_outputs(&pair, &samples, &checks, options, watcher)?;
    reference.bound_figures(&mut report.outputs);
    report.measure_layers(&pair, &samples, &checks.runs, watcher)?;
    match (Scorer::of(job)?, options.max_drop) {
        (Some(_), _) if other.format()? != Format::TfLite => {
            return Err(Error::options("a metric scores only a .tflite").help("convert the model first"));
        }
        (Some(scorer), _) => report.limits.push(scorer.limit(other.bytes(), options)?),
        (None, Some(points)) => report.limit_accuracy(points)?,
        (None, None) => {}
    }
    if let Some(least) = options.min_sqnr {
        report.limit_sqnr(least);
    }
    report.advise(options, report.lowest_sqnr());
    warnings.extend(poor_accuracy(&report, options));
    report.warnings = Warning::all(warnings);
    Ok(report)
}

/// A model that takes raw pixels would get the source's scaled ones.
fn check_same_pixels(source: &Module, converted: &Module) -> Result<()> {
    let has_bytes = |model: &Module, place: usize| {
        model.graph.inputs().get(place).is_some_and(|port| model.graph.ty(port.value).dtype == DType::U8)
    };
    let is_raw = |pixels: &Option<Pixels>| {
        pixels.as_ref().is_some_and(|it| it.normalization.std == [1.0] && it.normalization.mean == [0.0])
    };
    let mut raw = converted.meanings.inputs.iter().positions(is_raw);
    if raw.any(|place| {
        has_bytes(converted, place)
            && !has_bytes(source, place)
            && !source.meanings.inputs.get(place).is_some_and(is_raw)
    }) {
        return Err(Error::options("the converted model takes raw pixels, and its source does not")
            .help("give the same --raw-input or --task, --mean, --std and --bgr as when it was converted"));
    }
    Ok(())
}

/// The signature of `other` that a conversion would have made of `source`, or else its first.
fn counterpart(source: &Opened, other: &Model) -> Result<Module> {
    let options = &source.job.options;
    let key = options.signature.as_deref().unwrap_or(DEFAULT_SIGNATURE);
    let sized = options
        .size
        .iter()
        .flat_map(|size| [format!("{key}_size_{}", size.values[0]), format!("size_{}", size.values[0])]);
    let outlines = other.signatures()?;
    let keys = || outlines.iter().map(|outline| outline.key.clone());
    let named = sized.chain([key.to_owned()]).find(|key| keys().any(|known| known == *key));
    let signature = named.or_else(|| keys().find(|known| known.starts_with(&format!("{key}_size_"))));
    let mut model = other.import(&Options { signature, ..Options::default() }, &source.catalog)?;
    if let Some(key) = model.signature_key.as_ref().filter(|_| !model.unread_signatures.is_empty()) {
        let warning =
            quantize_graph::Warning::new(format!("of the converted model, only the signature {key} was compared"));
        model.warnings.push(warning.help("choose another with the --signature or the one --size that it was made by"));
    }
    other.tidy(&mut model.graph).map(|()| model)
}
