//! Writes a graph as a TFLite flatbuffer.

use quantize_graph::{Error, Result};

use crate::Model;

#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    pub strip_traces: bool,
}

pub fn export(_model: &Model, _options: &ExportOptions) -> Result<Vec<u8>> {
    Err(Error::internal("the exporter is not built yet"))
}
