//! Quotients and remainders, where the frameworks and the builtins differ.

use quantize_graph::{Binary, Build, Comparison, Op, Result, Unary, ValueId};

/// TensorFlow rounds a float quotient before it takes the floor, so `1 // 0.1` is 10. FLOOR_DIV does not, and gives 9.
pub(crate) fn floor_divide(b: &mut impl Build, dividend: ValueId, divisor: ValueId) -> Result<ValueId> {
    if !b.dtype_of(dividend).is_float() {
        return b.binary(Binary::FloorDiv, dividend, divisor);
    }
    let quotient = b.binary(Binary::Div, dividend, divisor)?;
    b.unary(Unary::Floor, quotient)
}

/// The result has the dividend's sign.
pub(crate) fn remainder(b: &mut impl Build, dividend: ValueId, divisor: ValueId) -> Result<ValueId> {
    let sign = b.unary(Unary::Sign, dividend)?;
    if b.dtype_of(dividend).is_float() {
        let magnitudes = [b.unary(Unary::Abs, dividend)?, b.unary(Unary::Abs, divisor)?];
        let magnitude = b.add(Op::binary(Binary::FloorMod), &magnitudes)?;
        return b.binary(Binary::Mul, magnitude, sign);
    }
    // The least integer has no magnitude, so a remainder of the other sign is moved by one divisor instead.
    let floored = b.binary(Binary::FloorMod, dividend, divisor)?;
    let (agreement, zero) = (b.binary(Binary::Mul, floored, sign)?, b.number(0.0, dividend));
    let has_other_sign = b.add(Op::Compare(Comparison::Less), &[agreement, zero])?;
    let moved = b.binary(Binary::Sub, floored, divisor)?;
    b.add(Op::Select, &[has_other_sign, moved, floored])
}
