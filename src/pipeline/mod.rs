//! The stages of a conversion, in the order in which they run.

mod convert;
mod import;
mod plausibility;
mod simplify;
mod verify;

pub use convert::Conversion;
pub(crate) use convert::{convert, header_of};
pub(crate) use import::{Loaded, Prepared};
