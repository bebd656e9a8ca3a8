//! Finds the layers that are likely to blame for the error of the outputs, and why.

use itertools::Itertools;

use super::text::decibels;
use super::{Layer, Report};
use crate::Precision;

const SUSPECTS: usize = 5;
/// A layer that alone leaves the outputs this SQNR, or so much more than the worst layer does, is not to blame.
const HARMLESS_SQNR: f64 = 45.0;
const HARMLESS_LEAD: f64 = 20.0;
/// What int8 leaves of a well-behaved tensor. Only what a layer loses below this counts against it.
const SOUND_SQNR: f64 = 42.0;
/// How many levels a typical channel of such a tensor spans, at least.
const SOUND_LEVELS: f64 = 48.0;
/// A fall in SQNR that is this much greater than rounding explains has another cause.
const FALL_MARGIN: f64 = 3.0;

pub(super) struct Suspect<'a> {
    pub place: usize,
    pub layer: &'a Layer,
    /// The outputs' SQNR if it alone rounded.
    pub sqnr_alone: f64,
    pub reason: String,
}

impl Report {
    /// The layers that cost the outputs the most, worst first.
    pub(super) fn suspects(&self) -> Vec<Suspect<'_>> {
        let effects = self.layers.iter().enumerate().filter_map(|(place, layer)| Some((place, layer.sqnr_alone?)));
        let worst_first = effects.k_smallest_by(SUSPECTS, |a, b| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0))).collect_vec();
        let harmless = worst_first.first().map_or(0.0, |(_, worst)| HARMLESS_SQNR.min(worst.max(0.0) + HARMLESS_LEAD));
        let suspect = |(place, sqnr_alone): (usize, f64)| {
            let layer = &self.layers[place];
            Suspect { place, layer, sqnr_alone, reason: layer.reason() }
        };
        worst_first.into_iter().filter(|&(_, sqnr)| sqnr < harmless).map(suspect).collect()
    }

    /// The suspects, for a warning or an error.
    pub(crate) fn suspect_lines(&self) -> Vec<String> {
        let line = |Suspect { layer, sqnr_alone, reason, .. }| {
            let location = layer.location.as_ref().map(|location| format!(" at {location}")).unwrap_or_default();
            format!("{} {}{location} alone leaves {}: {reason}", layer.op, layer.name, decibels(sqnr_alone))
        };
        self.suspects().into_iter().map(line).collect()
    }
}

impl Layer {
    /// The way in which it loses the most.
    fn reason(&self) -> String {
        let worst = self.losses().filter(|(loss, _)| *loss >= 1.0).max_by(|a, b| a.0.total_cmp(&b.0));
        worst.map_or("the outputs rest on finer differences than it keeps".to_owned(), |(_, reason)| reason)
    }

    /// The dB that it loses in each way that it can, and what to call that.
    fn losses(&self) -> impl Iterator<Item = (f64, String)> {
        let starved = self.typical_levels().filter(|&levels| levels < SOUND_LEVELS).map(|levels| {
            (
                20.0 * (SOUND_LEVELS / levels).log10(),
                format!("its range leaves a typical channel {levels:.0} of 256 levels"),
            )
        });
        let rounding = match (self.clipped, &starved) {
            (Some(clipped @ 0.0002..), _) => format!("{:.2}% of its values are clipped", 100.0 * clipped),
            (_, Some((_, reason))) => reason.clone(),
            _ => "most of its values are small beside its range".to_owned(),
        };
        let before = self.input_sqnr.map_or(SOUND_SQNR, |sqnr| sqnr.min(SOUND_SQNR));
        let below = |sound: f64, sqnr: Option<f64>, reason: &str| sqnr.map(|sqnr| (sound - sqnr, reason.to_owned()));
        let losses = [
            below(SOUND_SQNR, self.own_sqnr, &rounding),
            below(SOUND_SQNR, self.weight_sqnr, "its weights are rounded coarsely"),
            below(before - FALL_MARGIN, self.sqnr, "it magnifies the rounding of its input or its weights"),
            starved,
        ];
        losses.into_iter().flatten()
    }

    /// How many int8 levels its median live channel spans. SQNR does not show this: the widest channels decide that.
    fn typical_levels(&self) -> Option<f64> {
        let rounds = self.own_sqnr.is_some_and(|sqnr| sqnr < super::noise::MAX_SQNR);
        // Most probabilities are meant to be near zero.
        let is_probability = ["SOFTMAX", "LOGISTIC"].contains(&self.op.as_str());
        let (min, max) = self.range.filter(|_| self.precision == Precision::Int8 && rounds && !is_probability)?;
        let spans = self.channel_ranges.iter().map(|(min, max)| max.max(0.0) - min.min(0.0)).filter(|&span| span > 0.0);
        let spans = spans.sorted_by(f32::total_cmp).collect_vec();
        spans.get(spans.len() / 2).map(|typical| f64::from(255.0 * typical / (max - min)).max(1.0))
    }
}
