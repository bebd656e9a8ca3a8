//! What a model's inputs and outputs mean to an app, and the entry `TFLITE_METADATA`, which says so.

mod read;
mod write;

use std::fmt::Write;

use planus::ReadAsRoot;
use quantize_graph::Normalization;
pub use quantize_schemas::model_metadata::MaskActivation;
use quantize_schemas::model_metadata::{FileKind, ModelMetadata, ModelMetadataRef};

use super::Spellings;

/// One for each input and output that an app sees, in order. Those that are missing at the end say nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meanings {
    pub inputs: Vec<Option<Pixels>>,
    pub outputs: Vec<OutputMeaning>,
    /// What turns a segmenter's scores into probabilities. It is never read from a file.
    pub mask_activation: Option<MaskActivation>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pixels {
    pub normalization: Normalization,
    pub is_bgr: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputMeaning {
    pub role: Option<Role>,
    pub class_names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Probabilities,
    Masks,
    Embedding,
    Boxes,
    Classes,
    Scores,
    Count,
}

/// MediaPipe tells a detector's outputs by these names.
const ROLES: Spellings<Role, &str> = Spellings(&[
    (Role::Probabilities, "probability"),
    (Role::Masks, "segmentation_masks"),
    (Role::Embedding, "embedding"),
    (Role::Boxes, "location"),
    (Role::Classes, "category"),
    (Role::Scores, "score"),
    (Role::Count, "number of detections"),
]);

/// The format has no such colours, so an image's description says it.
const BGR: &str = "blue, green, red";

fn holds_labels(kind: FileKind) -> bool {
    matches!(kind, FileKind::AxisLabels | FileKind::ValueLabels)
}

/// Counts down the bytes that are written to it.
struct Allowance(usize);

impl Write for Allowance {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
        self.0 = self.0.checked_sub(text.len()).ok_or(std::fmt::Error)?;
        Ok(())
    }
}

/// Metadata that cannot be read says nothing.
fn parse(entry: &[u8]) -> Option<ModelMetadata> {
    const MAX_BYTES: usize = 16 << 20;
    let root = ModelMetadataRef::read_as_root(entry).ok().filter(|_| entry.len() <= MAX_BYTES)?;
    // Tables may be shared, so a small entry can stand for any amount. Spelling it out finds how much, in no memory.
    write!(Allowance(super::read::MAX_EXPANSION * entry.len()), "{root:?}").ok()?;
    root.try_into().ok()
}
