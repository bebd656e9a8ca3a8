//! The levels that a matrix of weights is rounded to, and the search for their scales.

use half::{bf16, f16};
use itertools::izip;
use quantize_engine::vector::vectorize;
use quantize_graph::{DType, Granularity, Quantization, Result, Tensor, TensorType};
use quantize_quantizer::{largest_magnitude, nearest};

use crate::Form;

/// The level that a block's largest weight is put on. Those beyond the last level clip it.
const PEAK_LEVELS: [f32; 8] = [7.0, 6.6, 7.4, 7.8, 8.2, 8.6, 9.1, 9.7];
const LEAST_SCALE: f32 = 1e-20;

/// For rows of `width` weights.
#[derive(Clone, Copy)]
pub(crate) struct Grid<'a> {
    pub form: Form,
    pub width: usize,
    /// What an error costs in each place of a row. Without them, no scale is searched for.
    pub costs: Option<&'a [f32]>,
}

impl Grid<'_> {
    /// How many weights share a scale.
    pub fn run(&self) -> usize {
        if let Form::FourBits { block } = self.form { block } else { self.width }
    }

    /// The least and the greatest.
    pub fn levels(&self) -> (f32, f32) {
        if let Form::FourBits { .. } = self.form { (-8.0, 7.0) } else { (-127.0, 127.0) }
    }

    /// One for each run of the whole `rows`. It is infinite where a weight is not finite.
    pub fn scales(&self, rows: &[f32]) -> Vec<f32> {
        let runs = rows.chunks_exact(self.run()).zip((0..self.width).step_by(self.run()).cycle());
        let mut scales = Vec::with_capacity(rows.len() / self.run());
        vectorize(
            #[inline(always)]
            || {
                for (run, first) in runs {
                    let peak = largest_magnitude(run);
                    scales.push(match (self.form, self.costs) {
                        _ if peak.is_infinite() => peak,
                        (Form::FourBits { .. }, Some(costs)) => self.best_scale(run, &costs[first..], peak),
                        (Form::FourBits { .. }, None) => storable(peak / self.levels().1),
                        _ => (peak / self.levels().1).max(LEAST_SCALE),
                    });
                }
            },
        );
        scales
    }

    #[inline(always)]
    fn best_scale(&self, run: &[f32], costs: &[f32], peak: f32) -> f32 {
        let (least, greatest) = self.levels();
        let scales = PEAK_LEVELS.map(|level| storable(peak / level));
        let (inverses, mut errors) = (scales.map(f32::recip), [0.0; PEAK_LEVELS.len()]);
        for (&weight, &cost) in run.iter().zip(costs) {
            for (error, scale, inverse) in izip!(&mut errors, scales, inverses) {
                let miss = weight - scale * nearest((weight * inverse).clamp(least, greatest));
                *error += cost * miss * miss;
            }
        }
        (1..scales.len())
            .fold((scales[0], errors[0]), |best, it| if errors[it] < best.1 { (scales[it], errors[it]) } else { best })
            .0
    }

    /// The nearest level of each weight.
    pub fn round(&self, rows: &[f32], scales: &[f32]) -> Vec<i8> {
        let ((least, greatest), mut levels) = (self.levels(), Vec::with_capacity(rows.len()));
        for (run, scale) in rows.chunks_exact(self.run()).zip(scales) {
            levels.extend(run.iter().map(|weight| nearest((weight / scale).clamp(least, greatest)) as i8));
        }
        levels
    }

    /// What `levels` stand for.
    pub fn values<'l>(&self, levels: &'l [i8], scales: &'l [f32]) -> impl Iterator<Item = f32> + use<'l> {
        levels
            .chunks_exact(self.run())
            .zip(scales)
            .flat_map(|(run, scale)| run.iter().map(move |&it| f32::from(it) * scale))
    }

    /// A large one may lie in a temporary file.
    pub fn tensor(&self, levels: &[i8], scales: Vec<f32>) -> Result<Tensor> {
        let (dtype, granularity) = match self.form {
            Form::FourBits { block } => (DType::I4, Granularity::Block(block)),
            _ => (DType::I8, Granularity::Channel(0)),
        };
        let shape = [levels.len() / self.width, self.width];
        let ty = TensorType::quantized(dtype, shape, Quantization::symmetric(scales, granularity));
        Tensor::converted(ty, bytemuck::cast_slice(levels), i8::from_le_bytes)
    }
}

/// A block's scale is stored as float16, and cut to bfloat16 by XNNPACK. This is exact in both.
#[inline(always)]
fn storable(scale: f32) -> f32 {
    const DROPPED_BITS: u32 = f32::MANTISSA_DIGITS - bf16::MANTISSA_DIGITS;
    const RANGE: (f32, f32) = (f16::MIN_POSITIVE.to_f32_const(), 65000.0);
    let bits = scale.clamp(RANGE.0, RANGE.1).to_bits() + (1 << (DROPPED_BITS - 1));
    f32::from_bits(bits >> DROPPED_BITS << DROPPED_BITS)
}
