//! The options of `TFLite_Detection_PostProcess`, and of the custom ops that are only handed on.

use bytes::Bytes;

use crate::TensorType;

/// How an SSD's boxes are decoded and picked.
#[derive(Clone, Debug, PartialEq)]
pub struct Detection {
    /// Without the background, which may come first among the scores.
    pub classes: usize,
    pub max_detections: usize,
    pub classes_per_detection: usize,
    /// If present, each class is suppressed on its own, and keeps so many boxes. Otherwise a box goes by its best class.
    pub per_class: Option<usize>,
    pub least_score: f32,
    pub most_overlap: f32,
    /// What the encoded y, x, height and width are divided by.
    pub scales: [f32; 4],
}

impl Detection {
    pub const NAME: &str = "TFLite_Detection_PostProcess";

    /// Of each result.
    pub fn rows(&self) -> usize {
        self.max_detections.saturating_mul(self.classes_per_detection)
    }
}

/// An op that only the app has a kernel for.
#[derive(Clone, Debug, PartialEq)]
pub struct Custom {
    pub name: String,
    pub version: i32,
    pub options: Bytes,
    pub results: Vec<TensorType>,
}
