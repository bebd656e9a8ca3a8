//! What `--target` and `--runtime-version` mean for the other options.

use quantize_graph::{DType, Error, Result, RuntimeVersion, Target};

use super::{IoType, Options, Scheme};

impl Options {
    pub(crate) fn target(&self) -> Target {
        self.target.map(super::Target::inner).unwrap_or_default()
    }

    pub(crate) fn runtime(&self) -> Result<Option<RuntimeVersion>> {
        self.runtime_version.as_deref().map(str::parse).transpose()
    }

    /// The integer type that float inputs and outputs take on. An NPU cannot convert floats.
    pub(crate) fn integer_io(&self) -> Option<DType> {
        let own = if self.scheme() == Scheme::Int16x8 { DType::I16 } else { DType::I8 };
        self.io.map_or((self.target().is_npu() && !self.keep_qdq).then_some(own), IoType::integer)
    }

    /// Refuses, before any work, a scheme that the target has no kernels for.
    pub(super) fn check_target(&self) -> Result<()> {
        let (target, scheme, four_bits) = (self.target(), self.scheme(), self.weight_bits == Some(4));
        let is_integer = matches!(scheme, Scheme::Int8 | Scheme::Int16x8);
        let (message, help) = match scheme {
            _ if !target.is_microcontroller() => return self.runtime().map(drop),
            _ if self.runtime_version.is_some() => (
                "TFLite Micro has no runtime versions".to_owned(),
                "leave out --runtime-version, or use --target litert",
            ),
            _ if target.is_npu() && !is_integer => (
                format!("an Ethos-U computes only on integers, and --scheme {scheme} on floats"),
                "use --scheme int8 or int16x8, or --target micro",
            ),
            _ if four_bits && (target.is_npu() || scheme != Scheme::Int8) => (
                "4-bit weights run on a microcontroller only in TFLite Micro's int8 kernels".to_owned(),
                "leave out --weight-bits, or use --target micro --scheme int8",
            ),
            Scheme::WeightOnly if !self.per_tensor => (
                "TFLite Micro would widen the weights of --scheme weight-only with only their first scale".to_owned(),
                "add --per-tensor, or use --scheme int8",
            ),
            Scheme::Dynamic | Scheme::Float16 => (
                format!("TFLite Micro has no kernels for --scheme {scheme}"),
                "use --scheme int8 or int16x8 with --data, or --scheme float32",
            ),
            _ => return Ok(()),
        };
        Err(Error::options(message).help(help))
    }
}
