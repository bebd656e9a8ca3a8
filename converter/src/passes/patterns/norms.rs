//! Softmax, L2 normalization and layer norm.

use quantize_graph::{Binary, Build, Graph, Node, Op, Reduction, Rewrite, Unary, ValueId};

use super::powers::squared;
use crate::passes::Rules;
use crate::passes::matching::{Upstream, either_order, is_float, keeps_shape, number, operand, operands, require};

pub(super) fn rules() -> Rules {
    rules![recognize_softmax, recognize_l2_normalization, centre_before_scaling]
}

/// What `node` reduces, if it is a `wanted` along the last axis alone.
fn reduced_row(graph: &Graph, node: &Node, wanted: Reduction) -> Option<ValueId> {
    let Op::Reduce { kind, axes, keep_dims: true } = &node.op else { return None };
    (*kind == wanted && *axes == [graph.shape(node.output()).len() - 1]).then(|| node.input(0))
}

/// `exp(x) / Σ exp(x)` is a softmax, whether or not the maximum is taken off `x` first.
fn recognize_softmax(graph: &Graph, div: &Node) -> Rewrite {
    let [powers, total] = operands(div, Binary::Div)?;
    let (exp, sum) = (graph.producer(powers)?, graph.producer(total)?);
    require!(reduced_row(graph, sum, Reduction::Sum)? == powers);
    let exponent = operand(exp, Unary::Exp)?;
    let unshifted = graph.producer(exponent).and_then(|sub| {
        let [x, greatest] = operands(sub, Binary::Sub)?;
        let max = graph.producer(greatest)?;
        (reduced_row(graph, max, Reduction::Max)? == x).then_some((x, vec![max, sub]))
    });
    let (x, mut nodes) = unshifted.unwrap_or((exponent, Vec::new()));
    nodes.extend([exp, sum, div]);
    graph.replace(&nodes, |patch| patch.add(Op::Softmax { beta: 1.0 }, &[x]))
}

/// `x · rsqrt(Σ x²)` is an L2 normalization, if its guard against zero is no coarser than the builtin's.
fn recognize_l2_normalization(graph: &Graph, mul: &Node) -> Rewrite {
    const SMALLEST_NORM: f32 = 1.001e-6;
    let is_guard = |node: &Node| match node.op {
        Op::Clamp { min, max: f32::MAX.. } => min <= SMALLEST_NORM * SMALLEST_NORM,
        _ => operands(node, Binary::Add)
            .and_then(|[_, tiny]| number(graph, tiny))
            .is_some_and(|tiny| (0.0..=SMALLEST_NORM * SMALLEST_NORM).contains(&tiny)),
    };
    let (x, walk) = either_order(operands(mul, Binary::Mul)?).into_iter().find_map(|[x, factor]| {
        let mut walk = Upstream::default();
        let mut root = walk.producer(graph, factor)?;
        if matches!(root.op, Op::Clamp { min: ..=0.0, max } if max * SMALLEST_NORM >= 1.0) {
            root = walk.producer(graph, root.input(0))?;
        }
        let mut sum = walk.producer(graph, operand(root, Unary::Rsqrt)?)?;
        if is_guard(sum) {
            sum = walk.producer(graph, sum.input(0))?;
        }
        let square = walk.producer(graph, reduced_row(graph, sum, Reduction::Sum)?)?;
        (squared(square)? == x && keeps_shape(graph, mul, x)).then_some((x, walk))
    })?;
    graph.replace(&walk.ending_in(mul), |patch| patch.add(Op::L2Normalize, &[x]))
}

/// TensorFlow's `x · s + (β − mean · s)`, with `s = rsqrt(variance) · γ`, is `(x − mean) · rsqrt(variance) · γ + β`.
/// That rounds no large terms that cancel, and lets γ and β enter the next layer.
fn centre_before_scaling(graph: &Graph, add: &Node) -> Rewrite {
    require!(is_float(graph, add));
    let (x, factor, (mean, offset), walk) =
        either_order(operands(add, Binary::Add)?).into_iter().find_map(|[scaled, rest]| {
            let mul = graph.sole_producer(scaled)?;
            either_order(operands(mul, Binary::Mul)?).into_iter().find_map(|[x, factor]| {
                let mut walk = Upstream::default();
                walk.producer(graph, scaled).filter(|_| graph.constant(factor).is_none())?;
                Some((x, factor, mean_and_offset(graph, rest, factor, &mut walk)?, walk))
            })
        })?;
    let gain = graph
        .producer(factor)
        .filter(|node| operands(node, Binary::Mul).is_some_and(|[_, gain]| graph.constant(gain).is_some()));
    let factors = gain.map_or(vec![factor], |gain| gain.inputs.clone());
    let nodes: Vec<_> = gain.into_iter().chain(walk.ending_in(add)).collect();
    graph.replace(&nodes, |patch| {
        let centred = patch.binary(Binary::Sub, x, mean)?;
        let scaled = factors.into_iter().try_fold(centred, |y, factor| patch.binary(Binary::Mul, y, factor))?;
        offset.map_or(Ok(scaled), |offset| patch.binary(Binary::Add, scaled, offset))
    })
}

/// Reads `value` as `offset − mean · factor`, with or without the offset.
fn mean_and_offset<'g>(
    graph: &'g Graph,
    value: ValueId,
    factor: ValueId,
    walk: &mut Upstream<'g>,
) -> Option<(ValueId, Option<ValueId>)> {
    let cofactor = |mul: &Node| {
        either_order(operands(mul, Binary::Mul)?).into_iter().find_map(|[a, b]| (b == factor).then_some(a))
    };
    let mut node = walk.producer(graph, value)?;
    if let Some([offset, product]) = operands(node, Binary::Sub) {
        return Some((cofactor(walk.producer(graph, product)?)?, Some(offset)));
    }
    let mut offset = None;
    if let Some([product, constant]) = operands(node, Binary::Add) {
        (node, offset) = (walk.producer(graph, product)?, Some(constant));
    }
    Some((operand(walk.producer(graph, cofactor(node)?)?, Unary::Neg)?, offset))
}
