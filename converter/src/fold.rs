//! Computes ops whose operands are all constant.

use quantize_graph::{Op, Result, Tensor, infer};

/// A folded result may be this much larger than its operands. Past that the op stays, so that a
/// small constant tiled to a gigabyte remains a small file.
const MAX_GROWTH_BYTES: usize = 1 << 20;

/// The results of `op`, or `None` if they are too large to be worth storing.
///
/// A learned grid follows its weights through changes of layout.
pub(crate) fn fold(op: &Op, inputs: &[&Tensor]) -> Result<Option<Vec<Tensor>>> {
    let types = infer(op, &inputs.iter().map(|tensor| tensor.ty()).collect::<Vec<_>>())?;
    if let Op::Reshape { shape } = op {
        return Ok(Some(vec![inputs[0].reshaped(shape.clone())]));
    }
    let before: usize = inputs.iter().map(|tensor| tensor.ty().bytes()).sum();
    let after: usize = types.iter().map(|ty| ty.bytes()).sum();
    let only_widens = matches!(op, Op::Cast(_) | Op::Dequantize);
    if after > before + MAX_GROWTH_BYTES && !only_widens {
        return Ok(None);
    }
    let grid = match op {
        Op::FakeQuant(grid) => Some(grid.clone()),
        Op::Transpose { permutation } => inputs[0].grid().and_then(|grid| grid.transposed(permutation)),
        _ => None,
    };
    let results = quantize_engine::evaluate(op, inputs, &types.iter().collect::<Vec<_>>())?;
    Ok(Some(results.into_iter().map(|tensor| tensor.with_grid(grid.clone())).collect()))
}
