//! Tensors, and the masks that travel with them.

use quantize_graph::{Error, Result, ValueId};

/// A tensor as it passes between layers.
#[derive(Clone, Copy, Debug)]
pub(in crate::import::keras) struct Signal {
    pub value: ValueId,
    pub mask: Mask,
}

impl Signal {
    pub fn unmasked(value: ValueId) -> Self {
        Self { value, mask: Mask::None }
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
