//! Ops in which the position of an output says where it comes from, though not by strides.

use bytemuck::Pod;
use quantize_graph::{Op, PadMode, Resize, TensorType};

use super::element;
use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::walk::four;

pub(super) fn plan<T: Pod + Send + Sync>(task: &Task) -> Option<Routine> {
    let (from, to) = (task.input(0).shape.clone(), task.output().shape.clone());
    Some(match task.op.clone() {
        Op::Pad { amounts, mode: mode @ (PadMode::Reflect | PadMode::Symmetric) } => {
            let axes = amounts.iter().rposition(|amount| *amount != [0, 0]).map_or(0, |axis| axis + 1);
            let repeated = usize::from(mode == PadMode::Symmetric);
            pick::<T>(task, axes, move |index| {
                let mirrored = index.iter().zip(&amounts).zip(&from).map(|((&at, &[before, _]), &size)| {
                    match at.checked_sub(before) {
                        None => (before - at - repeated, size),
                        Some(at) if at >= size => (2 * size + repeated - 2 - at, size),
                        Some(at) => (at, size),
                    }
                });
                Some(mirrored.fold(0, |run, (at, size)| run * size + at))
            })
        }
        Op::Resize { kind: Resize::Nearest, size, align_corners, half_pixel_centers } => {
            let [_, height, width, _] = four(&from);
            let rows = nearest(height, size[0], align_corners, half_pixel_centers);
            let columns = nearest(width, size[1], align_corners, half_pixel_centers);
            pick::<T>(task, 3, move |index| Some((index[0] * height + rows(index[1])) * width + columns(index[2])))
        }
        Op::SpaceToBatch { block, padding } => pick::<T>(task, block.len() + 1, move |index| {
            let (mut phase, mut run, mut stride) = (index[0] / from[0], 0, 1);
            for (axis, &step) in block.iter().enumerate().rev() {
                let (at, size) = (index[axis + 1] * step + phase % step, from[axis + 1]);
                run += stride * at.checked_sub(padding[axis][0]).filter(|&at| at < size)?;
                (phase, stride) = (phase / step, stride * size);
            }
            Some(run + stride * (index[0] % from[0]))
        }),
        Op::BatchToSpace { block, crops } => pick::<T>(task, block.len() + 1, move |index| {
            let (mut phase, mut run, mut stride) = (0, 0, 1);
            for (axis, &step) in block.iter().enumerate() {
                let (at, size) = (index[axis + 1] + crops[axis][0], from[axis + 1]);
                (phase, run, stride) = (phase * step + at % step, run * size + at / step, stride * size);
            }
            Some(run + stride * (phase * to[0] + index[0]))
        }),
        _ => return None,
    })
}

/// The pixel of `from` that each of `to` pixels copies. The float32 arithmetic is TensorFlow's.
fn nearest(from: usize, to: usize, align_corners: bool, half_pixel_centers: bool) -> impl Fn(usize) -> usize {
    let scale = crate::plain::resize_scale(from, to, align_corners);
    let offset = if half_pixel_centers { 0.5 } else { 0.0 };
    move |at| {
        let position = (at as f32 + offset) * scale;
        ((if align_corners { position.round() } else { position }) as usize).min(from - 1)
    }
}

/// Copies runs that span all but the leading `axes`. `source` says which, or that the run is padding.
fn pick<T: Pod + Send + Sync>(
    task: &Task,
    axes: usize,
    source: impl Fn(&[usize]) -> Option<usize> + Send + Sync + 'static,
) -> Routine {
    let (leading, trailing) = task.output().shape.split_at(axes);
    let (leading, length) = (leading.to_vec(), trailing.iter().product::<usize>().max(1));
    let zero = element::<T>(task.output(), 0.0);
    routine(move |inputs, outputs| {
        let input = cast::<T>(inputs[0]);
        let index = &mut [0; TensorType::MAX_RANK][..axes];
        for run in cast_mut::<T>(outputs[0]).chunks_exact_mut(length) {
            match source(index) {
                Some(from) => run.copy_from_slice(&input[from * length..][..length]),
                None => run.fill(zero),
            }
            for (at, &size) in index.iter_mut().zip(&leading).rev() {
                *at = if *at + 1 < size { *at + 1 } else { 0 };
                if *at > 0 {
                    break;
                }
            }
        }
        Ok(())
    })
}
