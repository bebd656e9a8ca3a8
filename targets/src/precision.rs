//! The precisions that a layer can have.

use quantize_graph::{DType, Node};

/// Constants with fewer elements are not worth a DEQUANTIZE of their own, unless they are weights.
pub const WORTH_SHRINKING: usize = 1024;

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

impl Precision {
    /// The type of its activations, unless they are floats.
    pub fn integer_type(self) -> Option<DType> {
        match self {
            Self::Int8 => Some(DType::I8),
            Self::Int16 => Some(DType::I16),
            Self::Dynamic | Self::WeightOnly | Self::Float16 | Self::Float32 => None,
        }
    }
}

/// What is asked of a graph's layers. It is settled before they are expanded, since the best form of an op depends on it.
pub struct Precisions<'a> {
    /// That of the layers which nothing singles out.
    pub usual: Precision,
    /// Whether any layer has integer activations.
    pub has_integers: bool,
    pub of: &'a dyn Fn(&Node) -> Precision,
    /// Whether a layer's integer weights are to have eight bits, and a scale for each channel.
    pub has_fine_weights: &'a dyn Fn(&Node) -> bool,
}

impl Precisions<'_> {
    pub(crate) fn is_integer(&self, node: &Node) -> bool {
        (self.of)(node).integer_type().is_some()
    }
}
