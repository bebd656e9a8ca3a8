//! Which ops a scale, a shift or a clamp can cross without changing the result.

use itertools::Itertools;
use quantize_graph::{Activation, Binary, Graph, Node, Op, PadMode, Pool, Reduction, Resize, Unary};

use crate::affine::Affine;

/// Whether each element of the result is one of the operands' elements, chosen by position or by order.
pub(super) fn only_selects(op: &Op) -> bool {
    matches!(
        op,
        Op::Reshape { .. }
            | Op::Transpose { .. }
            | Op::Slice { .. }
            | Op::Reverse { .. }
            | Op::Concat { .. }
            | Op::DepthToSpace { .. }
            | Op::SpaceToDepth { .. }
            | Op::BatchToSpace { .. }
            | Op::Resize { kind: Resize::Nearest, .. }
            | Op::Pool { kind: Pool::Max, activation: Activation::None, .. }
            | Op::Reduce { kind: Reduction::Max | Reduction::Min, .. }
    )
}

/// The maps to apply to some operands, by index.
pub(super) type Route = Vec<(usize, Affine)>;

/// The ways to get `affine` of the result of `node` by changing its operands instead.
pub(super) fn routes(graph: &Graph, node: &Node, affine: &Affine) -> Vec<Route> {
    let (input, output) = (graph.shape(node.input(0)), graph.shape(node.output()));
    let first = |affine: Option<Affine>| affine.map(|affine| vec![(0, affine)]).into_iter().collect();
    let first_if = |holds: bool| first(holds.then(|| affine.clone()));
    let either = || vec![vec![(0, affine.clone())], vec![(1, affine.clone())]];
    let is_uniform = affine.scale.number().is_some() && affine.shift.number().is_some();
    let is_positive_scale = affine.is_increasing() && !affine.shifts();
    let commutes_with_own_clamp = match node.op.activation() {
        None | Some(Activation::None) => true,
        Some(activation) => activation == Activation::Relu && is_positive_scale,
    };
    if !commutes_with_own_clamp || !node.inputs.iter().all_unique() {
        return Vec::new();
    }

    let mut routes: Vec<Route> = match &node.op {
        Op::Reshape { .. } => first(affine.rearranged(|coefficient| coefficient.reshaped(output, input))),
        Op::Transpose { permutation } => {
            first(affine.rearranged(|coefficient| coefficient.before_transpose(permutation)))
        }
        Op::Concat { axis } => across_parts(graph, node, *axis, affine).into_iter().collect(),
        Op::Slice { .. } | Op::Reduce { kind: Reduction::Mean, keep_dims: true, .. } => first_if(true),
        Op::DepthToSpace { .. } | Op::SpaceToDepth { .. } => first_if(is_uniform),
        Op::Pool { kind: Pool::Average, .. } | Op::Resize { .. } => first_if(affine.is_per_channel()),
        Op::Pool { kind: Pool::Max, .. } => first_if(affine.is_per_channel() && affine.is_increasing()),
        Op::Pad { mode: PadMode::Constant(0.0), .. } => first_if(!affine.shifts()),
        Op::Clamp { min: 0.0, max: f32::INFINITY } | Op::Unary(Unary::LeakyRelu(_)) => first_if(is_positive_scale),
        Op::BatchMatMul { .. } if is_uniform && !affine.shifts() => either(),
        Op::Binary { kind: Binary::Mul, .. } if !affine.shifts() => either(),
        Op::Binary { kind: Binary::Add, .. } if !affine.scales() => either(),
        Op::Binary { kind: Binary::Add | Binary::Sub, .. } if !affine.shifts() => vec![either().concat()],
        _ => Vec::new(),
    };
    routes.retain(|route| route.iter().all(|(index, affine)| affine.fits(graph.shape(node.input(*index)))));
    routes
}

fn across_parts(graph: &Graph, concat: &Node, axis: usize, affine: &Affine) -> Option<Route> {
    let mut end = 0;
    let share = |(index, &part)| {
        let length = graph.shape(part)[axis];
        end += length;
        Some((index, affine.rearranged(|coefficient| Some(coefficient.narrowed(axis, end - length, length)))?))
    };
    concat.inputs.iter().enumerate().map(share).collect()
}

/// The map on the result of `node` that equals `affine` on its operand `index`.
pub(super) fn carried_past(graph: &Graph, node: &Node, index: usize, affine: &Affine) -> Option<Affine> {
    let (input, output) = (graph.shape(node.input(index)), graph.shape(node.output()));
    if let Op::Reshape { .. } = node.op {
        return affine.rearranged(|coefficient| coefficient.reshaped(input, output));
    }
    let leads_back = || routes(graph, node, affine).contains(&vec![(index, affine.clone())]);
    (affine.fits(output) && leads_back()).then(|| affine.clone())
}
