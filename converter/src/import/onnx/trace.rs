//! A node's name, and the Python stack that PyTorch recorded for it.

use quantize_graph::{Frame, Trace};
use quantize_schemas::onnx::NodeProto;

use crate::import::traceback::traceback_frames;

/// The trace of `node`, inside the function call, branch or loop step that `caller` names.
pub(super) fn trace(node: &NodeProto, caller: &Trace) -> Trace {
    let caller = caller.sources().next();
    let own_name = node.output.iter().map(String::as_str).fold(node.name(), |name, output| match name {
        "" => output,
        _ => name,
    });
    let parts = [caller.map(|caller| &*caller.name), module(node), Some(own_name)];
    let name = parts.into_iter().flatten().collect::<Vec<_>>().join("/");
    let mut frames = stack(node);
    if frames.is_empty() {
        frames.extend(caller.iter().flat_map(|caller| caller.frames.iter().cloned()));
    }
    Trace::new(&name, node.op_type(), frames)
}

fn metadata<'a>(node: &'a NodeProto, key: &str) -> Option<&'a str> {
    node.metadata_props.iter().find(|entry| entry.key() == key).map(|entry| entry.value())
}

/// The innermost module, from a Python list such as `['', 'layer1', 'layer1.0.conv2', 'conv2d_2']`.
fn module(node: &NodeProto) -> Option<&str> {
    let mut scopes = metadata(node, "pkg.torch.onnx.name_scopes")?.rsplit('\'').skip(1).step_by(2);
    scopes.nth(1).filter(|module| !module.is_empty())
}

/// Innermost first.
fn stack(node: &NodeProto) -> Vec<Frame> {
    let text = metadata(node, "pkg.torch.onnx.stack_trace").unwrap_or(node.doc_string());
    traceback_frames(text).chain(text.lines().filter_map(torchscript_frame)).collect()
}

/// `net.py(7): forward`
fn torchscript_frame(line: &str) -> Option<Frame> {
    let (place, function) = line.split_once("): ")?;
    let (file, number) = place.rsplit_once('(').filter(|(file, _)| file.ends_with(".py"))?;
    Some(Frame { file: file.into(), line: number.parse().ok()?, column: 0, function: function.into() })
}
