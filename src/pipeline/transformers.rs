//! With no scheme named, a transformer for LiteRT's CPU computes its blocks in `dynamic`.
//!
//! XNNPACK runs all of that, at about the speed of plain int8, which ruins a transformer. The integer form that does not
//! needs int16, which XNNPACK lacks.

use itertools::Itertools;
use quantize_graph::Warning;
use quantize_quantizer::block_nodes;
use quantize_targets::Floats;

use super::Joined;
use crate::{Job, Options, Precision, Rule, Scheme};

/// Convolutions that take less of the time, as a patch embedding does, are not worth calibrating.
const LEAST_SHARE_OF_BACKBONE: f64 = 0.2;

/// The job with the precisions that suit its model better than int8, and a notice of that. Absent if there are none.
pub(super) fn with_dynamic_blocks(job: &Job, joined: &Joined) -> Option<(Job, Warning)> {
    let (options, graph, target) = (&job.options, &joined.simplified, job.options.target());
    let has_fast_floats = target.floats == Floats::Fast && !target.is_gpu() && target.has_float16_weights();
    if !has_fast_floats || asks_for_integers(job) || joined.fitted_samples().is_none() {
        return None;
    }
    let blocks = Some(block_nodes(graph)).filter(|blocks| !blocks.is_empty())?;
    let time = |node| target.nanoseconds(graph, node, quantize_quantizer::Precision::Int8);
    let (of_blocks, of_all) = (blocks.iter().copied().map(time).sum::<f64>(), graph.nodes().map(time).sum::<f64>());
    let mut options = Options { has_our_precisions: true, ..options.clone() };
    let message = if of_all - of_blocks < LEAST_SHARE_OF_BACKBONE * of_all {
        options.scheme = Some(Scheme::Dynamic);
        "the model is a transformer, so it got the scheme dynamic"
    } else {
        let names = blocks.iter().filter_map(|node| node.trace.names().next()).unique();
        let rule = |name: &str| Rule {
            name: Some(name.to_owned()),
            precision: Some(Precision::Dynamic),
            is_provisional: true,
            ..Rule::default()
        };
        options.rules.splice(..0, names.map(rule));
        "the model's transformer blocks got the precision dynamic"
    };
    let notice = Warning::new(format!("{message}, which is the fastest accurate form on a CPU"));
    Some((job.clone().options(options), notice.help("--scheme int8 gives a model of integers alone")))
}

fn asks_for_integers(Job { options, statistics, .. }: &Job) -> bool {
    let is_of_integers =
        |rule: &Rule| rule.range.is_some() || matches!(rule.precision, Some(Precision::Int8 | Precision::Int16));
    options.scheme.is_some()
        || options.integer_io().is_some()
        || options.method.is_some()
        || options.keep_qdq
        || options.stats.is_some()
        || statistics.is_some()
        || options.rules.iter().any(is_of_integers)
}
