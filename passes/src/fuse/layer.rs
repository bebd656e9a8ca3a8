//! Arithmetic on the constant weights and bias of a convolution or a dense layer.

use quantize_graph::shape::strides;
use quantize_graph::{
    Activation, Build, Graph, Node, Op, Patch, Result, Tensor, ValueId, has_clustered_weights, storage,
};

use crate::affine::{Affine, MAX_CANCELLED};
use crate::matching::{extent, require};
use crate::share::is_lookup;

/// Weights share a scale across input channels, so uneven factors there cost the small ones their precision.
const MAX_INPUT_SPREAD: f32 = 16.0;
/// An input that loses its centring multiplies the weights' rounding errors by its offset.
const MAX_INPUT_SHIFT: f32 = 8.0;
/// How much may be copied to give each reader of shared weights its own.
const MAX_COPIED_BYTES: usize = 1 << 26;

/// Weights with more readers are those of an unrolled loop, and no embedding's table.
const MAX_TABLE_READERS: usize = 8;

pub(super) struct Layer<'g> {
    graph: &'g Graph,
    node: &'g Node,
    weights: &'g Tensor,
    bias: &'g [f32],
    /// The axis of the weights that counts output channels.
    axis: usize,
}

impl<'g> Layer<'g> {
    pub fn of(graph: &'g Graph, node: &'g Node) -> Option<Self> {
        let axis = node.op.weight_axis()?;
        let weights = graph.constant(node.input(1))?;
        require!(!weights.values::<f32>()?.is_empty());
        Some(Self { graph, node, weights, bias: graph.constant(node.input(2))?.values()?, axis })
    }

    fn can_rescale(&self) -> bool {
        let copied = (self.graph.users(self.node.input(1)).len() - 1) * self.weights.ty().bytes();
        copied <= MAX_COPIED_BYTES
            && !self.graph.is_shared_layer(self.node)
            && !self.graph.users(self.node.input(1)).take(MAX_TABLE_READERS).any(is_lookup)
    }

    /// Whether the layer can apply `affine` to its own result.
    pub fn absorbs_after(&self, affine: &Affine) -> bool {
        let passes_activation = match self.node.op.activation() {
            Some(Activation::None) => true,
            Some(Activation::Relu) => affine.is_increasing() && !affine.shifts(),
            _ => false,
        };
        passes_activation && affine.is_per_channel() && (!affine.scales() || self.can_rescale())
    }

    /// Whether the layer can apply `affine` to its own input.
    pub fn absorbs_before(&self, affine: &Affine) -> bool {
        let keeps_grid = affine.scale.number().is_some()
            || (self.weights.grid().is_none() && !has_clustered_weights(self.graph, self.node));
        let takes_scale = self.can_rescale() && keeps_grid && affine.scale.spread() <= MAX_INPUT_SPREAD;
        affine.is_per_channel() && (!affine.scales() || takes_scale) && (!affine.shifts() || self.takes_shift(affine))
    }

    fn takes_shift(&self, affine: &Affine) -> bool {
        if !self.reads_no_padding() || !affine.shift.all(|shift| shift.abs() <= MAX_INPUT_SHIFT) {
            return false;
        }
        // Large weights may hold a normalization's scale, and then cancel against the new bias.
        let largest = self.weights.to_f32().iter().fold(0.0, |largest: f32, weight| largest.max(weight.abs()));
        storage::release(self.weights.bytes());
        affine.shift.all(|shift| shift.abs() * largest <= MAX_CANCELLED)
    }

    fn reads_no_padding(&self) -> bool {
        match self.node.op {
            Op::Conv2d { window, .. } | Op::DepthwiseConv2d { window, .. } => {
                let [image, kernel] = [0, 1].map(|index| extent(self.graph, self.node.input(index)));
                window.amounts(image, kernel) == [[0, 0]; 2]
            }
            Op::FullyConnected { .. } => true,
            _ => false,
        }
    }

    /// Adds the layer with `affine`, which it [absorbs](Self::absorbs_after), applied to its result.
    pub fn add_followed_by(&self, patch: &mut Patch<'_>, affine: &Affine) -> Result<ValueId> {
        let (scales, shifts) = per_channel(affine, self.bias.len());
        let bias = itertools::izip!(self.bias, &scales, shifts).map(|(bias, scale, shift)| bias * scale + shift);
        let run = strides(self.weights.shape())[self.axis];
        let weights = affine.scales().then(|| self.rescaled(&scales, run, &scales)).transpose()?;
        self.add(patch, self.node.input(0), weights, bias.collect())
    }

    /// Adds the layer on `x`, with `affine`, which it [absorbs](Self::absorbs_before), applied to its input.
    pub fn add_preceded_by(&self, patch: &mut Patch<'_>, x: ValueId, affine: &Affine) -> Result<ValueId> {
        let inputs = self.graph.shape(self.node.input(0)).last().copied().unwrap_or(1);
        let (scales, shifts) = per_channel(affine, inputs);
        let mut bias: Vec<f64> = self.bias.iter().map(|&bias| bias.into()).collect();
        // A run of weights joins one output channel to the input channels of its group.
        let depth = if self.axis == 0 { self.weights.shape()[self.weights.shape().len() - 1] } else { 1 };
        let (runs_per_output, outputs_per_group) =
            (strides(self.weights.shape())[self.axis] / depth, bias.len() / (inputs / depth));
        let first_input = |output: usize| output / outputs_per_group * depth;
        if affine.shifts() {
            for (index, run) in self.weights.to_f32().chunks(depth).enumerate() {
                let output = index / runs_per_output % bias.len();
                for (weight, shift) in run.iter().zip(&shifts[first_input(output)..]) {
                    bias[output] += f64::from(*weight) * f64::from(*shift);
                }
            }
            storage::release(self.weights.bytes());
        }
        // Without groups, the factors repeat after one run.
        let runs = if depth == inputs { 1 } else { runs_per_output * bias.len() };
        let factors = (0..runs).flat_map(|index| &scales[first_input(index / runs_per_output)..][..depth]);
        let rescaled = || self.rescaled(&Vec::from_iter(factors.copied()), 1, &vec![scales[0]; bias.len()]);
        let weights = affine.scales().then(rescaled).transpose()?;
        self.add(patch, x, weights, bias.into_iter().map(|bias| bias as f32).collect())
    }

    /// The [scaled](Tensor::scaled) weights, on the learned grid that `gains` of the output channels make of the old one.
    fn rescaled(&self, factors: &[f32], run: usize, gains: &[f32]) -> Result<Tensor> {
        let grid = self.weights.grid().and_then(|grid| grid.scaled(self.axis, gains));
        Ok(self.weights.scaled(factors, run)?.with_grid(grid))
    }

    fn add(&self, patch: &mut Patch<'_>, x: ValueId, weights: Option<Tensor>, bias: Vec<f32>) -> Result<ValueId> {
        let weights = weights.map_or(self.node.input(1), |weights| patch.literal(weights));
        let bias = patch.literal(Tensor::vector(bias));
        patch.add(self.node.op.clone(), &[x, weights, bias])
    }
}

fn per_channel(affine: &Affine, count: usize) -> (Vec<f32>, Vec<f32>) {
    affine.scale.per_channel(count).zip(affine.shift.per_channel(count)).expect("layers absorb only per-channel maps")
}
