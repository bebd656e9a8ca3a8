//! The tables through which the runtimes compute functions of int16.

use super::Affine;

/// The floats in which a table is worked out.
#[derive(Clone, Copy)]
pub(super) enum Precision {
    Single,
    Double,
}

/// A function at every 128th level, with straight lines between.
pub(super) struct Interpolated([i16; 513]);

impl Interpolated {
    pub fn new(
        precision: Precision,
        (scale, zero): (f64, i32),
        output_scale: f64,
        function: impl Fn(f64) -> f64,
    ) -> Self {
        let fit = |value: f64| if matches!(precision, Precision::Single) { f64::from(value as f32) } else { value };
        let ends = |scale: f64, zero: i32| {
            [i16::MIN, i16::MAX].map(|level| fit(fit(scale) * f64::from(i32::from(level) - zero)))
        };
        let ([first, last], [least, greatest]) = (ends(scale, zero), ends(output_scale, 0));
        let (step, gain) = (fit(last - first) / 512.0, fit(65536.0 / fit(greatest - least)));
        let (input, level) = (|index: usize| fit(first + fit(index as f64 * step)), |x: f64| fit(function(x) * gain));
        Self(std::array::from_fn(|index| {
            if index == 512 {
                return level(last).round() as i16;
            }
            // Each entry moves by half the error that the line makes in the middle.
            let (here, next) = (level(input(index)).round(), level(input(index + 1)));
            let error = fit((fit(next + here) / 2.0).round() - level(fit(input(index) + step / 2.0)).round());
            let entry = here - (error / 2.0).round();
            if entry.is_nan() { here as i16 } else { entry as i16 }
        }))
    }

    #[inline(always)]
    pub fn at(&self, level: i32) -> i32 {
        let index = (256 + (level >> 7)) as usize & 511;
        let (base, slope) = (self.0[index], self.0[index + 1].wrapping_sub(self.0[index]));
        base.wrapping_add(((i32::from(slope) * (level & 127) + 64) >> 7) as i16).into()
    }
}

/// `65536 / (1 + exp(-index / 24))`, which serves both the logistic function and tanh.
pub(super) struct Sigmoid {
    table: [i32; 256],
    /// With `shift`, takes an input to units of 1/12288.
    factor: i64,
    shift: u32,
}

impl Sigmoid {
    /// The entries that are one above the rounded value.
    const RAISED: [usize; 44] = [
        4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40, 41, 43, 44, 45, 46,
        49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
    ];

    /// Gives nothing unless the output has the scale that the runtimes demand.
    pub fn new(x: Affine, output: Affine) -> Option<Self> {
        let table = std::array::from_fn(|index| {
            (65536.0 / (1.0 + (index as f64 / -24.0).exp())).round() as i32 + i32::from(Self::RAISED.contains(&index))
        });
        let factor = |shift: u32| libm::ldexp(x.wide_scale() * 12288.0, shift as i32);
        let shift = (0..31).find(|&shift| factor(shift) > 16383.5).unwrap_or(31);
        (output.scale == 1.0 / 32768.0).then_some(Self { table, factor: (factor(shift) as i32).into(), shift })
    }

    /// Whether the input is negative, and the table at its magnitude with `bits` more bits, if that is within it.
    #[inline(always)]
    fn interpolate(&self, level: i32, bits: u32) -> (bool, Option<i32>) {
        let input = (i64::from(level) * self.factor + (1 << self.shift >> 1)) >> self.shift;
        let (index, fraction) = ((input.abs() >> bits) as usize, input.abs() as i32 & ((1 << bits) - 1));
        (input < 0, self.table.get(index..index + 2).map(|pair| (pair[0] << bits) + fraction * (pair[1] - pair[0])))
    }

    pub fn logistic(self) -> impl Fn(i32) -> i32 {
        move |level| {
            let (is_negative, value) = self.interpolate(level, 9);
            let value = value.unwrap_or(32767 << 10);
            (if is_negative { (1 << 25) - value + 511 } else { value + 512 }) >> 10
        }
    }

    pub fn tanh(self) -> impl Fn(i32) -> i32 {
        move |level| {
            let (is_negative, value) = self.interpolate(level, 8);
            let value = value.unwrap_or(65535 << 8) - (1 << 23);
            (if is_negative { 127 - value } else { value + 128 }) >> 8
        }
    }
}
