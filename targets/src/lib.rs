//! What each target can run, as data. The passes rewrite by it, the quantizer chooses precisions by it, and the
//! final model is checked against it. They ask a [`Profile`] what it can do, never which one it is.
//!
//! Internal to `quantize`: this API changes without notice.

mod arena;
mod boards;
mod builtins;
mod c_array;
mod check;
mod ethos;
mod place;
mod profile;
mod resolver;
mod versions;
mod weights;

pub use arena::arena_bytes;
pub use c_array::CArray;
pub use check::check_target;
pub use place::Place;
pub use profile::{Floats, Profile, Rounding};
pub use resolver::op_resolver;
pub use versions::{Requirement, RuntimeVersion};
