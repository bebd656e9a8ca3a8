//! The parts that an output is joined from. Large numbers in one must not hide the loss of another.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use quantize_graph::{Binary, DType, Graph, Op, Reduction, Result, Tensor, TensorType, Unary, ValueId};

pub(crate) fn only_assembles(op: &Op) -> bool {
    matches!(op, Op::Concat { .. } | Op::Reshape { .. } | Op::Transpose { .. })
}

/// The tensors that `output` is put together from, by concatenation and changes of shape alone.
pub fn joined_parts(graph: &Graph, output: ValueId) -> Vec<ValueId> {
    let (mut pending, mut parts) = (vec![output], Vec::new());
    let mut seen = HashSet::new();
    while let Some(value) = pending.pop() {
        match graph.producer(value).filter(|node| only_assembles(&node.op)) {
            Some(node) => pending.extend(node.inputs.iter().rev().filter(|&&input| seen.insert(input))),
            None => parts.push(value),
        }
    }
    parts
}

/// For each of the `parts` of `output`, the positions of its elements there.
pub(super) fn positions(graph: &Graph, output: ValueId, parts: &[ValueId]) -> Result<Vec<Vec<usize>>> {
    if parts.len() == 1 {
        return Ok(vec![Vec::from_iter(0..graph.ty(output).elements())]);
    }
    // Each part is filled with its own number, and assembled as the model would.
    let numbers_like = |value| TensorType::new(DType::I32, graph.shape(value));
    let mut numbered = HashMap::new();
    for (number, &part) in (0..).zip(parts) {
        numbered.insert(part, Tensor::typed(numbers_like(part), vec![number; graph.ty(part).elements()]));
    }
    for node in graph.nodes().filter(|node| only_assembles(&node.op)) {
        if let Some(operands) = node.inputs.iter().map(|input| numbered.get(input)).collect::<Option<Vec<_>>>() {
            let assembled = quantize_engine::evaluate(&node.op, &operands, &[&numbers_like(node.output())])?;
            numbered.extend(node.outputs.iter().copied().zip(assembled));
        }
    }
    let mut positions = vec![Vec::new(); parts.len()];
    for (position, number) in numbered[&output].to_i64().into_iter().enumerate() {
        positions[number as usize].push(position);
    }
    Ok(positions)
}

/// Whether `value` holds what softmaxes or sigmoids gave: moved, picked, averaged or multiplied together.
pub fn is_probability(graph: &Graph, value: ValueId) -> bool {
    let mut pending = vec![value];
    let mut seen = HashSet::new();
    while let Some(value) = pending.pop() {
        let Some(node) = graph.producer(value) else { return false };
        let keeps_probabilities = node.op.only_picks()
            || matches!(
                node.op,
                Op::Binary { kind: Binary::Mul, .. }
                    | Op::Reduce { kind: Reduction::Mean, .. }
                    | Op::Resize { .. }
                    | Op::Pool { .. }
                    | Op::Quantize
                    | Op::Dequantize
                    | Op::FakeQuant(_)
            );
        let real_operands = node.inputs.iter().copied().filter(|&input| is_real(graph, input)).collect_vec();
        match node.op {
            _ if !is_real(graph, value) => return false,
            Op::Softmax { .. } | Op::Unary(Unary::Logistic) => {}
            _ if keeps_probabilities => pending.extend(real_operands.into_iter().filter(|&input| seen.insert(input))),
            _ => return false,
        }
    }
    true
}

/// Whether `value` holds real numbers, and not indices or truth values.
pub(super) fn is_real(graph: &Graph, value: ValueId) -> bool {
    graph.ty(value).dtype.is_float() || graph.ty(value).is_quantized()
}
