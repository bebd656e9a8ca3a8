//! Going between real numbers and the integers that stand for them, in models that are already quantized.

use quantize_graph::{
    Binary, Build, DType, Error, Granularity, Grid, Op, Quantization, Result, Tensor, Unary, ValueId, shape,
};

use super::pick;
use crate::import::builder::Builder;

/// The real numbers that a tensor of integers stands for, on a grid with one scale.
#[derive(Clone)]
pub(crate) struct Rounded {
    pub real: ValueId,
    pub grid: Grid,
}

/// `real = scale · (integer − zero)`.
pub(crate) struct Coding {
    /// Floats that broadcast against the tensor.
    scale: ValueId,
    zero: ValueId,
    /// The least and greatest integer.
    limits: (i32, i32),
    /// Absent unless the parameters are constants that TFLite could hold.
    grid: Option<Grid>,
}

impl Coding {
    /// The coding of a tensor shaped like `x`. Several scales run along `axis`, each for a `block` or an index.
    pub fn new(
        b: &mut Builder,
        x: ValueId,
        (scale, zero): (ValueId, Option<ValueId>),
        limits: (i32, i32),
        axis: i64,
        block: Option<usize>,
    ) -> Result<Self> {
        let zero = zero.unwrap_or_else(|| b.literal(Tensor::scalar(0f32)));
        let (scale, zero) = (b.cast(scale, DType::F32)?, b.cast(zero, DType::F32)?);
        let granularity = match (b.type_of(scale).elements(), b.rank_of(scale), block) {
            (1, ..) => Some(Granularity::Tensor),
            (_, 1, None) => Some(Granularity::Channel(shape::axis(axis, b.rank_of(x))?)),
            _ => block.filter(|_| axis == -1 || axis + 1 == b.rank_of(x) as i64).map(Granularity::Block),
        };
        let grid = grid(b, scale, zero, granularity, limits)
            .filter(|grid| limits != (i32::MIN, i32::MAX) && grid.quantization.check(&b.shape_of(x)).is_ok());
        Ok(Self { scale: spread(b, scale, x, axis, block)?, zero: spread(b, zero, x, axis, block)?, limits, grid })
    }

    pub fn integers(&self, b: &mut Builder, real: ValueId, dtype: DType) -> Result<ValueId> {
        let (least, greatest) = self.limits;
        let steps = b.cast(real, DType::F32).and_then(|real| b.binary(Binary::Div, real, self.scale))?;
        let levels = b.unary(Unary::Round, steps).and_then(|steps| b.binary(Binary::Add, steps, self.zero))?;
        b.clamp(levels, least as f32, greatest as f32).and_then(|levels| b.cast(levels, dtype))
    }

    /// What the integers of an activation stand for, if it can stay a float tensor on a grid.
    pub fn rounded(&self, b: &mut Builder, real: ValueId) -> Result<Option<Rounded>> {
        let is_activation = b.constant_of(real).is_none() && b.dtype_of(real) == DType::F32;
        match self.grid.clone().filter(|grid| is_activation && grid.quantization.granularity == Granularity::Tensor) {
            Some(grid) => Ok(Some(Rounded { real: b.add(Op::FakeQuant(grid.clone()), &[real])?, grid })),
            None => Ok(None),
        }
    }

    /// The real numbers of `integers`, which may be `known` already.
    pub fn real(self, b: &mut Builder, integers: ValueId, known: Option<&Rounded>) -> Result<ValueId> {
        if let Some(rounded) = known.filter(|rounded| Some(&rounded.grid) == self.grid.as_ref()) {
            return Ok(rounded.real);
        }
        let steps = b.cast(integers, DType::F32).and_then(|levels| b.binary(Binary::Sub, levels, self.zero))?;
        let real = b.binary(Binary::Mul, steps, self.scale)?;
        match (b.constant_of(real).cloned(), self.grid) {
            (Some(weights), grid) => Ok(b.literal(weights.with_grid(grid))),
            (None, Some(grid)) if grid.quantization.granularity == Granularity::Tensor => {
                b.add(Op::FakeQuant(grid), &[real])
            }
            (None, _) => Ok(real),
        }
    }
}

fn grid(
    b: &Builder,
    scale: ValueId,
    zero: ValueId,
    granularity: Option<Granularity>,
    (least, greatest): (i32, i32),
) -> Option<Grid> {
    let (scales, zeros) = (b.constant_of(scale)?.to_f32().into_owned(), b.constant_of(zero)?.to_i64());
    let shift = if least == 0 { greatest / 2 + 1 } else { 0 };
    let zero_points =
        zeros.iter().cycle().take(scales.len()).map(|&zero| (zero as i32).saturating_sub(shift)).collect();
    let quantization = Quantization { scales, zero_points, granularity: granularity? };
    Some(Grid { quantization, levels: (least - shift, greatest - shift) })
}

/// Shapes a scale or a zero point so that it broadcasts against `x`.
pub(crate) fn spread(
    b: &mut Builder,
    parameter: ValueId,
    x: ValueId,
    axis: i64,
    block: Option<usize>,
) -> Result<ValueId> {
    let (shape, count) = (b.shape_of(x), b.type_of(parameter).elements());
    if count == 1 {
        return b.reshape(parameter, &[]);
    }
    let axis = shape::axis(axis, shape.len())?;
    let spread = match (block, b.rank_of(parameter)) {
        (Some(block), rank) if rank == shape.len() && b.shape_of(parameter)[axis] == shape[axis].div_ceil(block) => {
            pick(b, parameter, axis, shape[axis], |at| (at / block) as i64)?
        }
        (None, 1) => b.reshape(parameter, &[vec![count], vec![1; shape.len() - 1 - axis]].concat())?,
        _ => parameter,
    };
    if shape::broadcast(&shape, &b.shape_of(spread))? != shape {
        return Err(Error::model(format!("{count} scales or zero points do not fit a tensor of shape {shape:?}")));
    }
    Ok(spread)
}
