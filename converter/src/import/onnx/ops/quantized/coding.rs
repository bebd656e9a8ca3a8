//! Going between real numbers and the integers that stand for them.

use quantize_graph::{
    Binary, Build, DType, Error, Granularity, Grid, Op, Quantization, Result, Tensor, Unary, ValueId, shape,
};
use quantize_schemas::onnx::tensor_proto::DataType;

use crate::import::builder::Builder;
use crate::import::onnx::ops::index::pick;
use crate::import::onnx::tensor::{holding_type, type_name};
use crate::import::onnx::walk::Walker;

/// The real numbers that a tensor of integers stands for, on a grid with one scale.
#[derive(Clone)]
pub(in crate::import::onnx) struct Rounded {
    pub real: ValueId,
    pub grid: Grid,
}

impl Rounded {
    /// After the integers, which are of type `stored`, have been clamped to `bounds`.
    pub(super) fn clipped(self, b: &mut Builder, stored: DataType, bounds: (f32, f32)) -> Result<Self> {
        let (least, greatest) = limits(stored)?;
        let level = |bound: f32| (bound as i32).clamp(least, greatest) - least + self.grid.levels.0;
        let narrow = Grid { levels: (level(bounds.0), level(bounds.1)), ..self.grid.clone() };
        Ok(Self { real: b.add(Op::FakeQuant(narrow), &[self.real])?, ..self })
    }
}

/// `real = scale · (integer − zero)`.
pub(super) struct Coding {
    /// Floats that broadcast against the tensor.
    scale: ValueId,
    zero: ValueId,
    stored: DataType,
    /// Absent unless the parameters are constants that TFLite could hold.
    grid: Option<Grid>,
}

impl Coding {
    /// The coding of a tensor shaped like `x`. Several scales run along `axis`, each for a `block` or an index.
    pub fn new(
        b: &mut Builder,
        x: ValueId,
        (scale, zero): (ValueId, Option<ValueId>),
        stored: DataType,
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
        let grid = grid(b, scale, zero, granularity, limits(stored)?)
            .filter(|grid| stored != DataType::Int32 && grid.quantization.check(&b.shape_of(x)).is_ok());
        Ok(Self { scale: spread(b, scale, x, axis, block)?, zero: spread(b, zero, x, axis, block)?, stored, grid })
    }

    pub fn integers(&self, b: &mut Builder, real: ValueId) -> Result<ValueId> {
        let (least, greatest) = limits(self.stored)?;
        let steps = b.cast(real, DType::F32).and_then(|real| b.binary(Binary::Div, real, self.scale))?;
        let levels = b.unary(Unary::Round, steps).and_then(|steps| b.binary(Binary::Add, steps, self.zero))?;
        b.clamp(levels, least as f32, greatest as f32).and_then(|levels| b.cast(levels, holding_type(self.stored)?))
    }

    pub fn quantize(self, walker: &mut Walker<'_>, real: ValueId) -> Result<ValueId> {
        let b = &mut walker.builder;
        let integers = self.integers(b, real)?;
        walker.widened.insert(integers, self.stored);
        let is_activation = b.constant_of(real).is_none() && b.dtype_of(real) == DType::F32;
        if let Some(grid) =
            self.grid.filter(|grid| is_activation && grid.quantization.granularity == Granularity::Tensor)
        {
            let real = b.add(Op::FakeQuant(grid.clone()), &[real])?;
            walker.rounded.insert(integers, Rounded { real, grid });
        }
        Ok(integers)
    }

    pub fn dequantize(self, walker: &mut Walker<'_>, integers: ValueId) -> Result<ValueId> {
        if let Some(rounded) = walker.rounded.get(&integers).filter(|rounded| Some(&rounded.grid) == self.grid.as_ref())
        {
            return Ok(rounded.real);
        }
        let b = &mut walker.builder;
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

/// The type that the model gives `x`.
pub(super) fn element_type(walker: &Walker<'_>, x: ValueId) -> DataType {
    walker.widened.get(&x).copied().unwrap_or(match walker.builder.dtype_of(x) {
        DType::U8 => DataType::Uint8,
        DType::I8 => DataType::Int8,
        DType::I16 => DataType::Int16,
        DType::I32 => DataType::Int32,
        DType::I64 => DataType::Int64,
        DType::Bool => DataType::Bool,
        _ => DataType::Float,
    })
}

/// `integers − zero`, as floats.
pub(super) fn centred(b: &mut Builder, integers: ValueId, zero: Option<ValueId>, axis: i64) -> Result<ValueId> {
    let levels = b.cast(integers, DType::F32)?;
    let Some(zero) = zero else { return Ok(levels) };
    let zero = b.cast(zero, DType::F32).and_then(|zero| spread(b, zero, integers, axis, None))?;
    b.binary(Binary::Sub, levels, zero)
}

fn limits(stored: DataType) -> Result<(i32, i32)> {
    Ok(match stored {
        DataType::Int2 => (-2, 1),
        DataType::Uint2 => (0, 3),
        DataType::Int4 => (-8, 7),
        DataType::Uint4 => (0, 15),
        DataType::Int8 => (-128, 127),
        DataType::Uint8 => (0, 255),
        DataType::Int16 => (-32768, 32767),
        DataType::Uint16 => (0, 65535),
        DataType::Int32 => (i32::MIN, i32::MAX),
        other => return Err(Error::unsupported(format!("quantization to {} is not supported", type_name(other)))),
    })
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
fn spread(b: &mut Builder, parameter: ValueId, x: ValueId, axis: i64, block: Option<usize>) -> Result<ValueId> {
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
