//! Brings ops into the one spelling that later passes know.

use quantize_graph::shape::with_rank;
use quantize_graph::{
    Activation, Binary, Build, DType, Graph, Node, Op, Pool, Reduction, Result, Rewrite, Unary, rewrite,
};

use super::infinities::open_idle_bounds;
use super::matching::{either_order, extent, is_float, keeps_shape, number, operands, require};
use super::share;

pub(super) fn run(graph: &mut Graph) -> Result<()> {
    let rules = rules![
        expand_batch_norm,
        detach_activation,
        clamp_for_extreme,
        open_idle_bounds,
        dense_for_constant_matmul,
        matmul_for_computed_weights,
        detach_computed_bias,
        depthwise_for_grouped_conv,
        mean_for_global_pool,
        slice_for_gather,
        keep_reduced_axes,
    ];
    rewrite(graph, "canonical", &rules)?;
    // Sharing comes before folding, so that weights which many layers read are transposed once.
    share::run(graph)?;
    super::run(graph, "tidy", Vec::new()).map(drop)
}

/// A batch norm is a multiplication and an addition.
fn expand_batch_norm(graph: &Graph, node: &Node) -> Rewrite {
    let (&Op::BatchNorm { axis, epsilon }, &[x, scale, offset, mean, variance]) = (&node.op, &node.inputs[..]) else {
        return None;
    };
    let mut shape = vec![1; graph.shape(x).len() - axis];
    shape[0] = graph.shape(x)[axis];
    graph.replace(&[node], |patch| {
        let variance = patch.binary_number(Binary::Add, variance, epsilon.into())?;
        let inverse_deviation = patch.unary(Unary::Rsqrt, variance)?;
        let factor = patch.binary(Binary::Mul, scale, inverse_deviation)?;
        let scaled_mean = patch.binary(Binary::Mul, mean, factor)?;
        let shift = patch.binary(Binary::Sub, offset, scaled_mean)?;
        let (factor, shift) = (patch.reshape(factor, &shape)?, patch.reshape(shift, &shape)?);
        let scaled = patch.binary(Binary::Mul, x, factor)?;
        patch.binary(Binary::Add, scaled, shift)
    })
}

/// Arithmetic and pools hand their activation to a clamp, which may find a better place.
fn detach_activation(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op.weight_axis().is_none());
    let (min, max) = node.op.activation().filter(|&activation| activation != Activation::None)?.bounds();
    let plain = node.op.with_activation(Activation::None)?;
    graph.replace(&[node], |patch| patch.add(plain, &node.inputs).and_then(|y| patch.clamp(y, min, max)))
}

/// The maximum or minimum of a tensor and a number is a clamp.
fn clamp_for_extreme(graph: &Graph, node: &Node) -> Rewrite {
    let pair = operands(node, Binary::Maximum).or(operands(node, Binary::Minimum))?;
    let (x, bound) = either_order(pair).into_iter().find_map(|[x, bound]| Some((x, number(graph, bound)?)))?;
    require!(keeps_shape(graph, node, x) && bound.is_finite());
    let is_floor = node.op == Op::binary(Binary::Maximum);
    let (min, max) = if is_floor { (bound, f32::INFINITY) } else { (f32::NEG_INFINITY, bound) };
    graph.replace(&[node], |patch| patch.clamp(x, min, max))
}

/// A product with one constant matrix is a dense layer, which has a bias and a scale for each channel.
fn dense_for_constant_matmul(graph: &Graph, node: &Node) -> Rewrite {
    let Op::BatchMatMul { transpose_a, transpose_b } = node.op else { return None };
    let weights = graph.constant(node.input(1)).filter(|weights| weights.dtype() == DType::F32)?;
    let (batch, matrix) = weights.shape().split_at(weights.shape().len() - 2);
    require!(batch.iter().all(|&size| size == 1));
    graph.replace(&[node], |patch| {
        let mut order: Vec<_> = (0..patch.rank_of(node.input(0))).collect();
        if transpose_a {
            order.swap(patch.rank_of(node.input(0)) - 2, patch.rank_of(node.input(0)) - 1);
        }
        let x = patch.transpose(node.input(0), &order)?;
        let weights = patch.reshape(node.input(1), matrix)?;
        let weights = patch.transpose(weights, if transpose_b { &[0, 1] } else { &[1, 0] })?;
        let bias = patch.zero_bias(patch.shape_of(weights)[0]);
        let y = patch.add(Op::FullyConnected { activation: Activation::None }, &[x, weights, bias])?;
        patch.reshape(y, graph.shape(node.output()))
    })
}

/// A dense layer whose weights are computed at run time is a matrix product.
fn matmul_for_computed_weights(graph: &Graph, node: &Node) -> Rewrite {
    let (Op::FullyConnected { activation }, &[x, weights, bias]) = (&node.op, &node.inputs[..]) else { return None };
    let is_rearranged = |maker: &Node| matches!(maker.op, Op::Reshape { .. } | Op::Transpose { .. });
    let origins = std::iter::successors(Some(weights), |&value| {
        Some(graph.producer(value).filter(|&maker| is_rearranged(maker))?.input(0))
    });
    require!(origins.take(3).all(|origin| graph.constant(origin).is_none()));
    graph.replace(&[node], |patch| {
        let rows = patch.reshape(x, &with_rank(graph.shape(x), 2))?;
        let product = patch.add(Op::BatchMatMul { transpose_a: false, transpose_b: true }, &[rows, weights])?;
        let product = patch.reshape(product, graph.shape(node.output()))?;
        let (y, (min, max)) = (patch.binary(Binary::Add, product, bias)?, activation.bounds());
        patch.clamp(y, min, max)
    })
}

/// A bias that is computed at run time is added afterwards, since integer layers need a constant one.
fn detach_computed_bias(graph: &Graph, node: &Node) -> Rewrite {
    require!(node.op.weight_axis().is_some() && graph.constant(node.input(2)).is_none());
    let ((min, max), plain) = (node.op.activation()?.bounds(), node.op.with_activation(Activation::None)?);
    graph.replace(&[node], |patch| {
        let zeros = patch.zero_bias(graph.shape(node.input(2))[0]);
        let y = patch.add(plain, &[node.input(0), node.input(1), zeros])?;
        patch.binary(Binary::Add, y, node.input(2)).and_then(|y| patch.clamp(y, min, max))
    })
}

/// A convolution with one group for each input channel is depthwise.
fn depthwise_for_grouped_conv(graph: &Graph, node: &Node) -> Rewrite {
    let (&Op::Conv2d { window, activation }, &[x, weights, bias]) = (&node.op, &node.inputs[..]) else { return None };
    require!(graph.shape(weights)[3] == 1 && graph.shape(x)[3] > 1 && !graph.ty(weights).is_quantized());
    graph.replace(&[node], |patch| {
        let weights = patch.transpose(weights, &[3, 1, 2, 0])?;
        patch.add(Op::DepthwiseConv2d { window, activation }, &[x, weights, bias])
    })
}

/// An average pool over the whole image is a mean, which has a scale of its own and which XNNPACK runs in int8.
fn mean_for_global_pool(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Pool { kind: Pool::Average, size, window, activation: Activation::None } = node.op else { return None };
    let image = extent(graph, node.input(0));
    let covers = |axis: usize| size[axis] >= window.amounts(image, size)[axis][0] + image[axis];
    require!(extent(graph, node.output()) == [1, 1] && covers(0) && covers(1) && is_float(graph, node));
    graph.replace(&[node], |patch| patch.reduce(Reduction::Mean, node.input(0), &[1, 2], true))
}

/// A gather of consecutive constant indices is a slice.
fn slice_for_gather(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Gather { axis, batch_dims: 0 } = node.op else { return None };
    let indices = graph.constant(node.input(1))?.to_i64();
    let first = usize::try_from(*indices.first()?).ok()?;
    require!(first < graph.shape(node.input(0))[axis] && indices.len() <= graph.shape(node.input(0))[axis] - first);
    require!(indices.iter().copied().eq(first as i64..(first + indices.len()) as i64));
    graph.replace(&[node], |patch| {
        let part = patch.narrow(node.input(0), axis, first, indices.len())?;
        patch.reshape(part, graph.shape(node.output()))
    })
}

/// A reduction keeps its axes and a reshape drops them, so that other rules meet no change of rank.
fn keep_reduced_axes(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Reduce { kind, axes, keep_dims: false } = &node.op else { return None };
    graph.replace(&[node], |patch| {
        let reduced = patch.reduce(*kind, node.input(0), axes, true)?;
        patch.reshape(reduced, graph.shape(node.output()))
    })
}
