use bytes::Bytes;
use quantize_graph::Normalization;
use quantize_schemas::model_metadata::{StepKind, TensorMetadata};

use super::{BGR, Meanings, OutputMeaning, Pixels, ROLES, holds_labels, parse};

impl Meanings {
    /// `files` are those that follow the model.
    pub(crate) fn read(entry: &[u8], files: &[(String, Bytes)]) -> Self {
        let main = parse(entry).and_then(|metadata| metadata.subgraphs?.into_iter().next()).unwrap_or_default();
        Self {
            inputs: main.inputs.iter().flatten().map(pixels).collect(),
            outputs: main.outputs.iter().flatten().map(|output| output_meaning(output, files)).collect(),
            mask_activation: None,
        }
    }
}

fn pixels(input: &TensorMetadata) -> Option<Pixels> {
    const MOST_CHANNELS: usize = 4;
    let step = input.steps.iter().flatten().find_map(|step| match &step.kind {
        Some(StepKind::Normalizing(step)) => Some(step),
        _ => None,
    })?;
    let [mean, std] = [&step.mean, &step.std].map(|it| it.clone().filter(|it| (1..=MOST_CHANNELS).contains(&it.len())));
    let (mean, std) = (mean?, std?);
    let is_sound = mean.iter().all(|mean| mean.is_finite()) && std.iter().all(|std| std.is_normal());
    is_sound.then(|| Pixels {
        normalization: Normalization { mean, std },
        is_bgr: input.description.as_deref() == Some(BGR),
    })
}

fn output_meaning(output: &TensorMetadata, files: &[(String, Bytes)]) -> OutputMeaning {
    const MAX_LABEL_BYTES: usize = 16 << 20;
    let labels = output.files.iter().flatten().find(|file| holds_labels(file.kind)).and_then(|file| file.name.as_ref());
    let text = files.iter().find(|(name, data)| Some(name) == labels && data.len() <= MAX_LABEL_BYTES);
    let text = text.map(|(_, data)| String::from_utf8_lossy(data)).unwrap_or_default();
    let role = ROLES.0.iter().find(|(_, name)| output.name.as_deref() == Some(name)).map(|&(role, _)| role);
    OutputMeaning { role, class_names: text.lines().map(str::to_owned).collect() }
}
