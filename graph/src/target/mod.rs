//! What each runtime can run.

mod versions;

pub use versions::{Requirement, RuntimeVersion};

/// Where the model is to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    LiteRt,
    Micro,
    EthosU55,
    EthosU85,
}
