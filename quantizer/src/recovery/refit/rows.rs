//! The output pixels that a layer is fitted on, and the patches of input behind them.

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

    /// How many entries a patch has.
    pub(super) fn patch_size(&self) -> usize {
        self.layout.taps * self.layout.inputs * self.layout.groups
    }

    /// Where in a patch the entries are that `output` reads, in the order of its weights' column.
    pub(super) fn entries_of(&self, output: usize) -> impl Iterator<Item = usize> + use<> {
        let WeightLayout { outputs, taps, inputs, .. } = self.layout;
        let (first, step) =
            if self.layout.is_channelwise() { (output, outputs) } else { (self.layout.first_input(output) * taps, 1) };
        (first..).step_by(step).take(taps * inputs)
    }

    /// The real inputs of each row in turn. They go channel by channel, and within that tap by tap. Those of a
    /// channelwise layer go tap by tap, so that its channels can be worked on side by side.
    pub(super) fn patches(&self, inputs: &[Tensor]) -> Vec<f32> {
        let mut patches = vec![0.0; self.patch_size() * self.count()];
        let of_samples = patches.par_chunks_mut(self.patch_size() * self.per_sample).zip(inputs);
        of_samples.zip(self.taps.par_chunks(self.layout.taps * self.per_sample)).for_each(
            |((patches, input), taps)| {
                let (scale, zero) =
                    input.ty().scale_and_zero().map_or((1.0, 0.0), |(scale, zero)| (scale, zero as f32));
                if let Some(levels) = input.values::<i8>() {
                    self.fill(patches, taps, levels, |level| (f32::from(level) - zero) * scale);
                } else if let Some(levels) = input.values::<i16>() {
                    self.fill(patches, taps, levels, |level| f32::from(level) * scale);
                } else {
                    self.fill(patches, taps, &input.to_f32(), |value| value);
                }
            },
        );
        patches
    }

    /// Those of one sample.
    fn fill<T: Copy>(&self, patches: &mut [f32], taps: &[Option<u32>], input: &[T], real: impl Fn(T) -> f32) {
        let (count, channels) = (self.layout.taps, self.layout.inputs * self.layout.groups);
        for (patch, taps) in patches.chunks_exact_mut(count * channels).zip(taps.chunks_exact(count)) {
            for (tap, pixel) in taps.iter().enumerate() {
                let Some(pixel) = pixel.map(|pixel| &input[pixel as usize * channels..][..channels]) else { continue };
                if count == 1 || self.layout.is_channelwise() {
                    patch[tap * channels..].iter_mut().zip(pixel).for_each(|(entry, &element)| *entry = real(element));
                } else {
                    patch
                        .chunks_exact_mut(count)
                        .zip(pixel)
                        .for_each(|(entries, &element)| entries[tap] = real(element));
                }
            }
        }
    }
}
