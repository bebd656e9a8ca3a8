//! The error for a ruined model: what is wrong, in which layers, and what works instead.

use itertools::Itertools;
use quantize_graph::{Error, ErrorKind, Graph, ValueId};
use quantize_quantizer::joined_parts;
use quantize_targets::Floats;

use super::Joined;
use crate::{Effort, Options, Report, Scheme};

/// An output of more parts than this is not worth spelling out as options.
const MOST_NAMED_PARTS: usize = 16;

pub(super) fn explain(report: &Report, joined: &Joined, options: &Options, tried_mending: bool) -> Error {
    let fault = report.worst_output().map(|worst| worst.describe()).unwrap_or_default();
    let mut error = Error::new(ErrorKind::Accuracy, format!("quantization ruins this model: {fault}"));
    error.details = report.suspect_lines();
    let raising = raising(options, joined.fitted_samples().is_some(), tried_mending);
    let remedies = split(report, &joined.float, options).into_iter().chain(raising);
    error.help(remedies.chain(["--allow-poor writes the model as it is".to_owned()]).join("; "))
}

/// For a model that does not keep the user's own score, even with every layer raised.
pub(super) fn past_limit(report: &Report, options: &Options) -> Option<Error> {
    let broken = report.score_limits().find(|limit| !limit.holds)?;
    let message =
        format!("the limit is out of reach: with every layer as precise as the target allows, {}", broken.describe());
    let help = match options.integer_io() {
        Some(_) => "allow a larger --max-drop, or choose another --target or --io",
        None => "allow a larger --max-drop, or leave out the rules that lower a precision",
    };
    Some(Error::new(ErrorKind::Accuracy, message).help(help))
}

/// An integer output has one scale, which no raised layer can change.
fn split(report: &Report, float: &Graph, options: &Options) -> Option<String> {
    options.integer_io()?;
    let is_ruined = report.outputs.iter().map(|output| output.judged_sqnr < options.floor());
    let mut ends = Vec::new();
    for (port, is_ruined) in float.visible_outputs().iter().zip(is_ruined) {
        match joined_parts(float, port.value) {
            parts if is_ruined && parts.len() > 1 => ends.extend(parts.iter().map(|&part| source_name(float, part))),
            _ => ends.push(Some(port.name.as_str())),
        }
    }
    if ends.len() == float.visible_outputs().len() {
        return None;
    }
    let names = ends.into_iter().collect::<Option<Vec<_>>>().filter(|names| names.len() <= MOST_NAMED_PARTS);
    let flags = match names.filter(|names| names.iter().all_unique()) {
        Some(names) => names.iter().map(|name| format!("--output {name}")).join(" "),
        None => "an --output for each part".to_owned(),
    };
    Some(format!("one integer scale cannot hold all that the output joins, so end the model before it, with {flags}"))
}

/// What `--output` calls the tensor: the last source node that went into it.
fn source_name(graph: &Graph, value: ValueId) -> Option<&str> {
    graph.producer(value).filter(|maker| maker.outputs.len() == 1)?.trace.names().last()
}

/// The least change of options that lets the layers at fault run in float, which always suffices.
fn raising(options: &Options, has_data: bool, tried_mending: bool) -> Vec<String> {
    let mut remedies = Vec::new();
    let (has_float_interface, floats) = (options.integer_io().is_none(), options.target().floats);
    let could_try_int16 = has_data && !tried_mending && options.min_sqnr.is_none() && options.scheme() == Scheme::Int8;
    if could_try_int16 && (!has_float_interface || floats != Floats::Fast) {
        let fast = (options.effort == Some(Effort::Fast)).then_some("--effort fast");
        let named = options.scheme.map(|_| "--scheme").into_iter().chain(fast).join(" and ");
        if !named.is_empty() {
            remedies.push(format!("without {named}, layers are raised to int16 if that suffices"));
        }
    }
    let flags = match (floats == Floats::Unaccelerated, has_float_interface) {
        (true, _) => "--target micro --io float32 --min-sqnr 20",
        (false, false) => "--io float32 --min-sqnr 20",
        (false, true) => "--min-sqnr 20",
    };
    let tried_float = options.min_sqnr.is_some() || (tried_mending && floats == Floats::Fast);
    if tried_float && has_float_interface && floats != Floats::Unaccelerated {
        remedies.push("--scheme float32, with no rule that lowers a precision, rounds nothing".to_owned());
    } else {
        let data = if has_data { "" } else { "with samples as --data, " };
        remedies.push(format!("{data}{flags} raises the precision of the layers at fault"));
    }
    remedies
}
