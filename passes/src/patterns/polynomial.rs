//! Reads arithmetic on one tensor and on numbers as a polynomial, however it is grouped.

use quantize_graph::{Binary, Graph, Node, Op, Unary, ValueId};

use crate::matching::{Upstream, number, require};

/// The coefficients of 1, x, x² and x³.
pub(super) type Cubic = [f64; 4];

/// `value` as a polynomial in `x`. The nodes that compute it are noted in `walk`.
pub(super) fn polynomial<'g>(graph: &'g Graph, value: ValueId, x: ValueId, walk: &mut Upstream<'g>) -> Option<Cubic> {
    if value == x {
        return Some([0.0, 1.0, 0.0, 0.0]);
    }
    if let Some(number) = number(graph, value) {
        return Some([number.into(), 0.0, 0.0, 0.0]);
    }
    let node = walk.producer(graph, value).filter(|node| is_arithmetic(node))?;
    let a = polynomial(graph, node.input(0), x, walk)?;
    let b = if node.inputs.len() == 2 { polynomial(graph, node.input(1), x, walk)? } else { a };
    match node.op {
        Op::Unary(Unary::Neg) => Some(a.map(|coefficient| -coefficient)),
        Op::Binary { kind: Binary::Add, .. } => Some(std::array::from_fn(|power| a[power] + b[power])),
        Op::Binary { kind: Binary::Sub, .. } => Some(std::array::from_fn(|power| a[power] - b[power])),
        Op::Binary { kind: Binary::Div, .. } => (degree(&b) == 0).then(|| a.map(|coefficient| coefficient / b[0])),
        _ => product(&a, &b),
    }
}

pub(super) fn is_arithmetic(node: &Node) -> bool {
    let is_binary =
        [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div].into_iter().any(|kind| node.op == Op::binary(kind));
    is_binary || matches!(node.op, Op::Unary(Unary::Neg | Unary::Square))
}

fn degree(cubic: &Cubic) -> usize {
    cubic.iter().rposition(|&coefficient| coefficient != 0.0).unwrap_or(0)
}

fn product(a: &Cubic, b: &Cubic) -> Option<Cubic> {
    require!(degree(a) + degree(b) < a.len());
    Some(std::array::from_fn(|power| (0..=power).map(|part| a[part] * b[power - part]).sum()))
}
