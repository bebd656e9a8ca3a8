//! Functions called on a model's tensors outside any layer: `keras.ops` in Keras 3, TensorFlow's in Keras 2.

mod math;
mod neural;
mod shapes;

use super::kind::Kind;

pub(super) const KINDS: &[&[Kind]] = &[math::KINDS, neural::KINDS, shapes::KINDS];
