//! Runs the written model as a phone's GPU would, in float16 without subnormal numbers.

use half::f16;
use itertools::Itertools;
use quantize_engine::{Kernels, run_altered, run_by_node};
use quantize_graph::{Error, ErrorKind, Graph, Node, Result, Tensor};

/// In decibels. Rounding alone leaves far more.
const LEAST_SQNR: f64 = 20.0;

fn halved(value: f32) -> f32 {
    Some(f16::from_f32(value)).filter(|half| half.is_normal() || !half.is_finite()).map_or(0.0, f32::from)
}

/// What float16 does to `tensor`, if that is more than rounding. Integers with a scale are real numbers there too.
fn round(tensor: &mut Tensor) -> Option<&'static str> {
    if !tensor.dtype().is_float() && !tensor.ty().is_quantized() {
        return None;
    }
    let values = tensor.to_f32().into_owned();
    let rounded = values.iter().copied().map(halved).collect_vec();
    let overflows = values.iter().zip(&rounded).any(|(value, half)| value.is_finite() && !half.is_finite());
    let fault = if overflows { Some("overflow") } else { (sqnr(&values, &rounded) < LEAST_SQNR).then_some("vanish") };
    if tensor.values::<f32>().is_some() {
        *tensor = Tensor::new(tensor.shape(), rounded);
    } else if fault.is_some() && tensor.ty().is_quantized() {
        *tensor = Tensor::quantize(tensor.ty().clone(), &vec![0.0; values.len()]);
    }
    fault
}

fn sqnr(wanted: &[f32], got: &[f32]) -> f64 {
    let finite =
        wanted.iter().zip(got).filter(|(wanted, _)| wanted.is_finite()).map(|(&a, &b)| (f64::from(a), f64::from(b)));
    let (signal, noise) = finite.fold((0.0, 0.0), |(signal, noise), (a, b)| (signal + a * a, noise + (a - b).powi(2)));
    match noise {
        0.0 => f64::INFINITY,
        _ if noise.is_finite() => 10.0 * (signal / noise).log10(),
        _ => f64::NEG_INFINITY,
    }
}

/// The error of a model that loses an output because some numbers overflow or vanish.
pub(super) fn fault(graph: &Graph, samples: Vec<Vec<Tensor>>) -> Result<Option<Error>> {
    let Ok(wanted) = run_by_node(graph, Kernels::Reference, &samples) else { return Ok(None) };
    let (mut narrow, mut faults) = (graph.clone(), Vec::new());
    let mut note = |node: Option<&Node>, whose: &str, fault: Option<&str>| {
        faults.extend(node.zip(fault).map(|(node, fault)| {
            (node.id, format!("{}  {}  its {whose} {fault}", node.op.name(), node.trace.label()))
        }));
    };
    for value in graph.value_ids() {
        if let Some(mut constant) = graph.constant(value).filter(|it| it.values::<f32>().is_some()).cloned() {
            note(graph.users(value).next(), "constants", round(&mut constant));
            narrow.replace_constant(value, constant);
        }
    }
    let mut inputs = samples;
    for (tensor, port) in inputs.iter_mut().flat_map(|sample| sample.iter_mut().zip(graph.inputs())) {
        note(graph.users(port.value).next(), "inputs", round(tensor));
    }
    let got = run_altered(&narrow, &inputs, |node, result| note(Some(node), "results", round(result)));
    let all = |runs: &[Vec<Tensor>], output: usize| {
        runs.iter().flat_map(|run| run[output].to_f32().into_owned()).collect_vec()
    };
    let is_lost =
        |&output: &usize| !got.as_ref().is_ok_and(|got| sqnr(&all(&wanted, output), &all(got, output)) >= LEAST_SQNR);
    let Some(output) = (0..graph.outputs().len()).find(is_lost).filter(|_| !faults.is_empty()) else { return Ok(None) };
    let message =
        format!("in float16, which a phone's GPU computes in, output {} is lost", graph.outputs()[output].name);
    let error = Error::new(ErrorKind::Accuracy, message)
        .help("keep these numbers between 0.0001 and 65504 in the source, or use --target litert");
    const SHOWN: usize = 5;
    Ok(Some(
        faults
            .into_iter()
            .sorted_by_key(|(id, line)| (!line.ends_with("overflow"), *id))
            .unique()
            .take(SHOWN)
            .map(|(_, line)| line)
            .fold(error, Error::detail),
    ))
}
