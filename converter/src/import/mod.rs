//! One importer for each source format. They translate literally, and leave cleverness to the passes.

mod archive;
pub(crate) mod builder;
pub(crate) mod compose;
mod format;
mod interface;
mod keras;
mod onnx;
#[cfg(test)]
mod operators_page;
pub(crate) mod options;
mod pruning;
pub(crate) mod signatures;
mod source;
mod tensorflow;
mod torch;
mod traceback;
pub(crate) mod unsupported;

use std::path::PathBuf;

pub use self::torch::pytorch_outline;
pub use format::Format;
pub use interface::{DeclaredAxis, DeclaredInput, DeclaredInputs, Dimension, InputAxis};
pub use options::{ImportOptions, InputSpec, InputValue, MaskTrial, ShapeHint};
use quantize_graph::{Error, ErrorKind, Result};
use quantize_targets::RuntimeVersion;
pub use signatures::SignatureOutline;
pub use source::ModelSource;

use crate::Module;
use crate::tflite::read as tflite;

/// The oldest release of LiteRT that a `.tflite` says it needs.
pub fn stated_release(source: &ModelSource) -> Option<RuntimeVersion> {
    tflite::stated_release(source)
}

/// Reads a model of any format, telling which from its content.
pub fn import(source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    let format = Format::of(source)?;
    let read = |options: &ImportOptions<'_>| match format {
        Format::TfLite => tflite::import(source, options),
        Format::GraphDef => tensorflow::import_graph_def(source, options),
        Format::TextGraphDef => tensorflow::import_text_graph_def(source, options),
        Format::SavedModel => tensorflow::import_saved_model(source, options),
        Format::Keras => keras::import(source, options),
        Format::Onnx => onnx::import(source, options),
        Format::PyTorch => torch::import(source, options),
        Format::LanguageModel => Err(Error::unsupported("a Hugging Face folder can only be converted or inspected")
            .help(
                "convert it with --data or --validation to measure it, or with --scheme float32 to get a .tflite of it",
            )),
    };
    let import = |options: &ImportOptions<'_>| {
        let options = options.afresh();
        read(&options).map(|model| Module { declared_inputs: options.seen.declared(), ..model })
    };
    // A step's number may decide a shape, or a list's length. Then only unrolling can follow the loop.
    let may_unroll = |error: &Error| {
        !matches!(format, Format::TfLite | Format::Keras | Format::PyTorch)
            && matches!(error.kind, ErrorKind::Unsupported | ErrorKind::Model)
    };
    let imported = match import(options) {
        Err(error) if may_unroll(&error) => import(&ImportOptions { unrolls_loops: true, ..options.clone() }),
        imported => imported,
    };
    imported.map_err(|error| error.or_help("check that the model loads in its own framework, and export it again"))
}

/// The signatures that a model has, from the one that is read by default on. Most formats have none.
pub fn signatures_of(source: &ModelSource) -> Result<Vec<SignatureOutline>> {
    match Format::of(source)? {
        Format::SavedModel => tensorflow::outlines(source),
        Format::TfLite => tflite::outlines(source),
        _ => Ok(Vec::new()),
    }
}

/// The files and folders beside a model that are part of it, or would be if they existed.
pub fn companions(source: &ModelSource) -> Vec<PathBuf> {
    let Some(path) = &source.path else { return Vec::new() };
    match Format::of(source) {
        Ok(Format::GraphDef | Format::TextGraphDef) => tensorflow::debug_files(path).into(),
        Ok(Format::SavedModel) if !path.is_dir() => ["variables", "debug"].map(|name| path.with_file_name(name)).into(),
        Ok(Format::Onnx) => onnx::data_files(source),
        _ => Vec::new(),
    }
}
