//! How large an integer tensor can be, whatever the input. Most int64 in a model is an index, which fits 32 bits.

use quantize_graph::{Binary, DType, Graph, Op, Reduction, Unary, ValueId};

/// An upper bound of the magnitude of every element of `value`.
pub(super) fn magnitude(graph: &Graph, value: ValueId) -> f64 {
    const NODES_CONSULTED: usize = 256;
    search(graph, value, &mut { NODES_CONSULTED })
}

pub(super) fn fits_int32(magnitude: f64) -> bool {
    magnitude <= -f64::from(i32::MIN)
}

fn search(graph: &Graph, value: ValueId, budget: &mut usize) -> f64 {
    let dtype = graph.ty(value).dtype;
    let (least, greatest) = dtype.limits();
    let of_type = (-(least as f64)).max(greatest as f64);
    if dtype.is_float() {
        return of_type;
    }
    if let Some(constant) = graph.constant(value) {
        return constant.to_i64().into_iter().map(i64::unsigned_abs).max().unwrap_or(0) as f64;
    }
    let Some(node) = graph.producer(value).filter(|_| *budget > 0) else { return of_type };
    *budget -= 1;
    let mut operand = |index| search(graph, node.input(index), budget);
    let (shape, elements) = (graph.shape(node.input(0)), graph.ty(node.input(0)).elements());
    let bound = match node.op {
        Op::ArgMax { axis, .. } | Op::ArgMin { axis, .. } => shape[axis] as f64,
        Op::TopK { .. } if value != node.output() => shape[shape.len() - 1] as f64,
        Op::Unary(Unary::Sign) => 1.0,
        Op::Unary(Unary::Square) => operand(0).powi(2),
        Op::Unary(Unary::Abs | Unary::Neg) | Op::Gather { .. } | Op::GatherNd => operand(0),
        Op::Cast(DType::I32 | DType::I64) | Op::Reduce { kind: Reduction::Mean, .. } => operand(0),
        Op::Clamp { min, max } => {
            let unclamped = operand(0);
            let ends = [-unclamped, unclamped].map(|end| end.max(min.into()).min(max.into()).abs());
            ends[0].max(ends[1])
        }
        Op::Binary { kind: Binary::Add | Binary::Sub, .. } => operand(0) + operand(1),
        Op::Binary { kind: Binary::Mul, .. } => operand(0) * operand(1),
        Op::Binary { kind: Binary::Pow, .. } => operand(0).powf(operand(1)).max(1.0),
        Op::Binary { kind: Binary::Div | Binary::FloorDiv, .. } => operand(0),
        Op::Binary { kind: Binary::FloorMod, .. } => operand(1),
        Op::Reduce { kind: Reduction::Sum, .. } => operand(0) * (elements / graph.ty(value).elements().max(1)) as f64,
        Op::Cumsum { axis, .. } => operand(0) * shape[axis] as f64,
        Op::Pad { mode: quantize_graph::PadMode::Constant(fill), .. } => operand(0).max(fill.abs().into()),
        ref op if op.only_picks() => (0..node.inputs.len()).map(operand).fold(0.0, f64::max),
        _ => of_type,
    };
    bound.min(of_type)
}
