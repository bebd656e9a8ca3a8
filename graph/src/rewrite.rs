//! The one way to change a graph: rules propose patches, and a driver applies them.

use std::collections::{HashSet, VecDeque};

use crate::graph::{Node, NodeId, Origin};
use crate::patch::Edit;
use crate::{Error, Graph, Patch, Result, Trace, ValueId};

/// What a rule makes of a node. `None` is "no match", so that `?` reads as "must match".
pub type Rewrite = Option<Result<Edit>>;

impl Graph {
    /// Proposes to replace `nodes`, given in execution order, with what `build` adds. The value that
    /// it returns takes the place of the last node's output.
    pub fn replace<'g>(&'g self, nodes: &[&Node], build: impl FnOnce(&mut Patch<'g>) -> Result<ValueId>) -> Rewrite {
        let old = nodes.last()?.output();
        self.replace_many(nodes, |patch| build(patch).map(|new| patch.replace(old, new)))
    }

    /// Like [`Graph::replace`], but `build` calls [`Patch::replace`] itself.
    pub fn replace_many<'g>(&'g self, nodes: &[&Node], build: impl FnOnce(&mut Patch<'g>) -> Result<()>) -> Rewrite {
        let mut patch = Patch::new(self, nodes);
        Some(build(&mut patch).map(|()| patch.into_edit()))
    }
}

type Matcher<'a> = dyn Fn(&Graph, &Node) -> Rewrite + 'a;

pub struct Rule<'a> {
    name: &'static str,
    apply: Box<Matcher<'a>>,
}

impl<'a> Rule<'a> {
    /// A rule named after its function.
    pub fn new<F: Fn(&Graph, &Node) -> Rewrite + 'a>(apply: F) -> Self {
        let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
        Self { name: path.rsplit("::").next().unwrap_or(path), apply: Box::new(apply) }
    }

    /// The same rule, for only the nodes that meet `condition`.
    pub fn only_if(self, condition: impl Fn(&Graph, &Node) -> bool + 'a) -> Self {
        let Self { name, apply } = self;
        Self { name, apply: Box::new(move |graph, node| condition(graph, node).then(|| apply(graph, node))?) }
    }

    /// The same rule, but for the nodes that meet `exception`. That is only tested after a match, so it may be slow.
    pub fn unless(self, exception: impl Fn(&Graph, &Node) -> bool + 'a) -> Self {
        let Self { name, apply } = self;
        Self { name, apply: Box::new(move |graph, node| apply(graph, node).filter(|_| !exception(graph, node))) }
    }
}

/// Applies `rules` until none matches, then prunes and verifies the graph. Returns whether any matched.
///
/// Nodes are visited in execution order, and the first rule that matches wins. After an edit only its
/// neighbours are visited again, so the time is linear in the size of the graph.
pub fn rewrite(graph: &mut Graph, pass: &str, rules: &[Rule<'_>]) -> Result<bool> {
    const EDITS_PER_NODE: usize = 200;
    let was_pruned = graph.is_pruned;
    graph.prune()?;
    graph.begin_pass();
    let mut edits_left = EDITS_PER_NODE * (graph.node_count() + 10);
    let mut worklist = Worklist::default();
    worklist.visit(graph.nodes().map(|node| node.id).collect());
    let mut is_changed = false;

    while let Some(id) = worklist.pop() {
        let Some(node) = &graph.nodes[id.index()] else { continue };
        let mut matches = rules.iter().filter_map(|rule| Some((rule, (rule.apply)(graph, node)?)));
        let Some((rule, edit)) = matches.find(|(rule, _)| !graph.is_vetoed(rule.name, node)) else {
            continue;
        };
        if graph.history.is_at_limit() {
            return Err(Error::internal("the graph takes no more patches"));
        }
        let (place, trace) = (node.place, node.trace.clone());
        let entry = edit.as_ref().ok().and_then(|edit| graph.log_entry(rule.name, node, edit));
        let naming_rule = |error: Error| error.detail(format!("while applying {pass}/{}", rule.name)).at(&trace);
        edits_left = edits_left.checked_sub(1).ok_or_else(|| naming_rule(Error::internal("the rules never settle")))?;
        worklist.visit(edit.and_then(|edit| graph.apply(edit, place)).map_err(naming_rule)?);
        graph.history.record(pass, rule.name, &trace);
        graph.log(entry);
        is_changed = true;
    }
    if is_changed || !was_pruned {
        graph.prune().and_then(|()| graph.verify()).map_err(|error| error.context(format!("after {pass}")))?;
    }
    Ok(is_changed)
}

#[derive(Default)]
struct Worklist {
    queue: VecDeque<NodeId>,
    /// By node index.
    is_queued: Vec<bool>,
}

impl Worklist {
    /// Puts `ids` first, so that an edit settles before later nodes see it.
    fn visit(&mut self, mut ids: Vec<NodeId>) {
        ids.retain(|id| {
            self.is_queued.resize(self.is_queued.len().max(id.index() + 1), false);
            !std::mem::replace(&mut self.is_queued[id.index()], true)
        });
        ids.into_iter().rev().for_each(|id| self.queue.push_front(id));
    }

    fn pop(&mut self) -> Option<NodeId> {
        self.queue.pop_front().inspect(|id| self.is_queued[id.index()] = false)
    }
}

impl Graph {
    /// Applies `edit`, and returns the nodes that may now match a rule.
    fn apply(&mut self, edit: Edit, place: u32) -> Result<Vec<NodeId>> {
        /// Past so many, a reader's own readers are not visited again: each of its operands would pay for them all.
        const MANY_USERS: usize = 64;
        self.is_pruned = false;
        let first_new = NodeId(self.nodes.len() as u32);
        let mut touched: Vec<_> = edit.nodes.iter().map(|node| node.id).collect();
        let carried: HashSet<_> =
            edit.nodes.iter().flat_map(|node| node.trace.sources()).map(|source| source.name.clone()).collect();
        self.values.extend(edit.values);
        edit.nodes.into_iter().for_each(|node| self.link(Node { place, ..node }));
        self.hand_on_identities(&touched, &edit.replacements);

        let mut suspects = touched.clone();
        for &(old, new) in edit.replacements.iter().filter(|(old, new)| old != new) {
            if self.ty(old) != self.ty(new) {
                return Err(Error::internal(format!("{} cannot replace {}", self.ty(new), self.ty(old))));
            }
            let readers = self.redirect(old, new, first_new);
            // Patterns span several ops, and are matched from their last.
            let next =
                |&id: &NodeId| self.node(id).outputs.iter().flat_map(|&value| self.users(value)).take(MANY_USERS);
            touched.extend(readers.iter().copied().chain(readers.iter().flat_map(next).map(|node| node.id)));
            suspects.extend(self.producer(old).map(|node| node.id));
        }
        self.remove_unused(suspects, &mut touched);

        // Ops that vanish without a successor live on in whichever op makes their result.
        if let Some(&(_, new)) = edit.replacements.last()
            && edit.replaced.names().any(|name| !carried.contains(name))
            && let Origin::Node(heir) = self.value(new).origin
            && let Some(heir) = &mut self.nodes[heir.index()]
        {
            heir.trace = Trace::merged([&heir.trace, &edit.replaced]);
        }
        Ok(touched)
    }

    /// Moves the readers of `old` that are older than `first_new` over to `new`, and returns them.
    fn redirect(&mut self, old: ValueId, new: ValueId, first_new: NodeId) -> Vec<NodeId> {
        let users = std::mem::take(&mut self.values[old.index()].users);
        users.iter().for_each(|&user| self.attach(user, if user.node < first_new { new } else { old }));
        let ports = std::mem::take(&mut self.values[old.index()].ports);
        ports.iter().for_each(|&position| self.outputs[position as usize].value = new);
        self.values[new.index()].ports.extend(ports);
        users.into_iter().map(|user| user.node).filter(|&user| user < first_new).collect()
    }

    fn remove_unused(&mut self, mut suspects: Vec<NodeId>, touched: &mut Vec<NodeId>) {
        /// A value with more readers than this is not about to be fused into one of them.
        const FEW_USERS: usize = 8;
        while let Some(id) = suspects.pop() {
            // Readers mostly go in order, so of many outputs the last is the likeliest to be in use.
            let is_unused = |node: &&Node| node.outputs.iter().rev().all(|&value| self.value(value).is_unused());
            let Some(node) = self.nodes[id.index()].as_ref().filter(is_unused) else { continue };
            for (operand, input) in node.inputs.clone().into_iter().enumerate() {
                self.detach(id, operand);
                let value = &mut self.values[input.index()];
                match value.origin {
                    Origin::Node(producer) => suspects.push(producer),
                    // Frees replaced weights now, not at the end of the pass.
                    Origin::Constant(_) if value.is_unused() => value.origin = Origin::Input,
                    _ => {}
                }
                if value.users.len() <= FEW_USERS {
                    touched.extend(value.users.iter().map(|user| user.node));
                }
            }
            self.nodes[id.index()] = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Build, Op, TensorType, Unary};

    fn cancel_negations(graph: &Graph, outer: &Node) -> Rewrite {
        let is_negation = |node: &&Node| node.op == Op::Unary(Unary::Neg);
        let inner = graph.producer(Some(outer).filter(is_negation)?.input(0)).filter(is_negation)?;
        graph.replace(&[inner, outer], |_| Ok(inner.input(0)))
    }

    /// `abs`, then `count` negations; returns every value.
    fn negations(count: usize) -> (Graph, Vec<ValueId>) {
        let mut graph = Graph::new();
        let x = graph.add_input("x", TensorType::f32([2])).unwrap();
        let mut values = vec![graph.unary(Unary::Abs, x).unwrap()];
        for index in 0..count {
            values.push(graph.unary(Unary::Neg, values[index]).unwrap());
        }
        graph.add_output("y", values[count]);
        (graph, values)
    }

    #[test]
    fn rules_run_to_a_fixed_point_and_no_source_is_lost() {
        let (mut graph, _) = negations(4);
        rewrite(&mut graph, "test", &[Rule::new(cancel_negations)]).unwrap();
        assert_eq!(graph.patch_count(), 2);
        let names: Vec<_> = graph.nodes().map(|node| node.trace.joined_names()).collect();
        assert_eq!(names, ["abs_0;neg_1;neg_2;neg_3;neg_4"]);
    }

    #[test]
    fn a_replaced_node_stays_while_it_is_an_output() {
        let (mut graph, values) = negations(2);
        graph.add_output("middle", values[1]);
        rewrite(&mut graph, "test", &[Rule::new(cancel_negations)]).unwrap();
        let makers: Vec<_> = graph.outputs().iter().map(|port| graph.producer(port.value).unwrap().op.name()).collect();
        assert_eq!(makers, ["ABS", "NEG"]);
    }

    #[test]
    fn a_replacement_of_another_type_names_its_rule() {
        fn flatten(graph: &Graph, node: &Node) -> Rewrite {
            graph.replace(&[node], |patch| patch.reshape(node.input(0), &[1, 2]))
        }
        let error = rewrite(&mut negations(0).0, "test", &[Rule::new(flatten)]).unwrap_err();
        assert!(error.to_string().contains("test/flatten"), "{error}");
    }
}
