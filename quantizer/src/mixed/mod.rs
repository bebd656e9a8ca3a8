//! Automatic mixed precision: raises the cheapest set of layers that reaches an aim.
//!
//! Each of the [`layers`] has a noise on each rung of the [`ladder`], and the target's cost model gives its time there. That
//! puts all moves in one order, the [`path`]. The noises say how far along it to go, and [`trials`] find out whether they
//! are right. Every trial is a whole conversion with selectors for those layers, so a recipe that names them gives the
//! same model.

mod ladder;
mod layers;
mod path;
mod trials;

use itertools::Itertools;
use ladder::{Rung, above_scheme, ladder};
use layers::{Evidence, Layer, assess, open_layers};
use path::{Costs, path};
use quantize_graph::{Graph, Identity, Result};
use trials::{Bar, Referee, Trial, Trials};

use crate::cost::{graph_cost, is_quick};
use crate::recovery::{Candidate, Found, Judge, Recovery};
use crate::{Precision, Raised, Samples, Selector, Settings};

/// The figure that a ruined model is mended to: 20 dB, and one in hand for samples that were not seen.
const MENDED: f64 = 21.0;
/// Up to this many multiply-adds, a model runs in about a millisecond even without XNNPACK, which lacks int16.
const SMALL_MODEL_COST: f64 = 4e6;
/// The cost model errs, so a mix must promise to be this much faster than every layer dynamic.
const SLACK: f64 = 1.1;
/// The name that selects every layer.
const EVERY_LAYER: &str = "*";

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
    /// No figure in decibels: only the caller's own test counts.
    Accepted,
    /// A model that is no longer ruined. If there is none, nothing is raised.
    Mended,
}

/// The caller's own test of a candidate, with what was raised for it.
pub(crate) type Test<'a> = &'a dyn Fn(&Candidate, Vec<Raised>) -> Result<bool>;

/// The candidate that reaches the aim and passes the `test`, and what was raised for it. `start` is the model with nothing
/// raised. If none passes the test, it is the most precise one.
pub(crate) fn raise<'a>(
    recovery: &Recovery<'a>,
    start: Found,
    raising: &Raising<'a>,
    test: Option<Test<'_>>,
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
    let referee = &Referee { recovery, settings, judge, is_that_of_recovery, test };
    let bar = match raising.aim {
        Aim::Sqnr(wanted) => Bar { sqnr: wanted, figure: wanted },
        Aim::Accepted => Bar { sqnr: f64::NEG_INFINITY, figure: f64::NEG_INFINITY },
        Aim::Mended => Bar { sqnr: f64::NEG_INFINITY, figure: MENDED },
    };
    let start = referee.judged(Vec::new(), start)?;
    if bar.is_met_by(&start) {
        return Ok((start.candidate, Vec::new()));
    }

    let (graph, rungs) = (&*start.candidate.choices.graph, ladder(settings, raising.aim));
    let mut rival = Rival::new(referee, &rungs, &start, bar);
    if let Some(dynamic) = rival.if_faster_than(&start)? {
        return Ok((dynamic.candidate, dynamic.raised));
    }
    let influence = if is_quick(graph) { None } else { recovery.influence(&start.candidate)? };
    let evidence = match &influence {
        Some(influence) => Evidence::Gradients(influence),
        None if is_quick(graph) => Evidence::Runs(judge),
        None => Evidence::Nothing,
    };
    let search = |rungs: &[Rung]| {
        let mut layers = open_layers(&start.candidate, settings);
        assess(&mut layers, rungs, &evidence, &start.candidate, settings, *progress)?;
        let mut layers = layers.iter().collect_vec();
        if raising.aim == Aim::Mended && stays_in_integers(rungs) {
            keep_those_with_int16_kernels(&mut layers, graph, recovery, settings)?;
        }
        let moves = path(&layers, rungs, Costs::of(graph, &start.candidate.plan, settings.target));
        Trials { referee, layers, rungs, moves, is_quick: is_quick(graph) }.run(start.clone(), bar, raising.aim)
    };
    let mut found = search(&rungs)?;
    if raising.aim == Aim::Mended && !stays_in_integers(&rungs) && graph_cost(graph) <= SMALL_MODEL_COST {
        // Int16 keeps the file's size, so it wins a tie.
        let in_integers = search(&above_scheme(settings, &[Precision::Int16]))?;
        if bar.is_met_by(&in_integers) && in_integers.is_as_good_as(&found) {
            found = in_integers;
        }
    }
    let found = rival.if_faster_than(&found)?.unwrap_or(found);
    Ok((found.candidate, found.raised))
}

fn stays_in_integers(rungs: &[Rung]) -> bool {
    rungs.iter().all(|rung| rung.precision.integer_type().is_some())
}

/// The model with every layer dynamic. It has no conversions between layers, which no path of single moves may come to see.
struct Rival<'r, 'a> {
    referee: &'r Referee<'r, 'a>,
    bar: Bar,
    /// What it would be, and its time. Absent once it has been tried.
    untried: Option<(Raised, f64)>,
}

impl<'r, 'a> Rival<'r, 'a> {
    fn new(referee: &'r Referee<'r, 'a>, rungs: &[Rung], start: &Trial, bar: Bar) -> Self {
        let (settings, graph) = (referee.settings, referee.recovery.simplified);
        // A quick model has been searched thoroughly, and a rule for every layer would overrule the recipe's.
        let has_rules = settings.selectors.iter().any(Selector::decides);
        let may_run = !is_quick(graph) && !has_rules && settings.io.is_none();
        let untried = rungs.iter().find(|rung| rung.precision == Precision::Dynamic && may_run).map(|&rung| {
            let time = graph.nodes().map(|node| settings.target.nanoseconds(graph, node, rung.precision)).sum();
            (Raised::to(rung, EVERY_LAYER, start.score.lowest_figure()), time)
        });
        Self { referee, bar, untried }
    }

    fn if_faster_than(&mut self, other: &Trial) -> Result<Option<Trial>> {
        let Candidate { choices, plan } = &other.candidate;
        let others_time = Costs::of(&choices.graph, plan, self.referee.settings.target).nanoseconds();
        let Some((raised, _)) = self.untried.take_if(|(_, time)| *time < SLACK * others_time) else { return Ok(None) };
        Ok(Some(self.referee.trial(vec![raised])?).filter(|trial| self.bar.is_met_by(trial)))
    }
}

impl Raised {
    fn to(rung: Rung, name: &str, sqnr_alone: f64) -> Self {
        Self { name: name.to_owned(), precision: rung.precision, widens_weights: rung.widens_weights, sqnr_alone }
    }
}

/// An op with no usable int16 kernel would go to float.
fn keep_those_with_int16_kernels(
    layers: &mut Vec<&Layer<'_>>,
    graph: &Graph,
    recovery: &Recovery<'_>,
    settings: &Settings,
) -> Result<()> {
    let raised = settings.raising(layers.iter().map(|layer| (layer.name, Precision::Int16)));
    let (before, after) = (recovery.made_in_float(settings)?, recovery.made_in_float(&raised)?);
    let turns_float = |result: &Identity| after.contains(result) && !before.contains(result);
    layers.retain(|layer| {
        !layer.nodes.iter().filter_map(|&node| graph.identity(graph.node(node).output())).any(turns_float)
    });
    Ok(())
}
