//! Layer norms and RMS norms of tokens that differ much in size.
//!
//! If one token is 30 times another, its variance is 900 times. The small tokens' squares then round to zero, and the
//! int16 RSQRT, which is a table, has no entry near their variance. But a norm gives the same for any multiple of a token.
//! So a first stage, `x · rsqrt(mean(x²) + floor)` with a high floor, shrinks the large tokens and leaves the others
//! alone. Its errors do not matter, since the next stage normalizes them away.

use quantize_graph::{
    Activation, Binary, Build, DType, Graph, Node, Op, Patch, Reduction, Result, Rewrite, Unary, ValueId,
};
use quantize_passes::matching::{
    Upstream, either_order, is_reshape, keeps_shape, number, operand, operands, reapply, require,
};

use super::{IsFree, Seen};

/// The ratio of the largest variance to the least that one stage serves to within a few thousandths.
const NARROW: f32 = 48.0;
/// After so many stages, the faintest tokens are less than a step of int16.
const MOST_EARLY_STAGES: usize = 3;

/// `x · rsqrt(mean(x²) + ε)` along the last axis. In a layer norm, `x` has been centred.
pub(super) struct Norm<'g> {
    /// In execution order.
    pub nodes: Vec<&'g Node>,
    pub x: ValueId,
    /// The mean, with any reshapes around it.
    averaging: Vec<&'g Node>,
    radicand: ValueId,
    epsilon: f32,
    factor: ValueId,
    /// A number that the inverse root is multiplied by.
    gain: f32,
}

impl<'g> Norm<'g> {
    pub fn ending_in(graph: &'g Graph, product: &'g Node) -> Option<Self> {
        require!(matches!(product.op, Op::Binary { kind: Binary::Mul, .. }));
        require!(graph.ty(product.output()).dtype == DType::F32);
        let orders = either_order([product.input(0), product.input(1)]);
        orders.into_iter().find_map(|[x, factor]| Self::of(graph, product, x, factor))
    }

    fn of(graph: &'g Graph, product: &'g Node, x: ValueId, factor: ValueId) -> Option<Self> {
        let (shape, rows) = (graph.shape(x), graph.ty(factor).elements());
        let leading = shape.iter().zip(graph.shape(factor)).take_while(|(own, factors)| own == factors);
        require!(keeps_shape(graph, product, x) && leading.map(|(size, _)| size).product::<usize>() == rows);
        let width = graph.ty(x).elements().checked_div(rows).filter(|&width| width > 1)?;
        require!(
            graph.shape(factor).len() == shape.len() && shape.iter().rev().find(|&&size| size > 1) == Some(&width)
        );
        let mut walk = Upstream::default();
        let mut root = behind_reshapes(graph, factor, &mut walk)?;
        let mut gain = 1.0;
        if let Some([unscaled, by]) = operands(root, Binary::Mul) {
            (root, gain) = (behind_reshapes(graph, unscaled, &mut walk)?, number(graph, by)?);
        }
        let radicand = operand(root, Unary::Rsqrt)?;
        let sum = behind_reshapes(graph, radicand, &mut walk)?;
        require!(matches!(sum.op, Op::Binary { kind: Binary::Add, activation: Activation::None | Activation::Relu }));
        let with_epsilon = |[variance, epsilon]: [ValueId; 2]| Some((variance, number(graph, epsilon)?));
        let (variance, epsilon) = either_order([sum.input(0), sum.input(1)]).into_iter().find_map(with_epsilon)?;
        require!(epsilon >= 0.0);

        let mean = behind_reshapes(graph, variance, &mut walk)?;
        require!(averages_rows(graph, mean, width));
        let square = behind_reshapes(graph, mean.input(0), &mut walk)?;
        let difference = graph.producer(x).and_then(|maker| operands(maker, Binary::Sub));
        let is_of_difference = difference.is_some() && operands(square, Binary::SquaredDifference) == difference;
        require!(operands(square, Binary::Mul) == Some([x, x]) || is_of_difference);

        let nodes = walk.ending_in(product);
        let averaging = nodes[1..].iter().copied().take_while(|node| node.id != sum.id).collect();
        Some(Self { nodes, x, averaging, radicand, epsilon, factor, gain })
    }

    /// `rsqrt(mean(x²) + epsilon)`.
    fn add_factor(&self, patch: &mut Patch<'_>, x: ValueId, epsilon: f32) -> Result<ValueId> {
        let squares = patch.tracing(&self.nodes[0].trace).binary(Binary::Mul, x, x)?;
        let variance = self.averaging.iter().try_fold(squares, |value, node| reapply(patch, node, value))?;
        let rest = &self.nodes[1 + self.averaging.len()..];
        let root = rest.iter().find(|node| node.op == Op::Unary(Unary::Rsqrt)).unwrap_or(&rest[0]);
        let (epsilon, shape) = (patch.number(epsilon.into(), x), patch.shape_of(self.factor));
        let adding = Op::Binary { kind: Binary::Add, activation: Activation::Relu };
        let radicand = patch.tracing(&rest[0].trace).add(adding, &[variance, epsilon])?;
        let factor = patch.tracing(&root.trace).unary(Unary::Rsqrt, radicand)?;
        patch.reshape(factor, &shape)
    }
}

fn behind_reshapes<'g>(graph: &'g Graph, value: ValueId, walk: &mut Upstream<'g>) -> Option<&'g Node> {
    let mut node = walk.producer(graph, value)?;
    while is_reshape(node) {
        node = walk.producer(graph, node.input(0))?;
    }
    Some(node)
}

fn averages_rows(graph: &Graph, node: &Node, width: usize) -> bool {
    let Op::Reduce { kind: Reduction::Mean, axes, .. } = &node.op else { return false };
    let shape = graph.shape(node.input(0));
    let averaged: usize = axes.iter().map(|&axis| shape[axis]).product();
    let first = axes.iter().copied().find(|&axis| shape[axis] > 1).unwrap_or(0);
    averaged == width && shape[first..].iter().product::<usize>() == width
}

/// With `v` for the variance and `f` for the floor, the first stage leaves the variance `v / (v + f)`. Adding
/// `e = ε / (f − ε)` to that gives `(1 + e)(v + ε) / (v + f)`, so the two stages are the norm but for `√(1 + e)`.
pub(super) fn normalize_in_stages(graph: &Graph, product: &Node, seen: Seen<'_>, is_free: IsFree<'_>) -> Rewrite {
    let norm = Norm::ending_in(graph, product).filter(|norm| norm.nodes.iter().all(|node| is_free(graph, node)))?;
    let radicands = seen(graph, norm.radicand)?.range();
    let (mut least, mut greatest) = (f64::from(radicands.min), f64::from(radicands.max));
    let (mut epsilon, mut gain, mut floors) = (f64::from(norm.epsilon), f64::from(norm.gain), Vec::new());
    let is_wide = |least: f64, greatest: f64| greatest > f64::from(NARROW) * least;
    require!(is_wide(least, greatest));
    while is_wide(least, greatest) && floors.len() < MOST_EARLY_STAGES {
        let floor = (greatest / f64::from(NARROW)).max(2.0 * epsilon);
        let next_epsilon = epsilon / (floor - epsilon);
        [least, greatest] = [least, greatest].map(|it| (1.0 + next_epsilon) * it / (it - epsilon + floor));
        (epsilon, gain) = (next_epsilon, gain * (1.0 + next_epsilon).sqrt());
        floors.push(floor);
    }
    if is_wide(least, greatest) {
        // As for a token of zeros. The stages have brought all that int16 resolves near the greatest variance.
        let raised = epsilon.max(greatest / f64::from(NARROW));
        (epsilon, gain) = (raised, gain * (1.0 + (raised - epsilon) / greatest).sqrt());
    }

    graph.replace(&norm.nodes, |patch| {
        let mut x = norm.x;
        for floor in floors {
            let factor = norm.add_factor(patch, x, floor as f32)?;
            x = patch.tracing(&product.trace).binary(Binary::Mul, x, factor)?;
        }
        let mut factor = norm.add_factor(patch, x, epsilon as f32)?;
        if (gain - 1.0).abs() > 1e-6 {
            factor = patch.binary_number(Binary::Mul, factor, gain)?;
        }
        patch.tracing(&product.trace).add(product.op.clone(), &[x, factor])
    })
}
