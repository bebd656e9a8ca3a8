//! The grids that quantization-aware training learned. Their arithmetic is in `f32`, as TensorFlow's
//! is, since a zero point can hang on the last bit.

use quantize_graph::{Binary, Build, Error, Granularity, Grid, Op, Quantization, Result, Tensor, ValueId, shape};

use super::Translate::One;
use super::{Node, Ops, integer};
use crate::import::builder::Builder;
use crate::import::tensorflow::attributes::Attributes;

pub(super) const OPS: Ops = &[
    ("FakeQuantWithMinMaxArgs", One(|b, n| nudged(b, n, vec![(n.or("min", -6.0)?, n.or("max", 6.0)?)]))),
    ("FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel", One(|b, n| nudged(b, n, given_ranges(b, n)?))),
    ("QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4", One(symmetric)),
];

/// The least and greatest value, for the tensor or for each channel.
type Ranges = Vec<(f32, f32)>;

fn given_ranges(b: &Builder, node: &Node<'_>) -> Result<Ranges> {
    let [_, least, greatest] = node.operands()?;
    let (least, greatest) = (b.known(least, "range")?, b.known(greatest, "range")?);
    Ok(least.to_f32().iter().copied().zip(greatest.to_f32().iter().copied()).collect())
}

/// The signed levels that `bits` can hold.
fn levels(bits: i64, is_narrow: bool) -> Result<(i32, i32)> {
    if !(2..=16).contains(&bits) {
        return Err(Error::unsupported(format!("it rounds to {bits} bits, not between 2 and 16")));
    }
    let half = 1 << (bits - 1);
    Ok((i32::from(is_narrow) - half, half - 1))
}

/// The range keeps its width, and slides until zero is a level.
fn nudged(b: &mut Builder, node: &Node<'_>, ranges: Ranges) -> Result<ValueId> {
    let levels = levels(node.or("num_bits", 8)?, node.flag("narrow_range")?)?;
    let half = levels.1 + 1;
    let (lowest, highest) = ((levels.0 + half) as f32, (levels.1 + half) as f32);
    let step = |(min, max): (f32, f32)| {
        let scale = (max - min) / (highest - lowest);
        (scale, (lowest - min / scale).clamp(lowest, highest).round() as i32 - half)
    };
    let axis = b.rank_of(node.x()?).saturating_sub(1);
    round_to(b, node.x()?, &ranges, step, axis, levels)
}

/// The range grows on one side, until zero is where the integers have it.
fn symmetric(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let (x, is_signed) = (node.x()?, node.or("signed_input", true)?);
    let bits = node.operands.get(3).map_or(node.or("num_bits", 8), |&bits| integer(b, bits, "number of bits"))?;
    let levels = levels(bits, is_signed && node.flag("narrow_range")?)?;
    // Here −1 means no axis.
    let axis = Some(node.or("axis", -1)?).filter(|&axis| axis != -1);
    let axis = axis.map(|axis| shape::axis(axis, b.rank_of(x))).transpose()?;
    let is_given = node.or("range_given", node.op == "QuantizeAndDequantizeV3")?;
    let ranges = if is_given { given_ranges(b, node)? } else { own_ranges(b, x, axis)? };
    let zero = if is_signed { 0 } else { levels.0 };
    let step = |(min, max): (f32, f32)| {
        let below = if is_signed { min / levels.0 as f32 } else { 0.0 };
        (below.max(max / (levels.1 - zero) as f32), zero)
    };
    round_to(b, x, &ranges, step, axis.unwrap_or(0), levels)
}

fn own_ranges(b: &Builder, x: ValueId, axis: Option<usize>) -> Result<Ranges> {
    let tensor = b.constant_of(x).ok_or_else(|| Error::unsupported("it finds its range at run time"))?;
    let (count, run) = axis.map_or((1, 1), |axis| (tensor.shape()[axis], shape::strides(tensor.shape())[axis]));
    let mut ranges = vec![(0f32, 0f32); count.min(tensor.elements())];
    for (index, &value) in tensor.to_f32().iter().enumerate() {
        let (min, max) = &mut ranges[index / run % count];
        (*min, *max) = (min.min(value), max.max(value));
    }
    Ok(ranges)
}

/// `step` gives the scale and zero point for a range.
fn round_to(
    b: &mut Builder,
    mut x: ValueId,
    ranges: &[(f32, f32)],
    step: impl Fn((f32, f32)) -> (f32, i32),
    axis: usize,
    levels: (i32, i32),
) -> Result<ValueId> {
    // A range of nothing but zero gives zeros, which lie on any grid.
    let is_live = |range: &(f32, f32)| *range != (0.0, 0.0);
    let spare = ranges.iter().copied().filter(is_live).map(|range| step(range).0).reduce(f32::min).unwrap_or(1.0);
    let (scales, zero_points) =
        ranges.iter().map(|range| if is_live(range) { step(*range) } else { (spare, 0) }).unzip();
    if !ranges.iter().all(is_live) {
        let shape: Vec<_> = (axis..b.rank_of(x).max(1)).map(|at| if at == axis { ranges.len() } else { 1 }).collect();
        let mask = b.literal(Tensor::new(shape, ranges.iter().map(|range| f32::from(is_live(range))).collect()));
        x = b.binary(Binary::Mul, x, mask)?;
    }
    let granularity = if ranges.len() == 1 { Granularity::Tensor } else { Granularity::Channel(axis) };
    b.add(Op::FakeQuant(Grid { quantization: Quantization { scales, zero_points, granularity }, levels }), &[x])
}
