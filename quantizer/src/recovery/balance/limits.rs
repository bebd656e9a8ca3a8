//! How far gains and ranges may move.

use petgraph::unionfind::UnionFind;
use quantize_graph::{Binary, DType, Graph, Node, Op, ScaleRule, ValueId};

use super::{Ends, Problem, hull};
use crate::calibration::is_activation;
use crate::range::Range;
use crate::ranges::{answers, clamp_of};
use crate::recovery::equalize::LOCKED;

/// A channel that barely moved in calibration may yet do so in use.
const GAINS: Range = Range::new(0.125, 64.0);

/// By value index: one of the tensors that would like to share its scale.
pub(super) fn scale_groups(graph: &Graph, is_int8: impl Fn(&Node) -> bool) -> Vec<usize> {
    let mut sets = UnionFind::new(graph.value_count());
    for node in graph.nodes().filter(|node| is_int8(node) && node.op.scale_rule(DType::I8) == ScaleRule::Shared) {
        let members = node.inputs.iter().chain(&node.outputs).filter(|&&value| is_activation(graph, value));
        members.for_each(|value| _ = sets.union(node.output().index(), value.index()));
    }
    sets.into_labeling()
}

pub(super) struct Limits {
    /// By class.
    pub gains: Vec<Range>,
    /// By group; `None` for a range that is not ours to choose.
    pub ranges: Vec<Option<RangeLimits>>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct RangeLimits {
    /// Past these a range would gain nothing.
    pub ends: Ends,
    /// A ceiling upstream. Many elements equal it or its multiples, and would all round the same way.
    ceiling: Option<f32>,
}

impl RangeLimits {
    /// Moves `ends` a little, to where that ceiling falls on a level.
    pub fn snapped(self, ends: Ends) -> Range {
        const INT8_STEPS: f32 = 255.0;
        /// With the ceiling outside these many steps from zero, the range would move by over a sixteenth.
        const NEAR: std::ops::Range<f32> = 16.0..270.0;
        let factor = match self.ceiling.map(|ceiling| INT8_STEPS * ceiling / (ends[0] + ends[1])) {
            Some(steps) if NEAR.contains(&steps) => steps / steps.floor().min(INT8_STEPS),
            _ => 1.0,
        };
        Range::new(-ends[1], ends[0]).scaled(factor)
    }
}

impl Limits {
    pub fn new(problem: &Problem<'_>, groups: &[usize], rounded: impl Iterator<Item = ValueId>) -> Self {
        let Problem { graph, classes, sensitivity, .. } = *problem;
        let (mut gains, mut ranges) = (vec![GAINS; classes.count()], vec![None; groups.len()]);
        rounded.for_each(|value| ranges[groups[value.index()]] = Some(RangeLimits::default()));
        let (is_answer, reachable) = (answers(graph), reachable(graph));
        for value in graph.value_ids().filter(|&value| is_activation(graph, value)) {
            let (limit, (bounds, ceiling)) = (&mut ranges[groups[value.index()]], reachable[value.index()]);
            let rule = graph.producer(value).map(|maker| maker.op.scale_rule(DType::I8));
            // Whole numbers, such as a mask's, are exact at the ends of their range.
            let is_whole = graph.producer(value).is_some_and(|maker| matches!(maker.op, Op::Cast(_)));
            if is_answer[value.index()] || is_whole || matches!(rule, Some(ScaleRule::Fixed(..))) {
                *limit = None;
            }
            let bounds =
                if classes.are_locked(value) { bounds.clamped(sensitivity.extent(value).bounds) } else { bounds };
            *limit = limit.map(|limit| RangeLimits {
                ends: hull(limit.ends, [bounds.max, -bounds.min]),
                ceiling: limit.ceiling.or(ceiling),
            });

            // A ceiling does not scale: a channel may only grow until it reaches it.
            let ceiling = clamp_of(graph, value).max;
            for (ends, class) in problem.channels(value).filter(|_| ceiling.is_finite()) {
                gains[class] = Range::new(1.0, gains[class].max.min(ceiling / ends[0].abs()));
            }
        }
        gains[LOCKED] = Range::new(1.0, 1.0);
        Self { gains, ranges }
    }
}

/// By value index: the bounds that clamps upstream set, whatever the gains, and the ceiling of one of them.
fn reachable(graph: &Graph) -> Vec<(Range, Option<f32>)> {
    let mut known = vec![(Range::ALL, None); graph.value_count()];
    for (node, &output) in graph.nodes().flat_map(|node| node.outputs.iter().map(move |output| (node, output))) {
        let operands = node.inputs.iter().map(|input| known[input.index()]);
        let combine: Option<fn(Range, Range) -> Range> = match node.op {
            Op::Binary { kind: Binary::Add, .. } => Some(|a, b| Range::new(a.min + b.min, a.max + b.max)),
            Op::Pad { .. } => None,
            ref op if op.scale_rule(DType::I8) == ScaleRule::Shared => Some(Range::hull),
            _ => None,
        };
        let passed = combine.and_then(|combine| operands.reduce(|a, b| (combine(a.0, b.0), a.1.or(b.1))));
        let ((bounds, ceiling), clamp) = (passed.unwrap_or((Range::ALL, None)), clamp_of(graph, output));
        known[output.index()] = (bounds.clamped(clamp), Some(clamp.max).filter(|max| max.is_finite()).or(ceiling));
    }
    known
}
