//! A node's name, and the Python stack that PyTorch recorded for it.

use quantize_graph::Trace;

use super::schema::{Argument, Node};
use crate::import::traceback::traceback_frames;

/// The name is the path of the innermost module and the node's own, as in `layer1.0.conv2/conv2d_2`. Inside a branch or a
/// loop, that of the `caller` comes first.
pub(super) fn trace(node: &Node, caller: &Trace) -> Trace {
    let (caller, kind) = (caller.sources().next(), op_name(node));
    let own = node.results().find_map(Argument::name).unwrap_or(kind);
    let parts = [caller.map(|caller| &*caller.name), module(node), Some(own)];
    let mut frames: Vec<_> = traceback_frames(&node.metadata.stack_trace).collect();
    if frames.is_empty() {
        frames.extend(caller.iter().flat_map(|caller| caller.frames.iter().cloned()));
    }
    Trace::new(&parts.into_iter().flatten().collect::<Vec<_>>().join("/"), kind, frames)
}

/// `conv2d` for `torch.ops.aten.conv2d.default`. An op of another library keeps that library's name.
pub(super) fn op_name(node: &Node) -> &str {
    let Some(name) = node.target.strip_prefix("torch.ops.") else { return &node.target };
    let end = name.match_indices('.').nth(1).map_or(name.len(), |(place, _)| place);
    name[..end].trim_start_matches("aten.")
}

/// Each entry of the stack is `key,path,class`.
pub(super) fn module(node: &Node) -> Option<&str> {
    let (key_and_path, _class) = node.metadata.nn_module_stack.rsplit(';').next()?.rsplit_once(',')?;
    Some(key_and_path.rsplit_once(',')?.1).filter(|path| !path.is_empty())
}
