//! The stage that turns the quantized graph into bytes, and reads those back.

use bytes::Bytes;
use quantize_converter::{self as converter, ExportOptions};
use quantize_graph::{Error, Graph, Result};
use quantize_quantizer::{Progress, Quantized};
use quantize_targets::{avoid_runtime_faults, check_target};

use super::Verified;
use crate::samples::Catalog;
use crate::{Job, Model, Options};

pub(super) struct Written {
    pub bytes: Bytes,
    /// The graph that the bytes were made from, which has its traces even if they do not.
    pub lowered: Graph,
    /// The graph that they hold.
    pub read_back: Graph,
}

/// Takes the graph out of `quantized`, and adds what the target has to say to its warnings.
pub(super) fn write(job: &Job, verified: &Verified, quantized: &mut Quantized) -> Result<Written> {
    let Job { options, watcher, .. } = job;
    avoid_runtime_faults(&mut quantized.graph, options.target())?;
    quantized.warnings.extend(check_target(&quantized.graph, options.target())?);

    watcher.begin("writing", 0);
    let model = converter::Module { graph: std::mem::take(&mut quantized.graph), ..verified.float.clone() };
    let bytes = Bytes::from(converter::export(&model, &ExportOptions { strip_traces: options.strip_traces })?);
    let read_back = Model::from_bytes(bytes.clone()).import(&Options::default(), &Catalog::default());
    watcher.advance()?;
    Ok(Written { bytes, lowered: model.graph, read_back: read_back.map_err(unreadable)?.graph })
}

fn unreadable(error: Error) -> Error {
    Error {
        details: error.details,
        ..Error::internal(format!("the converted model does not read back: {}", error.message))
    }
}
