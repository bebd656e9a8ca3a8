//! What firmware needs to run a model.

use std::fmt;

use indicatif::HumanCount;
use quantize_graph::{Graph, Result};
use quantize_targets::{Profile, arena_bytes, op_resolver, stored_form};
use serde::{Deserialize, Serialize};

/// What TFLite Micro needs to run the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Microcontroller {
    /// A tensor arena in which the model loads with the portable kernels, and every op on the CPU. Vela reports an NPU's own needs.
    pub arena_bytes: u64,
    /// The methods of `MicroMutableOpResolver` to call; for an NPU, once Vela has compiled the model.
    pub resolver: Vec<String>,
    /// How many resource variables the interpreter's `MicroResourceVariables` must hold.
    #[serde(default)]
    pub variables: usize,
}

impl Microcontroller {
    pub(crate) fn of(graph: &Graph, target: Profile) -> Result<Option<Self>> {
        let needs = || {
            let variables = stored_form(graph)?.kept_states().count();
            Ok(Self { arena_bytes: arena_bytes(graph)? as u64, resolver: op_resolver(graph, target)?, variables })
        };
        target.needs_arena().then(needs).transpose()
    }
}

impl fmt::Display for Microcontroller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_npu = self.resolver.iter().any(|method| method == "AddEthosU");
        let (before, after) = if has_npu { (" before Vela", ", after Vela") } else { ("", "") };
        writeln!(f, "Tensor arena: {} bytes in TFLite Micro{before}", HumanCount(self.arena_bytes))?;
        if self.variables > 0 {
            writeln!(f, "State: give the interpreter MicroResourceVariables::Create(allocator, {})", self.variables)?;
        }
        writeln!(f, "Op resolver{after}:\n  tflite::MicroMutableOpResolver<{}> resolver;", self.resolver.len())?;
        self.resolver.iter().try_for_each(|method| writeln!(f, "  resolver.{method}();"))
    }
}
