//! How well the quantized model predicts held-out text, beside the float one.

use itertools::{Itertools, izip};
use quantize_engine::{Kernels, run_by_node};
use quantize_graph::{Error, Graph, Result, Tensor};
use quantize_quantizer::{Progress, decibels};
use rayon::prelude::*;

use super::flows::Passing;
use crate::LanguageModel;
use crate::network::{Network, first_logits, prefill_lengths};
use crate::weights::Group;

/// So many logits of each model are held at once.
const MOST_LOGITS: usize = 1 << 25;
/// The signatures round their inputs at other ties than the stages did. On one token, that may cost so many decibels more
/// than quantizing does on average, within these bounds.
const ALLOWANCE: f64 = 15.0;
const LEAST_AGREEMENT: (f64, f64) = (10.0, 50.0);

/// The pairs are of the float model, and of the quantized one.
#[derive(Clone, Debug)]
pub struct Score {
    /// How many were predicted.
    pub tokens: usize,
    pub perplexities: [f64; 2],
    /// The shares of tokens that were the most probable one.
    pub accuracies: [f64; 2],
    /// The share for which both have the same most probable one.
    pub agreement: f64,
    /// Kullback and Leibler's, from the float model's distribution, in nats a token.
    pub divergence: f64,
    /// These two are of the logits, each token's about their mean.
    pub sqnr: f64,
    pub max_error: f64,
    /// The first passage, and the quantized model's logits where a file's first `decode` would give them.
    probe: (Vec<i32>, Vec<f32>),
}

/// Of one token.
struct Prediction {
    surprises: [f64; 2],
    guesses: [usize; 2],
    divergence: f64,
    energies: [f64; 2],
    max_error: f64,
}

impl Score {
    /// `heads` and `flows` are those of the two models.
    pub(super) fn new(
        model: &LanguageModel,
        heads: [&Group; 2],
        flows: [&[Passing]; 2],
        passages: &[Vec<i32>],
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (vocabulary, predicted) = (model.decoder.vocabulary, passages[0].len() - 1);
        let together = (MOST_LOGITS / vocabulary).max(1);
        progress.begin("checking", passages.len());
        let (mut predictions, mut answers) = (Vec::new(), Vec::new());
        for (float, quantized, tokens) in izip!(flows[0], flows[1], passages) {
            for first in (0..predicted).step_by(together) {
                let rows = first..predicted.min(first + together);
                let wanted = logits(model, heads[0], float.input.rows(rows.clone()))?;
                let got = logits(model, heads[1], quantized.input.rows(rows.clone()))?;
                let next = tokens[1..][rows].iter().map(|&token| token as usize).collect_vec();
                let (wanted, got) = (wanted.to_f32(), got.to_f32());
                let both = wanted.par_chunks(vocabulary).zip(got.par_chunks(vocabulary));
                predictions
                    .par_extend(both.zip(&next).map(|((wanted, got), &next)| Prediction::new([wanted, got], next)));
                answers.extend(next);
            }
            progress.advance()?;
        }
        let mean = |of: &dyn Fn(&Prediction, usize) -> f64| {
            predictions.iter().zip(&answers).map(|(it, &answer)| of(it, answer)).sum::<f64>() / answers.len() as f64
        };
        let probed = prefill_lengths(model.context)[0];
        let expected = logits(model, heads[1], flows[1][0].input.rows(probed..probed + 1))?;
        Ok(Self {
            tokens: answers.len(),
            perplexities: [0, 1].map(|which| mean(&|it, _| it.surprises[which]).exp()),
            accuracies: [0, 1].map(|which| mean(&|it, answer| f64::from(it.guesses[which] == answer))),
            agreement: mean(&|it, _| f64::from(it.guesses[0] == it.guesses[1])),
            divergence: mean(&|it, _| it.divergence),
            sqnr: decibels(mean(&|it, _| it.energies[0]), mean(&|it, _| it.energies[1])),
            max_error: predictions.iter().map(|it| it.max_error).fold(0.0, f64::max),
            probe: (passages[0].clone(), expected.to_f32().into_owned()),
        })
    }

    /// Holds the signatures that `read` gives, by their keys, against the stages that were scored.
    pub fn check_written(&self, context: usize, read: impl Fn(&str) -> Result<Graph>) -> Result<()> {
        let (tokens, expected) = &self.probe;
        let written = first_logits(context, tokens, read)?;
        let [signal, noise] = Prediction::new([expected, &written.to_f32()], 0).energies;
        let least = (self.sqnr - ALLOWANCE).clamp(LEAST_AGREEMENT.0, LEAST_AGREEMENT.1);
        if signal.is_finite() && decibels(signal, noise) < least {
            return Err(Error::internal("the written model does not give the logits of the one that was judged"));
        }
        Ok(())
    }
}

fn logits(model: &LanguageModel, head: &Group, inputs: Tensor) -> Result<Tensor> {
    let mut network = Network::new(model, inputs.shape()[0]);
    let input = network.add_input("input", model.decoder.width)?;
    let logits = network.logits(head, input)?;
    let graph = network.finish([("logits", logits)])?;
    Ok(run_by_node(&graph, Kernels::Reference, &[vec![inputs]])?.remove(0).remove(0))
}

impl Prediction {
    fn new(logits: [&[f32]; 2], answer: usize) -> Self {
        let guesses = logits.map(|it| it.iter().position_max_by(|a, b| a.total_cmp(b)).unwrap_or(0));
        let peaks = [0, 1].map(|which| logits[which][guesses[which]]);
        let means = logits.map(|it| it.iter().map(|&logit| f64::from(logit)).sum::<f64>() / it.len() as f64);
        let (mut totals, mut lead, mut energies, mut max_error) = ([0.0f64; 2], 0.0, [0.0; 2], 0.0f64);
        for (&wanted, &got) in logits[0].iter().zip(logits[1]) {
            let powers = [(wanted - peaks[0]).exp(), (got - peaks[1]).exp()].map(f64::from);
            let (signal, difference) = (f64::from(wanted) - means[0], f64::from(wanted - got));
            let error = difference - (means[0] - means[1]);
            totals = [totals[0] + powers[0], totals[1] + powers[1]];
            energies = [energies[0] + signal * signal, energies[1] + error * error];
            (lead, max_error) = (lead + powers[0] * difference, max_error.max(error.abs()));
        }
        let log_totals = [0, 1].map(|which| f64::from(peaks[which]) + totals[which].ln());
        Self {
            surprises: [0, 1].map(|which| log_totals[which] - f64::from(logits[which][answer])),
            divergence: lead / totals[0] - log_totals[0] + log_totals[1],
            guesses,
            energies,
            max_error,
        }
    }
}
