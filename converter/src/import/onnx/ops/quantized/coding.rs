//! The integer types that ONNX codes real numbers in.

use quantize_graph::{Binary, Build, DType, Error, Grid, Op, Result, ValueId};
use quantize_schemas::onnx::tensor_proto::DataType;

use crate::import::builder::Builder;
use crate::import::compose::{self, Rounded, spread};
use crate::import::onnx::tensor::{holding_type, type_name};
use crate::import::onnx::walk::Walker;

/// `rounded` after its integers, which are of type `stored`, have been clamped to `bounds`.
pub(super) fn narrowed(b: &mut Builder, rounded: Rounded, stored: DataType, bounds: (f32, f32)) -> Result<Rounded> {
    let (least, greatest) = limits(stored)?;
    let level = |bound: f32| (bound as i32).clamp(least, greatest) - least + rounded.grid.levels.0;
    let narrow = Grid { levels: (level(bounds.0), level(bounds.1)), ..rounded.grid.clone() };
    Ok(Rounded { real: b.add(Op::FakeQuant(narrow), &[rounded.real])?, ..rounded })
}

/// A coding whose integers have one of ONNX's types.
pub(super) struct Coding {
    coding: compose::Coding,
    stored: DataType,
}

impl Coding {
    pub fn new(
        b: &mut Builder,
        x: ValueId,
        parameters: (ValueId, Option<ValueId>),
        stored: DataType,
        axis: i64,
        block: Option<usize>,
    ) -> Result<Self> {
        Ok(Self { coding: compose::Coding::new(b, x, parameters, limits(stored)?, axis, block)?, stored })
    }

    pub fn integers(&self, b: &mut Builder, real: ValueId) -> Result<ValueId> {
        self.coding.integers(b, real, holding_type(self.stored)?)
    }

    pub fn quantize(self, walker: &mut Walker<'_>, real: ValueId) -> Result<ValueId> {
        let integers = self.integers(&mut walker.builder, real)?;
        walker.widened.insert(integers, self.stored);
        walker.rounded.extend(self.coding.rounded(&mut walker.builder, real)?.map(|rounded| (integers, rounded)));
        Ok(integers)
    }

    pub fn dequantize(self, walker: &mut Walker<'_>, integers: ValueId) -> Result<ValueId> {
        self.coding.real(&mut walker.builder, integers, walker.rounded.get(&integers))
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
