//! Turns a trained PyTorch, TensorFlow, TFLite, Keras or ONNX model into a small, fast, accurate `.tflite`.
//!
//! A [`Job`] is a [`Model`] with its [`Options`] and sample [`Data`]. Each command of the command
//! line is one of its methods.
//!
//! ```no_run
//! use quantize::{Binding, Data, Job, Model, Options};
//!
//! let mut options = Options::default();
//! options.mean = vec![127.5];
//! options.std = vec![127.5];
//! let mut data = Data::new();
//! data.add_path(Binding::Auto, "photos");
//!
//! let conversion = Job::new(Model::open("mobilenet.pb")?).options(options).data(data).convert()?;
//! conversion.save("mobilenet.tflite")?;
//! println!("{}", conversion.report);
//! # Ok::<(), quantize::Error>(())
//! ```
//!
//! Hidden items, and the `clap` traits that the options implement, serve the command line and the Python package.
//! They are not part of the stable API.
#![warn(missing_docs)]

mod app;
mod cli;
mod compare;
mod error;
mod files;
mod inspect;
mod job;
mod language;
mod metric;
mod model;
#[cfg(feature = "onnx-check")]
mod onnx_check;
mod options;
mod pipeline;
mod progress;
mod report;
mod run;
mod samples;
mod states;
mod statistics;

#[doc(hidden)]
pub use cli::command_line;
pub use error::{Error, ErrorKind, Warning};
pub use inspect::{CarriedState, Inspection, Pixels, Port, Signature};
pub use job::Job;
pub use metric::Metric;
pub use model::Model;
pub use ndarray;
pub use options::{
    Effort, Input, IoType, Kernels, Method, Options, Precision, Resize, Rule, Scheme, Size, State, Target, Task,
    Technique, Value,
};
pub use pipeline::{Conversion, Refusal};
pub use progress::Progress;
pub use report::{
    ClassAccuracy, Flip, HeldOutText, Histogram, Language, Layer, LayerSource, Limit, Microcontroller, OutputError,
    Process, RaisedLayer, Report,
};
pub use run::Outputs;
pub use samples::{Array, Binding, Data, Number};
pub use statistics::{Shard, Statistics};

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;
