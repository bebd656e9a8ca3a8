//! What each target can run, as data. Ops are expanded by it, the quantizer chooses precisions by it, and the
//! final model is checked against it. They ask a [`Profile`] what it can do, never which one it is.
//!
//! Internal to `quantize`: this API changes without notice.

mod arena;
mod boards;
mod builtins;
mod c_array;
mod check;
mod ethos;
mod expand;
mod features;
mod gpu;
mod latency;
pub mod masks;
mod place;
mod precision;
mod profile;
mod resolver;
mod stored;
mod versions;
mod weights;

pub use arena::arena_bytes;
pub use c_array::CArray;
pub use check::check_target;
pub use expand::{
    avoid_runtime_faults, expand_for_precisions, expand_missing, gelu_by_sigmoid, innermost_run, narrow_inputs,
    scale_channels,
};
pub use place::Place;
pub use precision::{Precision, Precisions, WORTH_SHRINKING};
pub use profile::{Floats, Profile};
pub use resolver::op_resolver;
pub use stored::{lstm_reset, stored_form, stored_ops};
pub use versions::{Requirement, RuntimeVersion};
