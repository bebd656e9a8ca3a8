//! Softmax, L2 normalization and layer norm.

use quantize_graph::{Binary, Build, Graph, Node, Op, Reduction, Rewrite, Rule, Unary, ValueId};

use super::powers::squared;
use crate::Rules;
use crate::matching::{Upstream, either_order, is_float, is_reshape, keeps_shape, number, operand, operands, require};
use crate::steps::is_rounded;

pub(super) fn rules(assume_sizable_norms: bool) -> Rules {
    vec![
        Rule::new(recognize_softmax),
        if assume_sizable_norms {
            Rule::new(recognize_any_l2_normalization)
        } else {
            Rule::new(recognize_l2_normalization)
        },
        Rule::new(centre_before_scaling).unless(is_rounded),
        Rule::new(apply_gain_last).unless(is_rounded),
        Rule::new(centre_before_squaring),
        Rule::new(centre_once),
    ]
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

/// The builtin divides by the norm, or by this if that is more.
const BUILTIN_LEAST_NORM: f32 = 1e-6;
/// Sources state that bound, its square or its inverse.
const LEAST_NORM_SLACK: f32 = 1.001;

/// `x · rsqrt(max(Σ x², 1e-12))` is the builtin L2 normalization.
fn recognize_l2_normalization(graph: &Graph, mul: &Node) -> Rewrite {
    l2_normalization(graph, mul, BUILTIN_LEAST_NORM / LEAST_NORM_SLACK)
}

/// So is one with a finer guard against zero, or with none, for all but the faintest vectors.
fn recognize_any_l2_normalization(graph: &Graph, mul: &Node) -> Rewrite {
    l2_normalization(graph, mul, 0.0)
}

/// Matches where the source divides by at least `finest_guard`, and its guard is no coarser than the builtin's.
fn l2_normalization(graph: &Graph, mul: &Node, finest_guard: f32) -> Rewrite {
    const COARSEST_GUARD: f32 = BUILTIN_LEAST_NORM * LEAST_NORM_SLACK;
    let (x, axis, walk) = either_order(operands(mul, Binary::Mul)?).into_iter().find_map(|[x, factor]| {
        let (mut walk, mut least_norm) = (Upstream::default(), 0.0);
        let mut root = walk.producer(graph, factor)?;
        if let Op::Clamp { min: ..=0.0, max: max @ 1.0.. } = root.op {
            least_norm = max.recip();
            root = walk.producer(graph, root.input(0))?;
        }
        let mut sum = walk.producer(graph, operand(root, Unary::Rsqrt)?)?;
        if let Op::Clamp { min, max: f32::MAX.. } = sum.op {
            least_norm = min.max(0.0).sqrt().max(least_norm);
            sum = walk.producer(graph, sum.input(0))?;
        } else if let Some([total, epsilon]) = operands(sum, Binary::Add) {
            // An added epsilon is not the builtin's guard, whatever its size.
            require!(finest_guard == 0.0 && number(graph, epsilon)?.sqrt() <= COARSEST_GUARD);
            sum = walk.producer(graph, total)?;
        }
        require!((finest_guard..=COARSEST_GUARD).contains(&least_norm));
        let Op::Reduce { kind: Reduction::Sum, axes, keep_dims: true } = &sum.op else { return None };
        let [axis] = axes[..] else { return None };
        // Only integers gain enough from the builtin to pay for two transposes.
        require!(axis + 1 == graph.shape(sum.output()).len() || finest_guard == 0.0);
        let square = walk.producer(graph, sum.input(0))?;
        (squared(square)? == x && keeps_shape(graph, mul, x)).then_some((x, axis, walk))
    })?;
    graph.replace(&walk.ending_in(mul), |patch| patch.along_axis(Op::L2Normalize, x, axis as i64))
}

/// TensorFlow's `x · s + (β − mean · s)` is `(x − mean) · s + β`, which rounds no large terms that cancel.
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
    graph.replace(&walk.ending_in(add), |patch| {
        let centred = patch.binary(Binary::Sub, x, mean)?;
        let scaled = patch.binary(Binary::Mul, centred, factor)?;
        offset.map_or(Ok(scaled), |offset| patch.binary(Binary::Add, scaled, offset))
    })
}

/// `x · (r · γ)` is `(x · r) · γ` where `r` is the smaller tensor, which lets γ enter the next layer.
fn apply_gain_last(graph: &Graph, outer: &Node) -> Rewrite {
    let (x, inner, [factor, gain]) =
        either_order(operands(outer, Binary::Mul)?).into_iter().find_map(|[x, product]| {
            let inner = graph.sole_producer(product).filter(|_| x != product && keeps_shape(graph, outer, x))?;
            let is_gain =
                |&[factor, gain]: &[ValueId; 2]| graph.constant(gain).is_some() && !keeps_shape(graph, inner, factor);
            Some((x, inner, either_order(operands(inner, Binary::Mul)?).into_iter().find(is_gain)?))
        })?;
    require!(is_float(graph, outer) && graph.constant(x).is_none());
    graph.replace(&[inner, outer], |patch| {
        let normalized = patch.tracing(&outer.trace).binary(Binary::Mul, x, factor)?;
        patch.tracing(&inner.trace).binary(Binary::Mul, normalized, gain)
    })
}

/// Keras's variance `mean(x²) − mean(x)²` is `mean((x − mean(x))²)`, which no rounding can make negative.
fn centre_before_squaring(graph: &Graph, sub: &Node) -> Rewrite {
    let [mean_square, square_mean] = operands(sub, Binary::Sub).filter(|_| is_float(graph, sub))?;
    let mut walk = Upstream::default();
    let mean = squared(walk.producer(graph, square_mean)?)?;
    let reduction = |value| {
        let node = graph.producer(value).filter(|_| keeps_shape(graph, sub, value))?;
        if is_reshape(node) { graph.producer(node.input(0)) } else { Some(node) }
    };
    let (first, second) = (reduction(mean)?, reduction(mean_square)?);
    require!(matches!(first.op, Op::Reduce { kind: Reduction::Mean, keep_dims: true, .. }) && second.op == first.op);
    let x = squared(walk.producer(graph, second.input(0))?).filter(|&x| x == first.input(0))?;
    graph.replace(&[vec![second], walk.ending_in(sub)].concat(), |patch| {
        let squares = patch.binary(Binary::SquaredDifference, x, first.output())?;
        let variance = patch.add(first.op.clone(), &[squares])?;
        patch.reshape(variance, graph.shape(sub.output()))
    })
}

/// Keras centres `x`, takes its variance about its mean again, and keeps that from going below zero. That is `mean(x²)`.
fn centre_once(graph: &Graph, clamp: &Node) -> Rewrite {
    require!(matches!(clamp.op, Op::Clamp { min: ..=0.0, max: f32::MAX.. }));
    let variance = graph.producer(clamp.input(0))?;
    require!(matches!(variance.op, Op::Reduce { kind: Reduction::Mean, keep_dims: true, .. }));
    let square = graph.producer(variance.input(0))?;
    let is_about_mean = |&[x, mean]: &[ValueId; 2]| {
        graph.producer(mean).is_some_and(|node| node.op == variance.op && node.input(0) == x)
    };
    let [x, _] = operands(square, Binary::SquaredDifference).filter(is_about_mean)?;
    operands(graph.producer(x)?, Binary::Sub).filter(is_about_mean)?;
    graph.replace(&[square, variance, clamp], |patch| {
        let squares = patch.binary(Binary::Mul, x, x)?;
        patch.add(variance.op.clone(), &[squares])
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
