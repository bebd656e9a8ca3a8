//! Tells the user what a conversion did unasked.

use itertools::Itertools;
use quantize_graph::{Graph, Op, Warning};
use quantize_quantizer::Quantized;

use crate::error::counted;
use crate::samples::SampleSet;
use crate::{Report, Scheme};

pub(super) fn mending_notice(ruined: &Report, mended: &Quantized, scheme: Scheme) -> Option<Warning> {
    let worst = ruined.worst_output().filter(|_| !mended.raised.is_empty())?;
    let layers =
        if mended.raised[0].name == "*" { "every layer".to_owned() } else { counted(mended.raised.len(), "layer") };
    let warning = Warning::new(format!("the precision of {layers} was raised, since in {scheme} {}", worst.describe()));
    Some(warning.help(format!("--allow-poor leaves them in {scheme}, and --min-sqnr sets another aim")))
}

pub(super) fn outlier_notice(samples: &SampleSet, runs: &[usize]) -> Warning {
    const SHOWN: usize = 20;
    let numbers = samples.numbers(runs);
    let message = format!(
        "{} far larger than the rest, and left out of the ranges: the model clips inputs like those",
        if numbers.len() == 1 { "1 sample is".to_owned() } else { format!("{} are", counted(numbers.len(), "sample")) }
    );
    let more = if numbers.len() > SHOWN { ", …" } else { "" };
    Warning::new(message)
        .listing([format!("counted from 0: {}{more}", numbers.iter().take(SHOWN).join(", "))])
        .help("if they are faults, mend or remove them; if they matter, give others like them as --validation")
}

/// Of the ops that the engine only stands in for.
pub(crate) fn unmeasured_notices(graph: &Graph) -> Vec<Warning> {
    let notice = |is_meant: fn(&Op) -> bool, message: &str, help: &str| {
        let labels = graph.nodes().filter(|node| is_meant(&node.op)).map(|node| node.trace.label());
        Some(Warning::new(message).listing(labels.unique()).help(help)).filter(|notice| !notice.details.is_empty())
    };
    let custom = notice(
        |op| matches!(op, Op::Custom(_)),
        "the model has custom ops: only what goes into them is measured, and what follows them stays float",
        "register their kernels in the app",
    );
    let noise = notice(
        |op| matches!(op, Op::Random { .. }),
        "the model draws random numbers, and LiteRT draws others than its source would",
        "to compare the two, make the noise an input",
    );
    let counts = notice(
        |op| matches!(op, Op::Count { .. }),
        "the model decides lengths as it runs; the shapes and figures here are for one length",
        "in the app, read each output's shape after the call",
    );
    [custom, noise, counts].into_iter().flatten().collect()
}
