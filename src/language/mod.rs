//! The conversion of a language model, which has a pipeline of its own: it takes text, and never holds the whole float graph.

mod text;
mod verdict;

use std::path::Path;
use std::time::Instant;

use bytes::Bytes;
use itertools::Itertools;
use quantize_converter::{self as converter, ExportOptions, Format};
use quantize_graph::{Error, Result, Warning};
use quantize_language::{Chat, LanguageModel, Passages, Quantized, Quantizer, Score};
use quantize_quantizer::{Progress, Technique};
use quantize_targets::check_target;

use crate::metric::Scorer;
use crate::pipeline::unreadable;
use crate::report::{Language, Layer, Process, RaisedLayer};
use crate::{Conversion, Inspection, Job, Model, Options, Precision, Refusal, Report, Rule, Scheme};

/// Of the blocks' weights, this share gets eight bits in place of four. The larger ones mend a model, or hold a limit.
const USUAL_SHARE: f64 = 0.06;
const LARGER_SHARES: [f64; 3] = [0.25, 0.5, 1.0];

/// Whether `model` is a Hugging Face folder.
pub(crate) fn is_language_model(model: &Model) -> bool {
    matches!(model.format(), Ok(Format::LanguageModel))
}

fn open(job: &Job) -> Result<LanguageModel> {
    LanguageModel::open(job.model.path().unwrap_or(Path::new("")), job.options.context)
}

pub(crate) fn inspect(job: &Job) -> Result<Inspection> {
    describe(job, &open(job)?)
}

fn describe(job: &Job, model: &LanguageModel) -> Result<Inspection> {
    let outline = Inspection::of(&job.model, &[&model.outline()?])?;
    Ok(Inspection { parameters: model.parameters() as u64, bytes: model.bytes() as u64, ..outline })
}

/// Refuses, before the work, a job whose result could not be saved as a bundle.
pub(crate) fn check_bundle(job: &Job) -> Result<()> {
    if !is_language_model(&job.model) {
        return job.model.format().and(Err(no_bundle()));
    }
    Chat::of(&LanguageModel::open(job.model.path().unwrap_or(Path::new("")), None)?, &mut Vec::new()).map(drop)
}

pub(crate) fn no_bundle() -> Error {
    Error::options(
        "a .litertlm holds a language model from a Hugging Face folder, with its tokenizer and chat template",
    )
    .help("name the output .tflite")
}

pub(crate) fn convert(job: &Job) -> Result<Result<Conversion, Refusal>> {
    let start = Instant::now();
    let scheme = job.options.scheme.unwrap_or(Scheme::Dynamic);
    let options = &Options { scheme: Some(scheme), ..job.options.clone() };
    options.check_for_language()?;
    let (model, settings, mut warnings) = (open(job)?, options.settings(), Vec::new());
    let chat = Chat::of(&model, &mut warnings).inspect_err(|error| warnings.push(without_chat(error))).ok();
    let passages = text::passages(job, &model, &mut warnings)?;
    let scorer = Scorer::of(job)?;
    let mut quantizer = Quantizer::new(&model, &passages, &settings, &job.watcher, &mut warnings)?;
    let attempts = Attempts { job, options, model: &model, passages: &passages, scorer };

    let is_limited = options.min_sqnr.is_some() || options.max_drop.is_some() || job.metric.is_some();
    let usual = quantizer.widened(USUAL_SHARE);
    let mut count = usual.len();
    let (mut bytes, mut report) = attempts.write(quantizer.quantize(usual)?)?;
    for share in LARGER_SHARES {
        if verdict::fault(&report, options).is_none() || !(is_limited || job.options.may_mend()) {
            break;
        }
        quantizer.rank_layers()?;
        let widened = quantizer.widened(share);
        if widened.len() > count {
            count = widened.len();
            (bytes, report) = attempts.write(quantizer.quantize(widened)?)?;
        }
    }

    if let Some(process) = &mut report.process {
        process.seconds = start.elapsed().as_secs_f64();
    }
    report.advice = verdict::advice(&report, options);
    warnings.extend(verdict::poor_accuracy(&report, options));
    report.warnings = crate::Warning::all(warnings);
    if let Some(error) = verdict::fault(&report, options) {
        return Ok(Err(Refusal { error: crate::Error(error), report: Box::new(report) }));
    }
    let (recipe, opening) = (replay(options, &report).to_recipe(), chat.map(|chat| chat.opening(bytes.len())));
    Ok(Ok(Conversion { model: bytes, bundle_opening: opening, recipe, report, inputs: job.inputs() }))
}

fn without_chat(cause: &Error) -> Warning {
    Warning::new(format!("the model can be saved only as a .tflite, since {}", cause.message))
}

/// The options that give the same model without a search.
fn replay(options: &Options, report: &Report) -> Options {
    let widening = |layer: &RaisedLayer| Rule {
        name: Some(layer.name.clone()),
        precision: Some(Precision::Dynamic),
        weight_bits: Some(8),
        ..Rule::default()
    };
    let widened = report.process.iter().flat_map(|process| &process.raised).map(widening);
    let rules = options.rules.iter().cloned().chain(widened).collect();
    let allow_poor = options.allow_poor || report.language.as_ref().is_some_and(Language::is_ruined);
    Options { min_sqnr: None, max_drop: None, allow_poor, rules, ..options.clone() }
}

/// What every attempt is written and judged with.
struct Attempts<'a> {
    job: &'a Job,
    options: &'a Options,
    model: &'a LanguageModel,
    passages: &'a Passages,
    scorer: Option<Scorer>,
}

impl Attempts<'_> {
    fn write(&self, Quantized { weights, widened, steps, score }: Quantized) -> Result<(Bytes, Report)> {
        let Self { job, options, model, passages, .. } = *self;
        job.watcher.begin("writing", 0);
        let signatures = model.signatures(&weights)?;
        signatures.iter().try_for_each(|signature| check_target(&signature.graph, options.target()).map(drop))?;
        let bytes = Bytes::from(converter::export(&signatures, &ExportOptions { strip_traces: options.strip_traces })?);
        let file = Model::from_bytes(bytes.clone());
        let mut report = Report::new(describe(job, model)?, Inspection::of(&file, &signatures.iter().collect_vec())?);
        report.layers = weights.layers().map(Layer::of_language).collect();
        report.process = Some(Process {
            scheme: options.scheme(),
            ops_fused: 0,
            samples: passages.fitted.len() + passages.held_out.len(),
            settled_after: None,
            held_out: score.is_some(),
            validated: !job.validation_data().is_empty(),
            steps: steps.iter().map(|step| step.name().to_owned()).collect(),
            raised: widened.iter().map(RaisedLayer::of_widened).collect(),
            microcontroller: None,
            estimated_milliseconds: options.target().milliseconds(&signatures[0].graph),
            seconds: 0.0,
        });
        // Reading back takes as much memory again.
        drop((signatures, weights));
        self.read_back(&file, score.as_ref())?;
        let fitted_tokens = if steps.contains(&Technique::WeightRefit) { passages.fitted_tokens() } else { 0 };
        report.add_language(model.context(), fitted_tokens, passages.held_out.len(), score.as_ref());
        match (&self.scorer, options.max_drop) {
            (Some(scorer), _) => report.limits.push(scorer.limit(&bytes, options)?),
            (None, Some(points)) => report.limit_accuracy(points)?,
            (None, None) => {}
        }
        options.min_sqnr.into_iter().for_each(|least| report.limit_sqnr(least));
        Ok((bytes, report))
    }

    fn read_back(&self, file: &Model, score: Option<&Score>) -> Result<()> {
        let read = |key: &str| {
            let options = Options { signature: Some(key.to_owned()), ..Options::default() };
            file.import_with(&options, Default::default()).map(|module| module.graph).map_err(unreadable)
        };
        match score {
            Some(score) => score.check_written(self.model.context(), read),
            None => read("decode").map(drop),
        }
    }
}
