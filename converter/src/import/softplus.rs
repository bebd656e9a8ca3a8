//! A softplus is imported as `relu(x) − log(sigmoid(|x|))`. Far below zero the sigmoid rounds to 1, and the result to
//! 0. That is an error of 1e-7, which matters only where a division or a logarithm magnifies it. No importer sees those
//! when it meets the softplus, so this step follows them all.

use quantize_graph::{Binary, Build, Graph, Node, Op, Result, Rewrite, Rule, Unary, ValueId, rewrite};

/// How many sums, products and moves may lie between a softplus and what magnifies it.
const REACH: usize = 4;

pub(super) fn restore_tails(graph: &mut Graph) -> Result<()> {
    if graph.nodes().any(|node| magnified_softplus(graph, node).is_some()) {
        rewrite(graph, "import", &[Rule::new(restore_tail)])?;
    }
    Ok(())
}

/// With `s = sigmoid(−|x|)`, the tail is `−log(1 − s)`, which lies between `s + s²/2` and `s³` more. Those bounds are
/// tight just where the logarithm is not.
fn restore_tail(graph: &Graph, difference: &Node) -> Rewrite {
    let magnitude = magnified_softplus(graph, difference)?;
    graph.replace(&[difference], |patch| {
        let s = patch.unary(Unary::Neg, magnitude).and_then(|y| patch.unary(Unary::Logistic, y))?;
        let square = patch.binary(Binary::Mul, s, s)?;
        let least = patch.binary_number(Binary::Mul, square, 0.5).and_then(|y| patch.binary(Binary::Add, s, y))?;
        let most = patch.binary(Binary::Mul, square, s).and_then(|y| patch.binary(Binary::Add, least, y))?;
        let tail = patch.unary(Unary::Neg, difference.input(1))?;
        let tail = patch.binary(Binary::Maximum, tail, least).and_then(|y| patch.binary(Binary::Minimum, y, most))?;
        patch.binary(Binary::Add, difference.input(0), tail)
    })
}

/// Its `|x|`, if `difference` ends one.
fn magnified_softplus(graph: &Graph, difference: &Node) -> Option<ValueId> {
    let operand = |value: ValueId, op: Op| graph.producer(value).filter(|node| node.op == op).map(|node| node.input(0));
    (difference.op == Op::binary(Binary::Sub)).then_some(())?;
    let sigmoid = operand(difference.input(1), Op::Unary(Unary::Log))?;
    let magnitude = operand(sigmoid, Op::Unary(Unary::Logistic))?;
    let x = operand(magnitude, Op::Unary(Unary::Abs))?;
    let is_softplus = operand(difference.input(0), Op::Clamp { min: 0.0, max: f32::INFINITY })? == x;
    (is_softplus && is_magnified(graph, difference, REACH)).then_some(magnitude)
}

fn is_magnified(graph: &Graph, node: &Node, reach: usize) -> bool {
    node.outputs.iter().flat_map(|&output| graph.users(output)).any(|user| match user.op {
        // A quotient by a constant is only a scaling.
        Op::Binary { kind: Binary::Div, .. } if graph.constant(user.input(1)).is_none() => true,
        Op::Unary(Unary::Log | Unary::Rsqrt) => true,
        Op::Binary { .. } | Op::Reduce { .. } => reach > 0 && is_magnified(graph, user, reach - 1),
        _ => reach > 0 && user.op.only_picks() && is_magnified(graph, user, reach - 1),
    })
}
