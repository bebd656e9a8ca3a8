//! Rules that set the precision or range of the layers that they select, or the range of an input.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{DType, Error, Graph, Node, NodeId, Port, Result};
use quantize_quantizer::{Override, Raised};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::Precision;
use crate::error::suggesting;

/// Selects layers by `op`, by `name` or by both, and sets their `precision`, their `range` or both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// A TFLite op such as `CONV_2D`, or a type in the source framework such as `Conv`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub op: Option<String>,
    /// Any one of a layer's source names. `*` stands for any text and `?` for one character, unless a
    /// layer has exactly this name. With a `range` alone, it may be the name of an input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The arithmetic that the layers use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
    /// The least and greatest value of their outputs, or of the input, in place of calibration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<(f32, f32)>,
}

impl Rule {
    pub(crate) fn raising(raised: &Raised) -> Self {
        Self { name: Some(raised.name.clone()), precision: Some(Precision::of(raised.precision)), ..Self::default() }
    }

    pub(super) fn check(&self) -> Result<()> {
        let refuse = |fault: &str, help: &str| Err(Error::options(format!("{} {fault}", self.title())).help(help));
        match self {
            Self { op: None, name: None, .. } => {
                refuse("selects nothing", r#"add "op" or "name"; "name": "*" is every layer"#)
            }
            Self { precision: None, range: None, .. } => refuse("sets nothing", r#"add "precision" or "range""#),
            Self { range: Some((min, max)), .. } if !(min < max && (max - min).is_finite()) => {
                refuse("has an empty or endless range", "give the least value, then the greatest")
            }
            _ => Ok(()),
        }
    }

    fn title(&self) -> String {
        format!("the rule {}", serde_json::json!(self))
    }

    /// The positions of the float inputs whose range this rule pins. A pattern that matches layers means only those.
    fn pinned_inputs(&self, graph: &Graph) -> Vec<usize> {
        let Self { op: None, name: Some(name), precision: None, range: Some(_) } = self else { return Vec::new() };
        let named = float_inputs_named(graph, |input| input == name);
        let glob = WildMatch::new(name);
        if !named.is_empty() || graph.nodes().flat_map(|node| node.trace.names()).any(|name| glob.matches(name)) {
            return named;
        }
        float_inputs_named(graph, |input| glob.matches(input))
    }

    fn select(&self, graph: &Graph, by_name: &HashMap<&str, Vec<&Node>>) -> Result<Vec<NodeId>> {
        let no_match = || Error::options(format!("{} matches no layer", self.title()));
        let mut nodes: Vec<&Node> = match self.name.as_deref() {
            None => graph.nodes().collect(),
            Some(name) => by_name.get(name).cloned().unwrap_or_else(|| {
                let glob = WildMatch::new(name);
                graph.nodes().filter(|node| node.trace.names().any(|name| glob.matches(name))).collect()
            }),
        };
        if let (Some(name), []) = (&self.name, &nodes[..]) {
            if graph.inputs().iter().flat_map(names_of).any(|input| input == name) {
                let help = r#"of an input, a rule can set only the "range", and only if it is float"#;
                return Err(no_match().help(help));
            }
            let inputs = graph.inputs().iter().flat_map(names_of).filter(|_| self.range.is_some());
            return Err(suggesting(no_match(), name, by_name.keys().copied().chain(inputs)));
        }
        if let Some(op) = &self.op {
            let named = nodes.clone();
            nodes.retain(|node| op_types(node).any(|kind| kind.eq_ignore_ascii_case(op)));
            if nodes.is_empty() {
                return Err(suggesting(no_match(), op, named.into_iter().flat_map(op_types)));
            }
        }
        Ok(nodes.iter().map(|node| node.id).collect())
    }
}

fn names_of(port: &Port) -> impl Iterator<Item = &str> {
    [&port.name].into_iter().chain(&port.alias).map(String::as_str)
}

fn float_inputs_named(graph: &Graph, matches: impl Fn(&str) -> bool) -> Vec<usize> {
    let is_selected = |port: &Port| graph.ty(port.value).dtype == DType::F32 && names_of(port).any(&matches);
    graph.inputs().iter().positions(is_selected).collect()
}

fn op_types(node: &Node) -> impl Iterator<Item = &str> {
    let in_source = node.trace.sources().map(|source| &*source.kind).filter(|kind| !kind.is_empty());
    [node.op.name()].into_iter().chain(in_source)
}

pub(super) fn overrides(rules: &[Rule], graph: &Graph) -> Result<Vec<Override>> {
    let mut by_name: HashMap<&str, Vec<&Node>> = HashMap::new();
    for node in graph.nodes().filter(|_| !rules.is_empty()) {
        node.trace.names().for_each(|name| by_name.entry(name).or_default().push(node));
    }
    let resolve = |rule: &Rule| {
        let nodes = rule.select(graph, &by_name)?;
        Ok(Override { nodes, precision: rule.precision.map(Precision::inner), range: rule.range })
    };
    rules.iter().filter(|rule| rule.pinned_inputs(graph).is_empty()).map(resolve).collect()
}

/// The ranges that `rules` pin, each with the position of its input.
pub(super) fn input_ranges(rules: &[Rule], graph: &Graph) -> Vec<(usize, (f32, f32))> {
    let pins = |rule: &Rule| rule.pinned_inputs(graph).into_iter().cartesian_product(rule.range);
    rules.iter().flat_map(pins).collect()
}
