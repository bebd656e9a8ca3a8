//! The types of a call's operands and results.
//!
//! A cast that changes no number is put off until something depends on it. So token ids that enter a nested float model
//! reach its Embedding as integers, and are never quantized; and bytes that are pooled as floats stay floats for the
//! convolution after that.

use quantize_graph::{Build, DType, Error, Result, ValueId};

use super::{Call, INPUT, Signal};
use crate::import::keras::argument::Edge;
use crate::import::keras::network::Body;
use crate::import::keras::version::Habit;

impl Call<'_> {
    /// The layer's own `dtype`, unless it is a float. An op's or an input's `dtype` is an ordinary option.
    pub fn integer_dtype(&self) -> Result<Option<DType>> {
        let class = &self.layer.class;
        if class == "InputLayer" || class.starts_with("ops.") || self.is_tensorflow_function() {
            return Ok(None);
        }
        match self.layer.policy() {
            Some(name) if !name.contains("float") && name != "_infer" => {
                dtype_named(name).map(Some).ok_or_else(|| unsupported_dtype(name))
            }
            _ => Ok(None),
        }
    }

    /// The integer type that the layer casts floats to on entry.
    pub(super) fn entry_dtype(&self) -> Result<Option<DType>> {
        if self.follows(Habit::CastsToIntegerDtypes) && self.flag("autocast", true)? {
            self.integer_dtype()
        } else {
            Ok(None)
        }
    }

    /// The result at `edge`, as it enters the layer.
    pub(super) fn entering(&mut self, edge: Edge) -> Result<Signal> {
        let signal = self.context.results.get(edge)?;
        match self.entry_dtype()? {
            Some(_) if !matches!(self.layer.body, Body::Leaf) => Err(self.dtype_refusal()),
            Some(dtype) if signal.dtype(self).is_float() => {
                Ok(Signal::new(self.cast(signal.value, dtype)?, signal.mask))
            }
            _ => Ok(signal),
        }
    }

    /// The type of the first argument in Keras.
    pub fn input_dtype(&mut self) -> Result<DType> {
        Ok(self.held(INPUT)?.dtype(self))
    }

    /// Says that Keras gives the result this type, which holds its numbers exactly.
    pub fn give_type(&mut self, dtype: DType) {
        self.result_dtype = Some(dtype);
    }

    /// Says that the result has the type of the first argument.
    pub fn keep_type(&mut self) -> Result<()> {
        self.result_dtype = Some(self.input_dtype()?);
        Ok(())
    }

    /// The first argument in any type that holds it, for a layer that only moves its elements.
    pub fn elements(&mut self) -> Result<ValueId> {
        self.keep_type()?;
        Ok(self.held(INPUT)?.value)
    }

    /// A layer that works in integers is right only if we did so too.
    pub(super) fn check_result_types(&self, results: &[Signal]) -> Result<()> {
        if self.entry_dtype()?.is_some() && results.iter().any(|result| result.dtype(self).is_float()) {
            return Err(self.dtype_refusal());
        }
        Ok(())
    }

    /// For a layer that casts to its `dtype` in every release, and that we compute in floats.
    pub fn refuse_integer_dtype(&self) -> Result<()> {
        if self.integer_dtype()?.is_some() { Err(self.dtype_refusal()) } else { Ok(()) }
    }

    pub(super) fn dtype_refusal(&self) -> Error {
        unsupported_dtype(self.layer.policy().unwrap_or_default())
    }
}

/// Floats of every width are computed as float32.
pub(super) fn dtype_named(name: &str) -> Option<DType> {
    let others = [DType::I64, DType::I32, DType::I16, DType::I8, DType::U8, DType::Bool];
    match name {
        "float32" | "float64" | "float16" | "bfloat16" => Some(DType::F32),
        name => others.into_iter().find(|dtype| dtype.name() == name),
    }
}

fn unsupported_dtype(name: &str) -> Error {
    Error::unsupported(format!("dtype='{name:.60}' is not supported for this layer"))
}
