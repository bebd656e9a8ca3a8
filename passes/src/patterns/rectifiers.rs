//! PReLU and leaky ReLU, however they are spelled.

use quantize_graph::{Binary, Build, Comparison, Graph, Node, Op, Rewrite, Rule, Unary, ValueId};

use crate::Rules;
use crate::coefficient::Coefficient;
use crate::matching::{Upstream, ancestors, is_float, keeps_shape, number, operands, require};
use crate::steps::is_rounded;

pub(super) fn rules() -> Rules {
    vec![Rule::new(recognize_rectifier).unless(is_rounded), Rule::new(leaky_relu_for_one_slope)]
}

/// A function of `x` that is a straight line through zero on either side of zero.
struct Slopes {
    below: Coefficient,
    above: Coefficient,
}

impl Slopes {
    fn map(&self, below: impl Fn(f32) -> f32, above: impl Fn(f32) -> f32) -> Option<Self> {
        Some(Self { below: self.below.map(below), above: self.above.map(above) })
    }

    fn zip(&self, other: &Self, below: fn(f32, f32) -> f32, above: fn(f32, f32) -> f32) -> Option<Self> {
        Some(Self { below: self.below.zip(&other.below, below)?, above: self.above.zip(&other.above, above)? })
    }
}

/// Whatever equals `x` above zero and a constant multiple of `x` below is a PReLU.
fn recognize_rectifier(graph: &Graph, node: &Node) -> Rewrite {
    let joins = matches!(
        node.op,
        Op::Select | Op::Binary { kind: Binary::Add | Binary::Sub | Binary::Maximum | Binary::Minimum, .. }
    );
    require!(joins && is_float(graph, node));
    let (x, slope, walk) = ancestors(graph, node.output()).skip(1).take(6).find_map(|x| {
        let mut walk = Upstream::default();
        require!(graph.ty(x) == graph.ty(node.output()) && graph.users(x).len() > 1);
        let Slopes { below, above } = slopes_of(graph, node, x, &mut walk)?;
        let is_rectifier = above.all(|slope| (slope - 1.0).abs() <= f32::EPSILON) && below.all(f32::is_finite);
        is_rectifier.then_some((x, below, walk))
    })?;
    graph.replace(&walk.ending_in(node), |patch| {
        let slope = patch.literal(slope.tensor());
        patch.binary(Binary::PRelu, x, slope)
    })
}

fn slopes<'g>(graph: &'g Graph, value: ValueId, x: ValueId, walk: &mut Upstream<'g>) -> Option<Slopes> {
    if value == x {
        return Some(Slopes { below: 1.0.into(), above: 1.0.into() });
    }
    slopes_of(graph, walk.producer(graph, value)?, x, walk)
}

/// Below zero, the greater slope gives the smaller value.
fn slopes_of<'g>(graph: &'g Graph, node: &Node, x: ValueId, walk: &mut Upstream<'g>) -> Option<Slopes> {
    let mut operand = |index| slopes(graph, node.input(index), x, walk);
    let constant = |index| {
        let factor = Coefficient::of(graph, node.input(index), graph.shape(x).len())?;
        Some(Slopes { below: factor.clone(), above: factor })
    };
    match node.op {
        Op::Unary(Unary::Neg) => operand(0)?.map(|slope| -slope, |slope| -slope),
        Op::Unary(Unary::Abs) => operand(0)?.map(|slope| -slope.abs(), f32::abs),
        Op::Clamp { min: 0.0, max: f32::INFINITY } => operand(0)?.map(|slope| slope.min(0.0), |slope| slope.max(0.0)),
        Op::Clamp { min: f32::NEG_INFINITY, max: 0.0 } => {
            operand(0)?.map(|slope| slope.max(0.0), |slope| slope.min(0.0))
        }
        Op::Binary { kind, .. } if node.op == Op::binary(kind) => match kind {
            Binary::Add => operand(0)?.zip(&operand(1)?, |a, b| a + b, |a, b| a + b),
            Binary::Sub => operand(0)?.zip(&operand(1)?, |a, b| a - b, |a, b| a - b),
            Binary::Maximum => operand(0)?.zip(&operand(1)?, f32::min, f32::max),
            Binary::Minimum => operand(0)?.zip(&operand(1)?, f32::max, f32::min),
            Binary::Div => operand(0)?.zip(&constant(1)?, |a, b| a / b, |a, b| a / b),
            Binary::Mul => {
                let computed = usize::from(graph.constant(node.input(0)).is_some());
                operand(computed)?.zip(&constant(1 - computed)?, |a, b| a * b, |a, b| a * b)
            }
            _ => None,
        },
        Op::Select => {
            let (below, above) = if is_true_above_zero(graph, node.input(0), x)? { (2, 1) } else { (1, 2) };
            Some(Slopes { below: operand(below)?.below, above: operand(above)?.above })
        }
        _ => None,
    }
}

/// If `condition` compares `x` with zero: whether it holds for positive `x`, rather than for negative.
fn is_true_above_zero(graph: &Graph, condition: ValueId, x: ValueId) -> Option<bool> {
    let compare = graph.producer(condition)?;
    let is_greater = match compare.op {
        Op::Compare(Comparison::Greater | Comparison::GreaterEqual) => true,
        Op::Compare(Comparison::Less | Comparison::LessEqual) => false,
        _ => return None,
    };
    (compare.input(0) == x && number(graph, compare.input(1)) == Some(0.0)).then_some(is_greater)
}

/// A PReLU with one slope is a leaky ReLU, which XNNPACK runs in int8, and that with none is a ReLU.
fn leaky_relu_for_one_slope(graph: &Graph, node: &Node) -> Rewrite {
    let slope = match node.op {
        Op::Unary(Unary::LeakyRelu(0.0)) => 0.0,
        _ => number(graph, operands(node, Binary::PRelu)?[1])?,
    };
    let x = node.input(0);
    require!(keeps_shape(graph, node, x));
    graph.replace(&[node], |patch| match slope {
        0.0 => patch.clamp(x, 0.0, f32::INFINITY),
        1.0 => Ok(x),
        _ => patch.unary(Unary::LeakyRelu(slope), x),
    })
}
