//! Refits one layer, so that from its quantized inputs it gives what the float layer gives from float ones.
//!
//! 1. One factor restores the size of its outputs, and a ridge regression moves the weights further, as far as rows
//!    left out of it confirm.
//! 2. The weights are rounded so that their errors cancel.
//! 3. The bias takes up the mean error that is left.
//!
//! If the rows left out prefer the plainly rounded weights, only the last step is kept.

mod channelwise;
mod regression;
mod rounding;
mod rows;
#[cfg(test)]
mod tests;

use faer::{Mat, MatMut, MatRef};
use quantize_graph::{Graph, Node, Tensor, TensorType, has_clustered_weights};
use rayon::prelude::*;
use regression::Block;
pub use rounding::round_compensating;
pub(crate) use rows::Rows;

use crate::algebra::{accumulate, by_pieces, centre, columns, squared_norm};
use crate::lanes::dot;
use crate::layout::WeightLayout;
use crate::plan::{NodePlan, Operand};
use crate::{Effort, Settings, Technique};

/// What the fitting may spend.
pub(crate) struct Budget {
    pub samples: usize,
    /// For the activations of all samples together.
    pub activation_bytes: usize,
    /// The least and most rows to fit a layer on.
    pub rows: (usize, usize),
    pub rows_per_unknown: usize,
    pub patch_elements: usize,
    /// How many weights of an output are solved for together; `None` corrects only biases.
    pub block: Option<usize>,
}

impl Budget {
    pub fn of(settings: &Settings) -> Self {
        let (times, block) = if settings.effort == Effort::Best { (4, 1152) } else { (1, 384) };
        Self {
            samples: 128 * times,
            activation_bytes: (192 << 20) * times,
            rows: (2048 * times, 8192 * times),
            rows_per_unknown: 32 * times,
            patch_elements: (12 << 20) * times,
            block: settings.allows(Technique::WeightRefit).then_some(block),
        }
    }
}

#[derive(Clone)]
pub(crate) struct FittedLayer {
    pub weights: Tensor,
    pub bias: Vec<f32>,
    /// Whether more than the bias changed.
    pub is_refitted: bool,
}

/// `targets` holds the wanted outputs of each of `rows` in turn.
pub(crate) fn refit(
    graph: &Graph,
    layer: &Node,
    step: &NodePlan,
    rows: &Rows,
    inputs: &[Tensor],
    targets: Vec<f32>,
    budget: &Budget,
) -> FittedLayer {
    let (Operand::Constant(rounded), Some(format), Some(float), Some(bias)) =
        (&step.operands[1], &step.weight_format, graph.constant(layer.input(1)), graph.constant(layer.input(2)))
    else {
        unreachable!("only layers with constant weights and bias are refitted")
    };
    let layout = rows.layout;
    let problem = Problem::new(rows, inputs, targets, by_output(&layout, &float.to_f32()), &bias.to_f32());
    let mut candidates = vec![rounded.clone()];
    // Weights that several layers share, or that training clustered, are only rounded, and so stay that way.
    // Those that several signatures share are fitted in the first.
    let is_first = graph.same_layer_in_each_signature(layer).is_some_and(|layers| layers[0].id == layer.id);
    let may_move = is_first && !has_clustered_weights(graph, layer);
    if may_move && let Some(block) = budget.block {
        let blocks = problem.regress(block);
        let moved = as_tensor(&layout, blocks.iter().map(|block| (block, block.weights.as_ref())), |weight| weight);
        let ty = format.fitted_type(float.shape(), &moved);
        let scales = by_output(&layout, &scale_of_each(&ty));
        let round = |block: &Block| {
            let scales =
                scales.submatrix(block.first_input, block.first_output, block.weights.nrows(), block.weights.ncols());
            round_compensating(
                block.weights.as_ref(),
                scales,
                block.gram.as_ref(),
                block.rounding_damping(rows.fitted),
                format.levels(),
            )
        };
        let levels: Vec<_> = blocks.par_iter().map(round).collect();
        candidates.push(Tensor::typed(
            ty,
            as_tensor(&layout, blocks.iter().zip(levels.iter().map(Mat::as_ref)), |level| level as i8),
        ));
    }
    let judged: Vec<_> = candidates
        .into_par_iter()
        .enumerate()
        .map(|(index, weights)| problem.judge(weights, &bias.to_f32(), index > 0))
        .collect();
    judged
        .into_iter()
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, fitted)| fitted)
        .expect("the plain weights are a candidate")
}

struct Problem<'a> {
    rows: &'a Rows,
    /// The float weights, with a column for each output.
    weights: Mat<f32>,
    /// Centred, for each row in turn, as are the targets and the residuals.
    patches: Vec<f32>,
    mean_patch: Vec<f32>,
    targets: Vec<f32>,
    /// What the float weights fall short of the targets by, on the quantized inputs of the rows left out.
    residuals: Vec<f32>,
    /// The mean of that on the fitted rows, as far as it can be trusted.
    mean_residual: Vec<f32>,
}

impl<'a> Problem<'a> {
    fn new(rows: &'a Rows, inputs: &[Tensor], mut targets: Vec<f32>, weights: Mat<f32>, bias: &[f32]) -> Self {
        let (mut patches, layout, fitted) = (rows.patches(inputs), &rows.layout, rows.fitted);
        let mean_patch = centre(&mut patches, rows.patch_size(), fitted);
        let mut mean_residual = centre(&mut targets, layout.outputs, fitted);
        mean_residual.iter_mut().zip(bias).for_each(|(mean, bias)| *mean -= bias);
        subtract_outputs(layout, &mut mean_residual, weights.as_ref(), &mean_patch);
        let mut residuals = targets[fitted * layout.outputs..].to_vec();
        subtract_outputs(layout, &mut residuals, weights.as_ref(), &patches[fitted * rows.patch_size()..]);

        // The part of the mean that is due to the inputs is known only as well as the rows tell it.
        let uncertainty = squared_norm(&residuals) / ((rows.count() - fitted) * fitted) as f32;
        let trust = (1.0 - uncertainty / squared_norm(&mean_residual)).max(0.0);
        mean_residual.iter_mut().for_each(|mean| *mean *= trust);
        Self { rows, weights, patches, mean_patch, targets, residuals, mean_residual }
    }

    /// Solves for at most so many weights of an output together.
    fn regress(&self, most: usize) -> Vec<Block> {
        if self.rows.layout.is_channelwise() {
            return self.regress_channels();
        }
        (0..self.rows.layout.groups).into_par_iter().flat_map_iter(|group| self.regress_group(group, most)).collect()
    }

    /// Corrects the bias for `weights`, and gives their squared error on the rows that were left out.
    fn judge(&self, weights: Tensor, bias: &[f32], is_refitted: bool) -> (f64, FittedLayer) {
        let (layout, fitted) = (&self.rows.layout, self.rows.fitted);
        let change = by_output(layout, &weights.to_f32()) - &self.weights;
        let mut left = self.residuals.clone();
        subtract_outputs(layout, &mut left, change.as_ref(), &self.patches[fitted * self.rows.patch_size()..]);
        let corrected = |(output, bias): (usize, &f32)| {
            let patch = self.rows.entries_of(output).map(|entry| self.mean_patch[entry]);
            bias + self.mean_residual[output]
                - change.col_as_slice(output).iter().zip(patch).map(|(change, mean)| change * mean).sum::<f32>()
        };
        let error = f64::from(squared_norm(&left)) / left.len() as f64;
        (
            if error.is_nan() { f64::INFINITY } else { error },
            FittedLayer { weights, is_refitted, bias: bias.iter().enumerate().map(corrected).collect() },
        )
    }
}

/// Subtracts from `sums` what `weights` make of `patches`.
fn subtract_outputs(layout: &WeightLayout, sums: &mut [f32], weights: MatRef<'_, f32>, patches: &[f32]) {
    let (unknowns, rows) = (weights.nrows(), sums.len() / layout.outputs);
    if layout.is_channelwise() {
        return channelwise::subtract_outputs(sums, weights, patches);
    }
    if layout.groups == 1 {
        let sums = MatMut::from_column_major_slice_mut(sums, layout.outputs, rows);
        return accumulate(sums, weights.transpose(), columns(patches, unknowns), -1.0);
    }
    let weights: Vec<_> = weights.col_iter().flat_map(|column| column.iter().copied()).collect();
    let firsts: Vec<_> = (0..layout.outputs).map(|output| layout.first_input(output) * layout.taps).collect();
    let by_row = sums.par_chunks_mut(layout.outputs).zip(patches.par_chunks(unknowns * layout.groups));
    by_row.with_min_len(64).for_each(|(sums, patch)| {
        for ((sum, weights), &first) in sums.iter_mut().zip(weights.chunks_exact(unknowns)).zip(&firsts) {
            *sum -= dot(weights, &patch[first..first + unknowns]);
        }
    });
}

/// A tensor shaped like the weights, as a matrix with a column for each output, ordered like a patch.
fn by_output(layout: &WeightLayout, values: &[f32]) -> Mat<f32> {
    const OUTPUTS_AT_ONCE: usize = 64;
    let mut matrix = Mat::zeros(layout.inputs * layout.taps, layout.outputs);
    by_pieces(matrix.as_mut(), OUTPUTS_AT_ONCE, |first, piece| {
        for (output, column) in (first..).zip(piece.col_iter_mut()) {
            let column = column.try_as_col_major_mut().expect("columns are contiguous").as_slice_mut();
            if layout.taps == 1 {
                column.copy_from_slice(&values[layout.index(output, 0, 0)..][..layout.inputs]);
                continue;
            }
            for tap in 0..layout.taps {
                let entries = column[tap..].iter_mut().step_by(layout.taps);
                entries.zip(&values[layout.index(output, tap, 0)..]).for_each(|(entry, value)| *entry = *value);
            }
        }
    });
    matrix
}

/// The inverse of [`by_output`], from a matrix for each block.
fn as_tensor<'a, T: Copy + Default>(
    layout: &WeightLayout,
    blocks: impl Iterator<Item = (&'a Block, MatRef<'a, f32>)>,
    convert: impl Fn(f32) -> T,
) -> Vec<T> {
    let mut values = vec![T::default(); layout.outputs * layout.taps * layout.inputs];
    let places: Vec<_> = (0..layout.inputs * layout.taps)
        .map(|unknown| layout.index(0, unknown % layout.taps, unknown / layout.taps))
        .collect();
    for (block, matrix) in blocks {
        for (output, column) in (block.first_output..).zip(matrix.col_iter()) {
            let start = layout.index(output, 0, 0);
            places[block.first_input..]
                .iter()
                .zip(column.iter())
                .for_each(|(place, &entry)| values[start + place] = convert(entry));
        }
    }
    values
}

fn scale_of_each(ty: &TensorType) -> Vec<f32> {
    let mut scales = Vec::with_capacity(ty.elements());
    ty.quantization
        .iter()
        .flat_map(|quantization| quantization.by_element(&ty.shape))
        .for_each(|(scale, _)| scales.push(scale));
    scales
}
