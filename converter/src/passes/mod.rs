//! Rewrites that every source format shares.

use quantize_graph::{Error, Graph, Result, Target, Warning};

#[derive(Clone, Debug, Default)]
pub struct PassOptions {
    /// Makes channels-first image inputs and outputs NHWC.
    pub channels_last: bool,
    pub target: Target,
}

/// What [`simplify`] did.
#[derive(Clone, Debug, Default)]
pub struct Simplified {
    /// Ops that were merged into others, or removed.
    pub ops_fused: usize,
    /// For each input, the transpose that takes a sample in the source's layout to the new one.
    pub input_permutations: Vec<Option<Vec<usize>>>,
    /// Likewise for each output.
    pub output_permutations: Vec<Option<Vec<usize>>>,
    pub warnings: Vec<Warning>,
}

/// Folds and fuses a float graph, leaving no transient op but `FakeQuant`.
pub fn simplify(_graph: &mut Graph, _options: &PassOptions) -> Result<Simplified> {
    Err(Error::internal("the passes are not built yet"))
}
