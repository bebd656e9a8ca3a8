//! A loop as one copy of its body for each step. All copies read the same weights, so those are stored once.

use std::collections::{BTreeMap, HashMap};

use quantize_graph::{Build, Error, Graph, Loop, Node, Op, Patch, Result, Rewrite, Tensor, ValueId};

use super::FusedLstm;
use crate::matching::{replace_outputs, require};

/// A second of sound at 16 kHz fits.
pub const MAX_UNROLLED_STEPS: usize = 1 << 14;
const MAX_UNROLLED_NODES: usize = 1 << 20;

/// In a file, a loop's counter, condition and subgraphs take as much room as this many ops.
const OVERHEAD_OF_LOOP: usize = 8;

/// Unrolls a loop that is then no larger, or that computes only constants.
pub(super) fn unroll_short(graph: &Graph, end: &Node) -> Rewrite {
    let found = Loop::ending_in(graph, end)?;
    let (steps, body) = (found.count(graph)?, found.body(graph));
    let is_inside = |value| {
        graph
            .producer(value)
            .is_some_and(|maker| maker.id == found.start.id || body.iter().any(|node| node.id == maker.id))
    };
    let mut operands = [found.start, end].into_iter().chain(body.iter().copied()).flat_map(|node| &node.inputs);
    let is_constant = operands.all(|&value| graph.constant(value).is_some() || is_inside(value));
    require!(steps.saturating_sub(1) * body.len() <= OVERHEAD_OF_LOOP || (is_constant && steps <= MAX_UNROLLED_STEPS));
    // The fused op keeps its state with no variables.
    require!(!FusedLstm::of(graph, end).is_some_and(|lstm| lstm.keeps_state));
    unroll(graph, end)
}

/// Matches a loop whose number of steps is known.
pub fn unroll(graph: &Graph, end: &Node) -> Rewrite {
    let found = Loop::ending_in(graph, end)?;
    let (steps, body) = (found.count(graph)?, found.body(graph));
    graph.replace_many(&[], |patch| {
        if steps > MAX_UNROLLED_STEPS || steps * body.len() > MAX_UNROLLED_NODES {
            let message = format!(
                "the loop has {steps} steps of {} ops, and at most {MAX_UNROLLED_STEPS} steps or {MAX_UNROLLED_NODES} ops are unrolled",
                body.len()
            );
            return Err(Error::unsupported(message).help("convert it for a shorter sequence, and carry the state from call to call"));
        }
        let mut carried = found.start.inputs[1..].to_vec();
        let mut stacks = vec![Vec::new(); found.gathered.len()];
        for step in 0..steps {
            carried = copy_step(patch, &found, &body, step, &carried)?;
            let rows = carried.split_off(found.carried.len());
            for (stack, row) in stacks.iter_mut().zip(rows) {
                let shape = [&[1], &patch.shape_of(row)[..]].concat();
                stack.push(patch.tracing(&end.trace).reshape(row, &shape)?);
            }
        }
        for (stack, gathered) in stacks.iter().zip(&found.gathered) {
            let empty = || Tensor::zeros(graph.ty(gathered.stacked).clone());
            carried.push(if stack.is_empty() { patch.literal(empty()) } else { patch.concat(stack, 0)? });
        }
        replace_outputs(patch, end, carried);
        Ok(())
    })
}

/// Returns the step's next values, and then its rows.
fn copy_step(
    patch: &mut Patch<'_>,
    found: &Loop<'_>,
    body: &[&Node],
    step: usize,
    current: &[ValueId],
) -> Result<Vec<ValueId>> {
    let given = [patch.literal(Tensor::scalar(step as i32))].into_iter().chain(current.iter().copied());
    let mut copies: HashMap<_, _> = found.start.outputs.iter().copied().zip(given).collect();
    let copied = |copies: &HashMap<ValueId, ValueId>, values: &[ValueId]| -> Vec<ValueId> {
        values.iter().map(|value| *copies.get(value).unwrap_or(value)).collect()
    };
    for node in body {
        let results = patch.tracing(&node.trace).add_multi(node.op.clone(), &copied(&copies, &node.inputs))?;
        copies.extend(node.outputs.iter().copied().zip(results));
    }
    Ok(copied(&copies, &found.end.inputs[2..]))
}

/// Once loops are unrolled and their counters folded, the rows that the steps read and write are constant.
pub fn place_rows(graph: &mut Graph) -> Result<bool> {
    crate::run(graph, "loops", rules![slice_for_known_row, join_known_rows, reverse_rows])
}

fn slice_for_known_row(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Gather { axis, batch_dims: 0 } = node.op else { return None };
    let [index] = graph.constant(node.input(1))?.to_i64()[..] else { return None };
    let index = usize::try_from(index).ok().filter(|&index| index < graph.shape(node.input(0))[axis])?;
    graph.replace(&[node], |patch| {
        let row = patch.narrow(node.input(0), axis, index, 1)?;
        patch.reshape(row, graph.shape(node.output()))
    })
}

/// The row that `node` sets, if it sets one whole row at a constant place.
fn known_row(graph: &Graph, node: &Node) -> Option<usize> {
    require!(node.op == Op::UpdateSlice);
    let (whole, row) = (graph.shape(node.input(1)), graph.shape(node.input(2)));
    require!(row[0] == 1 && row[1..] == whole[1..]);
    Some(graph.constant(node.input(0))?.to_i64()[0].clamp(0, whole[0] as i64 - 1) as usize)
}

/// A chain of updates is one concatenation, of the new rows and of what is left of the old.
fn join_known_rows(graph: &Graph, last: &Node) -> Rewrite {
    let is_continued = |next: &Node| known_row(graph, next).is_some() && next.input(1) == last.output();
    require!(known_row(graph, last).is_some() && !graph.sole_user(last.output()).is_some_and(is_continued));
    let (mut rows, mut old) = (BTreeMap::new(), last.output());
    while let Some((index, update)) = graph.producer(old).and_then(|maker| Some((known_row(graph, maker)?, maker))) {
        rows.entry(index).or_insert(update.input(2));
        old = update.input(1);
    }
    let length = graph.shape(old)[0];
    graph.replace(&[last], |patch| {
        let (mut parts, mut done) = (Vec::new(), 0);
        for (index, row) in rows.into_iter().map(|(index, row)| (index, Some(row))).chain([(length, None)]) {
            parts.extend((done < index).then(|| patch.narrow(old, 0, done, index - done)).transpose()?);
            parts.extend(row);
            done = index + 1;
        }
        patch.concat(&parts, 0)
    })
}

fn reverse_rows(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Reverse { axis } = node.op else { return None };
    let rows = graph.sole_producer(node.input(0)).filter(|maker| maker.op == Op::Concat { axis })?;
    require!(rows.inputs.iter().all(|&row| graph.shape(row)[axis] == 1));
    graph.replace(&[rows, node], |patch| patch.concat(&Vec::from_iter(rows.inputs.iter().rev().copied()), axis))
}
