//! Replaces ops that have no kernel, or a poor one.

use quantize_graph::{Activation, Binary, Build, Graph, Node, Op, Result, Rewrite, Unary};

use crate::Rules;
use crate::infinities::test_for_greatest_float;
use crate::matching::{is_float, operand, replace_outputs, require};
use crate::tails::{polynomial, spell_in_full};

pub(super) fn rules() -> Rules {
    rules![
        spell_out_clamp,
        test_for_greatest_float,
        approximate_erf,
        spell_in_full,
        multiply_for_negation,
        multiply_for_square,
        broadcast_for_atan2,
        slices_for_split,
        drop_reduced_axes,
    ]
}

/// A clamp that is no activation is a maximum and a minimum.
fn spell_out_clamp(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Clamp { min, max } = node.op else { return None };
    let is_float = is_float(graph, node);
    require!(!is_float || Activation::with_bounds(min, max).is_none());
    graph.replace(&[node], |patch| {
        let raised = match min {
            0.0 if is_float => patch.clamp(node.input(0), 0.0, f32::INFINITY)?,
            f32::NEG_INFINITY => node.input(0),
            _ => patch.binary_number(Binary::Maximum, node.input(0), min.into())?,
        };
        if max == f32::INFINITY { Ok(raised) } else { patch.binary_number(Binary::Minimum, raised, max.into()) }
    })
}

/// `erf(x)` is `tanh` of an odd polynomial, to within 2e-6.
fn approximate_erf(graph: &Graph, node: &Node) -> Rewrite {
    /// Past this, `erf` is 1 in float32.
    const LIMIT: f64 = 4.0;
    /// A minimax fit in `u = x / LIMIT`, from the highest power of `u²` down. It ends above 9, where `tanh` is 1 in
    /// float32, so that `1 + erf(x)` vanishes where it should.
    const COEFFICIENTS: [f64; 6] = [-7.9137495, 14.7755856, -8.4357409, -0.3465797, 6.5820382, 4.5134795];
    let x = operand(node, Unary::Erf)?;
    graph.replace(&[node], |patch| {
        let u = patch.binary_number(Binary::Mul, x, LIMIT.recip())?;
        let u = patch.clamp(u, -1.0, 1.0)?;
        let square = patch.binary(Binary::Mul, u, u)?;
        let sum = polynomial(patch, square, &COEFFICIENTS)?;
        patch.binary(Binary::Mul, u, sum).and_then(|y| patch.unary(Unary::Tanh, y))
    })
}

/// `−x` is `x · −1`: the integer NEG kernel ignores scales and zero points.
fn multiply_for_negation(graph: &Graph, node: &Node) -> Rewrite {
    let x = operand(node, Unary::Neg).filter(|_| is_float(graph, node))?;
    graph.replace(&[node], |patch| patch.binary_number(Binary::Mul, x, -1.0))
}

/// `x²` is `x · x`: SQUARE has only a float kernel.
fn multiply_for_square(graph: &Graph, node: &Node) -> Rewrite {
    let x = operand(node, Unary::Square)?;
    graph.replace(&[node], |patch| patch.binary(Binary::Mul, x, x))
}

/// ATAN2's kernel does not broadcast.
fn broadcast_for_atan2(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op == Op::binary(Binary::Atan2) && graph.shape(node.input(0)) != graph.shape(node.input(1)));
    graph.replace(&[node], |patch| {
        let [y, x] = [0, 1].map(|operand| patch.broadcast_to(node.input(operand), graph.shape(node.output())));
        patch.binary(Binary::Atan2, y?, x?)
    })
}

/// A split becomes slices, unless it is one that XNNPACK runs: floats into two to four equal parts.
fn slices_for_split(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Split { sizes, .. } = &node.op else { return None };
    let is_even = sizes.iter().all(|&size| size == sizes[0]) && !graph.has_open_sizes();
    require!(sizes.len() > 4 || !is_even || !is_float(graph, node));
    split_by_slicing(graph, node)
}

pub fn split_by_slicing(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Split { axis, sizes } = &node.op else { return None };
    graph.replace_many(&[node], |patch| {
        let mut end = 0;
        let parts = sizes.iter().map(|&size| {
            end += size;
            patch.narrow(node.input(0), *axis, end - size, size)
        });
        let parts = parts.collect::<Result<_>>()?;
        replace_outputs(patch, node, parts);
        Ok(())
    })
}

/// A reduction drops its own axes, in place of the reshape after it.
fn drop_reduced_axes(graph: &Graph, reshape: &Node) -> Rewrite {
    let reduce = graph.sole_producer(reshape.input(0))?;
    let (Op::Reduce { kind, axes, keep_dims: true }, Op::Reshape { shape }) = (&reduce.op, &reshape.op) else {
        return None;
    };
    let kept = graph.shape(reduce.output()).iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    require!(kept.map(|(_, size)| size).eq(shape));
    graph.replace(&[reduce, reshape], |patch| patch.reduce(*kind, reduce.input(0), axes, false))
}
