//! Ops on one element, or one row, at a time.

use itertools::{Itertools, izip};
use quantize_engine::Operand;
use quantize_graph::{Binary, Op};

use super::moves::Origins;
use super::{Adjoint, Edge, FloatKernel, adjoint};

/// Any function of one operand, by the difference that a small step makes.
pub(super) fn curve(Edge { graph, node, x, y, .. }: Edge<'_>) -> Option<Adjoint> {
    let kernel = FloatKernel::new(&node.op, &[Operand::Variable(graph.ty(x))], graph.ty(y))?;
    let step = |value: &f32| 0.01 * value.abs() + 1e-4;
    adjoint(move |activations, dy, dx| {
        let (values, results) = (activations.of(x), activations.of(y));
        let moved = kernel.run(&[&values.iter().map(|value| value + step(value)).collect_vec()])?;
        for (sum, slope, value, result, moved) in izip!(dx, dy, values, results, moved) {
            *sum += slope * finite((moved - result) / step(value));
        }
        Ok(())
    })
}

pub(super) fn arithmetic(Edge { graph, node, operand, y, .. }: Edge<'_>, kind: Binary) -> Option<Adjoint> {
    let slope: fn(f32, f32) -> f32 = match (kind, operand) {
        (Binary::Add, _) | (Binary::Sub, 0) => |_, _| 1.0,
        (Binary::Sub, _) => |_, _| -1.0,
        (Binary::Mul, _) => |_, other| other,
        (Binary::Div, 0) => |_, divisor| finite(1.0 / divisor),
        (Binary::Div, _) => |own, dividend| finite(-dividend / (own * own)),
        (Binary::Maximum, _) => |own, other| f32::from(own > other),
        (Binary::Minimum, _) => |own, other| f32::from(own < other),
        (Binary::SquaredDifference, _) => |own, other| 2.0 * (own - other),
        (Binary::PRelu, 0) => |own, leak| if own > 0.0 { 1.0 } else { leak },
        (Binary::Pow, 0) => |own, power| finite(power * own.powf(power - 1.0)),
        _ => return None,
    };
    let (own, other) = (node.input(operand), node.input(1 - operand));
    let [own_origins, other_origins] =
        [own, other].map(|value| Origins::of_broadcast(graph.shape(value), graph.shape(y)));
    let (own_origins, other_origins) = (own_origins?, other_origins?);
    if kind == Binary::Add {
        return adjoint(move |_, dy, dx| {
            own_origins.back(dy, dx);
            Ok(())
        });
    }
    adjoint(move |activations, dy, dx| {
        if kind == Binary::Mul {
            let terms = dy
                .iter()
                .zip(&*other_origins.forward(activations.of(other)))
                .map(|(dy, other)| dy * other)
                .collect_vec();
            own_origins.back(&terms, dx);
            return Ok(());
        }
        let (own, other) = (own_origins.forward(activations.of(own)), other_origins.forward(activations.of(other)));
        let terms = izip!(dy, &*own, &*other).map(|(dy, &own, &other)| dy * slope(own, other));
        own_origins.back(&terms.collect_vec(), dx);
        Ok(())
    })
}

/// The ops that normalize the last axis.
pub(super) fn rows(Edge { graph, node, x, y, .. }: Edge<'_>) -> Option<Adjoint> {
    let (op, width) = (node.op.clone(), *graph.shape(x).last()?);
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    adjoint(move |activations, dy, dx| {
        let (values, results) = (activations.of(x).chunks(width), activations.of(y).chunks(width));
        for (dx, dy, x, y) in izip!(dx.chunks_mut(width), dy.chunks(width), values, results) {
            let (along, total, length) = (dot(dy, y), dy.iter().sum::<f32>(), dot(x, x).sqrt());
            for (sum, dy, y) in izip!(dx, dy, y) {
                *sum += finite(match op {
                    Op::Softmax { beta } => beta * y * (dy - along),
                    Op::LogSoftmax => dy - y.exp() * total,
                    _ => (dy - y * along) / length,
                });
            }
        }
        Ok(())
    })
}

fn finite(slope: f32) -> f32 {
    if slope.is_finite() { slope } else { 0.0 }
}
