//! What a conversion cost, and where: the facts, how they are measured, and their forms as text and HTML.

mod classes;
mod evidence;
mod html;
mod language;
mod layers;
mod limits;
mod microcontroller;
mod noise;
mod outputs;
mod pair;
mod ports;
mod second_opinion;
mod suspects;
mod text;
mod verdict;

pub use classes::{ClassAccuracy, Flip};
pub(crate) use evidence::MOST_JUDGED_RUNS;
pub use language::{HeldOutText, Language};
pub use layers::{Histogram, Layer, LayerSource};
pub use limits::Limit;
pub(crate) use limits::needs_labels;
pub use microcontroller::Microcontroller;
pub(crate) use outputs::{Basis, Checks};
pub(crate) use pair::Pair;
use quantize_quantizer::{Figure, Raised};
use serde::{Deserialize, Serialize};
pub(crate) use text::table;
pub(crate) use verdict::poor_accuracy;

use crate::{Inspection, Precision, Scheme, Warning};

/// How a converted model differs from its source. It displays as the command line's summary, and
/// serializes to what `--json` prints.
///
/// SQNR is the ratio of signal to error in dB, kept within ±140: 6 dB more is half the error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The float model.
    pub source: Inspection,
    /// The converted model.
    pub converted: Inspection,
    /// How the model was converted. A comparison has none.
    pub process: Option<Process>,
    /// How many samples the outputs were compared on.
    pub checked_samples: usize,
    /// Their places among the samples that were given, counted from 0.
    #[serde(default)]
    pub checked_indices: Vec<usize>,
    /// How many samples [`OutputError::judged_sqnr`] rests on. It may take in more than were checked.
    #[serde(default)]
    pub judged_samples: usize,
    /// How many samples the accuracies were measured on. Zero without labels.
    pub labelled_samples: usize,
    /// Each output's error, in the source's order. Empty without samples.
    pub outputs: Vec<OutputError>,
    /// Absent unless the source is a language model.
    #[serde(default)]
    pub language: Option<Language>,
    /// The limits that the user set with `max_drop` or a metric, and in a comparison with `min_sqnr`.
    #[serde(default)]
    pub limits: Vec<Limit>,
    /// Each op's error, in the order of execution. Empty unless it was [asked for](crate::Job::measure_layers),
    /// or accuracy is poor.
    pub layers: Vec<Layer>,
    /// What to try next. Options stand between backticks.
    pub advice: Vec<String>,
    /// What to know about the result.
    pub warnings: Vec<Warning>,
}

/// What a conversion did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Process {
    /// The scheme that it used.
    pub scheme: Scheme,
    /// Ops that were merged into others, or removed.
    pub ops_fused: usize,
    /// How many samples it had.
    pub samples: usize,
    /// After how many of them the ranges had settled, if calibration then stopped.
    #[serde(default)]
    pub settled_after: Option<usize>,
    /// Whether the checked samples were kept out of all fitting.
    pub held_out: bool,
    /// Whether they are the user's [validation samples](crate::Job::validation).
    #[serde(default)]
    pub validated: bool,
    /// The accuracy recovery steps that helped.
    pub steps: Vec<String>,
    /// The layers whose precision was raised, to keep a limit of the options or to mend the model.
    pub raised: Vec<RaisedLayer>,
    /// What it takes to run the model, if its target is a microcontroller.
    pub microcontroller: Option<Microcontroller>,
    /// What the cost model expects one run of the model to take, on its reference device. There is none for the GPU.
    #[serde(default)]
    pub estimated_milliseconds: Option<f64>,
    /// How long it took.
    pub seconds: f64,
}

/// A layer that runs at a higher precision than the scheme's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RaisedLayer {
    /// One of its source names, or `*` for every layer.
    pub name: String,
    /// What it runs at.
    pub precision: Precision,
    /// The bits of its weights, if it got more than the scheme's.
    #[serde(default)]
    pub weight_bits: Option<u8>,
    /// Why: the worst output's judged SQNR when this layer alone is quantized. For a slow model it is a first-order estimate.
    pub sqnr_alone: f64,
}

/// How far one output is from the source's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OutputError {
    /// Its name in the source.
    pub name: String,
    /// Over all checked samples, unless a warning says that other samples or kernels gave a far lower one.
    pub sqnr: f64,
    /// What the verdict rests on: the lowest SQNR over its parts, its median sample, its variation about its mean, and
    /// the scores behind any picks. Under 14 dB the model is ruined.
    pub judged_sqnr: f64,
    /// Which of those gave it, in words, unless the plain SQNR did.
    pub judged_by: Option<String>,
    /// What plain min/max ranges would have given, where more was tried.
    pub minmax_sqnr: Option<f64>,
    /// The largest difference of any element.
    pub max_error: f64,
    /// The share of samples, from 0 to 1, with the source's top class. Only for class scores.
    pub top1_agreement: Option<f64>,
    /// The share of samples whose label is the source's top class.
    pub source_accuracy: Option<f64>,
    /// The share of samples whose label is the converted model's top class.
    pub converted_accuracy: Option<f64>,
    /// Those two for each class of the labelled samples, from the one that loses most.
    #[serde(default)]
    pub classes: Vec<ClassAccuracy>,
    /// The labelled samples whose top class changed.
    #[serde(default)]
    pub flips: Vec<Flip>,
}

impl Report {
    pub(crate) fn new(source: Inspection, converted: Inspection) -> Self {
        Self {
            source,
            converted,
            process: None,
            checked_samples: 0,
            checked_indices: Vec::new(),
            judged_samples: 0,
            labelled_samples: 0,
            outputs: Vec::new(),
            language: None,
            limits: Vec::new(),
            layers: Vec::new(),
            advice: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

impl RaisedLayer {
    /// Its precision, and its bits if those rose.
    pub(crate) fn form(&self) -> String {
        let bits = self.weight_bits.map(|bits| format!(", {bits}-bit weights")).unwrap_or_default();
        format!("{}{bits}", self.precision)
    }

    pub(crate) fn of(raised: &Raised) -> Self {
        let precision = Precision::of(raised.precision);
        Self {
            name: raised.name.clone(),
            precision,
            weight_bits: raised.widens_weights.then_some(8),
            sqnr_alone: noise::bounded(raised.sqnr_alone),
        }
    }
}

impl OutputError {
    fn new(name: &str, noise: noise::Noise, figure: &Figure) -> Self {
        Self {
            name: name.to_owned(),
            sqnr: noise.sqnr(),
            judged_sqnr: figure.decibels,
            judged_by: verdict::in_words(figure),
            minmax_sqnr: None,
            max_error: noise.max_error,
            top1_agreement: None,
            source_accuracy: None,
            converted_accuracy: None,
            classes: Vec::new(),
            flips: Vec::new(),
        }
    }

    pub(crate) fn forget_labels(&mut self) {
        (self.source_accuracy, self.converted_accuracy, self.classes, self.flips) = Default::default();
    }

    pub(crate) fn set_minmax_sqnr(&mut self, sqnr: f64) {
        self.minmax_sqnr = Some(noise::bounded(sqnr));
    }
}
