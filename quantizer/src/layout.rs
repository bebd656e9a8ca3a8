//! One view of all four kinds of layer: where their weights are, and which pixels they read.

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

    /// Whether each output reads just the input channel of its own number, at too few taps for matrix products to pay.
    pub fn is_channelwise(&self) -> bool {
        const MOST_TAPS: usize = 81;
        self.is_depthwise && self.outputs == self.groups && self.taps <= MOST_TAPS
    }

    pub fn first_input(&self, output: usize) -> usize {
        output / self.outputs_per_group() * self.inputs
    }

    /// Where all weights of one output are.
    pub fn of_output(&self, output: usize) -> impl Iterator<Item = usize> + use<> {
        let step = if self.is_depthwise { self.outputs } else { 1 };
        (self.index(output, 0, 0)..).step_by(step).take(self.taps * self.inputs)
    }

    /// Where a weight is in the tensor. Consecutive inputs are adjacent.
    pub fn index(&self, output: usize, tap: usize, input: usize) -> usize {
        if self.is_depthwise { tap * self.outputs + output } else { (output * self.taps + tap) * self.inputs + input }
    }
}

/// Maps an output pixel and a tap to the input pixel that it reads.
pub(crate) fn tap_source(graph: &Graph, layer: &Node) -> Box<dyn Fn(usize, usize) -> Option<usize>> {
    let size_of = |value| [1, 2].map(|axis| graph.shape(value)[axis]);
    let (window, kernel) = match layer.op {
        Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } | Op::TransposeConv { window, .. } => {
            (window, size_of(layer.input(1)))
        }
        Op::Pool { window, size, .. } => (window, size),
        _ => return Box::new(|pixel, _| Some(pixel)),
    };
    let [input, output] = [layer.input(0), layer.output()].map(size_of);
    let is_transposed = matches!(layer.op, Op::TransposeConv { .. });
    let padding = window.amounts(if is_transposed { output } else { input }, kernel);
    Box::new(move |pixel, tap| {
        let along = |axis: usize, at: usize, tap: usize| {
            let (stride, before) = (window.stride[axis], padding[axis][0]);
            let source = if is_transposed {
                (at + before).checked_sub(tap).filter(|spread| spread % stride == 0)? / stride
            } else {
                (at * stride + tap * window.dilation[axis]).checked_sub(before)?
            };
            (source < input[axis]).then_some(source)
        };
        let (image, row, column) = (pixel / (output[0] * output[1]), pixel / output[1] % output[0], pixel % output[1]);
        Some((image * input[0] + along(0, row, tap / kernel[1])?) * input[1] + along(1, column, tap % kernel[1])?)
    })
}
