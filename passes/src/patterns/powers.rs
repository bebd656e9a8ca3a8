//! Powers, roots and squares, in the forms that have integer kernels.

use quantize_graph::{Binary, Build, Graph, Node, Op, Rewrite, Rule, Unary, ValueId};

use crate::Rules;
use crate::matching::{is_float, keeps_shape, number, operand, operands, require};
use crate::steps::is_rounded;

pub(super) fn rules() -> Rules {
    vec![
        Rule::new(spell_out_power),
        Rule::new(multiply_by_inverse_root).unless(is_rounded),
        Rule::new(fuse_squared_difference),
        Rule::new(reuse_difference),
    ]
}

/// What `node` squares.
pub(super) fn squared(node: &Node) -> Option<ValueId> {
    operand(node, Unary::Square).or(operands(node, Binary::Mul).and_then(|[a, b]| (a == b).then_some(a)))
}

/// Small constant powers are products and roots.
fn spell_out_power(graph: &Graph, node: &Node) -> Rewrite {
    let [x, exponent] = operands(node, Binary::Pow)?;
    let exponent = number(graph, exponent).filter(|exponent| [2.0, 3.0, 4.0, 0.5, -0.5, -1.0].contains(exponent))?;
    require!(keeps_shape(graph, node, x));
    graph.replace(&[node], |patch| match exponent {
        2.0 => patch.unary(Unary::Square, x),
        3.0 => patch.unary(Unary::Square, x).and_then(|square| patch.binary(Binary::Mul, square, x)),
        4.0 => patch.unary(Unary::Square, x).and_then(|square| patch.unary(Unary::Square, square)),
        0.5 => patch.unary(Unary::Sqrt, x),
        -0.5 => patch.unary(Unary::Rsqrt, x),
        _ => {
            let one = patch.number(1.0, x);
            patch.binary(Binary::Div, one, x)
        }
    })
}

/// `x / √y` is `x · rsqrt(y)`, also with a floor under the root. An integer DIV fails on a divisor that rounds to 0.
fn multiply_by_inverse_root(graph: &Graph, div: &Node) -> Rewrite {
    let [x, divisor] = operands(div, Binary::Div)?;
    let mut nodes = vec![graph.producer(divisor)?, div];
    let mut floor = f32::NEG_INFINITY;
    if let Op::Clamp { min, max: f32::MAX.. } = nodes[0].op {
        require!(min > 0.0 && (min * min).is_normal());
        floor = min * min;
        nodes.insert(0, graph.producer(nodes[0].input(0))?);
    }
    let y = operand(nodes[0], Unary::Sqrt)?;
    graph.replace(&nodes, |patch| {
        let y = patch.clamp(y, floor, f32::INFINITY)?;
        let inverse_root = patch.tracing(&nodes[0].trace).unary(Unary::Rsqrt, y)?;
        patch.tracing(&div.trace).binary(Binary::Mul, x, inverse_root)
    })
}

/// `(a − b)²` is one op, unless the difference is needed too.
fn fuse_squared_difference(graph: &Graph, square: &Node) -> Rewrite {
    let difference = graph.sole_producer(squared(square)?).filter(|node| is_float(graph, node))?;
    let [a, b] = operands(difference, Binary::Sub)?;
    graph.replace(&[difference, square], |patch| patch.binary(Binary::SquaredDifference, a, b))
}

/// Where it is needed, as in a layer norm, its square is a product, which XNNPACK runs in int8.
fn reuse_difference(graph: &Graph, node: &Node) -> Rewrite {
    const MAX_USERS: usize = 8;
    let pair = operands(node, Binary::SquaredDifference)?;
    let difference = graph.users(pair[1]).take(MAX_USERS).find(|user| operands(user, Binary::Sub) == Some(pair))?;
    graph.replace(&[node], |patch| patch.unary(Unary::Square, difference.output()))
}
