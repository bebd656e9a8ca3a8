//! Names for tensors that survive rewrites. Tensors with the same identity hold the same values.
//!
//! An input, or the result of a source node, is named after it. Whatever replaces a tensor takes over its identity, so
//! a convolution that absorbs a batch norm makes "the result of that batch norm". A transpose keeps its operand's name
//! and notes the order of the axes, so the name holds in whichever layout the passes leave the tensor. Any other tensor
//! is named by a digest of how it is computed, so that a changed rule gives it a new name, and never another's.
//!
//! Saved statistics are keyed by these names: a change to their spelling strands users' files.

use std::fmt::{self, Write};
use std::sync::Arc;

use itertools::Itertools;
use xxhash_rust::xxh3::Xxh3;

use crate::shape::{inverse, permuted};
use crate::{Graph, Node, NodeId, Op, Origin, SignatureId, ValueId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    name: Arc<str>,
    /// Whether the source model has this tensor, and it is not just a step of our own.
    is_of_source: bool,
    /// The transpose that leads to it from the tensor of that name.
    order: Option<Arc<[usize]>>,
    /// The place of its signature, in a graph that joins several.
    signature: usize,
}

impl Identity {
    fn of_source(name: String) -> Self {
        Self { name: name.into(), is_of_source: true, order: None, signature: 0 }
    }

    pub(crate) fn in_signature(&self, id: &SignatureId) -> Self {
        Self { name: id.qualified(&self.name).into(), signature: id.place, ..self.clone() }
    }

    pub(crate) fn signature(&self) -> usize {
        self.signature
    }

    fn transposed(&self, permutation: &[usize]) -> Self {
        let order = self.order.as_ref().map_or(permutation.to_vec(), |order| permuted(order, permutation));
        Self { order: (!order.is_sorted()).then(|| order.into()), ..self.clone() }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.order {
            Some(order) => write!(f, "{} as {order:?}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

impl Graph {
    /// Constants have none, and neither has any tensor before [`Graph::identify_tensors`].
    pub fn identity(&self, value: ValueId) -> Option<&Identity> {
        self.value(value).identity.as_ref()
    }

    /// The tensor that holds here what `value` holds in `other`.
    pub fn counterpart(&self, other: &Graph, value: ValueId) -> Option<ValueId> {
        let identity = other.identity(value)?;
        let same_place = Some(value).filter(|value| value.index() < self.value_count());
        same_place.into_iter().chain(self.value_ids()).find(|&own| self.identity(own) == Some(identity))
    }

    /// Whether the two graphs compute the same tensors by the same ops.
    pub fn has_same_tensors(&self, other: &Graph) -> bool {
        let is_same = |(own, theirs): (&Node, &Node)| {
            own.op == theirs.op && self.identity(own.output()) == other.identity(theirs.output())
        };
        self.node_count() == other.node_count() && self.nodes().zip(other.nodes()).all(is_same)
    }

    /// Whether the two graphs have the same ops, wiring and constants, and so make the same outputs of the same inputs.
    /// Which of those are states is not compared.
    pub fn is_same_computation(&self, other: &Graph) -> bool {
        let places = |graph: &Graph| {
            let mut places = vec![None; graph.value_count()];
            let inputs = graph.inputs.iter().map(|port| port.value);
            for (place, value) in inputs.chain(graph.nodes().flat_map(|node| node.outputs.iter().copied())).enumerate()
            {
                places[value.index()] = Some(place);
            }
            places
        };
        let reads = |graph: &Graph| {
            let outputs = graph.outputs().iter().map(|port| port.value);
            graph.nodes().flat_map(|node| node.inputs.iter().copied()).chain(outputs).collect_vec()
        };
        let ([own_places, their_places], [own, theirs]) = ([self, other].map(places), [self, other].map(reads));
        let is_same = |(&own, &theirs): (&ValueId, &ValueId)| {
            own_places[own.index()] == their_places[theirs.index()]
                && self.ty(own) == other.ty(theirs)
                && self.constant(own) == other.constant(theirs)
        };
        self.has_same_tensors(other) && own.len() == theirs.len() && own.iter().zip(&theirs).all(is_same)
    }

    /// Names the tensors of a graph that is as it was imported.
    pub fn identify_tensors(&mut self) {
        let of_inputs =
            self.inputs.iter().map(|port| (port.value, format!("{} {:?}", port.name, self.shape(port.value))));
        let mut named = of_inputs.collect_vec();
        for (source, nodes) in self.nodes().into_group_map_by(|node| source_name(node)) {
            let results = nodes.iter().flat_map(|&node| self.results_of_source(node).map(move |value| (node, value)));
            let results = results.collect_vec();
            for (position, &(node, value)) in results.iter().enumerate() {
                let place =
                    if results.len() == 1 { String::new() } else { format!(" {}/{}", position + 1, results.len()) };
                named.push((value, format!("{source} {}{place}", node.op.name())));
            }
        }
        for (value, name) in named {
            self.values[value.index()].identity = Some(Identity::of_source(name));
        }
        let mut counts = std::collections::HashMap::new();
        let mut count =
            |node: &Node| *counts.entry(source_name(node).to_owned()).and_modify(|count| *count += 1).or_insert(0);
        for (id, position) in self.nodes().map(|node| (node.id, count(node))).collect_vec() {
            self.derive_identities(id, position);
        }
    }

    /// Whatever replaces a node from now on [knows](crate::Trace::expanded_from) which builtin that was.
    pub fn note_builtins(&mut self) {
        self.nodes.iter_mut().flatten().for_each(|node| node.trace.note_builtin(node.op.name()));
    }

    /// The outputs of `node` that leave its source node.
    fn results_of_source<'g>(&'g self, node: &'g Node) -> impl Iterator<Item = ValueId> {
        let is_named = !node.trace.is_empty() && !matches!(node.op, Op::Transpose { .. });
        let leaves =
            move |value| self.is_output(value) || self.users(value).any(|user| source_name(user) != source_name(node));
        node.outputs.iter().copied().filter(move |&value| is_named && leaves(value))
    }

    /// Names the tensors of the `added` nodes of a patch, which are in execution order.
    pub(crate) fn hand_on_identities(&mut self, added: &[NodeId], replacements: &[(ValueId, ValueId)]) {
        for &(old, new) in replacements {
            self.offer(new, self.identity(old).cloned());
        }
        for &id in added.iter().rev() {
            let node = self.node(id);
            if let Op::Transpose { permutation } = &node.op {
                let undone = self.identity(node.output()).map(|identity| identity.transposed(&inverse(permutation)));
                self.offer(node.input(0), undone);
            }
        }
        for (position, &id) in added.iter().enumerate() {
            self.derive_identities(id, position);
        }
    }

    /// A computed tensor takes `identity` if it has none, or if only the new one is of the source.
    fn offer(&mut self, value: ValueId, identity: Option<Identity>) {
        let (value, Some(identity)) = (&mut self.values[value.index()], identity) else { return };
        let is_better = value.identity.as_ref().is_none_or(|own| identity.is_of_source && !own.is_of_source);
        if is_better && matches!(value.origin, Origin::Node(_)) {
            value.identity = Some(identity);
        }
    }

    /// Names the outputs that have no name yet. `position` tells the node from others that were added with it.
    fn derive_identities(&mut self, id: NodeId, position: usize) {
        let node = self.node(id);
        let unnamed = node.outputs.iter().copied().enumerate().filter(|&(_, output)| self.identity(output).is_none());
        let unnamed = unnamed.collect_vec();
        if unnamed.is_empty() {
            return;
        }
        if let (Op::Transpose { permutation }, Some(operand)) = (&node.op, self.identity(node.input(0))) {
            let identity = operand.transposed(permutation);
            return self.offer(node.output(), Some(identity));
        }
        let Some(digest) = self.digest(node, position) else { return };
        let signature = node.inputs.iter().find_map(|&input| self.identity(input)).map_or(0, Identity::signature);
        let prefix = format!("{} {}", source_name(node), node.op.name());
        for (index, output) in unnamed {
            let name = format!("{prefix} #{:016x}", digest.wrapping_add(index as u64));
            self.offer(output, Some(Identity { name: name.into(), is_of_source: false, order: None, signature }));
        }
    }

    /// Of the op and its operands, unless one has no identity.
    fn digest(&self, node: &Node, position: usize) -> Option<u64> {
        /// Mapped weights stay on disk but for these. So statistics that meet under one name are merged.
        const SAMPLED_BYTES: usize = 1 << 16;
        // If `Op` changes, so does the name, and saved statistics count as absent rather than as another tensor's.
        let (mut hash, mut text) = (Xxh3::new(), format!("{position} {:?}", node.op));
        for &input in &node.inputs {
            match self.constant(input) {
                Some(constant) => {
                    hash.update(&constant.bytes()[..constant.bytes().len().min(SAMPLED_BYTES)]);
                    write!(text, " {:?}", constant.shape()).ok()?;
                }
                None => write!(text, " {}", self.identity(input)?).ok()?,
            }
        }
        hash.update(text.as_bytes());
        Some(hash.digest())
    }
}

fn source_name(node: &Node) -> &str {
    node.trace.names().last().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use crate::{Binary, Build, Graph, Node, Op, Reduction, Rewrite, Rule, Tensor, TensorType, Unary, rewrite};

    /// The names of the tensors of `−|x|`, once `rule` has replaced the ABS.
    fn names_after(rule: fn(&Graph, &Node) -> Rewrite) -> Vec<String> {
        let mut graph = Graph::new();
        let x = graph.add_input("x", TensorType::f32([2, 3, 4])).unwrap();
        let y = graph.unary(Unary::Abs, x).and_then(|magnitude| graph.unary(Unary::Neg, magnitude)).unwrap();
        graph.add_output("y", y);
        graph.identify_tensors();
        let is_original =
            |graph: &Graph, node: &Node| node.op == Op::Unary(Unary::Abs) && graph.producer(node.input(0)).is_none();
        rewrite(&mut graph, "test", &[Rule::new(rule).only_if(is_original)]).unwrap();
        graph.nodes().map(|node| graph.identity(node.output()).unwrap().to_string()).collect()
    }

    fn greater_of_two(graph: &Graph, node: &Node, factor: f64) -> Rewrite {
        graph.replace(&[node], |patch| {
            let mirrored = patch.binary_number(Binary::Mul, node.input(0), factor)?;
            patch.binary(Binary::Maximum, node.input(0), mirrored)
        })
    }

    #[test]
    fn another_constant_or_another_wiring_is_another_computation() {
        let graph = |factor: f64, is_swapped: bool| {
            let mut graph = Graph::new();
            let x = graph.add_input("x", TensorType::f32([4])).unwrap();
            let scaled = graph.binary_number(Binary::Mul, x, factor).unwrap();
            let (a, b) = if is_swapped { (scaled, x) } else { (x, scaled) };
            let y = graph.binary(Binary::Sub, a, b).unwrap();
            graph.add_output("y", y);
            graph
        };
        let others = [graph(2.0, false), graph(3.0, false), graph(2.0, true)];
        assert!(others.iter().all(|other| other.has_same_tensors(&graph(2.0, false))));
        assert_eq!(others.map(|other| other.is_same_computation(&graph(2.0, false))), [true, false, false]);
    }

    #[test]
    fn a_replacement_takes_over_the_name_and_a_changed_step_gets_another() {
        let names = names_after(|graph, node| greater_of_two(graph, node, -1.0));
        assert_eq!(names[1..], ["abs_0 ABS", "neg_1 NEG"]);
        assert_ne!(names[0], names_after(|graph, node| greater_of_two(graph, node, -2.0))[0]);
    }

    #[test]
    fn steps_whose_constants_differ_late_or_stand_elsewhere_have_other_names() {
        fn subtract(graph: &Graph, node: &Node, last: f32, is_first: bool) -> Rewrite {
            graph.replace(&[node], |patch| {
                let mut values = vec![1.0; 240];
                values[239] = last;
                let (x, constant) = (node.input(0), patch.literal(Tensor::new([10, 2, 3, 4], values)));
                let (a, b) = if is_first { (constant, x) } else { (x, constant) };
                let difference = patch.binary(Binary::Sub, a, b)?;
                let op = Op::Reduce { kind: Reduction::Sum, axes: vec![0], keep_dims: false };
                patch.add(op, &[difference])
            })
        }
        let name = names_after(|graph, node| subtract(graph, node, 1.0, true)).remove(0);
        assert_ne!(name, names_after(|graph, node| subtract(graph, node, 2.0, true))[0]);
        assert_ne!(name, names_after(|graph, node| subtract(graph, node, 1.0, false))[0]);
    }

    #[test]
    fn a_name_holds_in_another_layout() {
        let names = names_after(|graph, node| {
            graph.replace(&[node], |patch| {
                let moved = patch.transpose(node.input(0), &[1, 2, 0])?;
                let magnitude = patch.unary(Unary::Abs, moved)?;
                patch.transpose(magnitude, &[2, 0, 1])
            })
        });
        assert_eq!(names, ["x [2, 3, 4] as [1, 2, 0]", "abs_0 ABS as [1, 2, 0]", "abs_0 ABS", "neg_1 NEG"]);
    }
}
