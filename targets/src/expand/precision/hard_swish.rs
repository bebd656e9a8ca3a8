//! XNNPACK has no integer hard-swish, and LiteRT's own takes longer than the convolutions around it.

use quantize_graph::{Activation, Binary, Build, Graph, Node, Op, Rewrite, Tensor, Unary};

/// Below this many elements the builtin costs microseconds, and it rounds once less.
const WORTH_DELEGATING: usize = 1024;

/// `hard_swish(x)` becomes `x · relu6(x + 3)`. The sixth that is left goes into the weights of the layer
/// that reads it, or else into one more product.
pub(super) fn spell_out_hard_swish(graph: &Graph, swish: &Node) -> Rewrite {
    let x = (swish.op == Op::Unary(Unary::HardSwish)).then(|| swish.input(0))?;
    if graph.ty(x).elements() < WORTH_DELEGATING {
        return None;
    }
    let layer = graph.sole_user(swish.output()).filter(|user| user.op.weight_axis().is_some());
    let layer = layer
        .and_then(|layer| Some((layer, graph.constant(layer.input(1)).filter(|weights| weights.grid().is_none())?)));
    let replaced: Vec<_> = [swish].into_iter().chain(layer.map(|(layer, _)| layer)).collect();
    graph.replace(&replaced, |patch| {
        let three = patch.tracing(&swish.trace).number(3.0, x);
        let gate = patch.add(Op::Binary { kind: Binary::Add, activation: Activation::Relu6 }, &[x, three])?;
        let sixfold = patch.binary(Binary::Mul, x, gate)?;
        let Some((layer, weights)) = layer else { return patch.binary_number(Binary::Mul, sixfold, 1.0 / 6.0) };
        let weights =
            patch.literal(Tensor::new(weights.shape(), weights.to_f32().iter().map(|weight| weight / 6.0).collect()));
        patch.tracing(&layer.trace).add(layer.op.clone(), &[sixfold, weights, layer.input(2)])
    })
}
