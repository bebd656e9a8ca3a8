//! Matrix products, and the biases and batch norms that follow them.

use quantize_graph::{Binary, Build, Error, Op, Result, Unary, ValueId, shape};

use super::Translate::One;
use super::{Node, Ops};
use crate::import::builder::Builder;
use crate::import::compose::{Nonlinearity, dense, einsum, standardize};
use crate::import::tensorflow::attributes::Attributes;

const DEFAULT_EPSILON: f32 = 1e-4;

pub(super) const OPS: Ops = &[
    ("MatMul _FusedMatMul", One(|b, node| matmul(b, node, ["transpose_a", "transpose_b"]))),
    ("BatchMatMul BatchMatMulV2 BatchMatMulV3", One(|b, node| matmul(b, node, ["adj_x", "adj_y"]))),
    ("Einsum", One(|b, node| einsum(b, node.required("equation")?, &node.operands))),
    ("BiasAdd BiasAddV1", One(bias_add)),
    ("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", One(batch_norm)),
    ("BatchNormWithGlobalNormalization", One(global_batch_norm)),
];

fn matmul(b: &mut Builder, node: &Node<'_>, flags: [&str; 2]) -> Result<ValueId> {
    let ([left, right], transpose_a, transpose_b) = (node.operands()?, node.flag(flags[0])?, node.flag(flags[1])?);
    let product = if !transpose_a && b.constant_of(right).is_some() && b.rank_of(right) == 2 {
        let weights = if transpose_b { right } else { b.transpose(right, &[1, 0])? };
        dense(b, left, weights, None)?
    } else {
        b.add(Op::BatchMatMul { transpose_a, transpose_b }, &[left, right])?
    };
    fused_ops(b, node, product)
}

/// Applies the ops that TensorFlow's optimizer merged into `node`, to a `result` whose channels are last.
pub(super) fn fused_ops(b: &mut Builder, node: &Node<'_>, result: ValueId) -> Result<ValueId> {
    let mut arguments = node.operands.iter().copied().skip(2);
    let mut next = || arguments.next().ok_or_else(|| Error::model("it has too few inputs for its fused ops"));
    node.or::<Vec<&str>>("fused_ops", Vec::new())?.into_iter().try_fold(result, |x, op| match op {
        "BiasAdd" | "Add" => b.binary(Binary::Add, x, next()?),
        "FusedBatchNorm" => {
            let (axis, epsilon) = (b.rank_of(x) - 1, node.or("epsilon", DEFAULT_EPSILON)?);
            b.add(Op::BatchNorm { axis, epsilon }, &[x, next()?, next()?, next()?, next()?])
        }
        "Relu" => Nonlinearity::RELU.apply(b, x),
        "Relu6" => b.clamp(x, 0.0, 6.0),
        "Elu" => b.unary(Unary::Elu, x),
        "LeakyRelu" => b.unary(Unary::LeakyRelu(node.or("leakyrelu_alpha", 0.2)?), x),
        "Tanh" => b.unary(Unary::Tanh, x),
        "Sigmoid" => b.unary(Unary::Logistic, x),
        "GeluExact" => b.unary(Unary::Gelu, x),
        "GeluApproximate" => b.unary(Unary::GeluTanh, x),
        _ => Err(Error::unsupported(format!("it has a fused {op}"))),
    })
}

fn channel_axis(b: &Builder, node: &Node<'_>, x: ValueId) -> Result<usize> {
    shape::axis(node.choice("data_format", &[("NHWC", -1), ("NCHW", 1), ("NDHWC", -1), ("NCDHW", 1)])?, b.rank_of(x))
}

/// Applies a `vector` along `axis` of `x`.
fn by_channel(b: &mut Builder, kind: Binary, x: ValueId, vector: ValueId, axis: usize) -> Result<ValueId> {
    let mut shape = b.shape_of(x).split_off(axis);
    shape[1..].fill(1);
    let vector = b.reshape(vector, &shape)?;
    b.binary(kind, x, vector)
}

fn bias_add(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, bias] = node.operands()?;
    by_channel(b, Binary::Add, x, bias, channel_axis(b, node, x)?)
}

fn batch_norm(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let operands @ [x, scale, offset, _, _] = node.operands()?;
    let (axis, epsilon) = (channel_axis(b, node, x)?, node.or("epsilon", DEFAULT_EPSILON)?);
    if !node.or("is_training", true)? {
        return b.add(Op::BatchNorm { axis, epsilon }, &operands);
    }
    // It uses the batch's own statistics, which is how Keras 2 spells layer norm.
    let others: Vec<_> = (0..b.rank_of(x)).filter(|&other| other != axis).collect();
    let standard = standardize(b, x, &others, epsilon)?;
    let scaled = by_channel(b, Binary::Mul, standard, scale, axis)?;
    by_channel(b, Binary::Add, scaled, offset, axis)
}

fn global_batch_norm(b: &mut Builder, node: &Node<'_>) -> Result<ValueId> {
    let [x, mean, variance, offset, mut scale] = node.operands()?;
    if !node.required::<bool>("scale_after_normalization")? {
        let one = b.number(1.0, x);
        scale = b.broadcast_to(one, &b.shape_of(scale))?;
    }
    b.add(Op::BatchNorm { axis: 3, epsilon: node.required("variance_epsilon")? }, &[x, scale, offset, mean, variance])
}
