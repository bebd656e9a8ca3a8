//! Exact forms of the ops that TFLite cannot compute on large integers.

use quantize_graph::{
    Binary, Build, Comparison, DType, Graph, Node, Op, Patch, Reduction, Result, Rewrite, Tensor, TensorType, Unary,
    ValueId, infer,
};

use super::magnitude::{fits_int32, magnitude};
use crate::Rules;
use crate::matching::{operands, require};

pub(super) fn rules() -> Rules {
    rules![divide_bit_by_bit, multiply_out_power, search_for_extreme, gather_for_resize]
}

/// The bits of an int64's magnitude.
const BITS: usize = 63;

/// Whether `node` computes on int64, with an operand that may not fit int32.
fn has_wide_operand(graph: &Graph, node: &Node) -> bool {
    graph.ty(node.input(0)).dtype == DType::I64 && !node.inputs.iter().all(|&input| fits_int32(magnitude(graph, input)))
}

/// Long division, for all bits at once: bit `i` of `a / d` is set where `a mod (d · 2ⁱ⁺¹)` exceeds `a mod (d · 2ⁱ)`.
fn divide_bit_by_bit(graph: &Graph, node: &Node) -> Rewrite {
    let [x, divisor] = operands(node, Binary::Div).or(operands(node, Binary::FloorDiv))?;
    require!(has_wide_operand(graph, node));
    graph.replace(&[node], |patch| {
        let shape = graph.shape(node.output());
        let [dividends, divisors] = [x, divisor]
            .map(|operand| patch.unary(Unary::Abs, operand).and_then(|magnitudes| column(patch, magnitudes, shape)));
        let (dividends, divisors) = (dividends?, divisors?);
        let powers = row(patch, (0..BITS).map(|bit| 1 << bit));
        let limits = row(patch, (0..BITS).map(|bit| i64::MAX >> bit));

        // A multiple that would overflow exceeds the dividend, which is then its own remainder.
        let fits = patch.add(Op::Compare(Comparison::LessEqual), &[divisors, limits])?;
        let factors = patch.binary(Binary::Minimum, divisors, limits)?;
        let multiples = patch.binary(Binary::Mul, factors, powers)?;
        let remainders = patch.binary(Binary::FloorMod, dividends, multiples)?;
        let remainders = patch.add(Op::Select, &[fits, remainders, dividends])?;
        let higher = patch.narrow(remainders, 1, 1, BITS - 1).and_then(|rest| patch.concat(&[rest, dividends], 1))?;
        let is_set = patch.add(Op::Compare(Comparison::Greater), &[higher, remainders])?;
        let terms = patch.cast(is_set, DType::I64).and_then(|bits| patch.binary(Binary::Mul, bits, powers))?;
        let quotient = patch.reduce(Reduction::Sum, terms, &[1], true).and_then(|sum| patch.reshape(sum, shape))?;

        let signs = [patch.unary(Unary::Sign, x)?, patch.unary(Unary::Sign, divisor)?];
        let sign = patch.binary(Binary::Mul, signs[0], signs[1])?;
        let truncated = patch.binary(Binary::Mul, quotient, sign)?;
        if node.op == Op::binary(Binary::Div) {
            return Ok(truncated);
        }
        // A negative quotient with a remainder is one lower.
        let remainder = patch.narrow(remainders, 1, 0, 1).and_then(|first| patch.reshape(first, shape))?;
        let has_remainder = patch.binary_number(Binary::Minimum, remainder, 1.0)?;
        let down = patch.binary_number(Binary::Minimum, sign, 0.0)?;
        patch.binary(Binary::Mul, down, has_remainder).and_then(|down| patch.binary(Binary::Add, truncated, down))
    })
}

/// `xⁿ` is the product of a row that holds `x` in its first `n` places, and 1 in the others.
fn multiply_out_power(graph: &Graph, node: &Node) -> Rewrite {
    let [x, exponent] = operands(node, Binary::Pow)?;
    require!(graph.ty(x).dtype == DType::I64 && !fits_int32(magnitude(graph, node.output())));
    let length = (magnitude(graph, exponent) as usize).clamp(1, BITS);
    graph.replace(&[node], |patch| {
        let shape = graph.shape(node.output());
        let is_natural = graph.constant(exponent).is_some_and(|known| known.to_i64().iter().all(|&power| power >= 0));
        let [x, exponent] = if is_natural { [x, exponent] } else { without_negative_exponents(patch, x, exponent)? };
        // Only 0, 1 and −1 have higher powers, and for them the parity decides.
        let parity = patch.binary_number(Binary::FloorMod, exponent, 2.0)?;
        let highest = patch.binary_number(Binary::Add, parity, (BITS - 1) as f64)?;
        let exponent = patch.binary(Binary::Minimum, exponent, highest)?;

        let (bases, counts) = (column(patch, x, shape)?, column(patch, exponent, shape)?);
        let (places, one) = (row(patch, 0..length as i64), patch.number(1.0, x));
        let is_factor = patch.add(Op::Compare(Comparison::Greater), &[counts, places])?;
        let factors = patch.add(Op::Select, &[is_factor, bases, one])?;
        patch.reduce(Reduction::Product, factors, &[1], true).and_then(|product| patch.reshape(product, shape))
    })
}

/// `x⁻ⁿ` is `(1 / x)ⁿ`, where the quotient truncates to 0 unless `x` is 1 or −1.
fn without_negative_exponents(patch: &mut Patch<'_>, x: ValueId, exponent: ValueId) -> Result<[ValueId; 2]> {
    let (zero, sign) = (patch.number(0.0, x), patch.unary(Unary::Sign, x)?);
    let is_unit = patch.add(Op::Compare(Comparison::Equal), &[x, sign])?;
    let inverse = patch.add(Op::Select, &[is_unit, x, zero])?;
    let is_negative = patch.add(Op::Compare(Comparison::Less), &[exponent, zero])?;
    Ok([patch.add(Op::Select, &[is_negative, inverse, x])?, patch.unary(Unary::Abs, exponent)?])
}

/// The place of the extreme is the first at which an element equals it.
fn search_for_extreme(graph: &Graph, node: &Node) -> Rewrite {
    let (extreme, axis, dtype) = match node.op {
        Op::ArgMax { axis, dtype } => (Reduction::Max, axis, dtype),
        Op::ArgMin { axis, dtype } => (Reduction::Min, axis, dtype),
        _ => return None,
    };
    require!(has_wide_operand(graph, node));
    graph.replace(&[node], |patch| {
        let extreme = patch.reduce(extreme, node.input(0), &[axis], true)?;
        let is_extreme = patch.add(Op::Compare(Comparison::Equal), &[node.input(0), extreme])?;
        patch.cast(is_extreme, DType::I32).and_then(|flags| patch.add(Op::ArgMax { axis, dtype }, &[flags]))
    })
}

/// Integers are resized as floats. Those that a float may not hold are gathered by row and by column instead.
fn gather_for_resize(graph: &Graph, node: &Node) -> Rewrite {
    const LARGEST_EXACT_FLOAT: f64 = (1 << f32::MANTISSA_DIGITS) as f64;
    let Op::Resize { kind, size, align_corners, half_pixel_centers } = node.op else { return None };
    let x = node.input(0);
    require!(node.op.only_moves() && graph.ty(x).dtype.is_integer() && magnitude(graph, x) > LARGEST_EXACT_FLOAT);
    graph.replace(&[node], |patch| {
        (0..2).try_fold(x, |image, side| {
            let length = graph.shape(x)[1 + side];
            let places = Tensor::from_f64(DType::F32, [1, length, 1, 1], (0..length).map(|place| place as f64));
            let resize = Op::Resize { kind, size: [size[side], 1], align_corners, half_pixel_centers };
            let picked = quantize_engine::evaluate(&resize, &[&places], &[&infer(&resize, &[places.ty()])?[0]])?;
            let indices = Tensor::from_i64(TensorType::new(DType::I32, [size[side]]), picked[0].to_i64());
            let indices = patch.literal(indices);
            patch.add(Op::Gather { axis: 1 + side, batch_dims: 0 }, &[image, indices])
        })
    })
}

/// The elements of `x`, broadcast to `shape`, one in each row.
fn column(patch: &mut Patch<'_>, x: ValueId, shape: &[usize]) -> Result<ValueId> {
    if patch.type_of(x).elements() == 1 && patch.constant_of(x).is_some() {
        return patch.reshape(x, &[1, 1]);
    }
    patch.broadcast_to(x, shape).and_then(|whole| patch.reshape(whole, &[shape.iter().product(), 1]))
}

fn row(patch: &mut Patch<'_>, values: impl Iterator<Item = i64>) -> ValueId {
    patch.literal(Tensor::vector(values.collect()))
}
