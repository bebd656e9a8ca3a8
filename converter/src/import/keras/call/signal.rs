//! Tensors, and the masks that travel with them.

use quantize_graph::{Build, DType, Error, Result, ValueId};

/// A tensor as it passes between layers.
#[derive(Clone, Copy, Debug)]
pub(in crate::import::keras) struct Signal {
    pub value: ValueId,
    pub mask: Mask,
    /// Its type in Keras, where `value` may hold the same numbers in another.
    pub seen_as: Option<DType>,
}

impl Signal {
    pub fn new(value: ValueId, mask: Mask) -> Self {
        Self { value, mask, seen_as: None }
    }

    pub fn unmasked(value: ValueId) -> Self {
        Self::new(value, Mask::None)
    }

    /// Its type in Keras.
    pub fn dtype(self, b: &impl Build) -> DType {
        self.seen_as.unwrap_or_else(|| b.dtype_of(self.value))
    }

    /// Its value in that type.
    pub fn typed(self, b: &mut impl Build) -> Result<ValueId> {
        b.cast(self.value, self.dtype(b))
    }
}

/// Which steps of a sequence count, as Embedding and Masking layers say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::import::keras) enum Mask {
    None,
    Known(ValueId),
    /// There may be one. A layer that would use it is refused.
    Unknown,
}

impl Mask {
    pub fn obscured(self) -> Self {
        if self == Self::None { self } else { Self::Unknown }
    }

    pub fn known(self) -> Result<Option<ValueId>> {
        match self {
            Self::None => Ok(None),
            Self::Known(mask) => Ok(Some(mask)),
            Self::Unknown => Err(Error::unsupported("its mask cannot be followed through the layers before it")),
        }
    }

    pub fn refuse(self) -> Result<()> {
        if self == Self::None { Ok(()) } else { Err(Error::unsupported("a masked input is not supported")) }
    }
}
