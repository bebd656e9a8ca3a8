//! The options of `TFLite_Detection_PostProcess`, under the names that TensorFlow's attributes and a file's flexbuffer share.

use quantize_graph::{Detection, Error, Result};
use serde::Serialize;

const USUAL_DETECTIONS_PER_CLASS: u32 = 100;

#[derive(Serialize)]
pub(crate) struct DetectionOptions {
    pub num_classes: u32,
    pub max_detections: u32,
    pub max_classes_per_detection: u32,
    pub detections_per_class: Option<u32>,
    pub use_regular_nms: Option<bool>,
    pub nms_score_threshold: f32,
    pub nms_iou_threshold: f32,
    pub y_scale: f32,
    pub x_scale: f32,
    pub h_scale: f32,
    pub w_scale: f32,
}

impl DetectionOptions {
    /// LiteRT takes any number for any other, and for a truth.
    pub fn read(stored: &[u8]) -> Result<Self> {
        let damaged = |error| Error::model(format!("its options are damaged: {error}"));
        let map = flexbuffers::Reader::get_root(stored).and_then(|root| root.get_map()).map_err(damaged)?;
        let number = |name: &str| {
            let entry = map.index(name).ok()?;
            Some(entry.get_bool().map_or(entry.as_f64(), f64::from))
        };
        let required = |name| number(name).ok_or_else(|| Error::model(format!("its option {name} is missing")));
        Ok(Self {
            num_classes: required("num_classes")? as u32,
            max_detections: required("max_detections")? as u32,
            max_classes_per_detection: required("max_classes_per_detection")? as u32,
            detections_per_class: number("detections_per_class").map(|count| count as u32),
            use_regular_nms: number("use_regular_nms").map(|truth| truth != 0.0),
            nms_score_threshold: required("nms_score_threshold")? as f32,
            nms_iou_threshold: required("nms_iou_threshold")? as f32,
            y_scale: required("y_scale")? as f32,
            x_scale: required("x_scale")? as f32,
            h_scale: required("h_scale")? as f32,
            w_scale: required("w_scale")? as f32,
        })
    }

    pub fn stored(detection: &Detection) -> Vec<u8> {
        let [y_scale, x_scale, h_scale, w_scale] = detection.scales;
        let options = Self {
            num_classes: detection.classes as u32,
            max_detections: detection.max_detections as u32,
            max_classes_per_detection: detection.classes_per_detection as u32,
            detections_per_class: Some(detection.per_class.map_or(USUAL_DETECTIONS_PER_CLASS, |count| count as u32)),
            use_regular_nms: Some(detection.per_class.is_some()),
            nms_score_threshold: detection.least_score,
            nms_iou_threshold: detection.most_overlap,
            y_scale,
            x_scale,
            h_scale,
            w_scale,
        };
        flexbuffers::to_vec(options).expect("numbers can be stored")
    }

    pub fn meaning(self) -> Result<Box<Detection>> {
        if !(self.nms_iou_threshold > 0.0 && self.nms_iou_threshold <= 1.0) || self.detections_per_class == Some(0) {
            return Err(Error::model("its nms_iou_threshold or its detections_per_class is out of range"));
        }
        let per_class = self.detections_per_class.unwrap_or(USUAL_DETECTIONS_PER_CLASS) as usize;
        Ok(Box::new(Detection {
            classes: self.num_classes as usize,
            max_detections: self.max_detections as usize,
            classes_per_detection: self.max_classes_per_detection as usize,
            per_class: (self.use_regular_nms == Some(true)).then_some(per_class),
            least_score: self.nms_score_threshold,
            most_overlap: self.nms_iou_threshold,
            scales: [self.y_scale, self.x_scale, self.h_scale, self.w_scale],
        }))
    }
}
