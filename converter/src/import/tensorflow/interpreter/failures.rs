//! The nodes that could not be converted, and what to tell the user about those that matter.

use itertools::Itertools;
use quantize_graph::{Error, ErrorKind, Result, Trace};
use quantize_schemas::tensorflow::NodeDef;

use super::ends::recorded_shape;
use super::rules::{self, Rule};
use crate::import::unsupported::{Unsupported, UsefulCuts};

/// A cut at more tensors than this is no help.
const MAX_SUGGESTED: usize = 6;

/// Causes have lower ids than their effects.
pub(super) type FailureId = usize;

/// Where a failure happened.
#[derive(Default)]
pub(super) struct Site {
    pub trace: Trace,
    /// Whether the node is arithmetic that would be worth keeping.
    pub computes: bool,
    pub shape: Option<Vec<Option<usize>>>,
    pub computed_operands: Vec<String>,
}

impl Site {
    pub fn of(def: &NodeDef, trace: &Trace) -> Self {
        let computes = matches!(rules::find(&def.op), Some(Rule::Tensors(_)));
        Self { trace: trace.clone(), computes, shape: recorded_shape(def, 0), computed_operands: Vec::new() }
    }
}

struct Failure {
    site: Site,
    /// `None` if only its causes are to blame.
    error: Option<Error>,
    causes: Vec<FailureId>,
}

impl Failure {
    fn refusal(&self) -> Option<&Error> {
        self.error.as_ref().filter(|error| error.kind == ErrorKind::Unsupported)
    }
}

/// How a failure bears on the outputs.
#[derive(Clone, Copy, Default)]
struct Bearing {
    matters: bool,
    precedes_refusal: bool,
    precedes_arithmetic: bool,
}

#[derive(Default)]
pub(super) struct Failures(Vec<Failure>);

impl Failures {
    pub fn add(&mut self, site: Site, error: Option<Error>, causes: Vec<FailureId>) -> FailureId {
        self.0.push(Failure { site, error, causes });
        self.0.len() - 1
    }

    /// Fails with all that led to `effects`: damage if there is any, else every unsupported op at once.
    pub fn check(&self, effects: impl IntoIterator<Item = FailureId>, useful: impl Fn() -> UsefulCuts) -> Result<()> {
        let bearings = self.bearings(effects);
        let relevant = || self.0.iter().zip(&bearings).filter(|(_, bearing)| bearing.matters);
        let first_error = |is_wanted: fn(ErrorKind) -> bool| {
            let mut errors = relevant().filter_map(|(failure, _)| Some((failure.error.as_ref()?, &failure.site.trace)));
            errors
                .find(|(error, _)| is_wanted(error.kind))
                .map_or(Ok(()), |(error, trace)| Err(error.clone().at(trace)))
        };
        first_error(|kind| !matches!(kind, ErrorKind::Unsupported | ErrorKind::Options))?;

        // A node in a loop fails once for each iteration.
        let refused = relevant().filter(|(failure, _)| failure.refusal().is_some());
        let refused = refused.unique_by(|(failure, _)| failure.site.trace.citation()).collect_vec();
        let mut table = Unsupported::default();
        for (failure, _) in &refused {
            table.add(&failure.site.trace, failure.refusal().map_or("", |error| &error.message));
        }
        table.check(|| help(&refused, useful()))?;
        // Last, since the cut that avoids an unsupported op may make an input's shape moot.
        first_error(|_| true)
    }

    fn bearings(&self, effects: impl IntoIterator<Item = FailureId>) -> Vec<Bearing> {
        let mut bearings = vec![Bearing::default(); self.0.len()];
        effects.into_iter().for_each(|effect| bearings[effect].matters = true);
        for (id, failure) in self.0.iter().enumerate().rev() {
            let effect = bearings[id];
            for &cause in failure.causes.iter().filter(|_| effect.matters) {
                bearings[cause].matters = true;
                bearings[cause].precedes_refusal |= effect.precedes_refusal || failure.refusal().is_some();
                bearings[cause].precedes_arithmetic |= effect.precedes_arithmetic || failure.site.computes;
            }
        }
        bearings
    }
}

/// The op's own remedy if it has one, else the cuts that leave the `refused` nodes out.
fn help(refused: &[(&Failure, &Bearing)], useful: UsefulCuts) -> String {
    if let Some(help) = refused.iter().find_map(|(failure, _)| failure.refusal()?.help.clone()) {
        return help;
    }
    let last = refused.iter().filter(|(_, bearing)| !bearing.precedes_refusal && bearing.precedes_arithmetic);
    let starts = last.map(|(Failure { site, .. }, _)| {
        let sizes = site.shape.as_ref().and_then(|shape| {
            let batched = shape.iter().enumerate().map(|(axis, size)| size.or((axis == 0).then_some(1)));
            batched.collect::<Option<Vec<_>>>()
        });
        let shape = sizes.map_or("SHAPE".to_owned(), |sizes| sizes.iter().join(","));
        format!("--input {}={shape}", site.trace.joined_names())
    });
    let first = refused.iter().filter(|(failure, _)| failure.causes.is_empty());
    let ends = first.flat_map(|(failure, _)| &failure.site.computed_operands).map(|name| format!("--output {name}"));

    let them = if refused.len() == 1 { "it" } else { "them" };
    let cuts = [
        ("start the model after", starts.filter(|_| useful.starts_after).collect_vec()),
        ("end the model before", ends.filter(|_| useful.ends_before).unique().collect()),
    ];
    let useful = cuts.iter().filter(|(_, options)| (1..=MAX_SUGGESTED).contains(&options.len()));
    match useful.map(|(cut, options)| format!("{cut} {them} with {}", options.join(" "))).join(", or ") {
        help if help.is_empty() => {
            format!("replace {them} in the model")
        }
        help => help,
    }
}
