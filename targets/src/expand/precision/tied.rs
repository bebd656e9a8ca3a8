//! A table that is both an embedding and a layer's weights, as in most language models.

use itertools::Itertools;
use quantize_graph::{
    Binary, Build, DType, Granularity, Graph, Grid, Node, Op, Quantization, Rewrite, Tensor, ValueId,
};
use quantize_passes::require;

use crate::WORTH_SHRINKING;

const WEIGHT_LEVELS: f32 = 127.0;
/// Of an int8 tensor that has no negative values.
const POSITIVE_LEVELS: f32 = 255.0;

/// The dense layers that have the table of `gather` as their weights, if nothing else reads it.
pub(super) fn tied_layers<'g>(graph: &'g Graph, gather: &Node) -> Option<Vec<&'g Node>> {
    require!(gather.op == Op::Gather { axis: 0, batch_dims: 0 });
    let table = graph.constant(gather.input(0)).filter(|table| table.dtype() == DType::F32)?;
    require!(table.elements() >= WORTH_SHRINKING && table.grid().is_none());
    let others = graph.users(gather.input(0)).filter(|user| user.op != gather.op).collect_vec();
    let is_tied = |user: &&Node| matches!(user.op, Op::FullyConnected { .. }) && user.input(1) == gather.input(0);
    (!others.is_empty() && others.iter().all(is_tied)).then_some(others)
}

/// The layers want a scale for each row, and GATHER takes only one. So it gathers the layers' integers as they are, and
/// multiplies them by their rows' scales. The file then holds those integers once.
pub(super) fn share_tied_table(graph: &Graph, gather: &Node) -> Rewrite {
    let layers = tied_layers(graph, gather)?;
    let table = graph.constant(gather.input(0)).filter(|table| table.is_finite())?;
    let (values, &[rows, width]) = (table.to_f32(), table.shape()) else { return None };
    let scales = row_scales(&values, width)?;
    let levels =
        values.chunks(width).zip(&scales).flat_map(|(row, scale)| row.iter().map(move |it| (it / scale).round()));
    let levels = levels.collect_vec();
    let rounded = levels.chunks(width).zip(&scales).flat_map(|(row, scale)| row.iter().map(move |it| it * scale));
    let weights = on_grid(Tensor::new([rows, width], rounded.collect()), scales.clone(), Granularity::Channel(0));
    let levels = on_grid(Tensor::new([rows, width], levels), vec![1.0], Granularity::Tensor);

    graph.replace_many(&[], |patch| {
        let [weights, levels, scales] =
            [weights, levels, Tensor::new([rows, 1], scales)].map(|constant| patch.literal(constant));
        let mut replacements: Vec<(ValueId, ValueId)> = Vec::new();
        for lookup in graph.users(gather.input(0)).filter(|user| user.op == gather.op) {
            let levels = patch.tracing(&lookup.trace).add(lookup.op.clone(), &[levels, lookup.input(1)])?;
            let scales = patch.add(lookup.op.clone(), &[scales, lookup.input(1)])?;
            replacements.push((lookup.output(), patch.binary(Binary::Mul, levels, scales)?));
        }
        for layer in layers {
            let x = replacements.iter().find(|(old, _)| *old == layer.input(0)).map_or(layer.input(0), |(_, new)| *new);
            replacements.push((
                layer.output(),
                patch.tracing(&layer.trace).add(layer.op.clone(), &[x, weights, layer.input(2)])?,
            ));
        }
        replacements.into_iter().for_each(|(old, new)| patch.replace(old, new));
        Ok(())
    })
}

/// They are whole multiples of one step, so that int8 holds them exactly.
fn row_scales(values: &[f32], width: usize) -> Option<Vec<f32>> {
    let peaks = values.chunks(width).map(|row| row.iter().fold(0.0, |peak: f32, value| peak.max(value.abs())));
    let peaks = peaks.collect_vec();
    let step = peaks.iter().copied().fold(0.0, f32::max) / POSITIVE_LEVELS;
    let scale = |peak: &f32| (peak / step).ceil().clamp(1.0, POSITIVE_LEVELS) * step / WEIGHT_LEVELS;
    (step > 1e-12).then(|| peaks.iter().map(scale).collect())
}

fn on_grid(tensor: Tensor, scales: Vec<f32>, granularity: Granularity) -> Tensor {
    tensor.with_grid(Some(Grid { quantization: Quantization::symmetric(scales, granularity), levels: (-127, 127) }))
}
