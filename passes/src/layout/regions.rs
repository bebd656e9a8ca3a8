//! Gives each connected set of layout-agnostic ops the layout that needs the fewest transposes.
//!
//! Judging a whole region at once, rather than pushing transposes along op by op, is what lets residual
//! branches and values with many readers come out right. Of two equal choices the one whose transposes come
//! later wins, since they may yet meet a reshape or a dense layer that absorbs them. A transpose that will merge
//! with another across a reshape costs nothing.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use quantize_graph::shape::{inverse, permuted, with_rank};
use quantize_graph::{Build, Graph, Node, NodeId, Op, Patch, Result, Rewrite, Rule, Trace, ValueId, rewrite};

use super::agnostic::laid_out_operands;
use super::moves::merged;
use super::{moves_data, permutation};
use crate::matching::{is_reshape, require};

/// Returns whether any region changed its layout.
pub(super) fn run(graph: &mut Graph) -> Result<bool> {
    // Each node is judged once, and new ones not at all, so the time is linear.
    let unvisited = RefCell::new(vec![true; graph.node_count()]);
    let rule = Rule::new(|graph, node| permute_region(graph, node, &mut unvisited.borrow_mut()));
    rewrite(graph, "regions", &[rule])
}

fn permute_region(graph: &Graph, seed: &Node, unvisited: &mut [bool]) -> Rewrite {
    let region = Region::around(graph, seed, unvisited)?;
    let (cost, best) = region.candidates().map(|candidate| (region.cost(&candidate), candidate)).min()?;
    require!(cost < region.cost(&(0..region.rank).collect_vec()) && !region.feeds_itself());
    graph.replace_many(&[], |patch| region.rebuild(patch, &best))
}

/// Compared field by field.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    transposes: usize,
    /// Transposes that only move axes of size one.
    reshapes: usize,
    /// Transposes right after a pad, which keep it from the convolution that could absorb it.
    transposes_after_pads: usize,
    transposes_on_entry: usize,
}

impl Cost {
    fn add(&mut self, shape: &[usize], permutation: &[usize], joins_reshape: bool) {
        if moves_data(shape, permutation) {
            self.transposes += 1;
        } else if permuted(shape, permutation) != shape && !joins_reshape {
            self.reshapes += 1;
        }
    }
}

struct Region<'g> {
    graph: &'g Graph,
    rank: usize,
    /// Ids ascend in execution order.
    members: BTreeSet<NodeId>,
    /// The computed values that members read from outside.
    entries: Vec<ValueId>,
}

impl<'g> Region<'g> {
    fn around(graph: &'g Graph, seed: &Node, unvisited: &mut [bool]) -> Option<Self> {
        let rank = graph.shape(seed.output()).len();
        let mut claim = |node: &Node| {
            let belongs = graph.shape(node.output()).len() == rank && laid_out_operands(graph, node).is_some();
            belongs && unvisited.get_mut(node.id.index()).is_some_and(std::mem::take)
        };
        require!(claim(seed));
        let (mut members, mut pending) = (BTreeSet::new(), vec![seed]);
        while let Some(node) = pending.pop() {
            members.insert(node.id);
            let producers = node.inputs.iter().filter_map(|&input| graph.producer(input));
            let users = node.outputs.iter().flat_map(|&output| graph.users(output));
            pending.extend(producers.chain(users).filter(|&neighbour| claim(neighbour)));
        }
        let mut region = Self { graph, rank, members, entries: Vec::new() };
        let operands = region.nodes().flat_map(|node| region.operands(node).iter().copied());
        region.entries =
            operands.filter(|&value| !region.makes(value) && graph.constant(value).is_none()).unique().collect();
        Some(region)
    }

    fn nodes(&self) -> impl Iterator<Item = &'g Node> {
        self.members.iter().map(|&id| self.graph.node(id))
    }

    fn operands(&self, member: &'g Node) -> &'g [ValueId] {
        laid_out_operands(self.graph, member).unwrap_or_default()
    }

    fn results(&self) -> impl Iterator<Item = ValueId> {
        self.nodes().flat_map(|node| node.outputs.iter().copied())
    }

    fn makes(&self, value: ValueId) -> bool {
        self.graph.producer(value).is_some_and(|node| self.members.contains(&node.id))
    }

    /// Whether `user` reads `value` in the region's layout.
    fn reads_inside(&self, user: &'g Node, value: ValueId) -> bool {
        self.members.contains(&user.id) && !user.inputs[self.operands(user).len()..].contains(&value)
    }

    /// The transpose that makes `entry`, if it has the region's rank.
    fn transpose_into(&self, entry: ValueId) -> Option<(&'g Node, &'g [usize])> {
        let node = self.graph.producer(entry)?;
        Some((node, permutation(node).filter(|permutation| permutation.len() == self.rank)?))
    }

    fn transposes_of(&self, result: ValueId) -> impl Iterator<Item = (&'g Node, &'g [usize])> {
        self.graph.users(result).filter_map(|node| Some((node, permutation(node)?)))
    }

    /// Whether a result comes straight back through a transpose, which no choice of layout removes.
    fn feeds_itself(&self) -> bool {
        self.entries.iter().filter_map(|&entry| self.transpose_into(entry)).any(|(node, _)| self.makes(node.input(0)))
    }

    /// The layouts that would cancel a transpose on the border.
    fn candidates(&self) -> impl Iterator<Item = Vec<usize>> {
        const MAX_CANDIDATES: usize = 6;
        let entering =
            self.entries.iter().filter_map(|&entry| self.transpose_into(entry)).map(|(_, order)| inverse(order));
        let leaving = self.results().flat_map(|result| self.transposes_of(result)).map(|(_, order)| order.to_vec());
        entering.chain(leaving).unique().take(MAX_CANDIDATES)
    }

    /// What the border would hold if every tensor of the region were transposed by `layout`.
    fn cost(&self, layout: &[usize]) -> Cost {
        let (graph, mut cost) = (self.graph, Cost::default());
        for &entry in &self.entries {
            let is_ours_alone =
                !graph.is_output(entry) && graph.users(entry).all(|user| self.reads_inside(user, entry));
            let (source, order) = match self.transpose_into(entry) {
                // A transpose that others read stays whatever we do.
                Some(_) if layout.is_sorted() && !is_ours_alone => continue,
                Some((node, order)) => (node.input(0), permuted(order, layout)),
                None => (entry, layout.to_vec()),
            };
            let shape = with_rank(graph.shape(source), self.rank);
            let reshape = graph.producer(source).filter(|node| is_reshape(node));
            let merges = |reshape: &Node| {
                let before = graph.sole_producer(reshape.input(0)).filter(|_| is_ours_alone && source == entry)?;
                merged(graph.shape(before.input(0)), permutation(before)?, &shape, &order)
            };
            if reshape.and_then(merges).is_none() {
                cost.add(&shape, &order, reshape.is_some());
            }
        }
        cost.transposes_on_entry = cost.transposes;
        self.results().for_each(|result| self.add_cost_of_leaving(&mut cost, result, layout));
        cost
    }

    fn add_cost_of_leaving(&self, cost: &mut Cost, result: ValueId, layout: &[usize]) {
        let (graph, back) = (self.graph, inverse(layout));
        let shape = permuted(graph.shape(result), layout);
        let is_padded = graph.producer(result).is_some_and(|node| matches!(node.op, Op::Pad { .. }));
        for (node, order) in self.transposes_of(result) {
            cost.transposes_after_pads += usize::from(is_padded && !permuted(&back, order).is_sorted());
            cost.add(&shape, &permuted(&back, order), graph.sole_user(node.output()).is_some_and(is_reshape));
        }
        let others =
            graph.users(result).filter(|&user| permutation(user).is_none() && !self.reads_inside(user, result));
        let reshape = match others.collect_vec()[..] {
            _ if graph.is_output(result) => None,
            [] => return,
            [only] => is_reshape(only).then_some(only),
            _ => None,
        };
        let merges = |reshape: &Node| {
            merged(&shape, &back, graph.shape(reshape.output()), permutation(graph.sole_user(reshape.output())?)?)
        };
        if reshape.and_then(merges).is_none() {
            cost.transposes_after_pads += usize::from(is_padded && !back.is_sorted());
            cost.add(&shape, &back, reshape.is_some());
        }
    }

    fn rebuild(&self, patch: &mut Patch<'_>, layout: &[usize]) -> Result<()> {
        let back = inverse(layout);
        // The counterpart of each old value in the new layout, and of each old result in the old layout.
        let (mut moved, mut restored) = (HashMap::new(), HashMap::new());
        for node in self.nodes() {
            let mut inputs = node.inputs.clone();
            let (laid_out, others) = inputs.split_at_mut(self.operands(node).len());
            for input in laid_out {
                if !moved.contains_key(input) {
                    moved.insert(*input, self.enter(patch, *input, layout)?);
                }
                *input = moved[input];
            }
            others.iter_mut().for_each(|input| *input = *restored.get(input).unwrap_or(input));

            let trace = self.trace_with_cancelled(node, layout);
            let op = node.op.permuted(layout).expect("a region holds only ops that run in any layout");
            let results = patch.tracing(&trace).add_multi(op, &inputs)?;
            for (&old, new) in node.outputs.iter().zip(results) {
                for (transpose, order) in self.transposes_of(old) {
                    let joined = patch.tracing(&transpose.trace).transpose(new, &permuted(&back, order))?;
                    patch.replace(transpose.output(), joined);
                }
                let as_before = patch.tracing(&Trace::default()).transpose(new, &back)?;
                patch.replace(old, as_before);
                moved.insert(old, new);
                restored.insert(old, as_before);
            }
        }
        Ok(())
    }

    /// A value from outside, in the new layout.
    fn enter(&self, patch: &mut Patch<'_>, value: ValueId, layout: &[usize]) -> Result<ValueId> {
        if let Some((node, order)) = self.transpose_into(value) {
            return patch.tracing(&node.trace).transpose(node.input(0), &permuted(order, layout));
        }
        let shape = with_rank(self.graph.shape(value), self.rank);
        patch.tracing(&Trace::default());
        if self
            .graph
            .constant(value)
            .is_some_and(|constant| constant.elements() == 1 && constant.shape().len() < self.rank)
        {
            Ok(value)
        } else if moves_data(&shape, layout) {
            patch.reshape(value, &shape).and_then(|value| patch.transpose(value, layout))
        } else {
            patch.reshape(value, &permuted(&shape, layout))
        }
    }

    /// The trace of `member`, and of the transposes beside it that `layout` cancels.
    fn trace_with_cancelled(&self, member: &'g Node, layout: &[usize]) -> Trace {
        let before = member.inputs.iter().filter_map(|&input| self.transpose_into(input));
        let before = before.filter(|(_, order)| permuted(order, layout).is_sorted());
        let after =
            member.outputs.iter().flat_map(|&output| self.transposes_of(output)).filter(|(_, order)| *order == layout);
        Trace::merged([&member.trace].into_iter().chain(before.chain(after).map(|(node, _)| &node.trace)))
    }
}
