//! Reads frozen graphs and SavedModels.

use quantize_graph::{Error, Result};

use super::{ImportOptions, ModelSource};
use crate::Model;

pub(super) fn import_graph_def(_source: &ModelSource, _options: &ImportOptions<'_>) -> Result<Model> {
    Err(Error::internal("this importer is not built yet"))
}

pub(super) fn import_text_graph_def(_source: &ModelSource, _options: &ImportOptions<'_>) -> Result<Model> {
    Err(Error::internal("this importer is not built yet"))
}

pub(super) fn import_saved_model(_source: &ModelSource, _options: &ImportOptions<'_>) -> Result<Model> {
    Err(Error::internal("this importer is not built yet"))
}
