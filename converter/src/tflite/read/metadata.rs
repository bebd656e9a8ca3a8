//! Reads what a model's `TFLITE_METADATA` says about its inputs.

use planus::{ReadAsRoot, Vector};
use quantize_graph::Normalization;
use quantize_schemas::model_metadata::{ModelMetadataRef, ProcessUnitOptionsRef};

/// How pixels become the input at `position`. Metadata that cannot be read says nothing.
pub(super) fn normalization(metadata: &[u8], position: usize) -> Option<Normalization> {
    let root = ModelMetadataRef::read_as_root(metadata).ok()?;
    let subgraph = root.subgraph_metadata().ok()??.get(0)?.ok()?;
    let input = subgraph.input_tensor_metadata().ok()??.get(position)?.ok()?;
    let mut units = input.process_units().ok()??.iter();
    let ProcessUnitOptionsRef::NormalizationOptions(options) = units.find_map(|unit| unit.ok()?.options().ok()?)?;
    let (mean, std) = (per_channel(options.mean())?, per_channel(options.std())?);
    let is_sound = mean.iter().all(|mean| mean.is_finite()) && std.iter().all(|std| std.is_normal());
    is_sound.then_some(Normalization { mean, std })
}

fn per_channel(values: planus::Result<Option<Vector<'_, f32>>>) -> Option<Vec<f32>> {
    const MOST_CHANNELS: usize = 4;
    let values = values.ok()??;
    (1..=MOST_CHANNELS).contains(&values.len()).then(|| values.iter().collect())
}
