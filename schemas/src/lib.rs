//! Bindings for the model file formats, generated from the schemas in this crate.

/// The protobuf schemas as an encoded `FileDescriptorSet`, for reading the text format.
pub const PROTOBUF_DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub mod tensorflow {
    include!(concat!(env!("OUT_DIR"), "/tensorflow.rs"));
}
