//! Refuses a model, samples or statistics from which no right result can come. With `--allow-poor`, it warns.

use itertools::Itertools;
use quantize_converter::Module;
use quantize_graph::{Error, Graph, Result, Tensor, Warning};
use quantize_quantizer::check_input_scale;

use crate::samples::SampleSet;
use crate::{Effort, Options, Precision, Scheme, Statistics};

/// What a job was given. The model is as imported, since simplifying folds its batch norms away.
pub(super) struct Given<'a> {
    pub model: &'a Module,
    pub samples: Option<&'a SampleSet>,
    pub statistics: Option<&'a Statistics>,
    /// Whether statistics are made or used, which takes ranges whatever the options say.
    pub takes_ranges: bool,
}

pub(super) fn check(given: &Given<'_>, options: &Options, warnings: &mut Vec<Warning>) -> Result<()> {
    let mut faults = Vec::from_iter(constant_outputs(&given.model.graph));
    faults.extend(given.statistics.and_then(Statistics::gaps));
    if let Some(samples) = given.samples {
        let matter = given.takes_ranges || fits_to_samples(options);
        faults.extend(fault_of_samples(samples, matter, given.model, options, warnings)?);
    }
    refuse_or_warn(faults, options, warnings)
}

/// Nothing is fitted to these samples, but they decide whether a fitted model is written.
pub(super) fn check_validation(
    samples: &SampleSet,
    model: &Module,
    options: &Options,
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    let fault = fault_of_samples(samples, fits_to_samples(options), model, options, warnings)?;
    refuse_or_warn(Vec::from_iter(fault), options, warnings)
}

/// Samples that do not `matter` to the model that is written get at most a warning.
fn fault_of_samples(
    samples: &SampleSet,
    matter: bool,
    Module { graph, spelled_out_norms: norms, .. }: &Module,
    options: &Options,
    warnings: &mut Vec<Warning>,
) -> Result<Option<Error>> {
    if !matter {
        warnings.extend(check_input_scale(graph, norms, samples)?.map(Warning::from));
        return Ok(None);
    }
    if let Some(doubt) = samples.doubts().first() {
        // Binding the samples has warned of it already.
        return Ok((!options.allow_poor).then(|| doubt.clone()));
    }
    match lack_of_variety(samples)?.or_else(|| lack_of_streams(samples)) {
        None => check_input_scale(graph, norms, samples),
        fault => Ok(fault),
    }
}

pub(super) fn refuse_or_warn(faults: Vec<Error>, options: &Options, warnings: &mut Vec<Warning>) -> Result<()> {
    match faults.first() {
        Some(fault) if !options.allow_poor => return Err(refusal(fault.clone())),
        _ => warnings.extend(faults.into_iter().map(Warning::from)),
    }
    Ok(())
}

pub(super) fn refusal(fault: Error) -> Error {
    let remedy = fault.help.clone().unwrap_or_default();
    fault.help(format!("{remedy}; --allow-poor goes on regardless"))
}

/// Whether ranges or weights are fitted to the samples, which otherwise only check the result.
fn fits_to_samples(options: &Options) -> bool {
    let mut precisions = options.rules.iter().filter_map(|rule| rule.precision);
    let has_integer_weights = matches!(options.scheme(), Scheme::Dynamic | Scheme::WeightOnly)
        || precisions.any(|precision| matches!(precision, Precision::Dynamic | Precision::WeightOnly));
    options.needs_ranges() || (has_integer_weights && options.effort != Some(Effort::Fast))
}

fn constant_outputs(graph: &Graph) -> Option<Error> {
    let mut varies = vec![false; graph.value_count()];
    graph.inputs().iter().for_each(|port| varies[port.value.index()] = true);
    for node in graph.nodes() {
        if node.inputs.iter().any(|input| varies[input.index()]) {
            node.outputs.iter().for_each(|output| varies[output.index()] = true);
        }
    }
    if graph.visible_outputs().iter().any(|port| varies[port.value.index()]) {
        return None;
    }
    let error =
        Error::model("the model's outputs depend on no input, so the converted model would give only constants");
    let names = graph.visible_outputs().iter().map(|port| &port.name).join(", ");
    Some(
        error
            .detail(format!("its outputs: {names}"))
            .help("end the model at the tensors that it computes, with --output"),
    )
}

fn lack_of_streams(samples: &SampleSet) -> Option<Error> {
    let streams = samples.streams()?;
    (streams.len() > 1 && streams.iter().all(|stream| stream.len() == 1)).then(|| {
        Error::data(
            "the model has state, but each file of samples holds one frame, so the state never leaves its first value",
        )
        .help("put the frames of a stream in one array, in order")
    })
}

/// Sound samples show their variety by the second one. A single sample is taken to be meant, unless it is zero.
fn lack_of_variety(samples: &SampleSet) -> Result<Option<Error>> {
    let first = samples.single(0)?;
    for place in 1..samples.len() {
        if !samples.single(place)?.iter().map(Tensor::bytes).eq(first.iter().map(Tensor::bytes)) {
            return Ok(None);
        }
    }
    let what = if first.iter().all(|tensor| tensor.to_f32().iter().all(|value| *value == 0.0)) {
        "the samples are all zero".to_owned()
    } else if samples.len() > 1 {
        format!("the {} samples are all the same", samples.len())
    } else {
        return Ok(None);
    };
    let error = Error::data(format!("{what}, so they say nothing of the values that the model will meet"));
    Ok(Some(
        error.help("give real and varied inputs, and check that the code which makes them does not reuse one array"),
    ))
}
