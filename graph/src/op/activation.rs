//! The clamps that ops apply to their own results.

use crate::{Binary, Op};

/// A clamp that an op applies to its own output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    #[default]
    None,
    Relu,
    Relu6,
    ReluN1To1,
}

impl Activation {
    pub fn bounds(self) -> (f32, f32) {
        match self {
            Self::None => (f32::NEG_INFINITY, f32::INFINITY),
            Self::Relu => (0.0, f32::INFINITY),
            Self::Relu6 => (0.0, 6.0),
            Self::ReluN1To1 => (-1.0, 1.0),
        }
    }

    pub fn with_bounds(min: f32, max: f32) -> Option<Self> {
        [Self::None, Self::Relu, Self::Relu6, Self::ReluN1To1].into_iter().find(|known| known.bounds() == (min, max))
    }
}

impl Op {
    pub fn binary(kind: Binary) -> Self {
        Self::Binary { kind, activation: Activation::None }
    }

    /// The clamp that this op applies to its own output, if it is able to apply one.
    pub fn activation(&self) -> Option<Activation> {
        self.clone().activation_mut().copied()
    }

    pub fn with_activation(&self, activation: Activation) -> Option<Self> {
        let mut op = self.clone();
        *op.activation_mut()? = activation;
        Some(op)
    }

    fn activation_mut(&mut self) -> Option<&mut Activation> {
        match self {
            Self::Conv2d { activation, .. }
            | Self::DepthwiseConv2d { activation, .. }
            | Self::TransposeConv { activation, .. }
            | Self::FullyConnected { activation }
            | Self::Pool { activation, .. } => Some(activation),
            Self::Binary { kind, activation } if kind.can_fuse() => Some(activation),
            _ => None,
        }
    }
}
