//! Convolutions, dense layers and matrix multiplications.

use quantize_graph::{Activation, DType, Granularity, Op, Result, Tensor};

use super::rescale::{Rescale, Rounding};
use super::{Affine, Output};
use crate::buffer::{cast, cast_mut, with_scratch};
use crate::kernel::{Routine, Task, on_tensors, routine};
use crate::linear::{ByteConvolution, IntegerWinograd, Matrices, Weighted};
use crate::vector::Level;
use crate::{Kernels, plain};

/// The longest sum of products of bytes that an int32 is sure to hold.
const MAX_DEPTH: usize = i32::MAX as usize / (255 * 255);

/// The arithmetic of one such op.
pub(crate) struct Products {
    zeros: [i32; 2],
    /// Whether sums have 64 bits; otherwise they wrap at 32.
    has_wide_sums: bool,
    rescale: Rescale,
}

impl Products {
    pub fn of(task: &Task) -> Option<Self> {
        let is_matrices = matches!(task.op, Op::BatchMatMul { .. });
        let (x, output) = (Affine::of(task.input(0))?, Affine::of(task.output())?);
        let (dtype, weights) = (task.input(0).dtype, task.inputs.get(1)?.ty());
        let quantization = weights.quantization.as_deref()?;
        let (scales, zero) = (&quantization.scales, *quantization.zero_points.first()?);
        let has_wide_sums = match (dtype, weights.dtype, task.inputs.get(2).map(|bias| bias.ty().dtype)) {
            _ if task.output().dtype != dtype || !is_matrices && task.op.weight_axis().is_none() => return None,
            (DType::I8, DType::I8 | DType::I4, None | Some(DType::I32)) => false,
            (DType::I16, DType::I8 | DType::I4, Some(DType::I32)) => false,
            (DType::I16, DType::I8 | DType::I4, None | Some(DType::I64)) | (DType::I16, DType::I16, None) => true,
            _ => return None,
        };
        let is_per_channel = task.op.weight_axis().map(Granularity::Channel) == Some(quantization.granularity);
        let is_symmetric = quantization.zero_points.iter().all(|&zero| zero == 0);
        if !(is_per_channel && is_symmetric || Affine::of(weights).is_some()) {
            return None;
        }

        let is_dense = matches!(task.op, Op::FullyConnected { .. });
        let rounding = match task.kernels {
            Kernels::Reference | Kernels::NearXnnpack | Kernels::NearerXnnpack if is_dense => Rounding::Float,
            Kernels::NearerXnnpack if task.input(0).dtype == DType::I8 => Rounding::Float,
            _ if has_wide_sums => Rounding::Wide,
            _ => Rounding::Double,
        };
        let ratios: Vec<_> =
            scales.iter().map(|&scale| x.wide_scale() * f64::from(scale) / output.wide_scale()).collect();
        let bounds = task.op.activation().unwrap_or(Activation::None).bounds();
        let output =
            if dtype == DType::I8 { Output::new::<i8>(output, bounds) } else { Output::new::<i16>(output, bounds) };
        Some(Self {
            zeros: [x.zero, zero],
            has_wide_sums,
            rescale: Rescale::new(task.processor, rounding, &ratios, output),
        })
    }

    pub fn plan(self, task: &Task) -> Result<Routine> {
        let (is_wide, processor) = (task.input(0).dtype == DType::I16, task.processor);
        let no_bias = || vec![0; task.output().shape.last().copied().unwrap_or(1)];
        let bias = task.inputs.get(2).and_then(|bias| bias.constant()).map_or_else(no_bias, Tensor::to_i64);
        let Some(summer) = self.summer(task, &bias)? else {
            return Ok(self.plan_plain(task));
        };
        if !is_wide {
            let digits = self.zeros.map(Digit::whole);
            return Ok(routine(move |inputs, outputs| {
                with_scratch(outputs[0].len(), |sums| {
                    summer.run::<i8, i8>(inputs, digits, sums)?;
                    self.rescale.run::<i8>(sums, cast_mut(outputs[0]));
                    Ok(())
                })
            }));
        }

        // Sums of int16 overflow 32 bits, so each byte is multiplied apart.
        let is_second_wide = task.input(1).dtype == DType::I16;
        let seconds = if is_second_wide { Digit::BYTES.to_vec() } else { vec![Digit::whole(self.zeros[1])] };
        Ok(routine(move |inputs, outputs| {
            let levels = cast_mut::<i16>(outputs[0]);
            with_scratch(levels.len(), |totals: &mut [i64]| {
                totals.chunks_exact_mut(bias.len()).for_each(|pixel| pixel.copy_from_slice(&bias));
                for (first, &second) in itertools::iproduct!(Digit::BYTES, &seconds) {
                    with_scratch(levels.len(), |sums| {
                        match is_second_wide {
                            true => summer.run::<i16, i16>(inputs, [first, second], sums)?,
                            false => summer.run::<i16, i8>(inputs, [first, second], sums)?,
                        }
                        let shift = first.shift + second.shift;
                        processor.vectorize(
                            #[inline(always)]
                            || {
                                for (total, &sum) in totals.iter_mut().zip(&*sums) {
                                    *total = total.wrapping_add(i64::from(sum) << shift);
                                }
                            },
                        );
                        Ok(())
                    })?;
                }
                self.finish(totals, levels);
                Ok(())
            })
        }))
    }

    /// The fast way to the sums, if there is one. It adds `bias` only to the sums of int8.
    fn summer(&self, task: &Task, bias: &[i64]) -> Result<Option<Summer>> {
        let (is_wide, weights) = (task.input(0).dtype == DType::I16, task.input(1));
        let depth = match task.op {
            Op::BatchMatMul { transpose_b, .. } => weights.shape[weights.rank() - 2 + usize::from(*transpose_b)],
            _ => weights.elements() / bias.len(),
        };
        Ok(match (task.op, task.inputs[1].constant().and_then(Tensor::values::<i8>)) {
            _ if is_wide && depth > MAX_DEPTH => None,
            (&Op::BatchMatMul { transpose_a, transpose_b }, _) => {
                Some(Summer::Matrices(Matrices::new::<i32>(task, transpose_a, transpose_b)))
            }
            (_, Some(weights)) => {
                let bias: Vec<_> = bias.iter().map(|&bias| if is_wide { 0 } else { bias as i32 }).collect();
                if !is_wide
                    && self.zeros[1] == 0
                    && let Some(bytes) = ByteConvolution::new(task, weights, &bias, self.zeros[0])?
                {
                    return Ok(Some(Summer::Bytes(bytes)));
                }
                let terms: Vec<_> = weights.iter().map(|&weight| i16::from(weight) - self.zeros[1] as i16).collect();
                match IntegerWinograd::new(task, &terms, &bias)? {
                    Some(winograd) => Some(Summer::Winograd(winograd)),
                    None => Weighted::new(task, &terms, &bias)?.map(Summer::Weighted),
                }
            }
            (_, None) => None,
        })
    }

    pub fn plan_plain(self, task: &Task) -> Routine {
        on_tensors(task, move |op, inputs, outputs| {
            let zeros = self.zeros.into_iter().chain([0]);
            let steps =
                |(input, zero): (&&Tensor, i32)| input.to_i64().iter().map(|level| level - i64::from(zero)).collect();
            let operands: Vec<Vec<i64>> = inputs.iter().zip(zeros).map(steps).collect();
            let mut sums = plain::sums(op, &operands, [inputs[0].shape(), inputs[1].shape()], &outputs[0].shape);
            let mut levels = vec![0_i16; sums.len()];
            self.finish(&mut sums, &mut levels);
            Ok(vec![Tensor::from_i64(outputs[0].clone(), levels.into_iter().map(i64::from))])
        })
    }

    fn finish(&self, sums: &mut [i64], levels: &mut [i16]) {
        if !self.has_wide_sums {
            sums.iter_mut().for_each(|sum| *sum = (*sum as i32).into());
        }
        self.rescale.run_each(sums, levels);
    }
}

/// The part of a level that enters a product.
#[derive(Clone, Copy)]
struct Digit {
    shift: u32,
    mask: i16,
    zero: i16,
}

impl Digit {
    const BYTES: [Self; 2] = [Self { shift: 0, mask: 0xff, zero: 0 }, Self { shift: 8, mask: -1, zero: 0 }];

    fn whole(zero: i32) -> Self {
        Self { shift: 0, mask: -1, zero: zero as i16 }
    }

    fn of<T: Level>(self) -> impl Fn(T) -> i16 + Copy {
        move |level| match super::is_wide::<T>() {
            true => (level.widen() as i16 >> self.shift) & self.mask,
            false => level.widen() as i16 - self.zero,
        }
    }
}

enum Summer {
    Weighted(Weighted<i32>),
    Winograd(IntegerWinograd),
    Bytes(ByteConvolution),
    Matrices(Matrices),
}

impl Summer {
    fn run<A: Level, B: Level>(&self, inputs: &[&[u8]], [a, b]: [Digit; 2], sums: &mut [i32]) -> Result<()> {
        match self {
            Self::Weighted(weighted) => weighted.run(cast(inputs[0]), a.of::<A>(), sums),
            Self::Winograd(winograd) => winograd.run(cast(inputs[0]), a.of::<A>(), sums),
            Self::Bytes(bytes) => bytes.run(inputs[0], sums),
            Self::Matrices(matrices) => {
                matrices.run((cast(inputs[0]), a.of::<A>()), (cast(inputs[1]), b.of::<B>()), sums)
            }
        }
    }
}
