//! The output pixels that a layer is fitted on, and the patches of input behind them.

use faer::Mat;
use quantize_graph::{Graph, Node, Tensor};
use rayon::prelude::*;

use super::Budget;
use crate::layout::{WeightLayout, tap_source};

/// A row is one output pixel of one sample. Rows come sample by sample; those of the last samples only
/// check the fit.
pub(crate) struct Rows {
    pub(super) layout: WeightLayout,
    per_sample: usize,
    /// How many rows are fitted to.
    pub(super) fitted: usize,
    pixels: Vec<usize>,
    /// For each row and tap, the input pixel; `None` where the tap falls on padding.
    taps: Vec<Option<u32>>,
}

impl Rows {
    pub const LEAST_SAMPLES: usize = 4;

    pub fn choose(graph: &Graph, layer: &Node, samples: usize, budget: &Budget) -> Self {
        let layout = WeightLayout::of(graph, layer);
        let (unknowns, available) = (layout.taps * layout.inputs, graph.ty(layer.output()).elements() / layout.outputs);
        let wanted = (budget.rows_per_unknown * unknowns).clamp(budget.rows.0, budget.rows.1);
        let affordable = budget.patch_elements / (unknowns * layout.groups + layout.outputs);
        let per_sample = (wanted.min(affordable) / samples).clamp(1, available);
        // One pixel from each of equal stretches, at a place in it that the golden ratio keeps moving.
        let pixel = |row: usize| {
            let [first, next] = [0, 1].map(|end| (row % per_sample + end) * available / per_sample);
            first + ((row as f64 * 0.618_033_988_749_895).fract() * (next - first) as f64) as usize
        };
        let pixels: Vec<_> = (0..samples * per_sample).map(pixel).collect();
        let source = tap_source(graph, layer);
        let taps = pixels
            .iter()
            .flat_map(|&pixel| (0..layout.taps).map(move |tap| (pixel, tap)))
            .map(|(pixel, tap)| source(pixel, tap).map(|pixel| pixel as u32));
        Self { layout, per_sample, fitted: (samples - samples.div_ceil(6)) * per_sample, taps: taps.collect(), pixels }
    }

    pub(super) fn count(&self) -> usize {
        self.pixels.len()
    }

    /// The channels of each of a sample's rows, from the whole of its output.
    pub fn outputs_of(&self, sample: usize, output: &[f32]) -> Vec<f32> {
        let (pixels, channels) = (&self.pixels[sample * self.per_sample..][..self.per_sample], self.layout.outputs);
        pixels.iter().map(|pixel| &output[pixel * channels..][..channels]).collect::<Vec<_>>().concat()
    }

    /// The real inputs, with a column for each row. Its entries go channel by channel, and within that tap by tap.
    pub(super) fn patches(&self, inputs: &[Tensor]) -> Mat<f32> {
        let (taps, channels) = (self.layout.taps, self.layout.inputs * self.layout.groups);
        let mut patches = Mat::zeros(channels * taps, self.count());
        let columns: Vec<_> = patches.col_iter_mut().collect();
        columns.into_par_iter().enumerate().with_min_len(64).for_each(|(row, column)| {
            let input = &inputs[row / self.per_sample];
            let (scale, zero) = input.ty().scale_and_zero().map_or((1.0, 0.0), |(scale, zero)| (scale, zero as f32));
            let Some(column) = column.try_as_col_major_mut().map(|column| column.as_slice_mut()) else { return };
            for (tap, pixel) in self.taps[row * taps..][..taps].iter().enumerate() {
                let Some(first) = pixel.map(|pixel| pixel as usize * channels) else { continue };
                let entries = column[tap..].iter_mut().step_by(taps);
                if let Some(levels) = input.values::<i8>() {
                    entries
                        .zip(&levels[first..])
                        .for_each(|(entry, &level)| *entry = (f32::from(level) - zero) * scale);
                } else if let Some(levels) = input.values::<i16>() {
                    entries.zip(&levels[first..]).for_each(|(entry, &level)| *entry = f32::from(level) * scale);
                } else {
                    entries.zip(&input.to_f32()[first..]).for_each(|(entry, value)| *entry = *value);
                }
            }
        });
        patches
    }
}
