//! Stores equal constants once, and computes equal expressions once.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use quantize_graph::{Graph, Node, NodeId, Op, Result, Rewrite, Rule, Tensor, ValueId, rewrite, storage};

use super::matching::{replace_outputs, require};

/// Returns whether any expression was shared.
pub(super) fn run(graph: &mut Graph) -> Result<bool> {
    let (before, expressions) = (graph.node_count(), RefCell::default());
    store_constants_once(graph)?;
    let expressions = Rule::new(|graph, node| share_expression(graph, node, &mut expressions.borrow_mut()));
    rewrite(graph, "share expressions", &[expressions])?;
    Ok(graph.node_count() < before)
}

/// Lets a layer whose weights equal an embedding's table know that, before a scale is folded into them.
pub(super) fn tie_tables(graph: &mut Graph) -> Result<()> {
    let has_table = graph.nodes().any(|node| is_lookup(node) && graph.constant(node.input(0)).is_some());
    if has_table { store_constants_once(graph) } else { Ok(()) }
}

pub(super) fn is_lookup(node: &Node) -> bool {
    node.op == Op::Gather { axis: 0, batch_dims: 0 }
}

fn store_constants_once(graph: &mut Graph) -> Result<()> {
    let seen = RefCell::default();
    let sharing = Rule::new(|graph, node| share_constants(graph, node, &mut seen.borrow_mut()));
    rewrite(graph, "share constants", &[sharing]).map(drop)
}

/// A constant operand gives way to the first one that equals it.
fn share_constants(graph: &Graph, node: &Node, seen: &mut HashMap<u64, Vec<ValueId>>) -> Rewrite {
    let (copy, first) = node.inputs.iter().find_map(|&input| {
        let tensor = graph.constant(input)?;
        let alike = seen.entry(fingerprint(tensor)).or_default();
        require!(!alike.contains(&input));
        let first = alike.iter().copied().find(|&other| graph.constant(other) == Some(tensor));
        storage::release(tensor.bytes());
        if first.is_none() {
            alike.push(input);
        }
        Some((input, first?))
    })?;
    graph.replace_many(&[], |patch| {
        patch.replace(copy, first);
        Ok(())
    })
}

/// Reads only the start of the data, so that mapped weights stay on disk.
fn fingerprint(tensor: &Tensor) -> u64 {
    const SAMPLED_BYTES: usize = 4096;
    let (mut hasher, bytes) = (DefaultHasher::new(), tensor.bytes());
    (tensor.dtype(), tensor.shape(), &bytes[..bytes.len().min(SAMPLED_BYTES)]).hash(&mut hasher);
    hasher.finish()
}

/// A node gives way to the first one with the same op and operands.
fn share_expression(graph: &Graph, node: &Node, seen: &mut HashMap<(String, Vec<ValueId>), NodeId>) -> Rewrite {
    // Two loops may start alike.
    require!(node.op != Op::LoopStart);
    let first = graph.node(*seen.entry((format!("{:?}", node.op), node.inputs.clone())).or_insert(node.id));
    require!(first.id != node.id);
    graph.replace_many(&[node], |patch| {
        replace_outputs(patch, node, first.outputs.clone());
        Ok(())
    })
}
