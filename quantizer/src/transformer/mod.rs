//! Respells a transformer so that it survives integers. The float function stays the same.
//!
//! A few channels of a few tokens are hundreds of times larger than the rest, and every block reads them. One scale of
//! int8 cannot hold both. So the matrix products, where the time goes, stay int8, and:
//!
//! - the residual stream and its norms become int16 ([`stream`]), with [`norms`] taken in stages;
//! - each layer reads and writes the stream through a scale and shift for each channel ([`scalers`]);
//! - the [`neurons`] that make the large values get a thin path of their own;
//! - [`attention`] has its channels balanced, and long rows of probabilities get two ranges.
//!
//! Blocks are told by their wiring alone.

mod attention;
mod dense;
mod neurons;
mod norms;
mod scalers;
mod stream;
mod survey;
#[cfg(test)]
mod tests;

use quantize_graph::{Graph, Node, Result, Rule, ValueId, rewrite};

pub use self::stream::block_nodes;
pub(crate) use self::stream::{norm_nodes, wide_nodes};
use self::survey::Survey;
use crate::calibration::{Observed, TensorStatistics};
use crate::{Precision, Samples, Settings, Technique};

/// What the transforms go by.
pub(crate) struct Respelling<'a> {
    pub graph: &'a Graph,
    pub observed: &'a Observed,
    pub samples: &'a dyn Samples,
    /// The samples on which the channels' means are taken.
    pub indices: &'a [usize],
    pub settings: &'a Settings,
    /// Whether a node, of any form of the graph, computes on integers and may be changed.
    pub is_free: &'a dyn Fn(&Graph, &Node) -> bool,
}

impl Respelling<'_> {
    /// The new graph, and the techniques that changed it.
    pub fn run(&self) -> Result<(Graph, Vec<Technique>)> {
        let Self { observed, settings, is_free, .. } = *self;
        let (mut graph, mut steps) = (self.graph.clone(), vec![Technique::Int16Stream]);
        let mut apply = |graph: &mut Graph, technique: Technique, rules: Vec<Rule<'_>>| -> Result<()> {
            let rules: Vec<_> = rules.into_iter().map(|rule| rule.only_if(is_free)).collect();
            if settings.allows(technique) && rewrite(graph, "transformer", &rules)? && !steps.contains(&technique) {
                steps.push(technique);
            }
            // Each signature has made the same new weights.
            let has_signatures = graph.outputs().iter().any(|port| graph.signature_of(port.value) > 0);
            if has_signatures { quantize_passes::finish(graph) } else { Ok(()) }
        };

        let extremes = observed.by_identity(self.graph);
        let seen = |graph: &Graph, value| extremes.get(graph.identity(value)?);
        let staging = Rule::new(|graph: &Graph, node: &Node| norms::normalize_in_stages(graph, node, &seen, is_free));
        apply(&mut graph, Technique::Int16Stream, vec![staging])?;
        if settings.scheme.precision() != Precision::Int8 {
            return Ok((graph, steps));
        }
        let peaks = Survey::from_calibration(self.graph, observed);
        let splitting =
            Rule::new(|graph: &Graph, node: &Node| neurons::split_off_hottest(graph, node, &peaks, is_free));
        apply(&mut graph, Technique::HotNeurons, vec![splitting])?;

        let survey = Survey::new(&graph, self.samples, self.indices)?;
        let balancing = Rule::new(|graph: &Graph, node: &Node| attention::balance(graph, node, &survey, is_free));
        apply(&mut graph, Technique::AttentionBalance, vec![balancing])?;
        apply(&mut graph, Technique::Int16Stream, vec![Rule::new(attention::weigh_in_two_ranges)])?;

        let borders = scalers::Borders::of(&graph, &survey);
        let reading = Rule::new(|graph: &Graph, node: &Node| borders.scale_before(graph, node, is_free));
        let writing = Rule::new(|graph: &Graph, node: &Node| borders.scale_after(graph, node));
        apply(&mut graph, Technique::Equalization, vec![reading, writing])?;
        Ok((graph, steps))
    }
}

type IsFree<'a> = &'a dyn Fn(&Graph, &Node) -> bool;
/// The extremes that calibration saw of a tensor, unless a transform has added it since.
type Seen<'a> = &'a dyn Fn(&Graph, ValueId) -> Option<&'a TensorStatistics>;
