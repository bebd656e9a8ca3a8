//! What each runtime can run.

mod kernels;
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

impl Target {
    /// Whether an op that leaves integer arithmetic also leaves an accelerator.
    pub fn is_npu(self) -> bool {
        matches!(self, Self::EthosU55 | Self::EthosU85)
    }
}
