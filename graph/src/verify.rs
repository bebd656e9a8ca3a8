//! The invariants that hold between passes.

use crate::{Error, Graph, Op, Origin, Result, Structure, TensorType, infer};

impl Graph {
    /// Checks that operands come before their users, and that every op fits its types.
    pub fn verify(&self) -> Result<()> {
        for node in self.nodes() {
            let is_ready = |&input| !matches!(self.value(input).origin, Origin::Node(maker) if maker >= node.id);
            if !node.inputs.iter().all(is_ready) {
                return Err(Error::internal(format!("{} runs before its operand", node.op.name())).at(&node.trace));
            }
            check_types(&node.op, &self.types(&node.inputs), &self.types(&node.outputs))
                .map_err(|error| error.at(&node.trace))?;
        }
        if self.has_control_flow() { Structure::of(self).map(drop) } else { Ok(()) }
    }
}

/// Stated output types may differ from the inferred ones only in how they are quantized.
pub(crate) fn check_types(op: &Op, inputs: &[&TensorType], stated: &[&TensorType]) -> Result<()> {
    let inferred = infer(op, inputs)?;
    stated.iter().try_for_each(|ty| ty.check())?;
    let agrees = |(inferred, stated): (&TensorType, &&TensorType)| {
        let casts_to_steps_of_one = *op == Op::Cast(stated.dtype) && stated.scale_and_zero() == Some((1.0, 0));
        let is_quantized = inferred.is_quantized() || *op == Op::Quantize || casts_to_steps_of_one;
        inferred.shape == stated.shape && if is_quantized { stated.is_quantized() } else { inferred == *stated }
    };
    if inferred.len() == stated.len() && inferred.iter().zip(stated).all(agrees) {
        return Ok(());
    }
    let stated: Vec<_> = stated.iter().map(ToString::to_string).collect();
    let inferred: Vec<_> = inferred.iter().map(ToString::to_string).collect();
    Err(Error::model(format!("{} gives {}, not {}", op.name(), inferred.join(", "), stated.join(", "))))
}
