//! Reads models, simplifies them, and writes `.tflite` files.
//!
//! Internal to `quantize`: this API changes without notice.

mod export;
mod flatbuffer;
mod fold;
mod import;
mod model;
mod passes;

pub use export::{ExportOptions, export};
pub use import::{Format, ImportOptions, InputSpec, ModelSource, ShapeHint, companions, import, stated_release};
pub use model::Model;
pub use passes::{PassOptions, Simplified, avoid_runtime_faults, simplify};
