//! Runs a graph: a plain kernel for every op, fast paths for the hot ones, and exact integer kernels.
//!
//! A [`Kernel`] is one op, planned for its types. It comes from the first of these that takes the op:
//!
//! | Module | Takes |
//! |---|---|
//! | `movement` | Ops that only copy elements, of any type |
//! | `lstm` | The fused LSTM |
//! | `integer` | Quantized ops, bit for bit as a runtime's [`Kernels`] compute them |
//! | `float` | The hot float ops, in SIMD |
//! | `simulated` | Other quantized ops, as dequantize, float kernel, quantize |
//! | `plain` | Everything, slowly and obviously; the tests hold the others against it |
//!
//! `float` and `integer` share their inner loops, which are in `linear` and `loops`, on top of `simd`.
//!
//! Internal to `quantize`: this API changes without notice.

mod buffer;
mod by_node;
mod float;
mod integer;
mod kernel;
mod linear;
mod loops;
mod lstm;
mod movement;
mod perturbation;
mod plain;
mod program;
mod simd;
mod simulated;
#[cfg(test)]
mod tests;
pub mod vector;
mod walk;

pub use by_node::{run_altered, run_by_node, run_perturbed};
pub use kernel::{Kernel, Kernels, Operand, evaluate, inexact_nodes};
pub use movement::transposed;
pub use perturbation::Perturbation;
pub use program::{Program, Session};
