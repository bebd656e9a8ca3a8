//! Chooses the range of real values that each activation's integers should cover.

mod clipping;
mod lattice;
mod saturation;

use std::collections::HashSet;

pub(crate) use clipping::Clipping;
pub(crate) use lattice::input_ranges;
use quantize_graph::{DType, Graph, Op, Unary, ValueId};
pub use saturation::telling_ranges;
pub(crate) use saturation::{Saturation, needed_ranges};

use crate::calibration::{Observed, TensorStatistics};
use crate::range::Range;

/// Sixteen bits can spare one for values beyond those that calibration saw.
const INT16_HEADROOM: f32 = 2.0;

#[derive(Clone)]
pub(crate) struct Ranges {
    /// By value index: the extremes that calibration saw.
    observed: Vec<Option<Range>>,
    /// Those that calibration never came to, since they lie in a branch.
    unseen: HashSet<ValueId>,
    /// Where int8 is better off with other ends than those.
    chosen: Vec<Option<Range>>,
    /// For int8 and for int16: the bounds past which no consumer can tell the difference.
    needed: [Vec<Range>; 2],
    saturation: Saturation,
}

impl Ranges {
    pub fn new(graph: &Graph, observed: &Observed, saturation: Saturation) -> Self {
        Self {
            observed: graph.value_ids().map(|value| observed.of(value).map(|seen| seen.range())).collect(),
            unseen: graph
                .value_ids()
                .filter(|&value| {
                    graph.ty(value).elements() > 0 && observed.of(value).is_some_and(TensorStatistics::is_blank)
                })
                .collect(),
            chosen: vec![None; graph.value_count()],
            needed: [DType::I8, DType::I16].map(|dtype| needed_ranges(graph, observed, dtype, saturation)),
            saturation,
        }
    }

    /// The range to cover; unknown without calibration.
    pub fn of(&self, value: ValueId, dtype: DType) -> Option<Range> {
        let observed = self.observed(value);
        let range = match (dtype, self.saturation) {
            (DType::I16, Saturation::Smooth) => observed?.scaled(INT16_HEADROOM).hull(observed?),
            (DType::I16, Saturation::Exact) => observed?,
            _ => self.chosen[value.index()].or(observed)?,
        };
        let needed = range.clamped(self.needed(value, dtype));
        Some(if dtype == DType::I8 { needed.with_a_level_each_side().clamped(range) } else { needed })
    }

    pub fn observed(&self, value: ValueId) -> Option<Range> {
        *self.observed.get(value.index())?
    }

    pub fn is_unseen(&self, value: ValueId) -> bool {
        self.unseen.contains(&value)
    }

    pub fn needed(&self, value: ValueId, dtype: DType) -> Range {
        self.needed[usize::from(dtype == DType::I16)][value.index()]
    }

    /// The first choice stands.
    pub fn choose(&mut self, value: ValueId, range: Range) {
        self.chosen[value.index()].get_or_insert(range);
    }

    /// Narrows each range by its histogram, except where the extremes are the model's answer.
    pub fn clipped(mut self, graph: &Graph, observed: &Observed, clipping: Option<Clipping>) -> Self {
        let Some(clipping) = clipping else { return self };
        let is_answer = answers(graph);
        for value in graph.value_ids().filter(|value| !is_answer[value.index()]) {
            let histogram = observed.of(value).and_then(|seen| seen.histogram.as_ref());
            if let (Some(histogram), Some(range), None) =
                (histogram, self.of(value, DType::I8), self.chosen[value.index()])
            {
                self.choose(value, clipping.narrow(range, histogram, graph.ty(value).elements()));
            }
        }
        self
    }
}

/// The bounds that the op which makes `value` holds it within.
pub(crate) fn clamp_of(graph: &Graph, value: ValueId) -> Range {
    let (min, max) = match graph.producer(value).map(|maker| &maker.op) {
        Some(Op::Clamp { min, max }) => (*min, *max),
        op => op.and_then(Op::activation).unwrap_or_default().bounds(),
    };
    Range::new(min, max)
}

/// By value index: whether its largest values reach an output as such, as logits and heat maps do.
pub(crate) fn answers(graph: &Graph) -> Vec<bool> {
    let mut is_answer: Vec<_> = graph.value_ids().map(|value| graph.is_output(value)).collect();
    for node in graph.nodes().rev() {
        let keeps_order = node.op.only_picks()
            || matches!(node.op, Op::Softmax { .. } | Op::LogSoftmax | Op::Resize { .. } | Op::Clamp { .. })
            || matches!(node.op, Op::Unary(Unary::Logistic | Unary::Tanh | Unary::Exp));
        let picks_extreme = matches!(node.op, Op::ArgMax { .. } | Op::ArgMin { .. } | Op::TopK { .. });
        if picks_extreme || (keeps_order && node.outputs.iter().any(|output| is_answer[output.index()])) {
            node.inputs.iter().for_each(|input| is_answer[input.index()] = true);
        }
    }
    is_answer
}
