//! The stages of a conversion. [`convert`] puts them in a row.

mod check;
mod conversion;
mod convert;
mod import;
mod plausibility;
mod quantize;
mod refusal;
mod simplify;
mod verify;
mod write;

pub(crate) use conversion::header_of;
pub use conversion::{Conversion, Refusal};
pub(crate) use convert::convert;
pub(crate) use import::{Loaded, Prepared};
