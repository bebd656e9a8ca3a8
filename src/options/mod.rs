//! The one set of options that the command line, recipes and Python share.

mod choices;
mod input;
mod language;
mod recipe;
mod rules;
mod sizes;
mod streams;
mod target;
mod task;

use std::path::PathBuf;

pub use choices::{Effort, IoType, Kernels, Method, Precision, Resize, Scheme, Target, Task, Technique};
pub use input::Input;
use input::{column_names, one_or_many};
use quantize_graph::{Error, Result};
use quantize_quantizer::{RUINED_BELOW, Settings};
pub use rules::Rule;
use serde::{Deserialize, Serialize};
pub use sizes::Size;
use sizes::signature_keys;
pub use streams::{State, Value};

// The headings of `--help`, by which each command also picks the options that it takes.
pub(crate) const SAMPLES: &str = "Samples";
pub(crate) const MODEL: &str = "Model";
pub(crate) const QUANTIZATION: &str = "Quantization";
pub(crate) const GENERAL: &str = "General";

/// Each field is the command-line option of the same name. What is unset comes from the recipe, if
/// there is one, and otherwise takes its default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct Options {
    /// Images become (pixel − mean) / std, with pixels in 0..255; one value, or one a channel
    #[arg(long, value_name = "M", value_delimiter = ',', allow_hyphen_values = true, help_heading = SAMPLES)]
    #[serde(deserialize_with = "one_or_many")]
    pub mean: Vec<f32>,
    /// The divisor of pixels; one value, or one a channel
    #[arg(long, value_name = "S", value_delimiter = ',', help_heading = SAMPLES)]
    #[serde(deserialize_with = "one_or_many")]
    pub std: Vec<f32>,
    /// How images are brought to the input's size (default: stretch)
    #[arg(long, help_heading = SAMPLES)]
    pub resize: Option<Resize>,
    /// Give the model its images as blue, green, red
    #[arg(long, help_heading = SAMPLES)]
    pub bgr: bool,
    /// The columns of a table that make a sample, in the model's order: headings, numbers from 1, or ranges such as 2-9
    #[arg(long, value_name = "A,B,…", value_delimiter = ',', help_heading = SAMPLES)]
    #[serde(deserialize_with = "column_names")]
    pub columns: Vec<String>,
    /// Use at most N samples, spread over the whole set
    #[arg(long, value_name = "N", help_heading = SAMPLES)]
    pub samples: Option<usize>,
    /// Each sample's class, to measure top-1 accuracy; `compare` otherwise takes subfolder names
    #[arg(long, value_name = "PATH", help_heading = SAMPLES)]
    pub labels: Option<PathBuf>,

    /// Fix an input's shape, as in image=1,224,224,3, or start the model at any tensor; repeatable
    #[arg(long, value_name = "NAME[=SHAPE]", help_heading = MODEL)]
    #[serde(deserialize_with = "one_or_many")]
    pub input: Vec<Input>,
    /// End the model at this tensor; repeatable
    #[arg(long, value_name = "NAME", help_heading = MODEL)]
    #[serde(deserialize_with = "one_or_many")]
    pub output: Vec<String>,
    /// Replace an input with a constant, as in sr=16000, so that the branches that it decides fold; repeatable
    #[arg(long, value_name = "NAME=V", help_heading = MODEL)]
    #[serde(deserialize_with = "one_or_many")]
    pub value: Vec<Value>,
    /// The output OUT is the next call's input IN. Samples are then frames in order, each file a stream; repeatable
    #[arg(long, value_name = "IN=OUT", help_heading = MODEL)]
    #[serde(deserialize_with = "one_or_many")]
    pub state: Vec<State>,
    /// Fix a size in every input that shares it, as in sequence_length=64; several values give a signature each; repeatable
    #[arg(long, value_name = "DIM=N[,N…]", help_heading = MODEL)]
    #[serde(deserialize_with = "one_or_many")]
    pub size: Vec<Size>,
    /// Leave a size open for resize_tensor_input: batch, a name that the source gives, or INPUT:AXIS; repeatable
    #[arg(long, value_name = "DIM", help_heading = MODEL)]
    #[serde(deserialize_with = "one_or_many")]
    pub resizable: Vec<String>,
    /// The signatures to keep, with commas between them; repeatable (default: all that differ)
    #[arg(long, value_name = "KEY", action = clap::ArgAction::Append, help_heading = MODEL)]
    #[serde(deserialize_with = "signature_keys")]
    pub signature: Option<String>,
    /// How many tokens a language model's cache holds (default: 2048, or as many as it was made for)
    #[arg(long, value_name = "N", help_heading = MODEL)]
    pub context: Option<usize>,
    /// A GraphDebugInfo, in binary or text, that is not in its usual place
    #[arg(long, value_name = "FILE", help_heading = MODEL)]
    pub debug_info: Option<PathBuf>,
    /// Make channels-first image inputs and outputs NHWC
    #[arg(long, help_heading = MODEL)]
    pub channels_last: bool,
    /// Make the image input take uint8 pixels as they are: --mean, --std and --bgr move into the model
    #[arg(long, help_heading = MODEL)]
    pub raw_input: bool,
    /// Write what MediaPipe Tasks needs: channels last, raw input, metadata, and probabilities for a classifier's logits
    #[arg(long, help_heading = MODEL)]
    pub task: Option<Task>,

    /// Saved calibration, from `quantize calibrate` or `merge`, in place of samples or beside them
    #[arg(long, value_name = "PATH", help_heading = QUANTIZATION)]
    pub stats: Option<PathBuf>,
    /// Samples that are never fitted, in any form that --data takes, to give the figures and the verdict; repeatable
    #[arg(long, value_name = "[NAME=]PATH", help_heading = QUANTIZATION)]
    #[serde(deserialize_with = "one_or_many")]
    pub validation: Vec<PathBuf>,
    /// What to quantize, and how far (default: int8, but dynamic for a transformer on LiteRT, and for a language model)
    #[arg(long, help_heading = QUANTIZATION)]
    pub scheme: Option<Scheme>,
    /// Bits of each weight (default: 8)
    #[arg(long, value_name = "8|4", help_heading = QUANTIZATION)]
    pub weight_bits: Option<u8>,
    /// Give each run of N 4-bit weights its own scale
    #[arg(long, value_name = "N", help_heading = QUANTIZATION)]
    pub block_size: Option<usize>,
    /// One scale for each weight tensor, not for each channel
    #[arg(long, help_heading = QUANTIZATION)]
    pub per_tensor: bool,
    /// Type of the float inputs and outputs (default: float32, or integer where the target needs it)
    #[arg(long, value_name = "TYPE", help_heading = QUANTIZATION)]
    pub io: Option<IoType>,
    /// How much time to spend on accuracy (default: balanced)
    #[arg(long, help_heading = QUANTIZATION)]
    pub effort: Option<Effort>,
    /// Force one way of choosing ranges
    #[arg(long, help_heading = QUANTIZATION)]
    pub method: Option<Method>,
    /// Leave out one way of recovering accuracy; repeatable
    #[arg(long, value_name = "TECHNIQUE", help_heading = QUANTIZATION)]
    #[serde(deserialize_with = "one_or_many")]
    pub without: Vec<Technique>,
    /// The least SQNR of any output: the cheapest layers are raised to reach it, and `compare` fails under it
    #[arg(long, value_name = "DB", allow_negative_numbers = true, help_heading = QUANTIZATION)]
    pub min_sqnr: Option<f64>,
    /// The most points that labelled top-1 accuracy may fall: layers are raised to hold it, and `compare` fails past it
    #[arg(long, value_name = "POINTS", allow_negative_numbers = true, help_heading = QUANTIZATION)]
    pub max_drop: Option<f64>,
    /// Write the model whatever its accuracy or its samples: raise no layer and refuse nothing for them
    #[arg(long, help_heading = QUANTIZATION)]
    pub allow_poor: bool,
    /// Where the model is to run (default: litert)
    #[arg(long, help_heading = QUANTIZATION)]
    pub target: Option<Target>,
    /// The oldest TensorFlow Lite release that must load the model
    #[arg(long, value_name = "X.Y", help_heading = QUANTIZATION)]
    pub runtime_version: Option<String>,
    /// Write the float graph with its quantize/dequantize pairs, not lowered to integer ops
    #[arg(long, help_heading = QUANTIZATION)]
    pub keep_qdq: bool,
    /// Leave source names and stack traces out of the model
    #[arg(long, help_heading = QUANTIZATION)]
    pub strip_traces: bool,
    /// One name a line, packed into the model (default: the source's, or for --task the samples' subfolders)
    #[arg(long, value_name = "FILE", help_heading = QUANTIZATION)]
    pub class_names: Option<PathBuf>,
    /// Precisions and ranges of single layers. They follow the recipe's, and later ones win.
    #[arg(skip)]
    pub rules: Vec<Rule>,

    /// Options, per-layer precision and pinned ranges; other options override its own
    #[arg(long, value_name = "FILE.json", help_heading = GENERAL)]
    pub recipe: Option<PathBuf>,
    /// Threads to work on, which changes no result (default: one a core)
    #[arg(long, value_name = "N", help_heading = GENERAL)]
    pub threads: Option<usize>,
    /// Whether the scheme or some rules are our choice, so that the model may still be mended.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) has_our_precisions: bool,
}

const MAX_THREADS: usize = 1024;

impl Options {
    /// Reads a JSON object whose keys are the field names. A wrong key or value is named, with the nearest right one.
    #[doc(hidden)]
    pub fn from_json(json: &str) -> Result<Self, crate::Error> {
        recipe::parse_object(json).and_then(recipe::from_object).map_err(crate::Error)
    }

    /// Those that shape the model, with their recipe's, as a JSON object that has every key.
    #[doc(hidden)]
    pub fn resolved_json(&self) -> Result<String, crate::Error> {
        let options = recipe::portable(&self.resolved().map_err(crate::Error)?);
        Ok(serde_json::to_string(&options).expect("options without paths are plain data"))
    }

    /// These options over those of their recipe, checked.
    pub(crate) fn resolved(&self) -> Result<Self> {
        let options = match &self.recipe {
            Some(path) => recipe::overlay(recipe::read(path)?, self)?,
            None => self.clone(),
        };
        options.check().map(|()| options)
    }

    /// Refuses values that no model could make right.
    pub(crate) fn check(&self) -> Result<()> {
        let refuse = |message: &str, help: &str| Err(Error::options(message).help(help));
        let scheme = self.scheme();
        if self.mean.iter().any(|mean| !mean.is_finite()) || self.std.iter().any(|std| !std.is_normal()) {
            return refuse("--mean must be finite, and --std finite and not zero", "try --mean 127.5 --std 127.5");
        }
        if self.samples == Some(0) {
            return refuse("--samples is 0", "give at least 1, or leave it out to use them all");
        }
        if self.threads.is_some_and(|threads| !(1..=MAX_THREADS).contains(&threads)) {
            return refuse(&format!("--threads must be from 1 to {MAX_THREADS}"), "leave it out to use every core");
        }
        if !matches!(self.weight_bits, None | Some(4 | 8)) {
            return refuse("--weight-bits must be 8 or 4", "leave it out for 8-bit weights");
        }
        if self.block_size == Some(0) {
            return refuse("--block-size is 0", "try --block-size 32");
        }
        if self.block_size.is_some() && self.per_tensor {
            return refuse("--block-size and --per-tensor contradict each other", "leave one out");
        }
        self.check_blocks(self.scheme)?;
        if self.context.is_some_and(|tokens| tokens < 2) {
            return refuse("--context must be at least 2", "try --context 1024");
        }
        if self.min_sqnr.is_some_and(|decibels| !decibels.is_finite()) {
            return refuse("--min-sqnr is not a number of decibels", "try --min-sqnr 20");
        }
        if self.max_drop.is_some_and(|points| !(points >= 0.0 && points.is_finite())) {
            return refuse("--max-drop is not a number of points, from 0 up", "try --max-drop 1");
        }
        let keeps_scheme = self.rules.iter().all(|rule| rule.precision.is_none());
        let wants_four_bits = self.weight_bits == Some(4) || (keeps_scheme && self.has_four_bit_weights());
        if matches!(scheme, Scheme::Float16 | Scheme::Float32) && wants_four_bits {
            return refuse(&format!("--scheme {scheme} has no 4-bit weights"), "try --scheme weight-only");
        }
        if let Some(io) = self.io.filter(|io| io.integer().is_some())
            && !matches!(scheme, Scheme::Int8 | Scheme::Int16x8)
        {
            let message = format!("--io {io} needs integer activations, but those of --scheme {scheme} are float");
            return refuse(&message, "leave out --io, or use --scheme int8 or int16x8");
        }
        self.check_sizes()?;
        self.check_task()?;
        self.check_target()?;
        self.rules.iter().try_for_each(Rule::check)
    }

    /// Without a `scheme`, it is the model that decides which that is.
    fn check_blocks(&self, scheme: Option<Scheme>) -> Result<()> {
        let has_only_integer_layers = matches!(scheme, Some(Scheme::Int8 | Scheme::Int16x8)) && self.rules.is_empty();
        if self.block_size.is_some() && (!self.has_four_bit_weights() || has_only_integer_layers) {
            return Err(Error::options("--block-size needs 4-bit weights and float activations")
                .help("add --weight-bits 4 --scheme dynamic"));
        }
        Ok(())
    }

    pub(crate) fn scheme(&self) -> Scheme {
        self.scheme.unwrap_or(Scheme::Int8)
    }

    /// Whether any layer is to have them.
    pub(crate) fn has_four_bit_weights(&self) -> bool {
        self.weight_bits == Some(4) || self.rules.iter().any(|rule| rule.weight_bits == Some(4))
    }

    /// The judged SQNR under which a model is ruined. A user who asks for less has set another floor.
    pub(crate) fn floor(&self) -> f64 {
        self.min_sqnr.map_or(RUINED_BELOW, |asked| asked.min(RUINED_BELOW))
    }

    /// Whether layers may be raised unasked: the user has not said how the model is to be, or how soon.
    pub(crate) fn may_mend(&self) -> bool {
        (self.scheme.is_none() || self.has_our_precisions)
            && self.effort != Some(Effort::Fast)
            && self.min_sqnr.is_none()
            && !self.allow_poor
    }

    /// Whether any layer may have integer activations.
    pub(crate) fn needs_ranges(&self) -> bool {
        self.settings().needs_ranges()
    }

    /// What the quantizer is to do.
    pub(crate) fn settings(&self) -> Settings {
        Settings {
            scheme: self.scheme().inner(),
            four_bit_weights: self.weight_bits == Some(4),
            block_size: self.block_size,
            per_tensor: self.per_tensor,
            io: self.integer_io(),
            effort: self.effort.map(Effort::inner).unwrap_or_default(),
            method: self.method.map(Method::inner),
            without: self.without.iter().copied().map(Technique::inner).collect(),
            selectors: self.rules.iter().map(Rule::selector).collect(),
            target: self.target(),
            keep_qdq: self.keep_qdq,
        }
    }

    /// The files that these options have a job read.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.labels, &self.stats, &self.debug_info, &self.class_names, &self.recipe].into_iter().flatten()
    }
}
