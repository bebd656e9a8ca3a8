//! Rules that set the precision or range of the layers that they select.

use std::collections::HashMap;

use quantize_graph::{Error, Graph, Node, NodeId, Result};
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
    /// layer has exactly this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The arithmetic that the layers use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<Precision>,
    /// The least and greatest value of their outputs, in place of calibration.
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
            return Err(suggesting(no_match(), name, by_name.keys().copied()));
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
    rules.iter().map(resolve).collect()
}
