//! One view of the weights of all four kinds of layer.

use quantize_graph::{Graph, Node, Op};

/// Each output channel reads `inputs` consecutive input channels, at `taps` pixels.
#[derive(Clone, Copy)]
pub(crate) struct WeightLayout {
    pub outputs: usize,
    pub taps: usize,
    /// Of one group.
    pub inputs: usize,
    pub groups: usize,
    is_depthwise: bool,
}

impl WeightLayout {
    pub fn of(graph: &Graph, layer: &Node) -> Self {
        let channels = |value| graph.shape(value).last().copied().unwrap_or(1).max(1);
        let is_depthwise = matches!(layer.op, Op::DepthwiseConv2d { .. });
        let (outputs, inputs) = (channels(layer.output()), if is_depthwise { 1 } else { channels(layer.input(1)) });
        let taps = graph.ty(layer.input(1)).elements() / (outputs * inputs);
        Self { outputs, taps, inputs, groups: channels(layer.input(0)) / inputs, is_depthwise }
    }

    pub fn outputs_per_group(&self) -> usize {
        self.outputs / self.groups
    }

    pub fn first_input(&self, output: usize) -> usize {
        output / self.outputs_per_group() * self.inputs
    }

    /// Where a weight is in the tensor. Consecutive inputs are adjacent.
    pub fn index(&self, output: usize, tap: usize, input: usize) -> usize {
        if self.is_depthwise { tap * self.outputs + output } else { (output * self.taps + tap) * self.inputs + input }
    }
}
