//! Whether a language model may be written, and what to try next.

use quantize_graph::{Error, ErrorKind, Warning};

use crate::report::Language;
use crate::{Effort, Options, Report, Scheme};

/// Why it is not to be written.
pub(super) fn fault(report: &Report, options: &Options) -> Option<Error> {
    let remedy = match options.scheme() {
        _ if options.has_four_bit_weights() => "leave out the 4-bit weights",
        Scheme::Dynamic => "use --scheme weight-only or float16",
        Scheme::WeightOnly => "use --scheme float16",
        _ => "use --scheme float32 with no rules",
    };
    if let Some(broken) = report.limits.iter().find(|limit| !limit.holds) {
        let message = format!("the limit is out of reach: {}", broken.describe());
        return Some(Error::new(ErrorKind::Accuracy, message).help(format!("ask for less, or {remedy}")));
    }
    let ruined = ruined(report).filter(|_| !options.allow_poor)?;
    let error = Error::new(ErrorKind::Accuracy, format!("quantization ruins this model: {}", ruined.describe()));
    Some(error.help(format!("{remedy}; --allow-poor writes the model as it is")))
}

pub(super) fn poor_accuracy(report: &Report, options: &Options) -> Option<Warning> {
    let ruined = ruined(report).filter(|_| options.allow_poor)?;
    Some(Warning::new(format!("accuracy is poor: {}", ruined.describe())))
}

/// A limit of the user's own takes the place of our verdict.
fn ruined(report: &Report) -> Option<&Language> {
    report.language.as_ref().filter(|language| language.is_ruined() && report.limits.is_empty())
}

pub(super) fn advice(report: &Report, options: &Options) -> Vec<String> {
    let grade = report.language.as_ref().and_then(Language::grade);
    let (has_text, is_good) = (grade.is_some(), grade == Some("good"));
    let advice = [
        (!has_text, "Give text with `--data`, to fit the weights to it and to measure the perplexity."),
        (is_good, "The error is small. Confirm it on your own prompts."),
        (has_text && !is_good && options.has_four_bit_weights(), "`--weight-bits 8` rounds the weights more finely."),
        (
            has_text && !is_good && options.effort != Some(Effort::Best),
            "`--effort best` fits the weights to more of the text, at no cost in size or speed.",
        ),
    ];
    advice.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()).collect()
}
