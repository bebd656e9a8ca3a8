//! Finds the Python stack that made each node.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quantize_graph::{Frame, Result, Warning};
use quantize_schemas::tensorflow::graph_debug_info::{FileLineCol, StackTrace};
use quantize_schemas::tensorflow::{GraphDebugInfo, GraphDef, NodeDef};

use crate::import::ImportOptions;
use crate::import::source::read_file;

/// Outer frames past this many are dropped.
const MAX_FRAMES: usize = 64;

#[derive(Default)]
pub(super) struct DebugInfo {
    proto: GraphDebugInfo,
    files: Vec<Arc<str>>,
    shared_frames: HashMap<u64, Frame>,
    /// Why a file in the usual place was of no use.
    pub warning: Option<Warning>,
}

impl DebugInfo {
    /// Reads the file that the user named, else the first of the `usual` ones, else the graph's own.
    pub fn find(
        graph: &GraphDef,
        usual: impl IntoIterator<Item = PathBuf>,
        options: &ImportOptions<'_>,
    ) -> Result<Self> {
        if let Some(path) = &options.debug_info {
            return Self::read(path).map_err(|error| error.or_help("give --debug-info a GraphDebugInfo file"));
        }
        Ok(match usual.into_iter().find(|path| path.is_file()) {
            Some(path) => {
                Self::read(&path).unwrap_or_else(|_| Self { warning: Some(unreadable(&path)), ..Self::default() })
            }
            None => Self::new(graph.debug_info.clone().unwrap_or_default()),
        })
    }

    fn read(path: &Path) -> Result<Self> {
        super::decode_either(read_file(path)?, "GraphDebugInfo", &path.display().to_string()).map(Self::new)
    }

    fn new(proto: GraphDebugInfo) -> Self {
        let files: Vec<_> = proto.files.iter().map(|file| file.as_str().into()).collect();
        let shared_frames = proto.frames_by_id.iter().filter_map(|(&id, at)| Some((id, frame(&files, at)?))).collect();
        Self { proto, files, shared_frames, warning: None }
    }

    /// The stack of a node of `function`, innermost first. A rewritten node has that of its original.
    pub fn frames(&self, node: &NodeDef, function: &str) -> Vec<Frame> {
        if self.files.is_empty() {
            return Vec::new();
        }
        let original = || {
            let originals = node.experimental_debug_info.as_ref()?;
            let functions = originals.original_func_names.iter().map(String::as_str).chain(std::iter::repeat(""));
            originals.original_node_names.iter().zip(functions).find_map(|(name, function)| self.stack(name, function))
        };
        let Some(stack) = self.stack(&node.name, function).or_else(original) else { return Vec::new() };
        // The old form lists the innermost frame first, and the new form last.
        let old = stack.file_line_cols.iter().take(MAX_FRAMES).filter_map(|at| frame(&self.files, at));
        let new = stack.frame_id.iter().rev().take(MAX_FRAMES).filter_map(|id| self.shared_frames.get(id).cloned());
        old.chain(new).collect()
    }

    fn stack(&self, node: &str, function: &str) -> Option<&StackTrace> {
        let under = |key: &str| match self.proto.name_to_trace_id.get(key) {
            Some(id) => self.proto.traces_by_id.get(id),
            None => self.proto.traces.get(key),
        };
        under(&format!("{node}@{function}")).or_else(|| under(node).filter(|_| function.is_empty()))
    }
}

/// It names no folder, since warnings end up in reports.
fn unreadable(path: &Path) -> Warning {
    let name = path.file_name().unwrap_or_default().display();
    Warning::new(format!("source lines are left out: {name} is damaged, or cannot be read"))
        .help("give that file to --debug-info to see why")
}

fn frame(files: &[Arc<str>], at: &FileLineCol) -> Option<Frame> {
    Some(Frame {
        file: files.get(usize::try_from(at.file_index()).ok()?)?.clone(),
        line: at.line().try_into().unwrap_or(0),
        column: at.col().try_into().unwrap_or(0),
        function: at.func().into(),
    })
}
