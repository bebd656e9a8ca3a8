//! Bindings for the model file formats, generated from the schemas in this crate.

pub mod builtin;

pub use flatbuffers::{bundle, debug_metadata, model_metadata, tflite};

// The generated writers fill uninitialized buffers.
#[allow(unsafe_code, warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod flatbuffers {
    include!(concat!(env!("OUT_DIR"), "/flatbuffers.rs"));
}

/// The protobuf schemas as an encoded `FileDescriptorSet`, for reading the text format.
pub const PROTOBUF_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub mod litert_lm {
    include!(concat!(env!("OUT_DIR"), "/litert_lm.rs"));
}

pub mod onnx {
    include!(concat!(env!("OUT_DIR"), "/onnx.rs"));
}

pub mod tensorflow {
    include!(concat!(env!("OUT_DIR"), "/tensorflow.rs"));
}
