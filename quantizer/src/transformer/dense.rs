//! Arithmetic on the weights of a dense layer.

use quantize_graph::{Build, Graph, Node, Op, Patch, Result, Tensor, ValueId, has_clustered_weights};
use quantize_passes::require;

/// A dense layer whose weights and bias may be changed.
pub(super) struct Dense<'g> {
    pub node: &'g Node,
    /// A row of `inputs` for each output.
    pub weights: &'g [f32],
    pub bias: &'g [f32],
    pub inputs: usize,
}

impl<'g> Dense<'g> {
    pub fn of(graph: &'g Graph, node: &'g Node) -> Option<Self> {
        require!(matches!(node.op, Op::FullyConnected { .. }));
        let weights = graph.constant(node.input(1)).filter(|weights| weights.grid().is_none())?;
        require!(weights.elements() > 0 && !has_clustered_weights(graph, node));
        let bias = graph.constant(node.input(2))?.values()?;
        Some(Self { node, weights: weights.values()?, bias, inputs: weights.shape()[1] })
    }

    /// Weights that other layers read too would be stored twice. The same layer in other signatures is changed alike.
    pub fn unshared(graph: &'g Graph, node: &'g Node) -> Option<Self> {
        Self::of(graph, node).filter(|_| graph.same_layer_in_each_signature(node).is_some())
    }

    pub fn row(&self, output: usize) -> &'g [f32] {
        &self.weights[output * self.inputs..][..self.inputs]
    }

    /// The bias that makes up for taking `shifts` off the input.
    pub fn bias_for_shifted(&self, shifts: &[f32]) -> Vec<f32> {
        let made = |row: &[f32]| {
            row.iter().zip(shifts).map(|(&weight, &shift)| f64::from(weight) * f64::from(shift)).sum::<f64>()
        };
        self.weights
            .chunks(self.inputs)
            .zip(self.bias)
            .map(|(row, &bias)| (f64::from(bias) + made(row)) as f32)
            .collect()
    }

    /// The largest weight that each input meets.
    pub fn column_peaks(&self) -> Vec<f32> {
        let mut peaks = vec![0.0f32; self.inputs];
        for row in self.weights.chunks(self.inputs) {
            peaks.iter_mut().zip(row).for_each(|(peak, weight)| *peak = peak.max(weight.abs()));
        }
        peaks
    }

    /// Adds a layer like it, with other weights and another bias.
    pub fn add_with(&self, patch: &mut Patch<'_>, x: ValueId, weights: Vec<f32>, bias: Vec<f32>) -> Result<ValueId> {
        let weights = patch.literal(Tensor::new([bias.len(), weights.len() / bias.len()], weights));
        let bias = patch.literal(Tensor::vector(bias));
        patch.tracing(&self.node.trace).add(self.node.op.clone(), &[x, weights, bias])
    }
}
