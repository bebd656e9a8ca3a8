//! The stages of a conversion. [`convert`] puts them in a row.

mod check;
mod conversion;
mod convert;
mod import;
mod model_files;
mod plausibility;
mod quantize;
mod refusal;
mod simplify;
mod verify;
mod write;

pub use conversion::{Conversion, Refusal};
pub(crate) use convert::convert;
pub(crate) use import::{Loaded, Prepared};
pub(crate) use model_files::ModelFiles;
