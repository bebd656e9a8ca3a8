//! A scale and shift for each channel that no layer could absorb, such as a layer norm's.

use quantize_graph::{
    Activation, Binary, Build, DType, Graph, Node, Op, Padding, Patch, Result, Rewrite, Tensor, ValueId, Window,
};

/// `x · a + b`, by channel, becomes a 1×1 depthwise convolution. That rounds once where MUL and ADD
/// round twice, and holds `a` and `b` exactly where they would hold 8 bits of each.
pub(super) fn scale_channels_by_convolution(graph: &Graph, mul: &Node) -> Rewrite {
    let (x, factors) = by_channel(graph, mul, Binary::Mul)?;
    let add = graph.sole_user(mul.output()).filter(|_| mul.op.activation() == Some(Activation::None));
    let shift = add.and_then(|add| Some((add, by_channel(graph, add, Binary::Add)?.1)));
    let varies = |values: &[f32]| values.iter().any(|value| *value != values[0]);
    if !varies(&factors) && !shift.as_ref().is_some_and(|(_, offsets)| varies(offsets)) {
        return None;
    }
    let (nodes, offsets) = match shift {
        Some((add, offsets)) => (vec![mul, add], offsets),
        None => (vec![mul], vec![0.0; factors.len()]),
    };
    let activation = nodes.last()?.op.activation()?;
    graph.replace(&nodes, |patch| scale_channels(patch, x, factors, offsets, activation))
}

/// `x · factors + offsets`, as a convolution.
pub fn scale_channels(
    patch: &mut Patch<'_>,
    x: ValueId,
    factors: Vec<f32>,
    offsets: Vec<f32>,
    activation: Activation,
) -> Result<ValueId> {
    let (ty, channels) = (patch.type_of(x).clone(), factors.len());
    let image = if ty.rank() == 4 { x } else { patch.reshape(x, &[1, ty.elements() / channels, 1, channels])? };
    let weights = patch.literal(Tensor::new([1, 1, 1, channels], factors));
    let bias = patch.literal(Tensor::vector(offsets));
    let op = Op::DepthwiseConv2d { window: Window::new([1, 1], Padding::Valid), activation };
    let scaled = patch.add(op, &[image, weights, bias])?;
    patch.reshape(scaled, &ty.shape)
}

/// The variable operand of a float `kind`, and the other one's constant for each channel.
fn by_channel(graph: &Graph, node: &Node, kind: Binary) -> Option<(ValueId, Vec<f32>)> {
    if !matches!(node.op, Op::Binary { kind: found, .. } if found == kind) {
        return None;
    }
    let (x, constant) =
        [(0, 1), (1, 0)].into_iter().find_map(|(x, c)| Some((node.input(x), graph.constant(node.input(c))?)))?;
    let channels = *graph.shape(x).last()?;
    let fits = constant.dtype() == DType::F32
        && graph.shape(x) == graph.shape(node.output())
        && constant.elements() == constant.shape().last().copied().unwrap_or(1);
    fits.then(|| (x, constant.to_f32().iter().copied().cycle().take(channels).collect()))
}
