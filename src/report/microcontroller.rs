//! What firmware needs to run a model.

use std::fmt;

use indicatif::HumanCount;
use quantize_graph::Graph;
use quantize_targets::{Profile, arena_bytes, op_resolver};
use serde::{Deserialize, Serialize};

/// What TFLite Micro needs to run the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Microcontroller {
    /// A tensor arena in which the model loads with the portable kernels, and every op on the CPU. Vela reports an NPU's own needs.
    pub arena_bytes: u64,
    /// The methods of `MicroMutableOpResolver` to call; for an NPU, once Vela has compiled the model.
    pub resolver: Vec<String>,
}

impl Microcontroller {
    pub(crate) fn of(graph: &Graph, target: Profile) -> Option<Self> {
        let needs = || Self { arena_bytes: arena_bytes(graph) as u64, resolver: op_resolver(graph, target) };
        target.needs_arena().then(needs)
    }
}

impl fmt::Display for Microcontroller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_npu = self.resolver.iter().any(|method| method == "AddEthosU");
        let (before, after) = if has_npu { (" before Vela", ", after Vela") } else { ("", "") };
        writeln!(f, "Tensor arena: {} bytes in TFLite Micro{before}", HumanCount(self.arena_bytes))?;
        writeln!(f, "Op resolver{after}:\n  tflite::MicroMutableOpResolver<{}> resolver;", self.resolver.len())?;
        self.resolver.iter().try_for_each(|method| writeln!(f, "  resolver.{method}();"))
    }
}
