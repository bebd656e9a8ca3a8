//! What is told of a language model. Its verdict goes by its probabilities, since most logits are of tokens that never come.

use quantize_language::{self as language, Form, Score, Widened};
use serde::{Deserialize, Serialize};

use super::noise::bounded;
use super::text::percent;
use super::{Histogram, Layer, LayerSource, OutputError, RaisedLayer, Report};
use crate::Precision;

/// Divergences at which the perplexity of the float model's own texts is 3% higher, and 50%.
const GOOD_DIVERGENCE: f64 = 0.03;
const RUINOUS_DIVERGENCE: f64 = 0.405;

/// The facts that only a language model has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Language {
    /// How many tokens its cache holds.
    pub context: usize,
    /// How many tokens its weights were fitted to.
    pub fitted_tokens: usize,
    /// Absent without text.
    pub held_out: Option<HeldOutText>,
}

/// How well a language model predicts text that it was not fitted to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HeldOutText {
    /// How many tokens were predicted.
    pub tokens: usize,
    /// The float model's perplexity.
    pub source_perplexity: f64,
    /// The converted model's.
    pub converted_perplexity: f64,
    /// The share of tokens, from 0 to 1, at which both find the same one most probable.
    pub top1_agreement: f64,
    /// Kullback and Leibler's, from the float model's probabilities, in nats a token.
    pub divergence: f64,
}

impl Language {
    /// Absent without text.
    pub(crate) fn grade(&self) -> Option<&'static str> {
        self.held_out.as_ref().map(|text| match text.divergence {
            ..GOOD_DIVERGENCE => "good",
            ..RUINOUS_DIVERGENCE => "fair",
            _ => "poor",
        })
    }

    pub(crate) fn is_ruined(&self) -> bool {
        self.grade() == Some("poor")
    }

    /// The last line of a summary.
    pub(super) fn summary(&self) -> String {
        match self.held_out {
            Some(_) => format!("Against the float model, {}\n", self.describe()),
            None => "Not checked: give text with --data to measure the perplexity\n".to_owned(),
        }
    }

    /// Its figures, as a clause.
    pub(crate) fn describe(&self) -> String {
        let Some(text) = &self.held_out else { return String::new() };
        let HeldOutText { tokens, source_perplexity, converted_perplexity, top1_agreement, divergence } = text;
        format!(
            "on {tokens} held-out tokens, the perplexity is {converted_perplexity:.2} against {source_perplexity:.2} in \
             float, the top-1 agreement {}, and the KL divergence {divergence:.4}",
            percent(*top1_agreement)
        )
    }
}

impl Report {
    pub(crate) fn add_language(
        &mut self,
        context: usize,
        fitted_tokens: usize,
        passages: usize,
        score: Option<&Score>,
    ) {
        // JSON has no infinity and no NaN.
        let finite = |figure: f64| figure.min(f32::MAX.into());
        let held_out = score.map(|score| HeldOutText {
            tokens: score.tokens,
            source_perplexity: finite(score.perplexities[0]),
            converted_perplexity: finite(score.perplexities[1]),
            top1_agreement: score.agreement,
            divergence: finite(score.divergence).max(0.0),
        });
        self.language = Some(Language { context, fitted_tokens, held_out });
        let Some(score) = score else { return };
        (self.checked_samples, self.judged_samples) = (passages, passages);
        self.labelled_samples = score.tokens;
        self.outputs = vec![OutputError {
            name: "logits".to_owned(),
            sqnr: bounded(score.sqnr),
            judged_sqnr: bounded(score.sqnr),
            judged_by: None,
            minmax_sqnr: None,
            max_error: finite(score.max_error),
            top1_agreement: Some(score.agreement),
            source_accuracy: Some(score.accuracies[0]),
            converted_accuracy: Some(score.accuracies[1]),
            classes: Vec::new(),
            flips: Vec::new(),
        }];
    }
}

impl Layer {
    pub(crate) fn of_language(layer: &language::Layer) -> Self {
        let (op, kind, outputs) = match (layer.is_table(), layer.form) {
            (true, Form::Float16) => ("GATHER", "Embedding", 1),
            (true, _) => ("EMBEDDING_LOOKUP", "Embedding", 1),
            (false, _) => ("FULLY_CONNECTED", "Linear", 0),
        };
        Self {
            name: layer.name.clone(),
            op: op.to_owned(),
            location: None,
            sources: vec![LayerSource { name: layer.name.clone(), kind: kind.to_owned(), stack: Vec::new() }],
            precision: Precision::of(layer.form.precision()),
            shape: vec![1, layer.weights.shape()[outputs]],
            range: None,
            clipped: None,
            sqnr: layer.sqnr.map(bounded),
            input_sqnr: None,
            own_sqnr: None,
            weight_sqnr: layer.weight_sqnr.map(bounded),
            sqnr_alone: None,
            histogram: Histogram::default(),
            channel_ranges: Vec::new(),
        }
    }
}

impl RaisedLayer {
    pub(crate) fn of_widened(Widened { name, sqnr_alone }: &Widened) -> Self {
        Self {
            name: name.clone(),
            precision: Precision::Dynamic,
            weight_bits: Some(8),
            sqnr_alone: bounded(*sqnr_alone),
        }
    }
}
