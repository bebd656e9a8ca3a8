//! The choices that steer quantization.

use std::collections::HashSet;

use quantize_graph::{DType, Graph, NodeId};
use quantize_targets::Profile;

use crate::Statistics;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scheme {
    #[default]
    Int8,
    Int16x8,
    Dynamic,
    WeightOnly,
    Float16,
    Float32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Plain min/max.
    Fast,
    #[default]
    Balanced,
    Best,
}

/// A way to choose an activation's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    MinMax,
    Percentile,
    Mse,
    Entropy,
}

/// A way to recover accuracy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Technique {
    Equalization,
    RangeSelection,
    BiasCorrection,
    /// Builds on bias correction.
    WeightRefit,
}

impl Technique {
    pub fn name(self) -> &'static str {
        match self {
            Self::Equalization => "equalization",
            Self::RangeSelection => "range-selection",
            Self::BiasCorrection => "bias-correction",
            Self::WeightRefit => "weight-refit",
        }
    }
}

/// The arithmetic of one layer, from least to most precise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    Int8,
    /// 16-bit activations, 8-bit weights.
    Int16,
    /// Float activations, with integer weights that the op reads directly.
    Dynamic,
    /// Float arithmetic on weights stored as integers.
    WeightOnly,
    /// Float arithmetic on weights stored as float16.
    Float16,
    Float32,
}

/// What a recipe says about some nodes. Later overrides win.
#[derive(Clone, Debug, Default)]
pub struct Override {
    pub nodes: Vec<NodeId>,
    pub precision: Option<Precision>,
    /// The range of their outputs.
    pub range: Option<(f32, f32)>,
}

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub scheme: Scheme,
    pub four_bit_weights: bool,
    pub block_size: Option<usize>,
    pub per_tensor: bool,
    /// The integer type that float inputs and outputs take on.
    pub io: Option<DType>,
    pub effort: Effort,
    /// Chosen for each tensor when absent.
    pub method: Option<Method>,
    /// Techniques not to try.
    pub without: Vec<Technique>,
    pub overrides: Vec<Override>,
    /// The ranges that a recipe gives inputs, each with the input's position. Later ones win.
    pub input_ranges: Vec<(usize, (f32, f32))>,
    pub target: Profile,
    /// Stops before lowering.
    pub keep_qdq: bool,
    /// Saved calibration, to take ranges from in place of the samples.
    pub statistics: Option<Statistics>,
}

impl Settings {
    /// Every precision that is asked for.
    pub(crate) fn precisions(&self) -> impl Iterator<Item = Precision> {
        self.overrides.iter().filter_map(|rule| rule.precision).chain([self.scheme.precision()])
    }

    /// Whether any activation is to be an integer.
    pub(crate) fn needs_ranges(&self) -> bool {
        self.io.is_some() || self.precisions().any(|precision| precision.integer_type().is_some())
    }

    pub(crate) fn wants_recovery(&self) -> bool {
        self.effort > Effort::Fast && self.precisions().any(|precision| precision < Precision::Float16)
    }

    /// Whether accuracy recovery is tried on `graph`. It takes several times the model's size in memory.
    pub(crate) fn recovers(&self, graph: &Graph) -> bool {
        self.wants_recovery() && (self.needs_ranges() || self.effort == Effort::Best || !graph.is_large())
    }

    /// The nodes whose range is given. That is in the source's units, so they cannot be equalized.
    pub(crate) fn pinned_nodes(&self) -> HashSet<NodeId> {
        self.overrides.iter().filter(|rule| rule.range.is_some()).flat_map(|rule| rule.nodes.clone()).collect()
    }

    pub(crate) fn allows(&self, technique: Technique) -> bool {
        !self.without.contains(&technique)
    }
}

impl Scheme {
    /// The precision of layers that no override selects.
    pub(crate) fn precision(self) -> Precision {
        match self {
            Self::Int8 => Precision::Int8,
            Self::Int16x8 => Precision::Int16,
            Self::Dynamic => Precision::Dynamic,
            Self::WeightOnly => Precision::WeightOnly,
            Self::Float16 => Precision::Float16,
            Self::Float32 => Precision::Float32,
        }
    }
}

impl Precision {
    /// The type of its activations, unless they are floats.
    pub(crate) fn integer_type(self) -> Option<DType> {
        match self {
            Self::Int8 => Some(DType::I8),
            Self::Int16 => Some(DType::I16),
            _ => None,
        }
    }
}
