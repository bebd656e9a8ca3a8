//! Sums and means.

use quantize_graph::Reduction;

use super::fixed::Multiplier;
use super::{Affine, Output};
use crate::buffer::{cast, cast_mut, with_scratch};
use crate::kernel::{Routine, Task, routine};
use crate::loops::Folding;
use crate::plain::groups;
use crate::vector::Level;

pub(super) fn sum<T: Level>(task: &Task, kind: Reduction, axes: &[usize], x: Affine, to: Affine) -> Routine {
    let (processor, shape) = (task.processor, &task.input(0).shape);
    let (folding, [starts, members]) = (Folding::new(processor, shape, axes), groups(shape, axes));
    let (count, output) = (members.count().max(1) as i64, Output::unclamped::<T>(to));
    let mut rescale = Multiplier::new(x.wide_scale() / to.wide_scale());
    if kind == Reduction::Mean {
        let shift = (count.ilog2() as i32).min(31 + rescale.exponent);
        let mantissa = (i64::from(rescale.mantissa) << shift) / count;
        rescale = Multiplier { mantissa: mantissa as i32, exponent: rescale.exponent - shift };
    }
    let divisor = if kind == Reduction::Mean { count as f64 } else { 1.0 };
    let ratio = super::rounds_once::<T>(task).then(|| x.wide_scale() / to.wide_scale() / divisor);
    let offset = x.zero.wrapping_mul(count as i32);
    routine(move |inputs, outputs| {
        let (input, levels) = (cast::<T>(inputs[0]), cast_mut::<T>(outputs[0]));
        with_scratch(levels.len(), |sums: &mut [i32]| {
            if let Some(folding) = folding {
                folding.run(input, sums, 0, i32::wrapping_add);
            } else {
                for (sum, [start]) in sums.iter_mut().zip(starts.elements()) {
                    *sum = members.elements().fold(0, |sum, [at]| sum.wrapping_add(input[start + at].into()));
                }
            }
            let steps = move |sum: i32| {
                ratio.map_or(rescale.apply(sum), |ratio| (f64::from(sum) * ratio).round_ties_even() as i32)
            };
            processor.map(sums, levels, move |sum| output.level(steps(sum.wrapping_sub(offset))));
            Ok(())
        })
    })
}
