//! Turns a simplified float graph into a quantized one. [`Quantizer`] is the way in.
//!
//! Each module uses only those before it: `range`, `selectors` and `settings`; `calibration`; `ranges`; `plan`; `qdq` and
//! `lower`; `sensitivity`; `recovery`; `mixed`; `quantizer`.
//!
//! Internal to `quantize`: this API changes without notice.

pub mod algebra;
mod calibration;
mod cost;
mod lanes;
mod layout;
mod lower;
mod measure;
mod mixed;
mod partition;
mod plan;
mod qdq;
mod quantizer;
mod range;
mod ranges;
mod recovery;
mod samples;
mod selectors;
mod sensitivity;
mod settings;
mod transformer;

pub use calibration::{Histogram, Statistics, TensorStatistics, calibrate, check_input_scale};
pub use cost::is_quick;
pub use lanes::dot;
pub use measure::{
    BEST_DECIBELS, Fault, Figure, Measure, RUINED_BELOW, Reading, decibels, given_picks, is_probability, joined_parts,
    noise_share,
};
pub use mixed::{Aim, Raising};
pub use partition::{Partition, count_copies};
pub use plan::states::{LikelyState, likely_states};
pub use plan::{largest_magnitude, nearest};
use quantize_graph::{Graph, Warning};
pub use quantize_targets::Precision;
pub use quantizer::Quantizer;
pub use ranges::telling_ranges;
pub use recovery::round_compensating;
pub use samples::{Progress, Samples, Silent, some_of, spread};
pub use selectors::{Ruling, Selector};
pub use sensitivity::effects_on_outputs;
pub use settings::{Effort, Method, Scheme, Settings, Technique};
pub use transformer::block_nodes;

/// A quantized graph, and what was learned on the way to it.
#[derive(Clone, Debug, Default)]
pub struct Quantized {
    /// Ready to export, with the float graph's interface unless [`Settings::io`] changes its types.
    pub graph: Graph,
    /// The float graph that it was made from. Equalization may have scaled the channels of inner tensors.
    pub float_graph: Graph,
    /// How many samples the ranges are of, if they settled before all had been run.
    pub settled_after: Option<usize>,
    /// The samples so far beyond the others that the ranges leave them out.
    pub clipped_outliers: Vec<usize>,
    /// Each output's SQNR on the held-out samples under plain min/max, when something else was tried.
    pub minmax_sqnr: Option<Vec<f64>>,
    /// The accuracy recovery steps that were kept.
    pub steps: Vec<Technique>,
    /// The layers that a [`Raising`] raised.
    pub raised: Vec<Raised>,
    pub warnings: Vec<Warning>,
}

/// Every node that has `name` among its source names runs at `precision`.
#[derive(Clone, Debug)]
pub struct Raised {
    pub name: String,
    pub precision: Precision,
    /// Whether its weights got eight bits, where the scheme's have four.
    pub widens_weights: bool,
    /// The worst output's figure when this layer alone is quantized: why it rose.
    pub sqnr_alone: f64,
}
