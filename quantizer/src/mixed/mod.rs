//! Automatic mixed precision: raises the cheapest set of layers that reaches an aim.
//!
//! Each layer is quantized alone, to learn how much noise it adds to the outputs. Layers are then put in
//! order of noise removed for time spent. Their noises suggest how many it takes, and a bisection finds out. Every
//! trial is a whole conversion with selectors for those layers, so a recipe that names them gives the same model.

mod layers;

use itertools::Itertools;
use layers::{Layer, by_worth, measure, open_layers};
use quantize_graph::{Error, ErrorKind, Graph, Identity, Result};
use quantize_targets::Floats;

use crate::cost::{affordable_samples, graph_cost};
use crate::measure::{RUINED_BELOW, noise_share};
use crate::recovery::{Candidate, Found, Judge, Recovery, Score};
use crate::{Precision, Raised, Samples, Settings};

/// The figure that a ruined model is mended to: 20 dB, and one in hand for samples that were not seen.
const MENDED: f64 = 21.0;
/// Up to this many multiply-adds, a model runs in about a millisecond even without XNNPACK, which lacks int16.
const SMALL_MODEL_COST: f64 = 4e6;
/// Figures that differ by less are as good as each other.
const SAME_FIGURE: f64 = 3.0;
/// The judge compares large outputs on a part of their elements, so it keeps a little in hand.
const MARGIN: f64 = 0.05;
/// Where a figure is out of reach, the last decibel before the best is not worth the layers that it takes.
const LAST_DECIBEL: f64 = 1.0;
/// Layers that together add less than this share of the noise that is allowed need not rise.
const NEGLIGIBLE_SHARE: f64 = 0.1;
/// For a model that affords fewer samples than this, the bisection stops within an eighth of the fewest layers.
const SLOW_MODEL_SAMPLES: usize = 24;
const SLOW_MODEL_SLACK: usize = 8;

/// Asks for layers to be raised.
pub struct Raising<'a> {
    pub aim: Aim,
    /// The samples on which the aim is to hold.
    pub samples: &'a dyn Samples,
    pub indices: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aim {
    /// The user's: every output has this SQNR, and as far as can be also by the measure of error.
    Sqnr(f64),
    /// A model that is no longer ruined. If there is none, nothing is raised.
    Mended,
}

/// What a trial has to reach.
#[derive(Clone, Copy)]
struct Bar {
    sqnr: f64,
    figure: f64,
}

impl Bar {
    fn is_met_by(self, score: &Score) -> bool {
        score.lowest_sqnr() >= self.sqnr + MARGIN && score.lowest_figure() >= self.figure + MARGIN
    }
}

/// A layer, and the precision that it rises to.
type Move<'l> = (Precision, &'l Layer<'l>);

#[derive(Clone)]
struct Trial<'l> {
    moves: Vec<Move<'l>>,
    candidate: Candidate,
    /// On the samples of the [`Raising`].
    score: Score,
}

impl Trial<'_> {
    fn is_as_good_as(&self, other: &Self) -> bool {
        self.moves.len() <= other.moves.len() && self.score.lowest_figure() > other.score.lowest_figure() - SAME_FIGURE
    }
}

/// The judge of the aim. The samples may be others than recovery's own.
struct Referee<'s, 'a> {
    judge: &'s Judge<'a>,
    is_that_of_recovery: bool,
}

impl Referee<'_, '_> {
    fn trial<'l>(&self, moves: Vec<Move<'l>>, Found { candidate, score, .. }: Found) -> Result<Trial<'l>> {
        let score = match score {
            Some(score) if self.is_that_of_recovery => score,
            _ => self.judge.score(&candidate.choices.graph, &candidate.plan)?,
        };
        Ok(Trial { moves, candidate, score })
    }
}

struct Trials<'s, 'a> {
    recovery: &'s Recovery<'a>,
    referee: &'s Referee<'s, 'a>,
    settings: &'s Settings,
    /// Each raises one layer to the next precision, and all layers reach one before any goes on.
    moves: Vec<Move<'s>>,
    layers: Vec<&'s Layer<'s>>,
}

/// The candidate that reaches the aim, and what was raised for it. `start` is the model with nothing raised.
pub(crate) fn raise<'a>(
    recovery: &Recovery<'a>,
    start: Found,
    raising: &Raising<'a>,
    settings: &Settings,
) -> Result<(Candidate, Vec<Raised>)> {
    let Recovery { partition, progress, .. } = recovery;
    let is_that_of_recovery =
        std::ptr::addr_eq(raising.samples, partition.samples) && raising.indices == partition.checked();
    let judge = if is_that_of_recovery {
        recovery.judge()?
    } else {
        &Judge::new(recovery.graph(), raising.samples, raising.indices.clone(), *progress)?
    };
    let referee = &Referee { judge, is_that_of_recovery };
    let bar = match raising.aim {
        Aim::Sqnr(wanted) => Bar { sqnr: wanted, figure: wanted },
        Aim::Mended => Bar { sqnr: f64::NEG_INFINITY, figure: MENDED },
    };
    let start = referee.trial(Vec::new(), start)?;
    if bar.is_met_by(&start.score) {
        return Ok((start.candidate, Vec::new()));
    }

    let graph = &*start.candidate.choices.graph;
    let mut layers = open_layers(&start.candidate);
    measure(&mut layers, judge, &start.candidate, settings, *progress)?;
    let layers = &by_worth(graph, layers);
    let search = |precisions: &[Precision]| {
        let mut layers = layers.iter().collect_vec();
        if raising.aim == Aim::Mended && precisions == [Precision::Int16] {
            keep_those_with_int16_kernels(&mut layers, graph, recovery, settings)?;
        }
        let higher = precisions.iter().copied().filter(|&precision| precision > settings.scheme.precision());
        let moves = higher.cartesian_product(layers.iter().copied()).collect();
        Trials { recovery, referee, settings, moves, layers }.run(start.clone(), bar, raising.aim)
    };

    let precisions = higher_precisions(settings, raising.aim);
    let mut found = search(precisions)?;
    if raising.aim == Aim::Mended && precisions != [Precision::Int16] && graph_cost(graph) <= SMALL_MODEL_COST {
        // Int16 keeps the file's size, so it wins a tie.
        let in_integers = search(&[Precision::Int16])?;
        if bar.is_met_by(&in_integers.score) && in_integers.is_as_good_as(&found) {
            found = in_integers;
        }
    }
    let raised = |&(precision, layer): &Move<'_>| Raised {
        name: layer.name.to_owned(),
        precision,
        sqnr_alone: layer.figure_alone,
    };
    Ok((found.candidate, found.moves.iter().map(raised).collect()))
}

/// What a layer can be raised to, from the cheapest on. Unasked, a model for integer hardware gets no float.
fn higher_precisions(settings: &Settings, aim: Aim) -> &'static [Precision] {
    match settings.target.floats {
        floats if aim == Aim::Mended && (settings.io.is_some() || floats != Floats::Fast) => &[Precision::Int16],
        Floats::Fast if settings.target.has_float16_weights() => &[Precision::Float16, Precision::Float32],
        Floats::Fast => &[Precision::Float32],
        Floats::Slow => &[Precision::Int16, Precision::Float32],
        Floats::Unaccelerated => &[Precision::Int16],
    }
}

/// An op with no usable int16 kernel would go to float.
fn keep_those_with_int16_kernels(
    layers: &mut Vec<&Layer<'_>>,
    graph: &Graph,
    recovery: &Recovery<'_>,
    settings: &Settings,
) -> Result<()> {
    let moves = layers.iter().map(|&layer| (Precision::Int16, layer)).collect_vec();
    let (before, after) = (recovery.made_in_float(settings)?, recovery.made_in_float(&with_moves(settings, &moves))?);
    let turns_float = |result: &Identity| after.contains(result) && !before.contains(result);
    layers.retain(|layer| {
        !layer.nodes.iter().filter_map(|&node| graph.identity(graph.node(node).output())).any(turns_float)
    });
    Ok(())
}

fn with_moves(settings: &Settings, moves: &[Move<'_>]) -> Settings {
    settings.raising(moves.iter().map(|&(precision, layer)| (layer.name, precision)))
}

impl<'s> Trials<'s, '_> {
    fn run(&self, start: Trial<'s>, mut bar: Bar, aim: Aim) -> Result<Trial<'s>> {
        let (mut too_few, mut enough, mut found) = (0, 0, None);
        let mut count = self.estimate(bar);
        while enough < self.moves.len() {
            let trial = self.after(count)?;
            let is_met = bar.is_met_by(&trial.score);
            (too_few, enough, found) = (enough, count, Some(trial));
            if is_met {
                break;
            }
            count = (2 * count + 1).min((count + 1).next_multiple_of(self.layers.len()));
        }
        let best = found.as_ref().unwrap_or(&start);
        if !bar.is_met_by(&best.score) {
            check_reached(best, bar.sqnr)?;
            let reached = best.score.lowest_figure();
            let least = if reached < RUINED_BELOW { f64::NEG_INFINITY } else { RUINED_BELOW };
            (too_few, bar.figure) = (0, bar.figure.min(reached - LAST_DECIBEL).max(least));
            if bar.is_met_by(&start.score) || (aim == Aim::Mended && reached < RUINED_BELOW) {
                return Ok(start);
            }
        }
        let Some(mut found) = found else { return Ok(start) };
        let is_slow = affordable_samples(self.recovery.graph()) < SLOW_MODEL_SAMPLES;
        while enough - too_few > if is_slow { (enough / SLOW_MODEL_SLACK).max(1) } else { 1 } {
            let count = too_few.midpoint(enough);
            match self.after(count)? {
                trial if bar.is_met_by(&trial.score) => (enough, found) = (count, trial),
                _ => too_few = count,
            }
        }
        self.without_the_harmless(found, bar)
    }

    /// How many layers must rise if their noises add up.
    fn estimate(&self, bar: Bar) -> usize {
        let (mut noise, allowed) = (0.0, noise_share(bar.figure));
        let staying = self.layers.iter().rev().take_while(|layer| {
            noise += noise_share(layer.figure_alone);
            noise < allowed
        });
        (self.layers.len() - staying.count()).max(1)
    }

    /// A layer may come early in the order only because it is cheap.
    fn without_the_harmless(&self, found: Trial<'s>, bar: Bar) -> Result<Trial<'s>> {
        let (mut noise, allowed) = (0.0, NEGLIGIBLE_SHARE * noise_share(bar.figure));
        let quietest_first = found.moves.iter().map(|(_, layer)| layer).sorted_by(|a, b| a.noise.total_cmp(&b.noise));
        let harmless = quietest_first.take_while(|layer| {
            noise += noise_share(layer.figure_alone);
            noise < allowed
        });
        let harmless = harmless.map(|layer| layer.name).collect_vec();
        if harmless.is_empty() || harmless.len() == found.moves.len() {
            return Ok(found);
        }
        let trial =
            self.with(found.moves.iter().copied().filter(|(_, layer)| !harmless.contains(&layer.name)).collect())?;
        Ok(if bar.is_met_by(&trial.score) { trial } else { found })
    }

    /// The conversion after the first `count` moves.
    fn after(&self, count: usize) -> Result<Trial<'s>> {
        self.with(self.moves[count.saturating_sub(self.layers.len())..count].to_vec())
    }

    fn with(&self, moves: Vec<Move<'s>>) -> Result<Trial<'s>> {
        let found = self.recovery.search(&with_moves(self.settings, &moves))?;
        self.referee.trial(moves, found)
    }
}

fn check_reached(closest: &Trial<'_>, wanted: f64) -> Result<()> {
    let outputs = closest.candidate.choices.graph.outputs().iter().zip(&closest.score.outputs);
    let Some((port, &reached)) = outputs.min_by(|a, b| a.1.total_cmp(b.1)).filter(|(_, reached)| **reached < wanted)
    else {
        return Ok(());
    };
    let message = format!(
        "{wanted} dB is out of reach: the best is {reached:.1} dB for output {}, with every layer as precise as the target allows",
        port.name
    );
    let help = format!("ask for --min-sqnr {} or less, or choose another --target or --io", (reached - 0.5).floor());
    Err(Error::new(ErrorKind::Accuracy, message).help(help))
}
