//! Tells the user what a conversion did unasked.

use itertools::Itertools;
use quantize_graph::Warning;
use quantize_quantizer::Quantized;

use crate::Report;
use crate::error::counted;
use crate::samples::SampleSet;

pub(super) fn mending_notice(ruined: &Report, mended: &Quantized) -> Option<Warning> {
    let worst = ruined.worst_output().filter(|_| !mended.raised.is_empty())?;
    let layers = counted(mended.raised.len(), "layer");
    let warning = Warning::new(format!("the precision of {layers} was raised, since in int8 {}", worst.describe()));
    Some(warning.help("--allow-poor leaves them in int8, and --min-sqnr sets another aim"))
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
