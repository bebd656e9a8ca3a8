//! What a source remembers of its training data, beyond what its graph holds.

use crate::Tensor;

/// A batch norm that the source spells out as arithmetic, so that importing folds its statistics away.
#[derive(Clone, Debug)]
pub struct SpelledOutNorm {
    /// The source name of the product whose first operand is what it normalizes.
    pub product: String,
    /// Both broadcast against that operand.
    pub mean: Tensor,
    pub variance: Tensor,
}
