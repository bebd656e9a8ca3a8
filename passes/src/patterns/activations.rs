//! GELU, hard-swish and hard-sigmoid.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use quantize_graph::{Binary, Build, Graph, Node, Op, Rewrite, Rule, Unary, ValueId};

use super::polynomial::{Cubic, is_arithmetic, polynomial};
use crate::Rules;
use crate::affine::Run;
use crate::matching::{Upstream, ancestors, either_order, is_float, keeps_shape, operands, require};
use crate::steps::is_rounded_or_compared;

pub(super) fn rules() -> Rules {
    vec![Rule::new(recognize_gated_activation), Rule::new(relu6_for_hard_sigmoid).unless(is_rounded_or_compared)]
}

/// Sources round constants such as √2 and 1/6 to as few as five digits.
fn is_near(value: f64, wanted: f64) -> bool {
    (value - wanted).abs() <= 5e-5 * wanted.abs()
}

/// `x` times a gate that rises from 0 to 1 is a GELU or a hard-swish. A constant factor may be left, which cancels
/// against the one that usually follows.
fn recognize_gated_activation(graph: &Graph, node: &Node) -> Rewrite {
    let pair = operands(node, Binary::Mul).filter(|_| is_float(graph, node))?;
    let (x, kind, factor, walk) = either_order(pair).into_iter().find_map(|[multiple, gated]| {
        ancestors(graph, multiple).take(3).find_map(|x| {
            let mut walk = Upstream::default();
            let (kind, height) = gate(graph, gated, x, &mut walk)?;
            let [0.0, slope, 0.0, 0.0] = polynomial(graph, multiple, x, &mut walk)? else { return None };
            Some((x, kind, slope * height, walk))
        })
    })?;
    require!(keeps_shape(graph, node, x));
    graph.replace(&walk.ending_in(node), |patch| {
        let y = patch.unary(kind, x)?;
        patch.binary_number(Binary::Mul, y, if is_near(factor, 1.0) { 1.0 } else { factor })
    })
}

/// If `value` is a multiple of the gate that an activation puts on `x`: which activation, and what multiple.
fn gate<'g>(graph: &'g Graph, value: ValueId, x: ValueId, walk: &mut Upstream<'g>) -> Option<(Unary, f64)> {
    let curved = ancestors(graph, value).take(5).find(|&value| !graph.producer(value).is_some_and(is_arithmetic))?;
    let [offset, gain, 0.0, 0.0] = polynomial(graph, value, curved, walk)? else { return None };
    let curve = walk.producer(graph, curved)?;
    let argument = polynomial(graph, curve.input(0), x, walk)?;
    let (kind, [first, last]) = curve_and_ends(&curve.op, argument)?;
    is_near(-offset, gain * first).then_some((kind, offset + gain * last))
}

/// The activation whose gate has the form of `op(argument(x))`, and the values of that for x = −∞ and x = ∞.
fn curve_and_ends(op: &Op, argument: Cubic) -> Option<(Unary, [f64; 2])> {
    let [constant, linear, 0.0, cubic] = argument else { return None };
    let is_odd = constant == 0.0;
    let is_gaussian = is_odd && cubic == 0.0 && is_near(linear.abs(), FRAC_1_SQRT_2);
    let (kind, mut ends) = match *op {
        Op::Unary(Unary::Erf) if is_gaussian => (Unary::Gelu, [-1.0, 1.0]),
        Op::Unary(Unary::Erfc) if is_gaussian => (Unary::Gelu, [2.0, 0.0]),
        Op::Unary(Unary::Tanh)
            if is_odd && is_near(linear.abs(), FRAC_2_PI.sqrt()) && is_near(cubic / linear, 0.044715) =>
        {
            (Unary::GeluTanh, [-1.0, 1.0])
        }
        Op::Clamp { min, max } if cubic == 0.0 => {
            let ends = [min, max].map(f64::from);
            let [low, high] = ends.map(|end| (end - constant) / linear.abs());
            require!(is_near(low, -3.0) && is_near(high, 3.0));
            (Unary::HardSwish, ends)
        }
        _ => return None,
    };
    if linear < 0.0 {
        ends.reverse();
    }
    Some((kind, ends))
}

/// The clamp to 0..1 of a hard-sigmoid is `relu6(6 · x) / 6`, all of which can enter the layers around it.
fn relu6_for_hard_sigmoid(graph: &Graph, clamp: &Node) -> Rewrite {
    require!(clamp.op == Op::Clamp { min: 0.0, max: 1.0 });
    Run::ending_in(graph, graph.sole_producer(clamp.input(0))?)
        .filter(|run| run.affine.shifts() && run.affine.scales())?;
    graph.replace(&[clamp], |patch| {
        let stretched = patch.binary_number(Binary::Mul, clamp.input(0), 6.0)?;
        let clamped = patch.clamp(stretched, 0.0, 6.0)?;
        patch.binary_number(Binary::Mul, clamped, 1.0 / 6.0)
    })
}
