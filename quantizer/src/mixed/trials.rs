//! Finds how far along the path it takes to go.

use itertools::Itertools;
use quantize_graph::{Error, ErrorKind, Result};

use super::ladder::Rung;
use super::layers::Layer;
use super::path::Move;
use super::{Aim, Test};
use crate::measure::{RUINED_BELOW, decibels, noise_share};
use crate::recovery::{Candidate, Found, Judge, Recovery, Score};
use crate::{Raised, Selector, Settings};

/// Figures that differ by less are as good as each other.
const SAME_FIGURE: f64 = 3.0;
/// The judge compares large outputs on a part of their elements, so it keeps a little in hand.
const MARGIN: f64 = 0.05;
/// Where a figure is out of reach, the last decibel before the best is not worth the layers that it takes.
const LAST_DECIBEL: f64 = 1.0;
/// Layers that together add less than this share of the noise that is allowed need not rise.
const NEGLIGIBLE_SHARE: f64 = 0.1;
/// A slow model aims so many decibels past the bar, times the trials that fell short, and is content with a few more.
const OVERSHOOT: f64 = 0.75;
const TOLERATED_EXCESS: f64 = 3.0;
/// How many decibels more to try, after the caller's own test has failed.
const BLIND_STEP: f64 = 6.0;

/// What a trial has to reach.
#[derive(Clone, Copy)]
pub(super) struct Bar {
    pub sqnr: f64,
    pub figure: f64,
}

impl Bar {
    pub fn is_met_by(self, trial: &Trial) -> bool {
        self.shortfall(&trial.score) <= 0.0 && trial.passes_test
    }

    /// In decibels.
    fn shortfall(self, score: &Score) -> f64 {
        (self.sqnr - score.lowest_sqnr()).max(self.figure - score.lowest_figure()) + MARGIN
    }
}

#[derive(Clone)]
pub(super) struct Trial {
    pub raised: Vec<Raised>,
    pub candidate: Candidate,
    /// On the samples of the [`Raising`](super::Raising).
    pub score: Score,
    passes_test: bool,
}

impl Trial {
    pub fn is_as_good_as(&self, other: &Self) -> bool {
        self.raised.len() <= other.raised.len()
            && self.score.lowest_figure() > other.score.lowest_figure() - SAME_FIGURE
    }
}

/// Makes trials, and judges them. Its samples may be others than recovery's own.
pub(super) struct Referee<'s, 'a> {
    pub recovery: &'s Recovery<'a>,
    pub settings: &'s Settings,
    pub judge: &'s Judge<'a>,
    pub is_that_of_recovery: bool,
    pub test: Option<Test<'s>>,
}

impl Referee<'_, '_> {
    pub fn trial(&self, raised: Vec<Raised>) -> Result<Trial> {
        let found = self.recovery.search(&self.settings.with_raised(&raised))?;
        self.judged(raised, found)
    }

    pub fn judged(&self, raised: Vec<Raised>, Found { candidate, score, .. }: Found) -> Result<Trial> {
        let score = match score {
            Some(score) if self.is_that_of_recovery => score,
            _ => self.judge.score(&candidate.choices.graph, &candidate.plan)?,
        };
        let passes_test = self.test.map_or(Ok(true), |test| test(&candidate, raised.clone()))?;
        Ok(Trial { raised, candidate, score, passes_test })
    }
}

pub(super) struct Trials<'s, 'a> {
    pub referee: &'s Referee<'s, 'a>,
    pub layers: Vec<&'s Layer<'s>>,
    pub rungs: &'s [Rung],
    pub moves: Vec<Move>,
    /// Whether a trial takes next to no time, so that the fewest moves can be found exactly.
    pub is_quick: bool,
}

impl Trials<'_, '_> {
    pub fn run(&self, start: Trial, mut bar: Bar, aim: Aim) -> Result<Trial> {
        let (mut too_few, mut enough, mut found, mut misses) = (0, 0, start.clone(), 0);
        while enough < self.moves.len() && !bar.is_met_by(&found) {
            misses += 1;
            let shortfall = Some(bar.shortfall(&found.score)).filter(|&it| it > 0.0).unwrap_or(BLIND_STEP);
            let overshoot = if self.is_quick { 0.0 } else { OVERSHOOT * f64::from(misses) };
            // The noises may be wrong, so from the third trial on the count at least doubles.
            let least = if misses > 2 { 2 * enough + 1 } else { enough + 1 };
            let least = least.max(self.savings());
            (too_few, enough) =
                (enough, self.count_for_gain(enough, shortfall + overshoot).max(least).min(self.moves.len()));
            found = self.after(enough)?;
        }
        if !bar.is_met_by(&found) {
            check_reached(&found, bar.sqnr, self.referee.settings)?;
            if !found.passes_test {
                return Ok(found);
            }
            let reached = found.score.lowest_figure();
            let least = if reached < RUINED_BELOW { f64::NEG_INFINITY } else { RUINED_BELOW };
            (too_few, bar.figure) = (0, bar.figure.min(reached - LAST_DECIBEL).max(least));
            if bar.is_met_by(&start) || (aim == Aim::Mended && reached < RUINED_BELOW) {
                return Ok(start);
            }
        }
        let found = self.with_fewer(found, too_few.max(self.savings().saturating_sub(1)), enough, bar)?;
        if self.is_quick { self.without_the_harmless(found, bar) } else { Ok(found) }
    }

    /// How many moves at the start make the model faster.
    fn savings(&self) -> usize {
        self.moves.iter().take_while(|it| it.saves_time).count()
    }

    /// The fewest moves after which the noise is expected to be `gain` decibels under what `count` moves leave.
    fn count_for_gain(&self, count: usize, gain: f64) -> usize {
        let wanted = self.noise_after(count) * noise_share(gain);
        self.moves.partition_point(|it| it.noise_left > wanted) + 1
    }

    fn noise_after(&self, count: usize) -> f64 {
        count
            .checked_sub(1)
            .map_or_else(|| self.layers.iter().map(|layer| layer.noise).sum(), |last| self.moves[last].noise_left)
    }

    /// A bisection between the counts of moves. A slow model gets few steps of it, and only while it is far past the bar.
    fn with_fewer(&self, mut found: Trial, mut too_few: usize, mut enough: usize, bar: Bar) -> Result<Trial> {
        const STEPS_FOR_SLOW_MODELS: usize = 2;
        for step in 0.. {
            let excess = -bar.shortfall(&found.score);
            let is_worth_it = self.is_quick || (excess > TOLERATED_EXCESS && step < STEPS_FOR_SLOW_MODELS);
            if enough <= too_few + 1 || !is_worth_it {
                break;
            }
            let apart = decibels(self.noise_after(too_few), self.noise_after(enough));
            let count = match self.is_quick {
                true => too_few.midpoint(enough),
                false => self.count_for_gain(too_few, (apart - excess + OVERSHOOT).max(apart / 2.0)),
            };
            let count = count.clamp(too_few + 1, enough - 1);
            match self.after(count)? {
                trial if bar.is_met_by(&trial) => (enough, found) = (count, trial),
                _ => too_few = count,
            }
        }
        Ok(found)
    }

    /// A layer may come early in the order only because it is cheap.
    fn without_the_harmless(&self, found: Trial, bar: Bar) -> Result<Trial> {
        let figure = if bar.figure.is_finite() { bar.figure } else { found.score.lowest_figure() };
        let (mut noise, allowed) = (0.0, NEGLIGIBLE_SHARE * noise_share(figure));
        let quietest_first = found.raised.iter().sorted_by(|a, b| b.sqnr_alone.total_cmp(&a.sqnr_alone));
        let harmless = quietest_first.take_while(|layer| {
            noise += noise_share(layer.sqnr_alone);
            noise < allowed
        });
        let harmless = harmless.map(|layer| &layer.name).collect_vec();
        if harmless.is_empty() || harmless.len() == found.raised.len() {
            return Ok(found);
        }
        let trial =
            self.referee.trial(found.raised.iter().filter(|it| !harmless.contains(&&it.name)).cloned().collect())?;
        Ok(if bar.is_met_by(&trial) { trial } else { found })
    }

    /// The conversion after the first `count` moves. Where names overlap, the higher precision comes later and wins.
    fn after(&self, count: usize) -> Result<Trial> {
        let last_moves = self.moves[..count].iter().rev().unique_by(|it| it.layer).collect_vec();
        let raised =
            |it: &Move| Raised::to(self.rungs[it.rung], self.layers[it.layer].name, self.layers[it.layer].figure_alone);
        self.referee.trial(last_moves.into_iter().rev().sorted_by_key(|it| it.rung).map(raised).collect())
    }
}

fn check_reached(closest: &Trial, wanted: f64, settings: &Settings) -> Result<()> {
    let outputs = closest.candidate.choices.graph.outputs().iter().zip(&closest.score.outputs);
    let Some((port, &reached)) = outputs.min_by(|a, b| a.1.total_cmp(b.1)).filter(|(_, reached)| **reached < wanted)
    else {
        return Ok(());
    };
    let message = format!(
        "{wanted} dB is out of reach: the best is {reached:.1} dB for output {}, with every layer as precise as the target allows",
        port.name
    );
    let otherwise = match settings.selectors.iter().any(Selector::decides) {
        true => "leave out the rules that keep layers from rising",
        false => "choose another --target or --io",
    };
    let help = format!("ask for --min-sqnr {} or less, or {otherwise}", (reached - 0.5).floor());
    Err(Error::new(ErrorKind::Accuracy, message).help(help))
}
