//! Reads frozen graphs and SavedModels.
//!
//! Both are run once by the [`interpreter`], which follows calls, conditions and loops as TensorFlow
//! would, and records the arithmetic that it meets on the way ([`ops`]).

mod attributes;
mod body;
mod checkpoint;
mod debug_info;
mod frames;
mod frozen;
mod interpreter;
mod ops;
mod saved_model;
mod tensor;
mod text_format;

use bytes::Bytes;
pub(super) use frozen::debug_files;
#[cfg(test)]
pub(crate) use interpreter::supported_ops;
use prost::Message;
use quantize_graph::{Error, Result};
pub(super) use saved_model::{import as import_saved_model, outlines};

use super::{ImportOptions, ModelSource};
use crate::Module;

pub(super) fn import_graph_def(source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    frozen::import(&decode(source.bytes.clone(), &source.name())?, source, options)
}

pub(super) fn import_text_graph_def(source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    frozen::import(&decode_text(&source.bytes, "GraphDef", &source.name())?, source, options)
}

fn decode<M: Message + Default>(bytes: Bytes, file: &str) -> Result<M> {
    M::decode(bytes).map_err(|error| {
        Error::model(format!("{file} is truncated or damaged"))
            .detail(error.to_string())
            .help("copy or download it again")
    })
}

fn decode_text<M: Message + Default>(text: &[u8], message: &str, file: &str) -> Result<M> {
    let binary = text_format::to_binary(text, &format!("tensorflow.{message}"))
        .map_err(|error| error.context(format!("{file} is not a well-formed text {message}")))?;
    decode(binary.into(), file)
}

/// Reads a file that may be in either form. Binary messages have control characters from the start.
fn decode_either<M: Message + Default>(bytes: Bytes, message: &str, file: &str) -> Result<M> {
    if bytes.iter().take(4096).any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) {
        decode(bytes, file)
    } else {
        decode_text(&bytes, message, file).or_else(|error| decode(bytes, file).map_err(|_| error))
    }
}
