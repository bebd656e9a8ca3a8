//! A graph as text, for snapshots and debugging.

use std::fmt;

use itertools::Itertools;

use crate::{Activation, Graph, Op, ValueId, Window};

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operand = |&id: &ValueId| match self.constant(id) {
            Some(tensor) => format!("{tensor:?}"),
            None => format!("%{}", id.index()),
        };
        for port in self.inputs() {
            writeln!(f, "input {} = {}: {}", port.name, operand(&port.value), self.ty(port.value))?;
        }
        for node in self.nodes() {
            let outputs = node.outputs.iter().map(operand).join(", ");
            let types = self.types(&node.outputs).iter().join(", ");
            let operands = node.inputs.iter().map(operand).join(", ");
            write!(f, "{outputs} = {}({operands}){}: {types}", node.op.name(), attributes(&node.op))?;
            if node.trace.is_empty() { writeln!(f)? } else { writeln!(f, "  # {}", node.trace.joined_names())? }
        }
        self.outputs().iter().try_for_each(|port| writeln!(f, "output {} = {}", port.name, operand(&port.value)))
    }
}

/// What the op's name and output type do not already say.
fn attributes(op: &Op) -> String {
    let mut words = match op {
        Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } | Op::TransposeConv { window, .. } => {
            sliding(window)
        }
        Op::Pool { size, window, .. } => format!(" size {size:?}{}", sliding(window)),
        Op::FullyConnected { .. }
        | Op::Binary { .. }
        | Op::Compare(_)
        | Op::Reshape { .. }
        | Op::BroadcastTo { .. } => String::new(),
        Op::Unary(kind @ (crate::Unary::LeakyRelu(_) | crate::Unary::GeluTanh)) => format!(" {kind:?}"),
        Op::Clamp { min, max } if Activation::with_bounds(*min, *max).is_some() => String::new(),
        Op::FakeQuant(grid) => format!(" {}", grid.quantization),
        _ => format!("{op:?}").split_once(' ').map_or_else(String::new, |(_, fields)| format!(" {fields}")),
    };
    if let Some(activation) = op.activation().filter(|&activation| activation != Activation::None) {
        words += &format!(" {activation:?}").to_lowercase();
    }
    words
}

fn sliding(Window { stride, dilation, padding }: &Window) -> String {
    let unless_one =
        |name, pair: &[usize; 2]| if *pair == [1, 1] { String::new() } else { format!(" {name} {pair:?}") };
    format!(" {padding:?}{}{}", unless_one("stride", stride), unless_one("dilation", dilation)).to_lowercase()
}
