//! The stacks that PyTorch records, which read as Python's tracebacks do.

use quantize_graph::Frame;

/// Innermost first.
pub(crate) fn traceback_frames(text: &str) -> impl Iterator<Item = Frame> {
    text.lines().rev().filter_map(frame)
}

/// `File "net.py", line 7, in forward`
fn frame(line: &str) -> Option<Frame> {
    let (file, rest) = line.trim_start().strip_prefix("File \"")?.split_once("\", line ")?;
    let (number, function) = rest.split_once(", in ").unwrap_or((rest, ""));
    Some(Frame { file: file.into(), line: number.parse().ok()?, column: 0, function: function.into() })
}
