//! Selectors single out layers, for a precision or a range of their own.

use std::collections::{HashMap, HashSet};

use quantize_graph::{DType, Error, Graph, Identity, Node, Port, Result, ValueId, nearest_name};
use quantize_targets::Precision;
use wildmatch::WildMatch;

use crate::range::Range;

/// Selects by `op`, by `name` or by both. With only a name and a range, it may select inputs.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    /// What errors call it.
    pub title: String,
    /// A builtin's name, or a type in the source framework.
    pub op: Option<String>,
    /// A source name, or else a pattern of them.
    pub name: Option<String>,
    pub precision: Option<Precision>,
    pub four_bit_weights: Option<bool>,
    pub range: Option<(f32, f32)>,
    /// Whether it is only where a search starts from, and not the user's decision.
    pub is_provisional: bool,
}

impl Selector {
    pub(crate) fn decides(&self) -> bool {
        !self.is_provisional && (self.precision.is_some() || self.four_bit_weights == Some(true))
    }

    pub(crate) fn raising(name: &str, precision: Precision, widens_weights: bool) -> Self {
        let four_bit_weights = widens_weights.then_some(false);
        Self { name: Some(name.to_owned()), precision: Some(precision), four_bit_weights, ..Self::default() }
    }
}

/// What selectors have set for one node.
#[derive(Clone, Copy, PartialEq)]
pub struct Ruling {
    pub precision: Option<Precision>,
    pub four_bit_weights: Option<bool>,
}

impl Ruling {
    /// With what it leaves open taken from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            precision: self.precision.or(other.precision),
            four_bit_weights: self.four_bit_weights.or(other.four_bit_weights),
        }
    }
}

/// Selectors, with their names read against those of one model.
pub(crate) struct Matchers<'s>(Vec<Matcher<'s>>);

struct Matcher<'s> {
    selector: &'s Selector,
    /// Absent if a layer has exactly that name.
    pattern: Option<WildMatch>,
}

/// What selectors chose for each tensor, and so for the node that makes it. It holds in any rewritten form of the graph.
#[derive(Default)]
pub(crate) struct Overrides {
    precisions: HashMap<Identity, Option<Precision>>,
    four_bits: HashMap<Identity, bool>,
    ranges: HashMap<Identity, Range>,
    selected_by_op: HashSet<Identity>,
}

impl<'s> Matchers<'s> {
    pub fn new(selectors: &'s [Selector], graph: &Graph) -> Self {
        let names: HashSet<_> = if selectors.is_empty() { HashSet::new() } else { source_names(graph).collect() };
        let matcher = |selector: &'s Selector| {
            let pattern = selector.name.as_deref().filter(|name| !names.contains(name)).map(WildMatch::new);
            Matcher { selector, pattern }
        };
        Self(selectors.iter().map(matcher).collect())
    }

    pub fn precision_of(&self, node: &Node) -> Option<Precision> {
        self.0.iter().rev().find_map(|matcher| matcher.precision_of(node))
    }

    pub fn has_four_bits(&self, node: &Node) -> Option<bool> {
        self.0.iter().rev().find_map(|matcher| matcher.selector.four_bit_weights.filter(|_| matcher.covers(node)))
    }

    pub fn pins(&self, node: &Node) -> bool {
        self.0.iter().any(|matcher| matcher.selector.range.is_some() && matcher.matches(node))
    }

    /// Whether the user has said which precision `node` is to have, or that it has four bits.
    pub fn is_decided(&self, node: &Node) -> bool {
        self.0.iter().any(|matcher| matcher.selector.decides() && matcher.covers(node))
    }

    /// It is an error if a selector matches nothing in the form that is `asked` for, nor in the scheme's `usual` one.
    pub fn check(&self, asked: &Graph, usual: impl Fn() -> Result<Graph>) -> Result<()> {
        for matcher in self.0.iter().filter(|matcher| !matcher.selector.is_provisional && !matcher.meets(asked)) {
            if !matcher.meets(&usual()?) {
                return Err(matcher.no_match(asked));
            }
        }
        Ok(())
    }

    pub fn resolve(&self, graph: &Graph) -> Overrides {
        let identity = |value| graph.identity(value).cloned();
        let mut overrides = Overrides::default();
        for matcher in &self.0 {
            let selected = || matcher.selected(graph).into_iter().filter_map(identity);
            if let Some((min, max)) = matcher.selector.range {
                overrides.ranges.extend(selected().map(|id| (id, Range::new(min, max))));
            }
            if matcher.selector.op.is_some() {
                overrides.selected_by_op.extend(selected());
            }
        }
        let precision = |node: &Node| Some((identity(node.output())?, self.precision_of(node)));
        let four_bits =
            |node: &Node| self.has_four_bits(node).zip(identity(node.output())).map(|(four, id)| (id, four));
        overrides.four_bits = graph.nodes().filter_map(four_bits).collect();
        overrides.precisions = graph.nodes().filter_map(precision).collect();
        overrides
    }
}

impl Overrides {
    /// A node that was added since goes with the one that it feeds.
    pub fn precision_of(&self, graph: &Graph, node: &Node) -> Option<Precision> {
        let known = |node: &Node| self.precisions.get(graph.identity(node.output())?).copied();
        known(node).or_else(|| known(graph.users(node.output()).next()?)).flatten()
    }

    pub fn has_four_bits(&self, graph: &Graph, node: &Node) -> Option<bool> {
        self.four_bits.get(graph.identity(node.output())?).copied()
    }

    pub fn range_of(&self, graph: &Graph, value: ValueId) -> Option<Range> {
        self.ranges.get(graph.identity(value)?).copied()
    }

    /// A range that is given is in the source's units, so the node cannot be equalized.
    pub fn pins(&self, graph: &Graph, node: &Node) -> bool {
        self.range_of(graph, node.output()).is_some()
    }

    /// Whether a selector names the op of `node`, which therefore has to stay that op.
    pub fn names_op(&self, graph: &Graph, node: &Node) -> bool {
        graph.identity(node.output()).is_some_and(|identity| self.selected_by_op.contains(identity))
    }

    pub fn without_precisions(&self) -> Self {
        Self { ranges: self.ranges.clone(), ..Self::default() }
    }
}

impl Matcher<'_> {
    fn meets(&self, graph: &Graph) -> bool {
        !self.selected(graph).is_empty() || graph.nodes().any(|node| self.precision_of(node).is_some())
    }

    fn selected(&self, graph: &Graph) -> Vec<ValueId> {
        let inputs = self.pinned_inputs(graph);
        if !inputs.is_empty() {
            return inputs.iter().map(|port| port.value).collect();
        }
        graph.nodes().filter(|node| self.matches(node)).flat_map(|node| node.outputs.clone()).collect()
    }

    fn precision_of(&self, node: &Node) -> Option<Precision> {
        self.selector.precision.filter(|_| self.covers(node))
    }

    /// The ops that a builtin is expanded into inherit its precision and its bits, though not its range.
    fn covers(&self, node: &Node) -> bool {
        let was_op = |op: &String| node.trace.expanded_from().any(|builtin| builtin.eq_ignore_ascii_case(op));
        let inherits = || self.selector.op.as_ref().is_some_and(was_op) && self.matches_by_name(node);
        self.matches(node) || inherits()
    }

    fn matches(&self, node: &Node) -> bool {
        let has_op = |op: &String| op_types(node).any(|kind| kind.eq_ignore_ascii_case(op));
        self.matches_by_name(node) && self.selector.op.as_ref().is_none_or(has_op)
    }

    fn matches_by_name(&self, node: &Node) -> bool {
        self.selector.name.is_none() || node.trace.names().any(|name| self.matches_name(name))
    }

    fn matches_name(&self, name: &str) -> bool {
        self.pattern.as_ref().map_or(self.selector.name.as_deref() == Some(name), |pattern| pattern.matches(name))
    }

    /// The float inputs whose range it pins. A pattern that matches layers means only those.
    fn pinned_inputs<'g>(&self, graph: &'g Graph) -> Vec<&'g Port> {
        let Selector { op: None, name: Some(name), precision: None, four_bit_weights: None, range: Some(_), .. } =
            self.selector
        else {
            return Vec::new();
        };
        let floats = || graph.inputs().iter().filter(|port| graph.ty(port.value).dtype == DType::F32);
        let named: Vec<_> = floats().filter(|port| names_of(port).any(|input| input == name)).collect();
        if !named.is_empty() || source_names(graph).any(|name| self.matches_name(name)) {
            return named;
        }
        floats().filter(|port| names_of(port).any(|input| self.matches_name(input))).collect()
    }

    fn no_match(&self, graph: &Graph) -> Error {
        let Selector { title, op, name, range, .. } = self.selector;
        let error = Error::options(format!("{title} matches no layer"));
        let mut named = graph.nodes().filter(|node| self.matches_by_name(node)).peekable();
        let inputs = || graph.inputs().iter().flat_map(names_of);
        let nearest = match (name, named.peek()) {
            (Some(name), None) if inputs().any(|input| input == name) => {
                return error.help(r#"of an input, a rule can set only the "range", and only if it is float"#);
            }
            (Some(name), None) => nearest_name(name, source_names(graph).chain(inputs().filter(|_| range.is_some()))),
            _ => op.as_ref().and_then(|op| nearest_name(op, named.flat_map(op_types))),
        };
        match nearest {
            Some(nearest) => error.help(format!("did you mean {nearest}?")),
            None => error,
        }
    }
}

fn source_names(graph: &Graph) -> impl Iterator<Item = &str> {
    graph.nodes().flat_map(|node| node.trace.names())
}

fn names_of(port: &Port) -> impl Iterator<Item = &str> {
    [&port.name].into_iter().chain(&port.alias).map(String::as_str)
}

fn op_types(node: &Node) -> impl Iterator<Item = &str> {
    let in_source = node.trace.sources().map(|source| &*source.kind).filter(|kind| !kind.is_empty());
    [node.op.name()].into_iter().chain(in_source)
}
