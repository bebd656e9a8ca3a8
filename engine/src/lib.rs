//! Runs a graph: a plain kernel for every op, fast paths for the hot ones, and exact integer kernels.
//!
//! Internal to `quantize`: this API changes without notice.

use quantize_graph::{Error, Graph, Node, Op, Result, Tensor, TensorType, ValueId};

/// Whose integer arithmetic to reproduce.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernels {
    /// LiteRT's reference kernels.
    #[default]
    Reference,
    /// TFLite Micro's portable kernels.
    Micro,
}

fn pending<T>() -> Result<T> {
    Err(Error::internal("the engine is not built yet"))
}

/// Runs one op with its plain kernel. `outputs` are the types that it gives.
pub fn evaluate(_op: &Op, _inputs: &[&Tensor], _outputs: &[&TensorType]) -> Result<Vec<Tensor>> {
    pending()
}

/// The nodes of `graph` whose integer arithmetic is only approximated.
pub fn inexact_nodes(_graph: &Graph, _kernels: Kernels) -> Vec<&Node> {
    Vec::new()
}

/// An operand as known before a run.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    Constant(&'a Tensor),
    Variable(&'a TensorType),
}

/// One op, planned and with its weights packed. `Send + Sync`; scratch space is per thread.
pub struct Kernel;

impl Kernel {
    pub fn new(_op: &Op, _inputs: &[Operand<'_>], _outputs: &[&TensorType], _kernels: Kernels) -> Result<Self> {
        pending()
    }

    /// `inputs` has the data of the variable operands alone, in order. Every slice is aligned for its type.
    pub fn run(&self, _inputs: &[&[u8]], _outputs: &mut [&mut [u8]]) -> Result<()> {
        pending()
    }
}

/// A graph, planned once and shared between threads.
pub struct Program;

impl Program {
    pub fn new(_graph: &Graph, _kernels: Kernels) -> Result<Self> {
        pending()
    }

    pub fn session(&self) -> Session<'_> {
        Session(self)
    }
}

/// One thread's buffers for running a [`Program`].
pub struct Session<'p>(&'p Program);

impl Session<'_> {
    /// Inputs and outputs are in the graph's order, and of exactly its types.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run_observed(inputs, &mut |_, _| {})
    }

    /// Also shows `observe` the data of every input and node output, while it is in cache.
    pub fn run_observed(
        &mut self,
        _inputs: &[Tensor],
        _observe: &mut dyn FnMut(ValueId, &[u8]),
    ) -> Result<Vec<Tensor>> {
        let _ = self.0;
        pending()
    }
}
