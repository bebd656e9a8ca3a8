//! The fixed-point arithmetic of the runtimes. "Qn" is an int32 with n integer bits and a sign.

/// A real ratio as `mantissa · 2^(exponent - 31)`.
#[derive(Clone, Copy)]
pub(super) struct Multiplier {
    pub mantissa: i32,
    pub exponent: i32,
}

impl Multiplier {
    pub fn new(ratio: impl Into<f64>) -> Self {
        let (fraction, exponent) = libm::frexp(ratio.into());
        let mantissa = (fraction * f64::from(1_u32 << 31)).round() as i64;
        match if mantissa == 1 << 31 { (1 << 30, exponent + 1) } else { (mantissa as i32, exponent) } {
            (_, ..-31) => Self { mantissa: 0, exponent: 0 },
            (mantissa, exponent) => Self { mantissa, exponent: exponent.min(31) },
        }
    }

    /// Multiplies with two roundings.
    #[inline(always)]
    pub fn apply(self, x: i32) -> i32 {
        let (left, right) = (self.exponent.max(0), (-self.exponent).max(0));
        shift_right(multiply(x.wrapping_shl(left as u32), self.mantissa), right)
    }

    /// The same as `apply(x << shift)` for a ratio below 1 and an `x` of at most `shift + 1` bits, in 32-bit steps.
    #[inline(always)]
    pub fn apply_shifted(self, x: i32, shift: i32) -> i32 {
        let bits = 31 - shift;
        let (high, low) = (self.mantissa >> bits, self.mantissa & ((1 << bits) - 1));
        shift_right(x * high + ((x * low + (1 << (bits - 1))) >> bits), -self.exponent)
    }

    /// Multiplies a 64-bit sum by the top half of the mantissa, with one rounding.
    #[inline(always)]
    pub fn apply_wide(self, x: i64) -> i32 {
        let shift = (15 - self.exponent).max(1);
        (x.wrapping_mul(self.short_mantissa().into()).wrapping_add(1 << (shift - 1)) >> shift) as i32
    }

    #[inline(always)]
    pub fn short_mantissa(self) -> i32 {
        self.mantissa.saturating_add(1 << 15) >> 16
    }
}

/// The product of two Q0, ties rounding up. They are never both -1.
#[inline(always)]
pub(crate) fn multiply(a: i32, b: i32) -> i32 {
    ((i64::from(a) * i64::from(b) + (1 << 30)) >> 31) as i32
}

/// Divides by `2^bits`, ties rounding away from zero. From 32 bits on it is as wrong as in a 64-bit runtime.
#[inline(always)]
pub(super) fn shift_right(x: i32, bits: i32) -> i32 {
    let mask = 1_i64.wrapping_shl(bits as u32).wrapping_sub(1) as i32;
    let threshold = (mask >> 1) - (x >> 31);
    x.wrapping_shr(bits as u32) + i32::from(x & mask > threshold)
}

pub(super) fn shift_left(x: i32, bits: i32) -> i32 {
    (i64::from(x) << bits).clamp(i32::MIN.into(), i32::MAX.into()) as i32
}

/// `exp(x)` in Q0, for `x ≤ 0` with up to five `integer_bits`.
pub(super) fn exp(x: i32, integer_bits: i32) -> i32 {
    const EXP_OF_MINUS_EIGHTH: i32 = 1_895_147_668;
    const THIRD: i32 = 715_827_883;
    if x == 0 {
        return i32::MAX;
    }
    // A Taylor series around -1/8 covers the last quarter, and each higher bit is a constant factor.
    let quarter_bit = 29 - integer_bits;
    let rest = (x & ((1 << quarter_bit) - 1)) - (1 << quarter_bit);
    let t = (rest << integer_bits) + (1 << 28);
    let square = multiply(t, t);
    let higher_terms = multiply(shift_right(multiply(square, square), 2) + multiply(square, t), THIRD) + square;
    let series = EXP_OF_MINUS_EIGHTH + multiply(EXP_OF_MINUS_EIGHTH, t + shift_right(higher_terms, 1));
    (0..integer_bits + 2).filter(|bit| (rest - x) >> (quarter_bit + bit) & 1 == 1).fold(series, |result, bit| {
        multiply(result, ((-f64::from(1 << bit) / 4.0).exp() * f64::from(1_u32 << 31)).round() as i32)
    })
}

/// `2 / (1 + x)` in Q2, for `x ≥ 0` in Q0, by three Newton steps from `48/17 - 32/17 · (1 + x) / 2`.
pub(super) fn two_over_one_plus(x: i32) -> i32 {
    let half = (x >> 1) + (1 << 30);
    let guess = 1_515_870_810 + multiply(half, -1_010_580_540);
    (0..3).fold(guess, |y, _| y + shift_left(multiply(y, (1 << 29) - multiply(half, y)), 2))
}

/// For a positive `x`: a Q0 and an exponent such that `1 / x` is the first over two to the second.
pub(super) fn reciprocal(x: u32) -> (i32, i32) {
    let fraction = (x << x.leading_zeros()) as i32 & i32::MAX;
    (shift_left(two_over_one_plus(fraction), 1), x.ilog2() as i32)
}

/// `1 / sqrt(x)`, by five Newton steps in Q3.
pub(super) fn inverse_sqrt(x: i32) -> Multiplier {
    const HALF_SQRT_2: i32 = 1_518_500_250;
    if x <= 1 {
        return Multiplier { mantissa: i32::MAX, exponent: 0 };
    }
    // Scaled by a power of four to lie between 2^27 and 2^29.
    let pairs = (x.leading_zeros() as i32 - 1) / 2 - 1;
    let half = shift_right(if pairs < 0 { x >> 2 } else { x << (2 * pairs) } >> 1, 1);
    let root = (0..5).fold(1 << 28, |y, _| {
        let cube = shift_left(multiply(multiply(y, y), y), 6);
        shift_left(multiply(3 << 27, y) - multiply(half, cube), 3)
    });
    let exponent = pairs - 11;
    Multiplier { mantissa: multiply(root, HALF_SQRT_2) << exponent.max(0), exponent: exponent.min(0) }
}
