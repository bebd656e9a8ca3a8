//! Turns a simplified float graph into a quantized one.
//!
//! Internal to `quantize`: this API changes without notice.

mod calibration;
mod cost;
mod layout;
mod lower;
mod mixed;
mod pipeline;
mod plan;
mod prepare;
mod qdq;
mod ranges;
mod recovery;
mod samples;
mod sensitivity;
mod sets;
mod settings;

pub use calibration::{Histogram, Statistics, TensorStatistics, calibrate, check_input_scale};
pub use pipeline::quantize;
pub use prepare::prepare;
use quantize_graph::{Graph, Warning};
pub use ranges::telling_ranges;
pub use recovery::free_gates;
pub use samples::{Progress, Samples, Silent, spread};
pub use settings::{Effort, Method, Override, Precision, Scheme, Settings, Technique};

/// A quantized graph, and what was learned on the way to it.
#[derive(Clone, Debug, Default)]
pub struct Quantized {
    /// Ready to export, with the float graph's interface unless [`Settings::io`] changes its types.
    pub graph: Graph,
    /// The float graph that it was made from. Equalization may have scaled the channels of inner tensors.
    pub float_graph: Graph,
    /// The samples to check the result on.
    pub check_samples: Vec<usize>,
    /// Whether those were kept out of all fitting.
    pub held_out: bool,
    /// Each output's SQNR on those samples under plain min/max, when something else was tried.
    pub minmax_sqnr: Option<Vec<f64>>,
    /// The accuracy recovery steps that were kept.
    pub steps: Vec<Technique>,
    /// The layers that [`Settings::min_sqnr`] raised.
    pub raised: Vec<Raised>,
    pub warnings: Vec<Warning>,
}

/// Every node that has `name` among its source names runs at `precision`.
#[derive(Clone, Debug)]
pub struct Raised {
    pub name: String,
    pub precision: Precision,
    /// The worst output's SQNR when this layer alone is quantized: why it rose.
    pub sqnr_alone: f64,
}
