//! Where infinities come from, and tests for them that hold on every kernel set.
//!
//! XNNPACK's arithmetic gives infinities. LiteRT's own kernels and Micro's clamp sums, products and quotients to the
//! greatest float.

use std::collections::HashSet;

use quantize_graph::{Binary, Build, Comparison, DType, Graph, Node, Op, Rewrite, Unary, ValueId, Warning};

use super::matching::{number, require};

/// Whether `value` is near an op or a constant that gives infinities for ordinary operands.
pub(super) fn may_be_infinite(graph: &Graph, value: ValueId) -> bool {
    let makes_infinities = |node: &Node| match node.op {
        Op::Unary(Unary::Log | Unary::Exp | Unary::Rsqrt) | Op::Binary { kind: Binary::Pow, .. } => true,
        Op::Binary { kind: Binary::Div, .. } => graph.constant(node.input(1)).is_none(),
        _ => has_constant(graph, node, f32::is_infinite),
    };
    makers(graph, value).into_iter().any(makes_infinities)
}

/// Exporters write the greatest float for "no bound". It is a bound only to an infinity.
pub(super) fn open_idle_bounds(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Clamp { min, max } = node.op else { return None };
    require!((min == f32::MIN || max == f32::MAX) && !may_be_infinite(graph, node.input(0)));
    let min = if min == f32::MIN { f32::NEG_INFINITY } else { min };
    let max = if max == f32::MAX { f32::INFINITY } else { max };
    graph.replace(&[node], |patch| patch.clamp(node.input(0), min, max))
}

/// A test for infinity also takes the greatest float for one, which is what clamping kernels make of it.
pub(super) fn test_for_greatest_float(graph: &Graph, node: &Node) -> Rewrite {
    let (x, comparison, infinity) = infinity_test(graph, node)?;
    let makers = makers(graph, x);
    // A source that has the greatest float too, as for a mask, tells the two apart on purpose.
    require!(makers.iter().any(|maker| clamps(&maker.op)) && !makers.iter().any(|maker| has_greatest(graph, maker)));
    let (reaches, stays_short) = match infinity > 0.0 {
        true => (Comparison::GreaterEqual, Comparison::Less),
        false => (Comparison::LessEqual, Comparison::Greater),
    };
    let is_equality = matches!(comparison, Comparison::Equal | Comparison::NotEqual);
    require!(is_equality || comparison == reaches || comparison == stays_short);
    graph.replace(&[node], |patch| {
        let greatest = patch.number(f32::MAX.copysign(infinity).into(), x);
        let test = patch.add(Op::Compare(if is_equality { reaches } else { comparison }), &[x, greatest])?;
        let test = if comparison == Comparison::NotEqual { patch.unary(Unary::LogicalNot, test)? } else { test };
        patch.broadcast_to(test, graph.shape(node.output()))
    })
}

/// Lists the tests that an infinity only reaches through more arithmetic, which may shrink the greatest float.
pub(super) fn warning(graph: &Graph) -> Option<Warning> {
    let computes_on_infinities =
        |maker: &Node| clamps(&maker.op) && maker.inputs.iter().any(|&operand| may_be_infinite(graph, operand));
    let is_fragile = |node: &&Node| {
        infinity_test(graph, node).is_some_and(|(x, ..)| makers(graph, x).into_iter().any(computes_on_infinities))
    };
    let warning =
        Warning::new("these operators test for infinity after arithmetic, which only XNNPACK is sure to keep")
            .listing(graph.nodes().filter(is_fragile).map(|node| node.trace.label()))
            .help("run the model with LiteRT's default delegate, or test the value where it arises");
    (!warning.details.is_empty()).then_some(warning)
}

/// Reads `node` as `x`, a comparison, and an infinity on the right.
fn infinity_test(graph: &Graph, node: &Node) -> Option<(ValueId, Comparison, f32)> {
    let Op::Compare(comparison) = node.op else { return None };
    let mirrored = match comparison {
        Comparison::Less => Comparison::Greater,
        Comparison::LessEqual => Comparison::GreaterEqual,
        Comparison::Greater => Comparison::Less,
        Comparison::GreaterEqual => Comparison::LessEqual,
        Comparison::Equal | Comparison::NotEqual => comparison,
    };
    [(0, comparison), (1, mirrored)].into_iter().find_map(|(index, comparison)| {
        let infinity = number(graph, node.input(1 - index)).filter(|number| number.is_infinite())?;
        Some((node.input(index), comparison, infinity))
    })
}

/// Whether the builtin kernel of `op` clamps its result to the finite floats.
fn clamps(op: &Op) -> bool {
    op.activation().is_some()
}

fn has_greatest(graph: &Graph, node: &Node) -> bool {
    let is_greatest = |value: f32| value.abs() == f32::MAX;
    matches!(node.op, Op::Clamp { min, max } if is_greatest(min) || is_greatest(max))
        || has_constant(graph, node, is_greatest)
}

/// Whether a constant for which `is_wanted` holds may reach `value` at full size.
pub fn is_near_constant(graph: &Graph, value: ValueId, is_wanted: fn(f32) -> bool) -> bool {
    makers(graph, value).into_iter().any(|maker| has_constant(graph, maker, is_wanted))
}

/// Leaves out the weights of layers, which are large, and finite.
fn has_constant(graph: &Graph, node: &Node, is_wanted: impl Fn(f32) -> bool) -> bool {
    let mut constants = node.inputs.iter().filter_map(|&input| graph.constant(input)?.values::<f32>());
    carries_infinities(&node.op) && constants.any(|values| values.iter().copied().any(&is_wanted))
}

pub(super) fn carries_infinities(op: &Op) -> bool {
    let is_bounded =
        matches!(op, Op::Unary(Unary::Logistic | Unary::Tanh | Unary::Erf | Unary::Erfc | Unary::Sin | Unary::Cos));
    let is_arithmetic = matches!(op, Op::Unary(_) | Op::Binary { .. } | Op::Clamp { .. } | Op::Reduce { .. });
    op.only_picks() || (is_arithmetic && !is_bounded)
}

/// The nearest nodes that `value` is made by, as far back as an infinity could have come.
pub(super) fn makers(graph: &Graph, value: ValueId) -> Vec<&Node> {
    const MAX_MAKERS: usize = 32;
    let maker = |value: ValueId| graph.producer(value).filter(|_| graph.ty(value).dtype == DType::F32);
    let mut makers = Vec::from_iter(maker(value));
    let mut seen = HashSet::new();
    for index in 0..MAX_MAKERS {
        let Some(&node) = makers.get(index) else { break };
        if carries_infinities(&node.op) {
            let earlier = node.inputs.iter().take(MAX_MAKERS).filter_map(|&input| maker(input));
            makers.extend(earlier.filter(|node| seen.insert(node.id)));
        }
    }
    makers
}
