//! Rewrites that every source format and every target share.
//!
//! A pass is a list of rules, and a rule is a function that looks at one node. [`simplify`] gives the order.
//!
//! Internal to `quantize`: this API changes without notice.

/// The rules of a pass, by priority.
#[macro_export]
macro_rules! rules {
    ($($rule:expr),* $(,)?) => { vec![$(quantize_graph::Rule::new($rule)),*] };
}

mod affine;
mod canonical;
mod coefficient;
mod fold;
mod fourier;
mod fuse;
mod infinities;
mod layout;
mod legalize;
pub mod loops;
pub mod matching;
mod patterns;
mod share;
mod steps;
mod tails;
#[cfg(test)]
mod tests;
mod tidy;
mod traces;
pub mod views;

use quantize_graph::{Graph, Result, Rule, Warning, rewrite};

pub use self::fold::fold;
pub use self::fourier::spectrum_by_basis;
pub use self::infinities::is_near_constant;
pub use self::legalize::axis_by_axis;
pub use self::tails::{around_one, cosh, polynomial};
pub use legalize::split_by_slicing;

pub type Rules = Vec<Rule<'static>>;

#[derive(Clone, Debug, Default)]
pub struct PassOptions {
    /// Makes channels-first image inputs and outputs NHWC.
    pub channels_last: bool,
    /// Takes it that no vector shorter than 1e-6 is normalized, so that the builtin serves for any L2 normalization.
    /// In integers the builtin is far more accurate than its parts. Likewise for the short spelling of a softplus or a
    /// log1p, which serves unless its tail matters.
    pub assume_sizable_norms: bool,
    /// Overrules that assumption, and also does without the builtin GELU where the source spells one with erfc.
    pub keep_tails: bool,
    /// The names of layers whose weights must take no scale, since another signature reads them too.
    pub shared_layers: Vec<String>,
}

impl PassOptions {
    /// Whether to take the forms that suit integer activations, and that are wrong for the faintest values.
    fn prefers_short_forms(&self) -> bool {
        self.assume_sizable_norms && !self.keep_tails
    }
}

/// What [`simplify`] did.
#[derive(Clone, Debug, Default)]
pub struct Simplified {
    /// Ops that were merged into others, or removed.
    pub ops_fused: usize,
    /// For each input, the transpose that takes a sample in the source's layout to the new one.
    pub input_permutations: Vec<Option<Vec<usize>>>,
    /// Likewise for each output.
    pub output_permutations: Vec<Option<Vec<usize>>>,
    pub warnings: Vec<Warning>,
}

impl Simplified {
    pub fn changes_layout(&self) -> bool {
        self.input_permutations.iter().chain(&self.output_permutations).any(Option::is_some)
    }

    fn nothing(graph: &Graph) -> Self {
        Self {
            input_permutations: vec![None; graph.inputs().len()],
            output_permutations: vec![None; graph.outputs().len()],
            ..Self::default()
        }
    }
}

/// Folds and fuses a float graph, leaving no transient op but `FakeQuant`.
///
/// A graph that computes on quantized tensors is left as it is: its roundings are part of its meaning.
pub fn simplify(graph: &mut Graph, options: &PassOptions) -> Result<Simplified> {
    let mut simplified = Simplified::nothing(graph);
    if graph.value_ids().any(|value| graph.ty(value).is_quantized() && graph.constant(value).is_none()) {
        return Ok(simplified);
    }
    graph.prune()?;
    let source_ops = graph.nodes().filter(|node| !node.trace.is_empty()).count();
    if options.channels_last {
        layout::make_channels_last(graph, &mut simplified)?;
    }
    graph.identify_tensors();
    graph.share_layers(&options.shared_layers);

    run(graph, "tidy", Rules::new())?;
    loops::run(graph)?;
    tails::run(graph, options)?;
    canonical::run(graph)?;
    share::tie_tables(graph)?;
    until_settled(|| {
        Ok(loops::run(graph)?
            | layout::run(graph)?
            | patterns::run(graph, options)?
            | fuse::run(graph)?
            | share::run(graph)?)
    })?;
    simplified.warnings.extend(legalize::run(graph)?);
    finish(graph)?;

    simplified.ops_fused = source_ops.saturating_sub(graph.node_count());
    Ok(simplified)
}

/// Stores equal constants once, computes equal expressions once, and gives every op a source.
pub fn finish(graph: &mut Graph) -> Result<()> {
    share::run(graph)?;
    traces::run(graph)
}

/// Applies `rules`, tidying up as it goes. Returns whether anything changed.
pub fn run(graph: &mut Graph, pass: &str, rules: Vec<Rule<'_>>) -> Result<bool> {
    let rules: Vec<_> = tidy::rules().into_iter().chain(rules).collect();
    rewrite(graph, pass, &rules)
}

/// Repeats passes that make work for each other. Every round leaves a correct graph, so it may stop at any.
fn until_settled(mut round: impl FnMut() -> Result<bool>) -> Result<bool> {
    const MAX_ROUNDS: usize = 8;
    let mut rounds = 0;
    while rounds < MAX_ROUNDS && round()? {
        rounds += 1;
    }
    Ok(rounds > 0)
}
