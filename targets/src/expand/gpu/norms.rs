//! Norms in float16, where a square overflows from 256 on and vanishes under 0.008, as does the usual epsilon.

use quantize_graph::{Binary, Build, Graph, Node, Op, Patch, Reduction, Result, Rewrite, Unary, ValueId};
use quantize_passes::matching::{Upstream, either_order, is_float, number, operand, operands, require};

/// Of float16.
const LEAST_NORMAL: f64 = 1.0 / 16384.0;
const LEAST_DIVISOR: f32 = 1e-4;

/// What keeps a norm from zero.
#[derive(Clone, Copy)]
pub(super) struct Guard {
    /// An addition or a maximum.
    pub kind: Binary,
    pub epsilon: f32,
}

/// `x · rsqrt(mean(x²) + ε)`, and likewise with a sum or a floor.
pub(super) fn scale_before_squaring(graph: &Graph, product: &Node) -> Rewrite {
    require!(is_float(graph, product));
    let Op::Binary { kind: kind @ (Binary::Mul | Binary::Div), activation } = product.op else { return None };
    let root_kind = if kind == Binary::Mul { Unary::Rsqrt } else { Unary::Sqrt };
    let orders = either_order([product.input(0), product.input(1)]);
    let (x, guard, reduction, walk) =
        orders.into_iter().take(if kind == Binary::Mul { 2 } else { 1 }).find_map(|[x, factor]| {
            let mut walk = Upstream::default();
            let radicand = operand(walk.producer(graph, factor)?, root_kind)?;
            let (total, guard) = guard_of(graph, walk.producer(graph, radicand)?)?;
            let reduction = walk.producer(graph, total)?;
            require!(matches!(
                reduction.op,
                Op::Reduce { kind: Reduction::Mean | Reduction::Sum, keep_dims: true, .. }
            ));
            is_square_of(graph, walk.producer(graph, reduction.input(0))?, x).then_some((x, guard, reduction, walk))
        })?;
    let Op::Reduce { kind, axes, .. } = &reduction.op else { return None };
    graph.replace(&walk.ending_in(product), |patch| {
        let [unit, factor] = unit_and_factor(patch, x, *kind, axes, guard)?;
        patch.add(Op::Binary { kind: Binary::Mul, activation }, &[unit, factor])
    })
}

fn guard_of(graph: &Graph, node: &Node) -> Option<(ValueId, Guard)> {
    if let Op::Clamp { min: epsilon, max: f32::INFINITY } = node.op {
        return Some((node.input(0), Guard { kind: Binary::Maximum, epsilon }));
    }
    [Binary::Add, Binary::Maximum].into_iter().find_map(|kind| {
        let with_number = |[total, other]: [ValueId; 2]| {
            Some((total, Guard { kind, epsilon: number(graph, other).filter(|&it| it >= 0.0)? }))
        };
        either_order(operands(node, kind)?).into_iter().find_map(with_number)
    })
}

fn is_square_of(graph: &Graph, square: &Node, x: ValueId) -> bool {
    let difference = graph.producer(x).and_then(|maker| operands(maker, Binary::Sub));
    operand(square, Unary::Square) == Some(x)
        || operands(square, Binary::Mul) == Some([x, x])
        || operands(square, Binary::SquaredDifference).is_some_and(|pair| Some(pair) == difference)
}

/// Their product is the normalized `x`. The first is `x` over its greatest magnitude, so that every square is near 1.
pub(super) fn unit_and_factor(
    patch: &mut Patch<'_>,
    x: ValueId,
    kind: Reduction,
    axes: &[usize],
    guard: Guard,
) -> Result<[ValueId; 2]> {
    let floor = guard.epsilon.max(0.0).sqrt().max(LEAST_DIVISOR);
    let greatest = patch.unary(Unary::Abs, x).and_then(|it| patch.reduce(Reduction::Max, it, axes, true))?;
    let divisor = patch.binary_number(Binary::Maximum, greatest, floor.into())?;
    let (unit, floor_value) = (patch.binary(Binary::Div, x, divisor)?, patch.number(floor.into(), x));
    let mean =
        patch.unary(Unary::Square, unit).and_then(|squares| patch.reduce(Reduction::Mean, squares, axes, true))?;
    let count = if kind == Reduction::Sum {
        axes.iter().map(|&axis| patch.type_of(x).shape[axis] as f64).product()
    } else {
        1.0
    };
    let share = patch.binary(Binary::Div, floor_value, divisor).and_then(|it| patch.unary(Unary::Square, it))?;
    // Under this, a vector of zeros would give NaN.
    let least = (f64::from(guard.epsilon) / f64::from(floor).powi(2) / count).max(LEAST_NORMAL);
    let epsilon = patch.binary_number(Binary::Mul, share, least)?;
    let factor = patch.binary(guard.kind, mean, epsilon).and_then(|radicand| patch.unary(Unary::Rsqrt, radicand))?;
    Ok([unit, patch.binary_number(Binary::Mul, factor, count.sqrt().recip())?])
}
