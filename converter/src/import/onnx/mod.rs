//! Reads ONNX models.
//!
//! `interface` decides where the model starts and ends, `walk` visits the nodes between, and `ops`
//! translates each of them. Tensors keep ONNX's layout: each spatial op is wrapped in transposes,
//! which the layout pass later cancels.

mod call;
mod external;
mod interface;
mod location;
mod ops;
mod schedule;
mod tensor;
mod trace;
mod walk;

pub(super) use external::data_files;
#[cfg(test)]
pub(crate) use ops::supported_ops;
use prost::Message;
use quantize_graph::{Error, Result};
use quantize_schemas::onnx::ModelProto;

use super::{ImportOptions, ModelSource};
use crate::Module;

pub(super) fn import(source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    let model = ModelProto::decode(source.bytes.clone()).map_err(|error| {
        Error::model(format!("{} is a damaged or truncated ONNX file", source.name()))
            .detail(error.to_string())
            .help("copy or download the model again")
    })?;
    if let Some(key) = &options.signature {
        return Err(Error::options(format!("--signature names {key}, but an ONNX model has no signatures"))
            .help("leave --signature out"));
    }
    interface::import(&model, source, options)
}
