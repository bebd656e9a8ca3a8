//! Finds the layers that integers would get wrong at other sizes than the one that ranges are taken at.

use std::collections::HashMap;

use itertools::Itertools;
use quantize_graph::{Binary, DType, Graph, Node, Op, Reduction, Resize, Unary, ValueId};
use quantize_targets::innermost_run;

/// How a tensor's values change with the size.
#[derive(Clone, Copy, PartialEq)]
enum Trend {
    /// As positions, counts and sums do.
    Grows,
    /// They are shares of a whole, which a sum along the open axis makes whole again.
    Thins,
}

/// One graph at several sizes.
struct Sizes<'g>(&'g [Graph]);

/// The names of those layers, in the simplified graph at each size.
pub(super) fn layers_for_float(sizes: &[Graph]) -> Vec<String> {
    let (graph, sizes, mut trends, mut names) = (&sizes[0], Sizes(sizes), HashMap::new(), Vec::new());
    for node in graph.nodes() {
        let data = node.inputs[node.op.data_operands(node.inputs.len())].iter().copied().unique();
        let given =
            data.filter_map(|x| trends.get(&x).copied().or(sizes.is_count(x).then_some(Trend::Grows))).collect_vec();
        let trend = sizes.trend_of_result(node, &given);
        trends.extend(trend.into_iter().flat_map(|trend| node.outputs.iter().map(move |&output| (output, trend))));
        let has_reals = node.inputs.iter().chain(&node.outputs).any(|&value| graph.ty(value).dtype == DType::F32);
        if has_reals && (trend.is_some() || !given.is_empty() || sizes.strains_kernel(node)) {
            names.extend(node.trace.names().next().map(str::to_owned));
        }
    }
    names.into_iter().unique().collect()
}

impl Sizes<'_> {
    fn is_open(&self, x: ValueId, axis: usize) -> bool {
        !self.0.iter().map(|graph| graph.shape(x)[axis]).all_equal()
    }

    fn is_count(&self, x: ValueId) -> bool {
        !self.0.iter().filter_map(|graph| graph.constant(x)).filter(|known| !known.dtype().is_float()).all_equal()
    }

    /// `given` are the trends of its operands.
    fn trend_of_result(&self, node: &Node, given: &[Trend]) -> Option<Trend> {
        let (x, last) = (node.input(0), self.0[0].shape(node.input(0)).len().saturating_sub(1));
        let of_sum = (!given.contains(&Trend::Thins)).then_some(Trend::Grows);
        match node.op {
            Op::Reduce { kind: Reduction::Sum | Reduction::Product, ref axes, .. }
                if axes.iter().any(|&axis| self.is_open(x, axis)) =>
            {
                of_sum
            }
            Op::BatchMatMul { transpose_a, .. } if self.is_open(x, last - usize::from(transpose_a)) => of_sum,
            Op::Cumsum { axis, .. } | Op::ArgMax { axis, .. } | Op::ArgMin { axis, .. } if self.is_open(x, axis) => {
                of_sum
            }
            Op::Count { .. } => Some(Trend::Grows),
            Op::LogSoftmax if self.is_open(x, last) => Some(Trend::Grows),
            Op::Softmax { .. } => self.is_open(x, last).then_some(Trend::Thins),
            Op::Unary(Unary::Sin | Unary::Cos | Unary::Tanh | Unary::Logistic) | Op::L2Normalize | Op::Compare(_) => {
                None
            }
            // A sum by its count, or a tensor by its norm.
            Op::Binary { kind: Binary::Div | Binary::Mul, .. } if given == [Trend::Grows; 2] => None,
            _ => given.first().copied(),
        }
    }

    /// XNNPACK's int8 mean overflows on a long innermost axis, and the step of an integer resize is exact only in halves.
    fn strains_kernel(&self, node: &Node) -> bool {
        let mut nodes = self.0.iter().map(|graph| (graph, graph.node(node.id)));
        let Op::Resize { kind: Resize::Bilinear, align_corners, .. } = node.op else {
            return !nodes.map(|(graph, node)| innermost_run(graph, node).map(|(_, run)| run)).all_equal();
        };
        let is_exact = |(graph, node): (&Graph, &Node)| {
            let mut sides = graph.shape(node.input(0)).iter().zip(graph.shape(node.output()));
            sides.all(|(&from, &to)| to.is_multiple_of(from) && (to / from).is_power_of_two()) && !align_corners
        };
        [1, 2].iter().any(|&axis| self.is_open(node.input(0), axis) || self.is_open(node.output(), axis))
            && !nodes.all(is_exact)
    }
}
