//! Masks: values so low that a softmax gives zero for them, and a maximum never picks them.

use quantize_graph::{Graph, Node, Op, PadMode, Pool, Reduction};

/// A constant counts as a mask from this magnitude on. BERT's is 10,000.
pub const LEAST_MASK: f32 = 9000.0;

/// What a mask becomes among integers. A softmax still gives zero for it, and an integer ADD can hold it together with
/// the scores.
pub const TAMED_MASK: f32 = -1000.0;

/// A score below this has had a mask added to it, tamed or not.
pub const MASKED_BELOW: f32 = TAMED_MASK / 2.0;

/// Whether `node` pads with a value so low that the maxima which read it never pick it.
pub fn pads_maximum(graph: &Graph, node: &Node) -> bool {
    let takes_maximum =
        |user: &Node| matches!(user.op, Op::Pool { kind: Pool::Max, .. } | Op::Reduce { kind: Reduction::Max, .. });
    matches!(node.op, Op::Pad { mode: PadMode::Constant(filler), .. } if filler <= TAMED_MASK)
        && !graph.is_output(node.output())
        && graph.users(node.output()).all(takes_maximum)
}
