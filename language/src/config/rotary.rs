//! Rotary position embeddings, and the ways of stretching them to longer contexts.

use std::f64::consts::TAU;

use quantize_graph::Result;

use super::keys::Keys;

/// Each pair of a head's channels turns by its frequency with every token.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rotary {
    pub frequencies: Vec<f32>,
    /// Multiplies the sines and the cosines.
    pub gain: f32,
}

impl Rotary {
    /// `keys` have the base as `rope_theta`. YaRN may lengthen the `longest_context`.
    pub(super) fn read(mut keys: Keys, head_width: usize, longest_context: &mut usize) -> Result<Self> {
        let base = keys.required_positive("rope_theta")?;
        let plain = (0..head_width / 2).map(|pair| base.powf(-2.0 * pair as f64 / head_width as f64));
        let (named, older) = (keys.optional::<String>("rope_type")?, keys.optional::<String>("type")?);
        if named.as_ref().zip(older.as_ref()).is_some_and(|(named, older)| named != older) {
            return Err(keys.wrong("type", "it differs from rope_type").help("keep only the one that is meant"));
        }
        let (frequencies, gain): (Vec<f64>, f64) = match named.or(older).as_deref().unwrap_or("default") {
            "default" => (plain.collect(), 1.0),
            // It changes the frequencies only past the longest context.
            "dynamic" => keys.required_positive("factor").map(|_| (plain.collect(), 1.0))?,
            "linear" => {
                let factor = keys.required_positive("factor")?;
                (plain.map(|frequency| frequency / factor).collect(), 1.0)
            }
            "llama3" => (llama3(&mut keys, plain)?, 1.0),
            "yarn" => yarn(&mut keys, plain.collect(), base, longest_context)?,
            other => {
                return Err(keys.unsupported("rope_type", other).help("default, linear, dynamic, llama3 and yarn are"));
            }
        };
        keys.optional::<f64>("original_max_position_embeddings")?;
        keys.finish()?;
        Ok(Self { frequencies: frequencies.into_iter().map(|it| it as f32).collect(), gain: gain as f32 })
    }
}

/// `kept` is the share of the frequency that is not slowed by `factor`.
fn blend(frequency: f64, factor: f64, kept: f64) -> f64 {
    let kept = kept.clamp(0.0, 1.0);
    frequency * (kept + (1.0 - kept) / factor)
}

/// Pairs that turn only a few times in the original context are slowed.
fn llama3(keys: &mut Keys, plain: impl Iterator<Item = f64>) -> Result<Vec<f64>> {
    let (factor, original) =
        (keys.required_positive("factor")?, keys.required_positive("original_max_position_embeddings")?);
    let (fewest, most) = (keys.required_positive("low_freq_factor")?, keys.required_positive("high_freq_factor")?);
    let kept = |frequency: f64| (original * frequency / TAU - fewest) / (most - fewest).max(f64::MIN_POSITIVE);
    Ok(plain.map(|frequency| blend(frequency, factor, kept(frequency))).collect())
}

/// Likewise, with a ramp over the pairs, and sharper attention.
fn yarn(keys: &mut Keys, plain: Vec<f64>, base: f64, longest_context: &mut usize) -> Result<(Vec<f64>, f64)> {
    let original = keys.positive("original_max_position_embeddings")?.unwrap_or(*longest_context as f64);
    let factor = keys.positive("factor")?.unwrap_or(*longest_context as f64 / original);
    let gain = keys.positive("attention_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln());
    let pairs = plain.len() as f64;
    let pair_that_turns = |turns: f64| pairs * (original / (turns * TAU)).ln() / base.ln();
    let mut first = pair_that_turns(keys.positive("beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(keys.positive("beta_slow")?.unwrap_or(1.0));
    if keys.optional("truncate")?.unwrap_or(true) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    let ramp = if first == last { 1e-3 } else { last - first };
    *longest_context = (*longest_context).max((original * factor) as usize).min(super::MOST_TOKENS);
    let slowed = |(pair, frequency): (usize, f64)| blend(frequency, factor, 1.0 - (pair as f64 - first) / ramp);
    Ok((plain.into_iter().enumerate().map(slowed).collect(), gain))
}
