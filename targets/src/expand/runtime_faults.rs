//! Forms that are right on paper, and that LiteRT computes wrongly. They depend on the final wiring, so this pass
//! comes after quantization.

use crate::Profile;
use quantize_graph::{
    Binary, Build, Comparison, Graph, Node, Op, Patch, Result, Rewrite, Rule, Unary, ValueId, rewrite,
};

use quantize_passes::is_near_constant;
use quantize_passes::matching::{is_float, is_reshape, number, operand, operands, require, with_operand};

/// Respells those forms in a graph that is otherwise ready to be written. No value changes.
pub fn avoid_runtime_faults(graph: &mut Graph, target: Profile) -> Result<()> {
    super::lowered::run(graph, target)?;
    let rules = [
        Rule::new(transpose_each_factor),
        Rule::new(bound_masked_sigmoid),
        Rule::new(keep_pole_of_inverse_root),
        Rule::new(copy_before_overwriting),
    ];
    rewrite(graph, "runtime faults", &rules)?;
    if target.gpu {
        super::gpu::finish(graph)?;
        rewrite(graph, "runtime faults", &[Rule::new(copy_before_overwriting)])?;
    }
    Ok(())
}

/// XNNPACK gets `t · t` wrong where `t` comes from a transpose. With a transpose for each factor it is right.
fn transpose_each_factor(graph: &Graph, product: &Node) -> Rewrite {
    let Op::BatchMatMul { transpose_a, transpose_b } = product.op else { return None };
    let transpose = graph.producer(product.input(0)).filter(|_| product.input(0) == product.input(1))?;
    let Op::Transpose { permutation } = &transpose.op else { return None };
    let mut swapped = permutation.clone();
    swapped.swap(permutation.len() - 2, permutation.len() - 1);
    graph.replace(&[product], |patch| {
        let second = patch.tracing(&transpose.trace).transpose(transpose.input(0), &swapped)?;
        let op = Op::BatchMatMul { transpose_a, transpose_b: !transpose_b };
        add_like(patch, product, op, &[product.input(0), second])
    })
}

/// XNNPACK's float sigmoid is NaN from about ±1e27 on, which a mask of the greatest float reaches.
fn bound_masked_sigmoid(graph: &Graph, sigmoid: &Node) -> Rewrite {
    /// Past this the sigmoid is 0 or 1.
    const BOUND: f32 = 104.0;
    let x = operand(sigmoid, Unary::Logistic).filter(|_| is_float(graph, sigmoid))?;
    let ceiling = graph.producer(x).and_then(|maker| number(graph, operands(maker, Binary::Minimum)?[1]));
    require!(ceiling != Some(BOUND) && is_near_constant(graph, x, |value| value.abs() > 1e20));
    graph.replace(&[sigmoid], |patch| {
        let raised = patch.binary_number(Binary::Maximum, x, (-BOUND).into())?;
        let bounded = patch.binary_number(Binary::Minimum, raised, BOUND.into())?;
        patch.unary(Unary::Logistic, bounded)
    })
}

/// XNNPACK's float `rsqrt(0)` is NaN. A model that tests or caps the result counts on infinity, as a graph network does
/// for a node without neighbours.
fn keep_pole_of_inverse_root(graph: &Graph, root: &Node) -> Rewrite {
    const REACH: usize = 3;
    let x = operand(root, Unary::Rsqrt).filter(|_| is_float(graph, root))?;
    require!(is_tested_or_capped(graph, root.output(), REACH));
    graph.replace(&[root], |patch| {
        let [least, infinity] = [f32::MIN_POSITIVE, f32::INFINITY].map(|number| patch.number(number.into(), x));
        let magnitude = patch.unary(Unary::Abs, x)?;
        let is_zero = patch.add(Op::Compare(Comparison::Less), &[magnitude, least])?;
        let inverse_root = patch.unary(Unary::Rsqrt, x)?;
        patch.add(Op::Select, &[is_zero, infinity, inverse_root])
    })
}

fn is_tested_or_capped(graph: &Graph, value: ValueId, reach: usize) -> bool {
    graph.users(value).any(|user| match user.op {
        Op::Compare(_) | Op::Clamp { .. } | Op::Binary { kind: Binary::Minimum, .. } => true,
        Op::Unary(Unary::Abs) | Op::Reshape { .. } | Op::Transpose { .. } => {
            reach > 0 && is_tested_or_capped(graph, user.output(), reach - 1)
        }
        _ => false,
    })
}

/// LiteRT lets a reshape share its operand's buffer, and lets an op overwrite a buffer whose first and last tensors
/// have one reader each. It overlooks other readers of the tensors in between, so such an op gets a copy.
fn copy_before_overwriting(graph: &Graph, node: &Node) -> Rewrite {
    require!(works_in_place(&node.op) && !graph.is_output(node.output()));
    let is_at_risk = |&operand: &ValueId| {
        let may_fit = graph.has_open_sizes() || graph.ty(operand).bytes() == graph.ty(node.output()).bytes();
        may_fit && hides_another_reader(graph, operand)
    };
    let index = node.inputs.iter().position(is_at_risk)?;
    graph.replace(&[node], |patch| {
        let copied = copy(patch, node.input(index))?;
        add_like(patch, node, node.op.clone(), &with_operand(node, index, copied))
    })
}

fn works_in_place(op: &Op) -> bool {
    matches!(op, Op::Softmax { .. } | Op::Binary { kind: Binary::Add | Binary::Sub | Binary::Mul | Binary::Div, .. })
}

/// Whether `value` is a reshape of a tensor that has other readers, and that may share a still earlier one's buffer.
fn hides_another_reader(graph: &Graph, mut value: ValueId) -> bool {
    let mut has_other_readers = graph.users(value).len() > 1;
    // Inputs and outputs have buffers of their own.
    let maker = |value| graph.producer(value).filter(|_| !graph.is_output(value));
    while !has_other_readers && let Some(reshape) = maker(value).filter(|node| is_reshape(node)) {
        value = reshape.input(0);
        has_other_readers = graph.users(value).len() > 1;
        if has_other_readers && maker(value).is_some_and(|node| is_reshape(node) || works_in_place(&node.op)) {
            return true;
        }
    }
    false
}

/// A slice of everything, which every runtime has for up to five axes.
fn copy(patch: &mut Patch<'_>, x: ValueId) -> Result<ValueId> {
    let shape = patch.shape_of(x);
    let size = if (1..=5).contains(&shape.len()) { shape.clone() } else { vec![shape.iter().product()] };
    let x = patch.reshape(x, &size)?;
    let copied = patch.add(Op::Slice { begin: vec![0; size.len()], step: vec![1; size.len()], size }, &[x])?;
    patch.reshape(copied, &shape)
}

/// Adds `op` with the trace and the result type of `node`, which may be quantized.
pub(super) fn add_like(patch: &mut Patch<'_>, node: &Node, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
    let ty = patch.type_of(node.output()).clone();
    Ok(patch.tracing(&node.trace).add_typed(op, inputs, vec![ty])?[0])
}
