//! The stages of a conversion. Each is a type, made from the one before, and [`convert`] puts them in a row: for each
//! signature [`Opened`], `Imported` and `Verified`; then for all together [`Joined`], `Quantized`, `Written`, and the report
//! of its check.

mod check;
mod conversion;
mod convert;
mod float16;
mod import;
mod join;
mod model_files;
mod notices;
mod open_sizes;
mod plausibility;
mod refusal;
mod sharing;
mod signatures;
mod simplify;
mod transformers;
mod verify;
mod write;

pub use conversion::{Conversion, Refusal};
pub(crate) use convert::convert;
pub(crate) use import::Fingerprint;
pub(crate) use join::Joined;
pub(crate) use model_files::ModelFiles;
pub(crate) use notices::unmeasured_notices;
pub(crate) use signatures::{Opened, Signatures};
pub(crate) use simplify::Loaded;
pub(crate) use write::unreadable;
