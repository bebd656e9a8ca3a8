//! The intermediate representation that every other crate reads and writes.
//!
//! A [`Graph`] is a list of [`Node`]s in execution order. Each applies one TFLite-shaped [`Op`] to
//! statically shaped [`Value`]s, and carries the [`Trace`] of the source it came from. Graphs grow
//! through [`Build`], and change only through [`rewrite`].
//!
//! Internal to `quantize`: this API changes without notice.

mod buffer;
mod build;
mod clusters;
mod control;
mod diagnostic;
mod ends;
mod graph;
mod history;
mod identity;
mod lockstep;
mod norms;
mod op;
mod patch;
mod prune;
mod quantization;
mod rewrite;
pub mod shape;
mod signatures;
mod source_path;
mod state;
pub mod storage;
mod tensor;
mod text;
mod trace;
mod types;
mod verify;

pub use buffer::Buffer;
pub use build::Build;
pub use clusters::has_clustered_weights;
pub use control::{Body, Carried, Gathered, Loop, MAX_COUNTED_STEPS, MAX_OPEN_STEPS, OpenLoop, Structure};
pub use diagnostic::{Error, ErrorKind, Result, Warning, nearest_name, printable};
pub use ends::Ends;
pub use graph::{Graph, Node, NodeId, Normalization, Origin, Port, Value, ValueId};
pub use history::AppliedPatch;
pub use identity::Identity;
pub use lockstep::{PatchLog, Vetoes, cannot_stay_open};
pub use norms::SpelledOutNorm;
pub use op::*;
pub use patch::Patch;
pub use quantization::{Granularity, Grid, Quantization};
pub use rewrite::{Rewrite, Rule, rewrite};
pub use signatures::SignatureId;
pub use state::{Keeper, State};
pub use tensor::{Element, Tensor};
pub use trace::{Frame, Source, Trace};
pub use types::{DType, TensorType};
