//! An interval of real numbers, and the scale that covers it.

use quantize_graph::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Range {
    pub min: f32,
    pub max: f32,
}

impl Range {
    pub const ZERO: Self = Self::new(0.0, 0.0);
    pub const ALL: Self = Self::new(f32::NEG_INFINITY, f32::INFINITY);

    /// Keeps products of two scales, such as a bias's, normal floats.
    const SCALES: (f32, f32) = (1e-12, 1e18);

    pub const fn new(min: f32, max: f32) -> Self {
        Self { min, max }
    }

    /// Of the finite `values`.
    pub fn of(values: &[f32]) -> Self {
        let finite = values.iter().filter(|value| value.is_finite());
        finite.map(|&value| Self::new(value, value)).reduce(Self::hull).unwrap_or(Self::ZERO)
    }

    /// Of all `values` but NaN.
    pub fn with_infinities(values: &[f32]) -> Self {
        let numbers = values.iter().filter(|value| !value.is_nan());
        numbers.map(|&value| Self::new(value, value)).reduce(Self::hull).unwrap_or(Self::ZERO)
    }

    /// What the integers of `dtype` span under a scale and zero point.
    pub fn spanned(dtype: DType, (scale, zero): (f32, i32)) -> Self {
        let (least, greatest) = dtype.limits();
        Self::new((least - i64::from(zero)) as f32 * scale, (greatest - i64::from(zero)) as f32 * scale)
    }

    pub fn hull(self, other: Self) -> Self {
        Self::new(self.min.min(other.min), self.max.max(other.max))
    }

    /// Unlike `f32::clamp`, it vectorizes and cannot panic.
    pub fn clamp(self, value: f32) -> f32 {
        let value = if value > self.min { value } else { self.min };
        if value < self.max { value } else { self.max }
    }

    /// Where this range's values end up when they are clamped to `bounds`.
    pub fn clamped(self, bounds: Self) -> Self {
        Self::new(bounds.clamp(self.min), bounds.clamp(self.max))
    }

    pub fn scaled(self, factor: f32) -> Self {
        Self::new(self.min * factor, self.max * factor)
    }

    pub fn with_zero(self) -> Self {
        self.hull(Self::ZERO)
    }

    /// Rounding an int8 zero point would drop a side of under half a step. Before a huge factor, that side matters.
    pub fn with_a_level_each_side(self) -> Self {
        let step = self.width() / 255.0;
        let min = if self.min < 0.0 { self.min.min(-step) } else { self.min };
        Self::new(min, if self.max > 0.0 { self.max.max(step) } else { self.max })
    }

    /// Of the range with zero in it, which is what a scale has to cover.
    pub fn width(self) -> f32 {
        self.max.max(0.0) - self.min.min(0.0)
    }

    /// The largest absolute value.
    pub fn magnitude(self) -> f32 {
        self.max.max(-self.min)
    }

    /// The scale and zero point for int8 or int16, with a scale of at least `floor`.
    pub fn parameters(self, dtype: DType, floor: f32) -> (f32, i32) {
        // A tensor that was always zero may yet wake up.
        let Self { min, max } = if self.width() == 0.0 { Self::new(0.0, 1.0) } else { self.with_zero() };
        let bounded = |scale: f64| (scale as f32).max(floor).clamp(Self::SCALES.0, Self::SCALES.1);
        if dtype == DType::I16 {
            return (bounded(f64::from(max.max(-min)) / 32767.0), 0);
        }
        let scale = bounded((f64::from(max) - f64::from(min)) / 255.0);
        (scale, (-128.0 - f64::from(min) / f64::from(scale)).round().clamp(-128.0, 127.0) as i32)
    }
}
