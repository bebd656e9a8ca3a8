//! Loops that the compiler vectorizes, shared by the float and the integer kernels.

mod bilinear;
mod broadcast;
mod fold;

pub(crate) use bilinear::Bilinear;
pub(crate) use broadcast::pairwise;
pub(crate) use fold::Folding;
