//! Ops that are a few copies between strided views.

use bytemuck::Pod;
use quantize_graph::shape::permuted;
use quantize_graph::{Op, PadMode, Result, Tensor, storage};

use super::element;
use crate::buffer::{cast, cast_mut};
use crate::kernel::{Routine, Task, routine};
use crate::walk::{Axis, Walk, broadcast_steps, dense_steps, four};

/// The side of the squares in which a transposition stays in cache.
const TILE: usize = 32;

/// A copy from one strided view to another.
pub(crate) struct Transfer {
    walk: Walk<2>,
    /// The axis along which the source is contiguous, if it is not the inner one.
    across: Option<Axis<2>>,
}

impl Transfer {
    pub fn new(shape: &[usize], start: [usize; 2], steps: [&[isize]; 2]) -> Self {
        let mut walk = Walk::new(shape, start, steps);
        let contiguous = walk.outer.iter().position(|axis| axis.steps[0] == 1).filter(|_| walk.inner.steps[0] > 1);
        Self { across: contiguous.map(|axis| walk.outer.remove(axis)), walk }
    }

    /// Fills a row-major tensor of `shape` from a view.
    fn reading(shape: &[usize], start: usize, steps: &[isize]) -> Self {
        Self::new(shape, [start, 0], [steps, &dense_steps(shape)])
    }

    pub fn transposing(shape: &[usize], permutation: &[usize]) -> Self {
        Self::reading(&permuted(shape, permutation), 0, &permuted(&dense_steps(shape), permutation))
    }

    pub fn run<T: Copy>(&self, source: &[T], target: &mut [T]) {
        let inner = self.walk.inner;
        for start @ [from, to] in self.walk.runs() {
            match (self.across, inner.steps) {
                (None, [1, 1]) => target[to..][..inner.size].copy_from_slice(&source[from..][..inner.size]),
                (None, [0, 1]) => target[to..][..inner.size].fill(source[from]),
                (None, _) => copy_each(source, target, start, inner),
                (Some(across), [_, 1]) if across.size.min(inner.size) >= TILE / 2 => {
                    copy_through_tile(source, target, start, across, inner);
                }
                (Some(across), _) => copy_tiles(source, target, start, across, inner),
            }
        }
    }
}

/// Transposes float weights in bands, so that the result need not be in memory all at once.
pub fn transposed(weights: &Tensor, permutation: &[usize]) -> Result<Tensor> {
    let (shape, steps) = (permuted(weights.shape(), permutation), permuted(&dense_steps(weights.shape()), permutation));
    let axis = shape.iter().position(|&size| size > 1).unwrap_or(0);
    let row = shape[axis + 1..].iter().product::<usize>() * size_of::<f32>();
    let data = storage::derive(weights.ty().bytes(), TILE * row, |offset, band| {
        let rows = [&[band.len() / row], &shape[axis + 1..]].concat();
        let transfer = Transfer::reading(&rows, offset / row * steps[axis] as usize, &steps[axis..]);
        transfer.run::<u32>(cast(weights.bytes()), cast_mut(band));
    })?;
    Tensor::from_bytes(weights.ty().with_shape(shape), data)
}

/// Reads and writes whole lines. Walking down a source whose stride is a power of two would miss the cache each time.
fn copy_through_tile<T: Copy>(source: &[T], target: &mut [T], start: [usize; 2], rows: Axis<2>, columns: Axis<2>) {
    let mut tile = [[source[start[0]]; TILE]; TILE];
    for column in (0..columns.size).step_by(TILE) {
        for row in (0..rows.size).step_by(TILE) {
            let corner = columns.advance(rows.advance(start, row as isize), column as isize);
            let (height, width) = (TILE.min(rows.size - row), TILE.min(columns.size - column));
            for (index, line) in (0..).zip(&mut tile[..width]) {
                line[..height].copy_from_slice(&source[columns.advance(corner, index)[0]..][..height]);
            }
            for index in 0..height {
                let line = &mut target[rows.advance(corner, index as isize)[1]..][..width];
                line.iter_mut().zip(&tile).for_each(|(element, staged)| *element = staged[index]);
            }
        }
    }
}

fn copy_tiles<T: Copy>(source: &[T], target: &mut [T], start: [usize; 2], rows: Axis<2>, columns: Axis<2>) {
    for row in (0..rows.size).step_by(TILE) {
        for column in (0..columns.size).step_by(TILE) {
            let corner = columns.advance(rows.advance(start, row as isize), column as isize);
            let rows = Axis { size: TILE.min(rows.size - row), ..rows };
            let columns = Axis { size: TILE.min(columns.size - column), ..columns };
            let (short, long) = if rows.size <= columns.size { (rows, columns) } else { (columns, rows) };
            for line in 0..short.size {
                copy_each(source, target, short.advance(corner, line as isize), long);
            }
        }
    }
}

#[inline(always)]
fn copy_each<T: Copy>(source: &[T], target: &mut [T], start: [usize; 2], axis: Axis<2>) {
    for count in 0..axis.size as isize {
        let [from, to] = axis.advance(start, count);
        target[to] = source[from];
    }
}

pub(super) fn plan<T: Pod + Send + Sync>(task: &Task) -> Option<Routine> {
    let transfers = transfers(task)?;
    let background = match task.op {
        Op::Pad { mode: PadMode::Constant(number), .. } => Some(element::<T>(task.output(), *number)),
        _ => None,
    };
    Some(routine(move |inputs, outputs| {
        if let Some(background) = background {
            cast_mut(outputs[0]).fill(background);
        }
        // A concatenation has a transfer for each input, and a split one for each output.
        for (index, transfer) in transfers.iter().enumerate() {
            let (input, output) = (index.min(inputs.len() - 1), index.min(outputs.len() - 1));
            transfer.run::<T>(cast(inputs[input]), cast_mut(outputs[output]));
        }
        Ok(())
    }))
}

fn transfers(task: &Task) -> Option<Vec<Transfer>> {
    let (from, to) = (&task.input(0).shape[..], &task.output().shape[..]);
    let (mut steps, target_steps) = (dense_steps(from), dense_steps(to));
    let offset = |index: &[usize], steps: &[isize]| -> usize {
        index.iter().zip(steps).map(|(&index, &step)| index.wrapping_mul(step as usize)).fold(0, usize::wrapping_add)
    };
    let transfer = match task.op {
        Op::Reshape { .. } => Transfer::reading(from, 0, &steps),
        Op::Transpose { permutation } => Transfer::transposing(from, permutation),
        Op::Slice { begin, step, .. } => {
            let skips: Vec<_> =
                steps.iter().zip(step).map(|(stride, &step)| stride.wrapping_mul(step as isize)).collect();
            Transfer::reading(to, offset(begin, &steps), &skips)
        }
        Op::Reverse { axis } => {
            let last = from[*axis].saturating_sub(1) * steps[*axis] as usize;
            steps[*axis] *= -1;
            Transfer::reading(to, last, &steps)
        }
        Op::BroadcastTo { .. } => Transfer::reading(to, 0, &broadcast_steps(from, to.len())),
        Op::Tile { multiples } => {
            let shape: Vec<_> = multiples.iter().zip(from).flat_map(|(&times, &size)| [times, size]).collect();
            Transfer::reading(&shape, 0, &steps.iter().flat_map(|&step| [0, step]).collect::<Vec<_>>())
        }
        &Op::DepthToSpace { block } => {
            let [batch, height, width, _] = four(from);
            Transfer::transposing(&[batch * height, width, block, block * to[3]], &[0, 2, 1, 3])
        }
        &Op::SpaceToDepth { block } => {
            let [batch, height, width, _] = four(to);
            Transfer::transposing(&[batch * height, block, width, block * from[3]], &[0, 2, 1, 3])
        }
        Op::Pad { amounts, mode: PadMode::Constant(_) } => {
            let before: Vec<_> = amounts.iter().map(|amount| amount[0]).collect();
            Transfer::new(from, [0, offset(&before, &target_steps)], [&steps, &target_steps])
        }
        Op::Concat { axis } => {
            let parts = placed(task.inputs.iter().map(|part| &part.ty().shape[..]), *axis, &target_steps);
            return Some(
                parts.map(|(part, at)| Transfer::new(part, [0, at], [&dense_steps(part), &target_steps])).collect(),
            );
        }
        Op::Split { axis, .. } => {
            let parts = placed(task.outputs.iter().map(|part| &part.shape[..]), *axis, &steps);
            return Some(parts.map(|(part, at)| Transfer::reading(part, at, &steps)).collect());
        }
        _ => return None,
    };
    Some(vec![transfer])
}

/// Each of the `parts` with its offset in the whole that they form along `axis`.
fn placed<'a>(
    parts: impl Iterator<Item = &'a [usize]>,
    axis: usize,
    whole_steps: &[isize],
) -> impl Iterator<Item = (&'a [usize], usize)> {
    let step = whole_steps[axis] as usize;
    parts.scan(0, move |next, part| Some((part, std::mem::replace(next, *next + part[axis] * step))))
}
