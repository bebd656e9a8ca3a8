//! What follows from the number of the step alone, found by computing it for each step.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;
use quantize_graph::{
    Binary, Build, DType, Graph, Loop, MAX_COUNTED_STEPS, Node, Op, Result, Rewrite, Tensor, ValueId,
};

use super::Revised;
use crate::matching::require;

/// Counters take few ops.
const MAX_NODES: usize = 32;

/// The integers that `value` holds in each of `steps`, if nothing but constants and the step's number enter it.
fn by_step<'g>(
    graph: &'g Graph,
    found: &Loop<'_>,
    value: ValueId,
    steps: Range<usize>,
) -> Option<impl Iterator<Item = Vec<i64>> + 'g> {
    let (step, mut nodes) = (found.step, Vec::new());
    collect_makers(graph, value, step, &mut nodes, MAX_NODES)?;
    Some(steps.map_while(move |number| {
        let mut known = HashMap::from([(step, Tensor::scalar(number as i32))]);
        let get = |known: &HashMap<_, Tensor>, value| graph.constant(value).or(known.get(&value)).cloned();
        for node in &nodes {
            let operands: Vec<_> = node.inputs.iter().map(|&input| get(&known, input)).collect::<Option<_>>()?;
            let results =
                quantize_engine::evaluate(&node.op, &operands.iter().collect_vec(), &graph.types(&node.outputs));
            known.extend(node.outputs.iter().copied().zip(results.ok()?));
        }
        Some(get(&known, value)?.to_i64())
    }))
}

fn collect_makers<'g>(
    graph: &'g Graph,
    value: ValueId,
    step: ValueId,
    nodes: &mut Vec<&'g Node>,
    depth: usize,
) -> Option<()> {
    if value == step || graph.constant(value).is_some() || nodes.iter().any(|node| node.outputs.contains(&value)) {
        return Some(());
    }
    let maker = graph.producer(value).filter(|maker| !maker.op.steers() && depth > 0 && nodes.len() < MAX_NODES)?;
    maker.inputs.iter().try_for_each(|&input| collect_makers(graph, input, step, nodes, depth - 1))?;
    nodes.push(maker);
    Some(())
}

/// Whether `value` counts the steps of a counted loop from the last down, unless it counts them neither way. Any further
/// elements of it must be zero.
pub(super) fn runs_backwards(graph: &Graph, found: &Loop<'_>, value: ValueId) -> Option<bool> {
    let steps = found.count(graph)?;
    let rows = by_step(graph, found, value, 0..steps)?;
    let rows: Vec<i64> = rows
        .map(|starts| starts.first().copied().filter(|_| starts[1..].iter().all(|&start| start == 0)))
        .collect::<Option<_>>()?;
    let order = 0..steps as i64;
    if rows.iter().copied().eq(order.clone()) { Some(false) } else { rows.into_iter().eq(order.rev()).then_some(true) }
}

/// However a source works out the row of each step, it takes no more than the step's own number does.
pub(super) fn index_by_step(graph: &Graph, end: &Node) -> Rewrite {
    /// A product, a sum and a reshape.
    const PLAINEST: usize = 3;
    let found = Loop::ending_in(graph, end)?;
    let steps = found.count(graph)?;
    let (gather, is_backwards) = found.body(graph).into_iter().find_map(|node| {
        require!(matches!(node.op, Op::Gather { .. }) && graph.ty(node.input(1)).elements() == 1);
        let mut makers = Vec::new();
        collect_makers(graph, node.input(1), found.step, &mut makers, MAX_NODES)?;
        require!(makers.len() > PLAINEST || graph.ty(node.input(1)).dtype != DType::I32);
        Some((node, runs_backwards(graph, &found, node.input(1))?))
    })?;
    graph.replace(&[gather], |patch| {
        let index = if is_backwards { from_the_end(patch, found.step, steps)? } else { found.step };
        let index = patch.reshape(index, graph.shape(gather.input(1)))?;
        patch.add(gather.op.clone(), &[gather.input(0), index])
    })
}

/// What the number of a step is when the steps are counted from the last.
pub fn from_the_end(b: &mut impl Build, step: ValueId, steps: usize) -> Result<ValueId> {
    let negated = b.binary_number(Binary::Mul, step, -1.0)?;
    b.binary_number(Binary::Add, negated, steps as f64 - 1.0)
}

/// A condition on counters alone gives way to a number of steps.
pub(super) fn count_steps(graph: &Graph, end: &Node) -> Rewrite {
    let found = Loop::ending_in(graph, end)?;
    require!(graph.constant(found.goes_on).is_none() && graph.truth(found.begins) == Some(true));
    let most = found.steps.unwrap_or(MAX_COUNTED_STEPS);
    // One that still holds at the limit is not worth following there.
    require!(by_step(graph, &found, found.goes_on, most.checked_sub(1)?..most)?.eq([vec![0]]));
    let mut answers = by_step(graph, &found, found.goes_on, 0..most)?;
    let steps = answers.position(|goes_on| goes_on == [0])? + 1;
    let mut revised = Revised::of(&found);
    (revised.steps, revised.conditions) = (Some(steps), None);
    graph.replace_many(&[end], |patch| revised.build(patch).map(drop))
}

/// A list of which each step writes its own row, and reads none, is a stack of those rows.
pub(super) fn gather_rows(graph: &Graph, end: &Node) -> Rewrite {
    let found = Loop::ending_in(graph, end)?;
    let steps = found.count(graph)?;
    let (slot, update, is_backwards) = found.carried.iter().enumerate().find_map(|(slot, list)| {
        let update =
            graph.sole_user(list.current).filter(|user| user.op == Op::UpdateSlice && user.output() == list.next)?;
        let (whole, row) = (graph.ty(list.current), graph.ty(update.input(2)));
        require!(graph.users(list.next).len() == 1 && update.input(1) == list.current && whole.shape[0] == steps);
        require!(*row == whole.with_shape([&[1], &whole.shape[1..]].concat()));
        Some((slot, update, runs_backwards(graph, &found, update.input(0))?))
    })?;
    let (list, mut revised) = (found.carried[slot], Revised::of(&found));
    let shape = graph.shape(list.current);
    let widening = graph
        .producer(update.input(2))
        .filter(|maker| matches!(maker.op, Op::Reshape { .. }) && graph.shape(maker.input(0)) == &shape[1..]);
    revised.carried.remove(slot);
    revised.gathered.push((widening.map_or(update.input(2), |maker| maker.input(0)), None));
    graph.replace_many(&[end], |patch| {
        let stacked = revised.build(patch)?.1[found.gathered.len()];
        let stacked = patch.reshape(stacked, shape)?;
        let ordered = if is_backwards { patch.add(Op::Reverse { axis: 0 }, &[stacked])? } else { stacked };
        patch.replace(list.last, ordered);
        Ok(())
    })
}
