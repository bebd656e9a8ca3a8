//! Step functions, before which the last bit of a value decides the result: `floor(41 · (1 / 41))` is 0.
//!
//! A rule that regroups arithmetic changes last bits, so it is listed with one of these tests as its exception.

use std::collections::{HashSet, VecDeque};

use quantize_graph::{Graph, Node, Op, Unary};

/// Whether the result of `node` goes on to be rounded to a whole number.
pub(super) fn is_rounded(graph: &Graph, node: &Node) -> bool {
    reaches(graph, node, Op::rounds_to_whole)
}

/// Whether the result of `node` goes on to be rounded or compared.
pub(super) fn is_rounded_or_compared(graph: &Graph, node: &Node) -> bool {
    reaches(graph, node, |op| op.rounds_to_whole() || matches!(op, Op::Compare(_) | Op::Unary(Unary::Sign)))
}

fn reaches(graph: &Graph, node: &Node, is_step: fn(&Op) -> bool) -> bool {
    /// Keeps the passes linear in the size of the graph.
    const MAX_VISITS: usize = 256;
    let mut pending = VecDeque::from([node]);
    let (mut seen, mut visits) = (HashSet::new(), 0);
    while let Some(node) = pending.pop_front() {
        for user in node.outputs.iter().flat_map(|&output| graph.users(output)) {
            visits += 1;
            if is_step(&user.op) {
                return true;
            }
            if visits > MAX_VISITS {
                return false;
            }
            if keeps_exact_values(&user.op) && seen.insert(user.id) {
                pending.push_back(user);
            }
        }
    }
    false
}

/// Whether round operands can give a round result. After a layer or a curve, no value lies on a step but by chance.
fn keeps_exact_values(op: &Op) -> bool {
    op.only_picks()
        || matches!(
            op,
            Op::Binary { .. }
                | Op::Clamp { .. }
                | Op::Cast(_)
                | Op::Reduce { .. }
                | Op::Cumsum { .. }
                | Op::Pool { .. }
                | Op::Resize { .. }
                | Op::ScatterNd { .. }
                | Op::Unary(Unary::Abs | Unary::Neg | Unary::Square | Unary::Sqrt | Unary::Log | Unary::LeakyRelu(_))
        )
}
