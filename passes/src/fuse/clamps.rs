//! Turns clamps into the fused activations of the ops before them.

use itertools::Itertools;
use quantize_graph::{Activation, Build, Graph, Node, Op, Result, Rewrite, ValueId};

use super::REACH;
use super::bounds::bounds;
use super::commute::only_selects;
use crate::Rules;
use crate::matching::{is_float, require};

pub(super) fn rules() -> Rules {
    rules![remove_idle_clamp, merge_clamps, hoist_clamp, fuse_clamp]
}

type Limits = (f32, f32);

fn limits(graph: &Graph, node: &Node) -> Option<Limits> {
    let Op::Clamp { min, max } = node.op else { return None };
    is_float(graph, node).then_some((min, max))
}

/// The one clamp that does what `inner` and then `outer` do.
fn stacked(inner: Limits, (min, max): Limits) -> Limits {
    (inner.0.clamp(min, max), inner.1.clamp(min, max))
}

fn is_within(graph: &Graph, value: ValueId, limits: Limits) -> bool {
    let known = bounds(graph, value);
    stacked(known, limits) == known
}

/// `node`, made to clamp its own result.
fn clamping(node: &Node, limits: Limits) -> Option<Op> {
    let (min, max) = stacked(node.op.activation()?.bounds(), limits);
    node.op.with_activation(Activation::with_bounds(min, max)?)
}

/// A clamp goes if its operand cannot leave its limits.
fn remove_idle_clamp(graph: &Graph, clamp: &Node) -> Rewrite {
    require!(is_within(graph, clamp.input(0), limits(graph, clamp)?));
    graph.replace(&[clamp], |_| Ok(clamp.input(0)))
}

pub(crate) fn merge_clamps(graph: &Graph, outer: &Node) -> Rewrite {
    let inner = graph.sole_producer(outer.input(0))?;
    let (min, max) = stacked(limits(graph, inner)?, limits(graph, outer)?);
    graph.replace(&[inner, outer], |patch| patch.clamp(inner.input(0), min, max))
}

/// A clamp moves ahead of a max pool, a reshape or a concatenation, if ops further up will absorb it.
/// Their results then spend no levels on values that are cut off anyway.
fn hoist_clamp(graph: &Graph, clamp: &Node) -> Rewrite {
    let (min, max) = limits(graph, clamp)?;
    let crossed = graph.sole_producer(clamp.input(0)).filter(|&node| passes_on(graph, node, (min, max), REACH))?;
    graph.replace(&[crossed, clamp], |patch| {
        patch.tracing(&clamp.trace);
        let inputs: Vec<_> = crossed.inputs.iter().map(|&input| patch.clamp(input, min, max)).collect::<Result<_>>()?;
        patch.tracing(&crossed.trace).add(crossed.op.clone(), &inputs)
    })
}

fn passes_on(graph: &Graph, node: &Node, limits: Limits, reach: usize) -> bool {
    let absorbs = |node| clamping(node, limits).is_some() || passes_on(graph, node, limits, reach - 1);
    let is_absorbed = |&input: &ValueId| {
        graph.constant(input).is_some()
            || is_within(graph, input, limits)
            || graph.sole_producer(input).is_some_and(absorbs)
    };
    reach > 0 && only_selects(&node.op) && node.inputs.iter().all_unique() && node.inputs.iter().all(is_absorbed)
}

/// `relu(conv(x))` becomes a convolution that clamps its own result; so do arithmetic and pools.
pub(crate) fn fuse_clamp(graph: &Graph, clamp: &Node) -> Rewrite {
    let limits = limits(graph, clamp)?;
    let producer = graph.sole_producer(clamp.input(0))?;
    let fused = clamping(producer, limits)?;
    graph.replace(&[producer, clamp], |patch| patch.add(fused, &producer.inputs))
}
