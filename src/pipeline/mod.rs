//! The stages of a conversion. Each is a type, made from the one before, and [`convert`] puts them in a row:
//! [`Imported`], [`Verified`], `Quantized`, `Written`, and the report of its check.

mod check;
mod conversion;
mod convert;
mod import;
mod model_files;
mod notices;
mod plausibility;
mod refusal;
mod simplify;
mod verify;
mod write;

pub use conversion::{Conversion, Refusal};
pub(crate) use convert::convert;
pub(crate) use import::{Fingerprint, Imported};
pub(crate) use model_files::ModelFiles;
pub(crate) use simplify::{Loaded, Verified};
