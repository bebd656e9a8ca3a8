//! Computes ops whose operands are all constant.

use itertools::Itertools;
use quantize_graph::shape::moves_data;
use quantize_graph::{DType, Granularity, Grid, Op, Quantization, Result, Tensor, infer, storage};

/// A folded result may be this much larger than its operands. Past that the op stays, so that a
/// small constant tiled to a gigabyte remains a small file.
const MAX_GROWTH_BYTES: usize = 1 << 20;
/// And this much larger than its largest operand, so that repeated doubling ends too.
const MAX_JOINED_BYTES: usize = 1 << 26;

/// The results of `op`, or `None` if they are too large to be worth storing.
///
/// A learned grid follows its weights through changes of layout.
pub fn fold(op: &Op, inputs: &[&Tensor]) -> Result<Option<Vec<Tensor>>> {
    if op.steers() || matches!(op, Op::Custom(_) | Op::Count { .. }) {
        return Ok(None);
    }
    let types = infer(op, &inputs.iter().map(|tensor| tensor.ty()).collect::<Vec<_>>())?;
    if let Op::Reshape { shape } = op {
        return Ok(Some(vec![inputs[0].reshaped(shape.clone())]));
    }
    let distinct = inputs.iter().map(|tensor| tensor.bytes()).unique_by(|bytes| (bytes.as_ptr(), bytes.len()));
    let (all, largest) = distinct.fold((0, 0), |(all, largest), bytes| (all + bytes.len(), bytes.len().max(largest)));
    let after: usize = types.iter().map(|ty| ty.bytes()).sum();
    let only_widens = matches!(op, Op::Cast(_) | Op::Dequantize);
    if after > (all + MAX_GROWTH_BYTES).min(largest + MAX_JOINED_BYTES) && !only_widens {
        return Ok(None);
    }
    let results = match op {
        Op::Transpose { permutation }
            if inputs[0].dtype() == DType::F32 && moves_data(inputs[0].shape(), permutation) =>
        {
            vec![quantize_engine::transposed(inputs[0], permutation)?]
        }
        _ => quantize_engine::evaluate(op, inputs, &types.iter().collect::<Vec<_>>())?,
    };
    inputs.iter().for_each(|tensor| storage::release(tensor.bytes()));
    let grid = grid_after(op, inputs[0]);
    Ok(Some(results.into_iter().map(|tensor| tensor.with_grid(grid.clone())).collect()))
}

/// The grid that the results of `op` lie on, given its first operand.
fn grid_after(op: &Op, x: &Tensor) -> Option<Grid> {
    if let Op::FakeQuant(grid) = op {
        return Some(grid.clone());
    }
    let grid = x.grid()?;
    let channel_axis = match grid.quantization.granularity {
        Granularity::Tensor => None,
        Granularity::Channel(axis) => Some(axis),
        Granularity::Block(_) => return None,
    };
    match (op, channel_axis) {
        (Op::Transpose { permutation }, _) => grid.transposed(permutation),
        (Op::Slice { begin, size, step }, Some(axis)) => {
            let channels = (0..size[axis]).map(|index| begin[axis] + index * step[axis]);
            let Quantization { scales, zero_points, granularity } = &grid.quantization;
            let (scales, zero_points) = channels.map(|channel| (scales[channel], zero_points[channel])).unzip();
            Some(Grid { quantization: Quantization { scales, zero_points, granularity: *granularity }, ..*grid })
        }
        (Op::Reverse { axis } | Op::Split { axis, .. }, _) if channel_axis != Some(*axis) => Some(grid.clone()),
        (Op::Slice { .. } | Op::Gather { .. }, None) => Some(grid.clone()),
        _ => None,
    }
}
