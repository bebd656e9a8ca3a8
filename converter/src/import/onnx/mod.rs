//! Reads ONNX models.

use quantize_graph::{Error, Result};

use super::{ImportOptions, ModelSource};
use crate::Model;

pub(super) fn import(_source: &ModelSource, _options: &ImportOptions<'_>) -> Result<Model> {
    Err(Error::internal("this importer is not built yet"))
}
