//! Folds constant scales and shifts, and so batch norms, into weights and biases.

use quantize_graph::{Binary, Build, Graph, Node, Op, Rewrite, Rule, Trace, ValueId};

use super::REACH;
use super::commute::{Route, carried_past, routes};
use super::layer::Layer;
use crate::Rules;
use crate::affine::{Affine, Run};
use crate::matching::{operands, require, with_operand};
use crate::steps::{is_rounded, is_rounded_or_compared};

pub(super) fn rules() -> Rules {
    vec![
        Rule::new(fold_into_layer_before).unless(is_rounded),
        Rule::new(shorten_run).unless(is_rounded_or_compared),
        Rule::new(hoist_towards_layer).unless(is_rounded),
        Rule::new(fold_into_layer_after),
        Rule::new(sink_towards_layer),
        Rule::new(multiply_by_reciprocal).unless(is_rounded_or_compared),
    ]
}

/// `layer(x) · a + b` is a layer with other weights and another bias.
fn fold_into_layer_before(graph: &Graph, node: &Node) -> Rewrite {
    let Run { x, affine, .. } = Run::of(graph, node)?;
    let producer = graph.sole_producer(x)?;
    let layer = Layer::of(graph, producer).filter(|layer| layer.absorbs_after(&affine))?;
    graph.replace(&[producer, node], |patch| layer.add_followed_by(patch, &affine))
}

/// A chain of scales and shifts is at most one of each.
fn shorten_run(graph: &Graph, node: &Node) -> Rewrite {
    let run = Run::ending_in(graph, node).filter(|run| run.affine.op_count() < run.nodes.len())?;
    graph.replace(&run.nodes, |patch| run.affine.apply(patch, run.x))
}

/// A scale or shift moves ahead of an op, if layers further up will absorb it.
fn hoist_towards_layer(graph: &Graph, node: &Node) -> Rewrite {
    let Run { x, affine, .. } = Run::of(graph, node)?;
    let crossed = graph.sole_producer(x)?;
    let route = route_to_layers(graph, crossed, &affine, REACH)?;
    graph.replace(&[crossed, node], |patch| {
        let mut inputs = crossed.inputs.clone();
        for (index, affine) in route {
            inputs[index] = affine.apply(patch.tracing(&node.trace), inputs[index])?;
        }
        patch.tracing(&crossed.trace).add(crossed.op.clone(), &inputs)
    })
}

fn route_to_layers(graph: &Graph, crossed: &Node, affine: &Affine, reach: usize) -> Option<Route> {
    let reach = reach.checked_sub(1)?;
    let mut routes = routes(graph, crossed, affine).into_iter();
    routes.find(|route| route.iter().all(|(index, affine)| is_absorbed(graph, crossed.input(*index), affine, reach)))
}

/// Whether the layers that make `value` can apply `affine` to it.
fn is_absorbed(graph: &Graph, value: ValueId, affine: &Affine, reach: usize) -> bool {
    let absorbs = |node| match Layer::of(graph, node) {
        Some(layer) => layer.absorbs_after(affine),
        None => route_to_layers(graph, node, affine, reach).is_some(),
    };
    affine.op_count() == 0 || graph.constant(value).is_some() || graph.sole_producer(value).is_some_and(absorbs)
}

/// `layer(x · a + b)` is a layer with other weights and another bias. Where the layer cannot take `b`, as when
/// it pads with zeros, `x + b / a` stays.
fn fold_into_layer_after(graph: &Graph, node: &Node) -> Rewrite {
    /// Enough for the query, key and value of an attention block.
    const MAX_LAYERS: usize = 4;
    node.op.weight_axis()?;
    let input = node.input(0);
    require!(!graph.is_output(input) && graph.users(input).len() <= MAX_LAYERS);
    let Run { nodes, x, affine } = Run::ending_in(graph, graph.producer(input)?)?;
    let layers = graph.users(input).map(|user| Some((user, Layer::of(graph, user)?)));
    let layers: Vec<_> = layers.collect::<Option<_>>()?;
    let is_raw = is_in_input_units(graph, x);
    let all_absorb = |affine: &Affine| {
        !(is_raw && normalizes_readings(affine)) && layers.iter().all(|(_, layer)| layer.absorbs_before(affine))
    };
    let (kept, absorbed) = if all_absorb(&affine) {
        (Affine::shifting(0.0.into()), affine)
    } else {
        (
            Affine::shifting(affine.shift.zip(&affine.scale, |shift, scale| shift / scale)?),
            Affine::scaling(affine.scale),
        )
    };
    require!(absorbed.op_count() > 0 && all_absorb(&absorbed) && kept.op_count() < nodes.len());
    require!(kept.shift.all(f32::is_finite));
    let run_trace = Trace::merged(nodes.iter().map(|node| &node.trace));
    graph.replace_many(&[], |patch| {
        let x = kept.apply(patch.tracing(&run_trace), x)?;
        for (node, layer) in &layers {
            let trace = Trace::merged([&node.trace, &run_trace]);
            let y = layer.add_preceded_by(patch.tracing(&trace), x, &absorbed)?;
            patch.replace(node.output(), y);
        }
        Ok(())
    })
}

/// Whether `value` is an input of the model, perhaps rearranged, cast, pooled or joined to others.
fn is_in_input_units(graph: &Graph, value: ValueId) -> bool {
    let before = |&value: &ValueId| {
        let maker = graph.producer(value)?;
        (maker.op.only_picks() || matches!(maker.op, Op::Cast(_) | Op::Pool { .. })).then(|| maker.input(0))
    };
    let mut origins = std::iter::successors(Some(value), before).take(REACH);
    origins.any(|origin| graph.producer(origin).is_none() && graph.constant(origin).is_none())
}

/// Whether rounding the operand of `affine` would lose over two bits more than rounding its result, which is taken to
/// be standardized. No layer comes before an input to even its channels out, so such a map stays an op of its own.
fn normalizes_readings(affine: &Affine) -> bool {
    const TOLERABLE_GAIN: f32 = 4.0;
    const DEVIATIONS: f32 = 3.0;
    let tolerable_shift = DEVIATIONS * (2.0 * TOLERABLE_GAIN / affine.scale.spread() - 1.0);
    affine.scale.spread() > TOLERABLE_GAIN || !affine.shift.all(|shift| shift.abs() <= tolerable_shift)
}

/// A scale or shift moves past an op, if a layer further down will absorb it and none further up will.
fn sink_towards_layer(graph: &Graph, crossed: &Node) -> Rewrite {
    let (index, run, carried) = crossed.inputs.iter().take(2).enumerate().find_map(|(index, &input)| {
        let run = Run::of(graph, graph.sole_producer(input)?)?;
        let carried = carried_past(graph, crossed, index, &run.affine)?;
        reaches_layer(graph, crossed.output(), carried.clone()).map(|()| (index, run, carried))
    })?;
    require!(Run::of(graph, crossed).is_none() && !is_absorbed(graph, run.x, &run.affine, REACH));
    graph.replace(&[run.nodes[0], crossed], |patch| {
        let y = patch.tracing(&crossed.trace).add(crossed.op.clone(), &with_operand(crossed, index, run.x))?;
        carried.apply(patch.tracing(&run.nodes[0].trace), y)
    })
}

fn reaches_layer(graph: &Graph, mut value: ValueId, mut affine: Affine) -> Option<()> {
    for _ in 0..REACH {
        let user = graph.sole_user(value)?;
        if let Some(layer) = Layer::of(graph, user) {
            return layer.absorbs_before(&affine).then_some(());
        }
        affine = carried_past(graph, user, user.inputs.iter().position(|&input| input == value)?, &affine)?;
        value = user.output();
    }
    None
}

/// `x / c` is `x · (1 / c)`, which every runtime has in integers.
fn multiply_by_reciprocal(graph: &Graph, node: &Node) -> Rewrite {
    operands(node, Binary::Div)?;
    let run = Run::of(graph, node)?;
    graph.replace(&[node], |patch| run.affine.apply(patch, run.x))
}
