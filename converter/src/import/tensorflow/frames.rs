//! Turns TensorFlow 1's loops into `While` nodes.
//!
//! Such a loop is a *frame* of nodes. Tensors come in by `Enter` and leave by `Exit`. Each variable has a `Merge` of its
//! first and its next value, and a `Switch` on the one `LoopCond`, whose true side is the body.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use quantize_schemas::tensorflow::attr_value::Value;
use quantize_schemas::tensorflow::op_def::ArgDef;
use quantize_schemas::tensorflow::{AttrValue, FunctionDef, GraphDef, NameAttrList, NodeDef, OpDef};

use super::attributes::Attributes;
use super::body::split_name;

/// Each costs a pass over the graph. Any further ones stay as they are, and are refused.
const MAX_FRAMES: usize = 256;

/// A frame that is not whole stays as it is.
pub(super) fn functionalized(graph: &GraphDef) -> Cow<'_, GraphDef> {
    let mut graph = Cow::Borrowed(graph);
    for _ in 0..MAX_FRAMES {
        let names = graph
            .node
            .iter()
            .filter(|node| is(node, "Enter"))
            .filter_map(frame_name)
            .unique()
            .take(MAX_FRAMES)
            .collect_vec();
        let links = (!names.is_empty()).then(|| Links::of(&graph.node));
        let Some(replacement) = links.and_then(|links| names.iter().find_map(|name| links.frame(name)?.replacement()))
        else {
            break;
        };
        let GraphDef { node, library, .. } = graph.to_mut();
        let kept =
            std::mem::take(node).into_iter().enumerate().filter(|(place, _)| !replacement.replaced.contains(place));
        *node = kept.map(|(_, node)| node).chain(replacement.nodes).collect();
        library.get_or_insert_default().function.extend(replacement.functions);
    }
    graph
}

fn is(node: &NodeDef, op: &str) -> bool {
    node.op.trim_start_matches("Ref") == op
}

fn frame_name(enter: &NodeDef) -> Option<&str> {
    enter.optional("frame_name").ok()?
}

fn maker_name(input: &str) -> &str {
    split_name(input.trim_start_matches('^')).0
}

struct Links<'g> {
    nodes: &'g [NodeDef],
    places: HashMap<&'g str, usize>,
    readers: HashMap<&'g str, Vec<usize>>,
}

struct Frame<'g> {
    links: &'g Links<'g>,
    name: &'g str,
    /// Its `Enter` nodes, and all that follows them up to its `Exit` nodes.
    members: BTreeSet<usize>,
}

/// One variable of a loop.
struct Variable<'g> {
    merge: &'g NodeDef,
    enter: &'g NodeDef,
    next: &'g NodeDef,
}

struct Replacement {
    replaced: BTreeSet<usize>,
    nodes: Vec<NodeDef>,
    functions: [FunctionDef; 2],
}

impl<'g> Links<'g> {
    fn of(nodes: &'g [NodeDef]) -> Self {
        let edges = nodes
            .iter()
            .enumerate()
            .flat_map(|(place, node)| node.input.iter().map(move |input| (maker_name(input), place)));
        Self {
            nodes,
            places: nodes.iter().map(|node| node.name.as_str()).zip(0..).collect(),
            readers: edges.into_group_map(),
        }
    }

    fn maker(&self, input: &str) -> Option<&'g NodeDef> {
        Some(&self.nodes[*self.places.get(maker_name(input))?])
    }

    /// The frame of that name, unless another lies inside it.
    fn frame(&'g self, name: &'g str) -> Option<Frame<'g>> {
        let mut pending =
            self.nodes.iter().positions(|node| is(node, "Enter") && frame_name(node) == Some(name)).collect_vec();
        let mut members = BTreeSet::new();
        while let Some(place) = pending.pop() {
            let node = &self.nodes[place];
            if is(node, "Enter") && frame_name(node) != Some(name) {
                return None;
            }
            if members.insert(place) && !is(node, "Exit") {
                pending.extend(self.readers.get(node.name.as_str()).into_iter().flatten());
            }
        }
        Some(Frame { links: self, name, members })
    }
}

impl<'g> Frame<'g> {
    fn nodes(&self) -> impl Iterator<Item = &'g NodeDef> + Clone {
        self.members.iter().map(|&place| &self.links.nodes[place])
    }

    fn variable(&self, merge: &'g NodeDef) -> Option<Variable<'g>> {
        let operand = |op| merge.input.iter().filter_map(|input| self.links.maker(input)).find(|maker| is(maker, op));
        is(merge, "Merge").then_some(Variable { merge, enter: operand("Enter")?, next: operand("NextIteration")? })
    }

    /// Both functions take the variables, under the names of their `Merge` nodes, and then all that is read from outside.
    fn replacement(&self) -> Option<Replacement> {
        let variables = self.nodes().filter_map(|node| self.variable(node)).collect_vec();
        let condition = self.nodes().filter(|node| is(node, "LoopCond")).exactly_one().ok()?;
        let is_argument =
            |node: &NodeDef| variables.iter().any(|it| it.merge.name == node.name || it.enter.name == node.name);
        let mut captures = Vec::new();
        let inner = self.nodes().filter(|node| !is_argument(node) && !is(node, "Exit"));
        let inner = inner.map(|node| self.inside_function(node, condition, &mut captures)).collect_vec();

        let captured = (0..captures.len()).map(capture_name).collect_vec();
        let arguments = variables.iter().map(|it| it.merge.name.clone()).chain(captured.clone()).collect_vec();
        let results = variables.iter().map(|it| it.next.name.clone()).chain(captured).collect_vec();
        let functions = [
            function(format!("{}/condition", self.name), &arguments, &inner, std::slice::from_ref(&condition.name)),
            function(format!("{}/body", self.name), &arguments, &inner, &results),
        ];
        let calls = |key: &str, function: &FunctionDef| {
            let name = function.signature.as_ref().map(|signature| signature.name.clone()).unwrap_or_default();
            (key.to_owned(), AttrValue { value: Some(Value::Func(NameAttrList { name, ..NameAttrList::default() })) })
        };
        let first_values: Option<Vec<_>> = variables.iter().map(|it| it.enter.input.first().cloned()).collect();
        let mut nodes = vec![NodeDef {
            name: condition.name.clone(),
            op: "While".to_owned(),
            input: [first_values?, captures].concat(),
            attr: [calls("cond", &functions[0]), calls("body", &functions[1])].into_iter().collect(),
            ..NodeDef::default()
        }];
        for exit in self.nodes().filter(|node| is(node, "Exit")) {
            let merge = self.links.maker(exit.input.first()?)?.input.first()?;
            let place = variables.iter().position(|it| it.merge.name == maker_name(merge))?;
            nodes.push(NodeDef {
                op: "Identity".to_owned(),
                input: vec![format!("{}:{place}", condition.name)],
                ..exit.clone()
            });
        }
        Some(Replacement { replaced: self.members.clone(), nodes, functions })
    }

    /// `node` as a function has it. What it reads from outside the frame is added to `captures`.
    fn inside_function(&self, node: &NodeDef, condition: &NodeDef, captures: &mut Vec<String>) -> NodeDef {
        let mut node = node.clone();
        if is(&node, "Switch") && node.input.get(1) == Some(&condition.name) {
            (node.op, node.input) = ("IdentityN".to_owned(), vec![node.input[0].clone(); 2]);
        } else if is(&node, "Enter") || is(&node, "NextIteration") {
            "Identity".clone_into(&mut node.op);
        }
        let is_inside = |input: &str| {
            self.links
                .places
                .get(maker_name(input))
                .is_some_and(|place| self.members.contains(place) && !is(&self.links.nodes[*place], "Exit"))
        };
        for input in node.input.iter_mut().filter(|input| !input.starts_with('^') && !is_inside(input)) {
            captures.push(std::mem::replace(input, capture_name(captures.len())));
        }
        node
    }
}

fn capture_name(place: usize) -> String {
    format!("captured by the loop/{place}")
}

/// It holds those of `nodes` that its `results` need.
fn function(name: String, arguments: &[String], nodes: &[NodeDef], results: &[String]) -> FunctionDef {
    let by_name: HashMap<_, _> = nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    let (mut pending, mut needed) = (results.iter().map(String::as_str).collect_vec(), BTreeSet::new());
    while let Some(name) = pending.pop() {
        if let Some(node) = by_name.get(name).filter(|_| needed.insert(name)) {
            pending.extend(node.input.iter().map(|input| maker_name(input)));
        }
    }
    let declared =
        |names: &[String]| names.iter().map(|name| ArgDef { name: name.clone(), ..ArgDef::default() }).collect();
    FunctionDef {
        signature: Some(OpDef { name, input_arg: declared(arguments), output_arg: declared(results) }),
        node_def: nodes.iter().filter(|node| needed.contains(node.name.as_str())).cloned().collect(),
        ret: results.iter().map(|result| (result.clone(), result.clone())).collect(),
        ..FunctionDef::default()
    }
}
