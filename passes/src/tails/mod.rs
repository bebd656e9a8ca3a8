//! Chooses a spelling for each function that has [two](spellings).

mod spellings;

use quantize_graph::{Binary, Graph, Node, Op, Result, Rewrite, Rule, Unary, rewrite};

pub use self::spellings::{around_one, cosh, polynomial};
use self::spellings::{mish_gate, spellings};
use super::PassOptions;
use super::matching::{operand, require};

/// How many sums, products and moves may lie between a softplus and what magnifies it.
const REACH: usize = 4;

/// Leaves an erfc that keeps its tail, since it may yet turn out to be part of a GELU.
pub(super) fn run(graph: &mut Graph, options: &PassOptions) -> Result<()> {
    let rules = if options.prefers_short_forms() {
        vec![Rule::new(spell_in_full).only_if(is_magnified_softplus), Rule::new(spell_in_short)]
    } else {
        rules![spell_mish_gate]
    };
    rewrite(graph, "tails", &rules)?;
    let may_be_gelu = |_: &Graph, node: &Node| node.op == Op::Unary(Unary::Erfc) && !options.keep_tails;
    rewrite(graph, "tails", &[Rule::new(spell_in_full).unless(may_be_gelu)]).map(drop)
}

fn spell_in_short(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Unary(kind) = node.op else { return None };
    let short = spellings(kind)?.short;
    graph.replace(&[node], |patch| short(patch, node.input(0)))
}

pub(super) fn spell_in_full(graph: &Graph, node: &Node) -> Rewrite {
    let Op::Unary(kind) = node.op else { return None };
    let full = spellings(kind)?.full;
    graph.replace(&[node], |patch| full(patch, node.input(0)))
}

fn spell_mish_gate(graph: &Graph, tanh: &Node) -> Rewrite {
    let softplus = graph.producer(operand(tanh, Unary::Tanh)?)?;
    require!(softplus.op == Op::Unary(Unary::Softplus));
    graph.replace(&[softplus, tanh], |patch| mish_gate(patch, softplus.input(0)))
}

/// A softplus is how a model predicts a deviation, whose logarithm or reciprocal counts on it never being zero.
fn is_magnified_softplus(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Unary(Unary::Softplus) && is_magnified(graph, node, REACH)
}

fn is_magnified(graph: &Graph, node: &Node, reach: usize) -> bool {
    node.outputs.iter().flat_map(|&output| graph.users(output)).any(|user| match user.op {
        // A quotient by a constant is only a scaling.
        Op::Binary { kind: Binary::Div, .. } if graph.constant(user.input(1)).is_none() => true,
        Op::Unary(Unary::Log | Unary::Rsqrt) => true,
        Op::Binary { .. } | Op::Reduce { .. } => reach > 0 && is_magnified(graph, user, reach - 1),
        _ => reach > 0 && user.op.only_picks() && is_magnified(graph, user, reach - 1),
    })
}
