//! Learned grids that an int8 tensor cannot hold as they are.

use quantize_graph::{Binary, Build, Granularity, Graph, Grid, Node, Op, Result, Rewrite, Tensor, Unary, ValueId};

const INT8: (i32, i32) = (-128, 127);

/// A grid with fewer levels than int8 becomes a clamp and an int8 grid. One with more levels, or with
/// a scale for each channel, becomes float arithmetic.
pub(super) fn fit_fake_quant_to_int8(graph: &Graph, node: &Node) -> Rewrite {
    let Op::FakeQuant(Grid { quantization, levels }) = &node.op else { return None };
    let holds = |level: &i32| (INT8.0..=INT8.1).contains(level);
    let fits = quantization.granularity == Granularity::Tensor
        && [levels.0, levels.1, quantization.zero_points[0]].iter().all(holds);
    if fits && *levels == INT8 {
        return None;
    }
    let x = node.input(0);
    graph.replace(&[node], |patch| {
        let mut shape = vec![1; patch.rank_of(x)];
        if let Granularity::Channel(axis) = quantization.granularity {
            shape[axis] = quantization.scales.len();
        } else if quantization.granularity != Granularity::Tensor {
            shape = patch.shape_of(x);
        }
        let mut apply = |kind, x, number: &dyn Fn(f32, i32) -> f32| -> Result<ValueId> {
            let numbers = quantization.by_element(&shape).map(|(scale, zero)| number(scale, zero)).collect();
            let numbers = patch.literal(Tensor::new(shape.clone(), numbers));
            patch.binary(kind, x, numbers)
        };
        let x = apply(Binary::Maximum, x, &|scale, zero| (levels.0 as f32 - zero as f32) * scale)?;
        let x = apply(Binary::Minimum, x, &|scale, zero| (levels.1 as f32 - zero as f32) * scale)?;
        if fits {
            return patch.add(Op::FakeQuant(Grid { quantization: quantization.clone(), levels: INT8 }), &[x]);
        }
        let steps = apply(Binary::Div, x, &|scale, _| scale)?;
        let rounded = patch.unary(Unary::Round, steps)?;
        let scales = patch
            .literal(Tensor::new(shape.clone(), quantization.by_element(&shape).map(|(scale, _)| scale).collect()));
        patch.binary(Binary::Mul, rounded, scales)
    })
}
