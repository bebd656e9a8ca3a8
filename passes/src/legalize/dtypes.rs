//! Moves ops to element types that their kernels have.

use quantize_graph::{Binary, Build, DType, Graph, Node, Op, Result, Rewrite, Unary};

use crate::Rules;
use crate::matching::{replace_outputs, require};

pub(super) fn rules() -> Rules {
    rules![spell_out_for_int64, compute_in_another_type]
}

/// The type to run `op` in, if it has no kernel for a first operand of plain `dtype`.
fn stand_in(op: &Op, dtype: DType) -> Option<DType> {
    let is_narrow = matches!(dtype, DType::I8 | DType::U8 | DType::I16 | DType::Bool);
    let lacks_kernel = match op {
        Op::Unary(Unary::LogicalNot) | Op::Binary { kind: Binary::LogicalAnd | Binary::LogicalOr, .. } => false,
        Op::Binary { kind: Binary::Div | Binary::FloorDiv | Binary::Pow, .. }
        | Op::ArgMax { .. }
        | Op::ArgMin { .. }
        | Op::ScatterNd { .. } => is_narrow || dtype == DType::I64,
        // The kernels for narrow integers take them to be quantized.
        Op::Unary(_) | Op::Binary { .. } | Op::Compare(_) | Op::Cumsum { .. } | Op::Pad { .. } => is_narrow,
        Op::Reduce { .. } => is_narrow && dtype != DType::Bool,
        Op::DepthToSpace { .. } | Op::SpaceToDepth { .. } | Op::SpaceToBatch { .. } | Op::BatchToSpace { .. } => {
            is_narrow
        }
        Op::ReverseSequence { .. } => matches!(dtype, DType::I8 | DType::Bool),
        Op::Resize { .. } => return (dtype != DType::F32).then_some(DType::F32),
        _ => false,
    };
    lacks_kernel.then_some(DType::I32)
}

/// An op without a kernel for its type runs between casts. Those whose values might not fit are [gone](super::wide).
fn compute_in_another_type(graph: &Graph, node: &Node) -> Rewrite {
    let own = graph.ty(node.input(0)).dtype;
    let other = stand_in(&node.op, own)?;
    // Of data and indices, it is whichever comes first.
    let data = node.op.data_operands(node.inputs.len());
    let cast_operands = if data.start == 0 { data.end } else { data.start };
    graph.replace_many(&[node], |patch| {
        let mut inputs = node.inputs.clone();
        for input in &mut inputs[..cast_operands] {
            *input = patch.cast(*input, other)?;
        }
        let results = patch.add_multi(node.op.clone(), &inputs)?.into_iter().zip(&node.outputs);
        let results = results.map(|(new, &old)| patch.cast(new, graph.ty(old).dtype)).collect::<Result<_>>()?;
        replace_outputs(patch, node, results);
        Ok(())
    })
}

/// Some ops that lack an int64 kernel are made of others that have one.
fn spell_out_for_int64(graph: &Graph, node: &Node) -> Rewrite {
    let x = node.input(0);
    require!(graph.ty(x).dtype == DType::I64);
    match node.op {
        Op::Unary(Unary::Abs) => graph.replace(&[node], |patch| {
            patch.unary(Unary::Neg, x).and_then(|negated| patch.binary(Binary::Maximum, x, negated))
        }),
        Op::Unary(Unary::Sign) => graph.replace(&[node], |patch| patch.clamp(x, -1.0, 1.0)),
        Op::Binary { kind: Binary::SquaredDifference, .. } => graph.replace(&[node], |patch| {
            patch.binary(Binary::Sub, x, node.input(1)).and_then(|difference| patch.unary(Unary::Square, difference))
        }),
        _ => None,
    }
}
