//! The check against the literal import: our own rewrites must not change what a model computes.
//!
//! A few inputs run through the graph as it was imported, and only the outputs are kept. The rewritten graph must give
//! the same, float against float. Where it does not, the model is imported again, to learn two things:
//!
//! 1. Whether rounding explains the difference. The literal graph runs with random errors in every op, and the
//!    rewritten one may stray as far as those runs do. That covers ties, and graphs that are ill-conditioned.
//! 2. If not, which patch is at fault, by bisection.

mod distance;
mod inputs;
mod reference;
#[cfg(test)]
mod tests;

use itertools::izip;
use quantize_graph::{AppliedPatch, Error, Graph, Result};
use quantize_quantizer::Progress;

pub(super) use self::inputs::{Integers, seeded};
pub(crate) use self::reference::Reference;
use self::reference::Runs;
pub(super) use self::reference::is_negligible;

/// How many runs with random errors may explain a difference.
const PERTURBED_RUNS: u64 = 16;
/// How many times as far as those runs a rewritten graph may stray.
const MARGIN: f64 = 8.0;

/// How to make a rewritten graph again.
pub(crate) struct Replay<'a> {
    pub import: &'a dyn Fn() -> Result<Graph>,
    pub rewrite: &'a dyn Fn(&mut Graph) -> Result<()>,
}

/// A rewrite that changed what the model computes.
#[derive(Debug)]
pub(crate) struct Mismatch {
    output: String,
    sqnr: f64,
    /// `None` if the graph differs before any patch.
    patch: Option<AppliedPatch>,
}

/// Holds `graph`, which `replay` makes again, against `reference`, and notes there how near it came.
pub(crate) fn check(
    reference: &mut Reference,
    graph: &Graph,
    replay: &Replay<'_>,
    progress: &dyn Progress,
) -> Result<Option<Mismatch>> {
    if reference.is_empty() {
        return Ok(None);
    }
    let runs = reference.run(graph);
    reference.note_rewritten(runs.as_ref().ok());
    let distances = distances_of(reference, &runs);
    let mut allowed = vec![distance::NEGLIGIBLE; distances.len()];
    if first_excess(&distances, &allowed).is_none() {
        return Ok(None);
    }

    let literal = (replay.import)()?;
    let mut wrong_output = 0;
    for number in 0..PERTURBED_RUNS {
        progress.poll()?;
        let strayed = distances_of(reference, &reference.run_perturbed(&literal, number));
        izip!(&mut allowed, strayed).for_each(|(allowed, strayed)| *allowed = allowed.max(MARGIN * strayed));
        let Some(output) = first_excess(&distances, &allowed) else { return Ok(None) };
        wrong_output = output;
    }

    reference.note_mismatch();

    // Fewer than `untested` patches leave the output right, and `wrong` patches do not.
    let (mut untested, mut wrong) = (0, graph.patch_count());
    while untested < wrong {
        progress.poll()?;
        let middle = usize::midpoint(untested, wrong);
        let (partial, _) = literal.after_patches(middle, replay.rewrite)?;
        if distances_of(reference, &reference.run(&partial))[wrong_output] > allowed[wrong_output] {
            wrong = middle;
        } else {
            untested = middle + 1;
        }
    }
    Ok(Some(Mismatch {
        output: graph.outputs()[wrong_output].name.clone(),
        sqnr: reference.rewritten_sqnr(wrong_output),
        patch: literal.after_patches(wrong, replay.rewrite)?.1,
    }))
}

/// For each output. A graph that does not run is as far off as can be.
fn distances_of(reference: &Reference, runs: &Result<Runs>) -> Vec<f64> {
    let outputs = 0..reference.output_count();
    match runs {
        Ok(runs) => outputs.map(|output| reference.distance(runs, output)).collect(),
        Err(_) => outputs.map(|_| distance::FARTHEST).collect(),
    }
}

fn first_excess(distances: &[f64], allowed: &[f64]) -> Option<usize> {
    izip!(distances, allowed).position(|(distance, allowed)| distance > allowed)
}

impl Mismatch {
    pub fn into_error(self) -> Error {
        let Self { output, sqnr, patch } = self;
        let culprit = patch.as_ref().map_or("a change of layout".into(), |patch| format!("the rule {}", patch.rule));
        let message =
            format!("{culprit} changes output {output}, which has {sqnr:.1} dB against the model as imported");
        Error::internal(message).at(&patch.map(|patch| patch.trace).unwrap_or_default())
    }
}
