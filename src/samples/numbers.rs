//! Arrays to and from `ndarray`.

use bytemuck::{CheckedBitPattern, NoUninit};
use bytes::Bytes;
use ndarray::{ArrayBase, ArrayViewD, Data, Dimension};
use quantize_graph::Error;

use super::Array;
use super::element::Element;

/// An element of an [`Array`]: `bool`, an integer of 8 to 64 bits, `f32`, `f64`, or the `f16` of the `half` crate.
pub trait Number: sealed::Named {}

mod sealed {
    pub trait Named: super::NoUninit + super::CheckedBitPattern + Send {
        /// NumPy's name for it.
        const DTYPE: &'static str;
    }
}

macro_rules! numbers {
    ($($number:ty => $dtype:literal),*) => {$(
        impl Number for $number {}
        impl sealed::Named for $number {
            const DTYPE: &'static str = $dtype;
        }
    )*};
}

numbers! {
    bool => "bool", half::f16 => "float16", f32 => "float32", f64 => "float64",
    i8 => "int8", i16 => "int16", i32 => "int32", i64 => "int64",
    u8 => "uint8", u16 => "uint16", u32 => "uint32", u64 => "uint64"
}

struct Elements<T>(Vec<T>);

impl<T: NoUninit> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// Copies the elements in the order of their indices, however they lie in memory.
impl<T: Number, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Array {
    fn from(array: &ArrayBase<S, D>) -> Self {
        let elements = array.as_slice().map_or_else(|| array.iter().copied().collect(), <[T]>::to_vec);
        let element = Element::parse(T::DTYPE).expect("NumPy has every such type");
        Self::of_aligned(element, array.shape().to_vec(), Bytes::from_owner(Elements(elements)))
    }
}

impl<T: Number, S: Data<Elem = T>, D: Dimension> From<ArrayBase<S, D>> for Array {
    fn from(array: ArrayBase<S, D>) -> Self {
        Self::from(&array)
    }
}

impl Array {
    /// The elements where they are, with no copy. `T` must be their own type, which [`Array::dtype`] names.
    pub fn view<T: Number>(&self) -> Result<ArrayViewD<'_, T>, crate::Error> {
        if self.dtype() != T::DTYPE {
            let error = Error::data(format!("the array holds {}, not {}", self.dtype(), T::DTYPE));
            return Err(crate::Error(error.help("view it as its own type, or cast it with `to_f32`")));
        }
        let elements =
            if self.bytes().is_empty() { Ok(&[][..]) } else { bytemuck::checked::try_cast_slice(self.bytes()) };
        let elements =
            elements.map_err(|_| crate::Error(Error::data("the array holds booleans other than 0 and 1")))?;
        ArrayViewD::from_shape(self.shape(), elements).map_err(|fault| crate::Error(Error::data(fault.to_string())))
    }
}
