//! Shorthands, and constants that a translation makes up.

use quantize_graph::{Binary, Build, Comparison, DType, Error, Op, Result, Tensor, TensorType, ValueId};

use crate::import::builder::Builder;

/// Index tables, masks and other constants that a translation makes up.
const MAX_TABLE_ELEMENTS: usize = 1 << 27;

/// The number of elements in a constant of `shape` that is about to be made.
pub(crate) fn table_size(shape: &[usize]) -> Result<usize> {
    let size = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
    if size > MAX_TABLE_ELEMENTS {
        return Err(Error::unsupported(format!(
            "it needs a constant of {size} elements, more than the limit of {MAX_TABLE_ELEMENTS}"
        )));
    }
    Ok(shape.iter().product())
}

/// A constant of type `ty`, from the row-major position of each element.
pub(crate) fn tabulate(b: &mut Builder, ty: TensorType, element: impl FnMut(usize) -> i64) -> Result<ValueId> {
    let elements = (0..table_size(&ty.shape)?).map(element);
    Ok(b.literal(Tensor::from_i64(ty, elements)))
}

/// `x · factor`, adding nothing for a factor of 1.
pub(crate) fn scaled(b: &mut Builder, x: ValueId, factor: f32) -> Result<ValueId> {
    if factor == 1.0 { Ok(x) } else { b.binary_number(Binary::Mul, x, factor.into()) }
}

/// `x` with a number on its left.
pub(crate) fn number_binary(b: &mut Builder, kind: Binary, number: f64, x: ValueId) -> Result<ValueId> {
    let number = b.number(number, x);
    b.binary(kind, number, x)
}

/// `0, 1, …` along `axis` of a tensor of `rank` axes, whose others have size 1.
pub(crate) fn count_along(b: &mut Builder, length: usize, axis: usize, rank: usize) -> Result<ValueId> {
    let numbers = tabulate(b, TensorType::new(DType::I32, [length]), |at| at as i64)?;
    let mut shape = vec![1; rank];
    shape[axis] = length;
    b.reshape(numbers, &shape)
}

pub(crate) fn compare_number(b: &mut Builder, kind: Comparison, x: ValueId, number: f64) -> Result<ValueId> {
    let number = b.number(number, x);
    b.add(Op::Compare(kind), &[x, number])
}

pub(crate) fn select(b: &mut Builder, condition: ValueId, if_true: ValueId, if_false: ValueId) -> Result<ValueId> {
    b.add(Op::Select, &[condition, if_true, if_false])
}
