//! Attention masks: constants such as −1e9, whose only job is to make a softmax give zero.

use std::collections::HashSet;

use quantize_graph::{Binary, Build, Graph, Node, Op, Rewrite, Tensor, ValueId};

/// As good as −∞ to a softmax, yet near enough to the scores for an integer ADD to keep them.
pub(crate) const MASKED: f32 = -1000.0;

/// A hugely negative constant that only ends up in softmaxes becomes a moderately negative one.
pub(super) fn tame_mask_constant(graph: &Graph, node: &Node) -> Rewrite {
    let is_huge = |value: &f32| *value <= 9.0 * MASKED;
    let mask = |&input: &ValueId| {
        graph.constant(input).filter(|tensor| tensor.values().is_some_and(|values| values.iter().any(is_huge)))
    };
    let can_mask = carries_mask(&node.op) || matches!(node.op, Op::Binary { kind: Binary::Mul, .. });
    let operand = node.inputs.iter().position(|input| can_mask && mask(input).is_some())?;
    if node.outputs.len() != 1 || !only_reaches_softmax(graph, node.output()) {
        return None;
    }
    let constant = mask(&node.input(operand))?;
    let tamed = constant.to_f32().iter().map(|value| if is_huge(value) { MASKED } else { *value }).collect();
    graph.replace(&[node], |patch| {
        let mut inputs = node.inputs.clone();
        inputs[operand] = patch.literal(Tensor::new(constant.shape(), tamed));
        patch.add(node.op.clone(), &inputs)
    })
}

fn carries_mask(op: &Op) -> bool {
    op.only_moves() || matches!(op, Op::Binary { kind: Binary::Add | Binary::Maximum, .. })
}

fn only_reaches_softmax(graph: &Graph, start: ValueId) -> bool {
    let (mut pending, mut seen) = (vec![start], HashSet::new());
    while let Some(value) = pending.pop() {
        if graph.is_output(value) {
            return false;
        }
        for user in graph.users(value).filter(|user| seen.insert(user.id)) {
            match user.op {
                Op::Softmax { beta } if beta >= 0.1 => {}
                _ if carries_mask(&user.op) => pending.extend(&user.outputs),
                _ => return false,
            }
        }
    }
    true
}
