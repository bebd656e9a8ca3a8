//! The queries, keys and values that one layer makes together. They are usually taken apart in five axes, which no GPU has.

use quantize_graph::{Graph, Node, Op, Rewrite};

use crate::matching::require;
use crate::views::View;

const FEW_AXES: usize = 4;
const LONGEST_CHAIN: usize = 6;

/// A part of a layer's result is sliced out before it is transposed, and so needs no axis that counts the parts.
pub(super) fn slice_before_transposing(graph: &Graph, last: &Node) -> Rewrite {
    require!(matches!(last.op, Op::Reshape { .. }));
    require!(graph.shape(last.input(0)).len() > FEW_AXES && graph.shape(last.output()).len() <= FEW_AXES);
    let mut chain = vec![(last, last.output())];
    let mut root = last.input(0);
    while let Some(maker) = graph.producer(root).filter(|maker| View::can_follow(maker)) {
        require!(chain.len() < LONGEST_CHAIN);
        chain.insert(0, (maker, root));
        root = maker.input(0);
    }
    require!(graph.shape(root).len() <= FEW_AXES && graph.ty(root).elements() > graph.ty(last.output()).elements());
    let view =
        chain.iter().try_fold(View::whole(graph.shape(root)), |view, &(node, result)| view.through(node, result))?;
    let spelling = view.spelling(graph.ty(root).elements())?;
    let nodes: Vec<_> = chain.into_iter().map(|(node, _)| node).collect();
    graph.replace(&nodes, |patch| spelling.add(patch, root))
}
