//! What each runtime can run, as data. The passes rewrite by it, the quantizer chooses precisions by it,
//! and the final model is checked against it.

mod ethos;
mod kernels;
mod plain;
mod versions;

pub use versions::{Requirement, RuntimeVersion};

/// Where the model is to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    LiteRt,
    Micro,
    /// Arm's NPUs. What Vela cannot compile for them runs in TFLite Micro.
    EthosU55,
    EthosU85,
}

impl Target {
    /// Whether an op that leaves integer arithmetic also leaves an accelerator.
    pub fn is_npu(self) -> bool {
        matches!(self, Self::EthosU55 | Self::EthosU85)
    }

    pub fn is_microcontroller(self) -> bool {
        self != Self::LiteRt
    }

    /// The interpreter whose kernels it has.
    pub fn runtime_name(self) -> &'static str {
        if self.is_microcontroller() { "TFLite Micro" } else { "LiteRT" }
    }
}
