//! Spells out builtins that a runtime lacks.

use quantize_graph::{
    Activation, Binary, Build, Comparison, DType, Graph, Node, Op, PadMode, Patch, Reduction, Result, Rewrite, Tensor,
    Unary, ValueId,
};

use quantize_passes::matching::{is_float, number, operand, operands, require};
use quantize_passes::polynomial;
use quantize_passes::{Rules, rules};

pub(super) fn rules() -> Rules {
    rules![
        sigmoid_for_gelu,
        broadcast_for_tile,
        convolve_each_group,
        clamp_separately,
        pad_before_blocks,
        bounds_for_clamp,
        multiply_for_power,
        compare_for_sign,
        compare_for_one_hot,
        all_for_any,
    ]
}

fn sigmoid_for_gelu(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Unary(kind @ (Unary::Gelu | Unary::GeluTanh)) = node.op else { return None };
    graph.replace(&[node], |patch| gelu_by_sigmoid(patch, kind, node.input(0)))
}

/// GELU is `x · sigmoid(p(x))` for an odd polynomial `p`: exactly in its tanh form, and otherwise to within 3e-5.
pub fn gelu_by_sigmoid(patch: &mut Patch<'_>, kind: Unary, x: ValueId) -> Result<ValueId> {
    /// Past this the sigmoid is 0 or 1. Clamping there keeps every range small enough for int8.
    const LIMIT: f64 = 5.0;
    // In `u = x / LIMIT`, from the highest power down.
    let coefficients: &[f64] = match kind {
        Unary::GeluTanh => &[8.919_352_03, 7.978_845_61],
        _ => &[-2.196_980_46, 9.251_411_64, 7.975_078_84],
    };
    let shrink = patch.number(LIMIT.recip(), x);
    let u = patch.add(Op::Binary { kind: Binary::Mul, activation: Activation::ReluN1To1 }, &[x, shrink])?;
    let square = patch.binary(Binary::Mul, u, u)?;
    let sum = polynomial(patch, square, coefficients)?;
    let gate = patch.binary(Binary::Mul, u, sum).and_then(|odd| patch.unary(Unary::Logistic, odd))?;
    patch.binary(Binary::Mul, x, gate)
}

/// Tiling an axis is broadcasting a new one before it.
fn broadcast_for_tile(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Tile { multiples } = &node.op else { return None };
    graph.replace(&[node], |patch| {
        let (mut x, mut shape) = (node.input(0), graph.shape(node.input(0)).to_vec());
        for (axis, &times) in multiples.iter().enumerate().filter(|(_, times)| **times != 1) {
            let [before, rest] = [&shape[..axis], &shape[axis..]].map(|sizes| sizes.iter().product());
            x = patch.reshape(x, &[before, 1, rest]).and_then(|x| patch.broadcast_to(x, &[before, times, rest]))?;
            shape[axis] *= times;
        }
        patch.reshape(x, &shape)
    })
}

/// A grouped convolution is one convolution for each group, joined.
fn convolve_each_group(graph: &Graph, node: &Node) -> Rewrite {
    require!(matches!(node.op, Op::Conv2d { .. }));
    let (x, weights, bias) = (node.input(0), node.input(1), node.input(2));
    let depth = graph.shape(weights)[3];
    let groups = graph.shape(x)[3] / depth;
    let filters = graph.shape(weights)[0] / groups;
    require!(groups > 1);
    graph.replace(&[node], |patch| {
        let convolve = |group: usize| {
            let part = patch.narrow(x, 3, group * depth, depth)?;
            let [weights, bias] = [weights, bias].map(|all| patch.narrow(all, 0, group * filters, filters));
            patch.add(node.op.clone(), &[part, weights?, bias?])
        };
        (0..groups).map(convolve).collect::<Result<Vec<_>>>().and_then(|parts| patch.concat(&parts, 3))
    })
}

/// A transposed convolution leaves its activation to an op of its own.
fn clamp_separately(graph: &Graph, node: &Node) -> Rewrite {
    let Op::TransposeConv { activation, .. } = node.op else { return None };
    let (plain, (min, max)) = (node.op.with_activation(Activation::None)?, activation.bounds());
    require!(plain != node.op);
    graph.replace(&[node], |patch| patch.add(plain, &node.inputs).and_then(|y| patch.clamp(y, min, max)))
}

/// SPACE_TO_BATCH_ND has its padding done for it.
fn pad_before_blocks(graph: &Graph, node: &Node) -> Rewrite {
    let Op::SpaceToBatch { block, padding } = &node.op else { return None };
    require!(padding.iter().any(|&amount| amount != [0, 0]));
    let mut amounts = vec![[0, 0]; graph.shape(node.input(0)).len()];
    amounts[1..=padding.len()].copy_from_slice(padding);
    graph.replace(&[node], |patch| {
        let padded = patch.pad(node.input(0), &amounts, PadMode::Constant(0.0))?;
        patch.add(Op::SpaceToBatch { block: block.clone(), padding: vec![[0, 0]; block.len()] }, &[padded])
    })
}

/// RELU_N1_TO_1 is a maximum and a minimum.
fn bounds_for_clamp(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op == Op::Clamp { min: -1.0, max: 1.0 });
    graph.replace(&[node], |patch| {
        let raised = patch.binary_number(Binary::Maximum, node.input(0), -1.0)?;
        patch.binary_number(Binary::Minimum, raised, 1.0)
    })
}

/// A small whole power is a product.
fn multiply_for_power(graph: &Graph, node: &Node) -> Rewrite {
    let [x, exponent] = operands(node, Binary::Pow)?;
    let power = number(graph, exponent).filter(|power| power.fract() == 0.0 && (1.0..=8.0).contains(power))?;
    graph.replace(&[node], |patch| {
        let product = (1..power as usize).try_fold(x, |product, _| patch.binary(Binary::Mul, product, x))?;
        patch.broadcast_to(product, graph.shape(node.output()))
    })
}

/// `sign(x)` is `(x > 0) − (x < 0)`.
fn compare_for_sign(graph: &Graph, node: &Node) -> Rewrite {
    let x = operand(node, Unary::Sign)?;
    graph.replace(&[node], |patch| {
        let zero = patch.number(0.0, x);
        let [above, below] = [Comparison::Greater, Comparison::Less]
            .map(|side| patch.add(Op::Compare(side), &[x, zero]).and_then(|is| patch.cast(is, graph.ty(x).dtype)));
        patch.binary(Binary::Sub, above?, below?)
    })
}

/// A one-hot tensor is `on` where the index equals the position.
fn compare_for_one_hot(graph: &Graph, node: &Node) -> Rewrite {
    const MAX_DEPTH: usize = 1 << 16;
    let Op::OneHot { depth, axis } = node.op else { return None };
    require!(is_float(graph, node) && depth <= MAX_DEPTH);
    let mut shape = graph.shape(node.output()).to_vec();
    let mut along = vec![1; shape.len()];
    (shape[axis], along[axis]) = (1, depth);
    let dtype: DType = graph.ty(node.input(0)).dtype;
    graph.replace(&[node], |patch| {
        let positions = patch.literal(Tensor::from_f64(dtype, along, (0..depth).map(|position| position as f64)));
        let indices = patch.reshape(node.input(0), &shape)?;
        let is_hot = patch.add(Op::Compare(Comparison::Equal), &[indices, positions])?;
        patch.add(Op::Select, &[is_hot, node.input(1), node.input(2)])
    })
}

/// Any is true unless all are false.
fn all_for_any(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Reduce { kind: Reduction::Any, axes, keep_dims } = &node.op else { return None };
    graph.replace(&[node], |patch| {
        let is_false = patch.unary(Unary::LogicalNot, node.input(0))?;
        patch.reduce(Reduction::All, is_false, axes, *keep_dims).and_then(|none| patch.unary(Unary::LogicalNot, none))
    })
}
