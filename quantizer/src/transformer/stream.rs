//! The residual stream: the sums that carry each token from block to block, and the norms that read it.

use quantize_graph::{Binary, Graph, Node, Op, Reduction, ValueId};

use super::attention::rows_from_scores;
use super::neurons::{FeedForward, MOST_HOT};
use super::norms::Norm;
use crate::calibration::is_activation;
use crate::plan::{LONGEST_INT8_ROW, scales_channels};

/// The ops of every norm over channels.
pub(crate) fn norm_nodes(graph: &Graph) -> Vec<&Node> {
    graph.nodes().filter_map(|node| Norm::ending_in(graph, node)).flat_map(|norm| norm.nodes).collect()
}

/// By node index: whether it needs int16. Those are the stream, its norms, the thin paths that write to it, and long softmaxes.
pub(crate) fn wide_nodes(graph: &Graph) -> Vec<bool> {
    let mut is_wide = vec![false; graph.node_count()];
    let mut pending: Vec<ValueId> = Vec::new();
    for norm in graph.nodes().filter_map(|node| Norm::ending_in(graph, node)) {
        norm.nodes.iter().for_each(|node| is_wide[node.id.index()] = true);
        pending.push(norm.x);
    }
    while let Some(value) = pending.pop() {
        let Some(maker) = graph.producer(value).filter(|maker| !is_wide[maker.id.index()]) else { continue };
        if carries_stream(graph, maker) {
            is_wide[maker.id.index()] = true;
            pending.extend(maker.inputs.iter().filter(|&&input| is_activation(graph, input)));
        } else if let Some(thin) = FeedForward::ending_in(graph, maker).filter(|block| block.width() <= MOST_HOT) {
            thin.hidden.iter().chain([&maker]).for_each(|node| is_wide[node.id.index()] = true);
        }
    }
    // What scales and moves a norm's result, on its way to the layers.
    for node in graph.nodes().filter(|node| carries_stream(graph, node)) {
        let mut operands = node.inputs.iter().filter(|&&input| is_activation(graph, input)).peekable();
        let is_made_wide = |&input: &ValueId| graph.producer(input).is_some_and(|maker| is_wide[maker.id.index()]);
        if operands.peek().is_some() && operands.all(is_made_wide) {
            is_wide[node.id.index()] = true;
        }
    }
    for softmax in graph.nodes().filter(|node| matches!(node.op, Op::Softmax { .. })) {
        long_rows(graph, softmax).into_iter().for_each(|node| is_wide[node.id.index()] = true);
    }
    is_wide
}

fn carries_stream(graph: &Graph, node: &Node) -> bool {
    let variables = || node.inputs.iter().filter(|&&input| is_activation(graph, input));
    match node.op {
        Op::Binary { kind: Binary::Add | Binary::Sub, .. } | Op::Reduce { kind: Reduction::Mean, .. } => true,
        // By a constant, or by a mask of tokens.
        Op::Binary { kind: Binary::Mul, .. } => {
            variables().filter(|&&factor| graph.ty(factor) == graph.ty(node.output())).count() == 1
        }
        // A table would be twice as large.
        _ if node.op.only_moves() => variables().next().is_some(),
        _ => scales_channels(graph, node),
    }
}

/// A softmax whose probabilities are weighed in two ranges, with the ops around it that would round them or its scores.
fn long_rows<'g>(graph: &'g Graph, softmax: &'g Node) -> Vec<&'g Node> {
    const REACH: usize = 8;
    let is_long = graph.shape(softmax.output()).last().is_some_and(|&length| length > LONGEST_INT8_ROW);
    let reshape = graph.sole_user(softmax.output()).filter(|user| user.op.only_moves());
    let shares = reshape.unwrap_or(softmax).output();
    let Some(cap) = graph.users(shares).find(|user| is_long && user.op == Op::binary(Binary::Minimum)) else {
        return Vec::new();
    };
    let before = rows_from_scores(graph, softmax, REACH).into_iter().flatten().skip(1);
    before.chain([softmax, cap]).chain(reshape).collect()
}

/// The nodes of a transformer's blocks: from each norm or attention on, as far as the next convolution. There are none
/// unless the graph has norms, and some softmax weighs the operand of a matrix product.
pub fn block_nodes(graph: &Graph) -> Vec<&Node> {
    let is_product = |node: &Node| matches!(node.op, Op::BatchMatMul { .. });
    let weighs = |softmax: &Node| {
        let after = std::iter::successors(Some(softmax), |node| graph.users(node.output()).next());
        matches!(softmax.op, Op::Softmax { .. }) && after.take(4).any(is_product)
    };
    if !graph.nodes().any(weighs) || norm_nodes(graph).is_empty() {
        return Vec::new();
    }
    let convolves = |node: &Node| {
        node.op.weight_axis().is_some()
            && !matches!(node.op, Op::FullyConnected { .. })
            && !scales_channels(graph, node)
    };
    let mut is_inside = wide_nodes(graph);
    for node in graph.nodes() {
        let follows = node.inputs.iter().any(|&input| graph.producer(input).is_some_and(|it| is_inside[it.id.index()]));
        is_inside[node.id.index()] |= (follows && !convolves(node)) || weighs(node);
    }
    // So are the layers, the tables and the masks that only those read.
    for node in graph.nodes().rev().filter(|node| !convolves(node)) {
        let mut users = node.outputs.iter().flat_map(|&output| graph.users(output)).peekable();
        if users.peek().is_some() && users.all(|user| is_inside[user.id.index()]) {
            is_inside[node.id.index()] = true;
        }
    }
    graph.nodes().filter(|node| is_inside[node.id.index()]).collect()
}
