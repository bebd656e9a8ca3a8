//! The `.tflite` format: a reader, a writer, and what the two must agree on.

pub(crate) mod detection;
pub(crate) mod metadata;
mod ops;
pub(crate) mod read;
pub(crate) mod write;

use quantize_graph::{Activation, DType, Padding};
use quantize_schemas::tflite::{self, ActivationFunctionType, TensorType};

/// Names of metadata entries.
pub(crate) mod entry {
    pub const MIN_RUNTIME_VERSION: &str = "min_runtime_version";
    pub const BUFFER_LOCATION: &str = "buffer_location";
    /// It describes the inputs and outputs by their positions.
    pub const MEANINGS: &str = "TFLITE_METADATA";
    pub const TRACES: &str = "debug_metadata";
    pub const TRACE_VERSION: &str = "quantize_trace_version";
}

/// The version of our conventions for storing traces, which `docs/traces.md` describes.
pub(crate) const TRACE_VERSION: &[u8] = b"1";

/// The union tag of the only kinds of debug metadata, and of its attributes, that we use.
pub(crate) const TRACE_TAG: u8 = 1;

/// Where the fused LSTM has `h` and `c` among its operands.
const LSTM_STATES: [usize; 2] = [18, 19];

/// Pairs of our name for something and the file's.
pub(crate) struct Spellings<Ours: 'static, Stored: 'static>(&'static [(Ours, Stored)]);

impl<Ours: Copy + PartialEq, Stored: Copy + PartialEq> Spellings<Ours, Stored> {
    pub fn write(&self, ours: Ours) -> Stored {
        self.0.iter().find(|pair| pair.0 == ours).expect("each table lists all of our values").1
    }

    pub fn read(&self, stored: Stored) -> Option<Ours> {
        self.0.iter().find(|pair| pair.1 == stored).map(|pair| pair.0)
    }
}

pub(crate) const DTYPES: Spellings<DType, TensorType> = Spellings(&[
    (DType::F32, TensorType::Float32),
    (DType::F16, TensorType::Float16),
    (DType::I64, TensorType::Int64),
    (DType::I32, TensorType::Int32),
    (DType::I16, TensorType::Int16),
    (DType::I8, TensorType::Int8),
    (DType::U8, TensorType::Uint8),
    (DType::I4, TensorType::Int4),
    (DType::Bool, TensorType::Bool),
]);

pub(crate) const ACTIVATIONS: Spellings<Activation, ActivationFunctionType> = Spellings(&[
    (Activation::None, ActivationFunctionType::None),
    (Activation::Relu, ActivationFunctionType::Relu),
    (Activation::Relu6, ActivationFunctionType::Relu6),
    (Activation::ReluN1To1, ActivationFunctionType::ReluN1To1),
]);

pub(crate) const PADDINGS: Spellings<Padding, tflite::Padding> =
    Spellings(&[(Padding::Same, tflite::Padding::Same), (Padding::Valid, tflite::Padding::Valid)]);
