//! Reads models, and writes `.tflite` files.
//!
//! Internal to `quantize`: this API changes without notice.

mod import;
mod module;
mod tflite;

pub use import::{
    DeclaredAxis, DeclaredInput, DeclaredInputs, Dimension, Format, ImportOptions, InputAxis, InputSpec, InputValue,
    MaskTrial, ModelSource, ShapeHint, SignatureOutline, companions, import, pytorch_outline, signatures_of,
    stated_release,
};
pub use module::{DEFAULT_SIGNATURE, Module};
pub use tflite::metadata::{MaskActivation, Meanings, OutputMeaning, Pixels, Role};
pub use tflite::write::{ExportOptions, export};
