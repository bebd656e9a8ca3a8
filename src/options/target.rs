//! What `--target` and `--runtime-version` mean for the other options.

use quantize_graph::{DType, Error, Result};
use quantize_targets::{Floats, Profile};

use super::{IoType, Options, Scheme, Target};

impl Options {
    /// Of options that have been checked.
    pub(crate) fn target(&self) -> Profile {
        let release = self.runtime_version.as_deref().and_then(|release| release.parse().ok());
        release.and_then(|release| self.newest_target().back_to(release)).unwrap_or(self.newest_target())
    }

    fn newest_target(&self) -> Profile {
        match self.target {
            None | Some(Target::LiteRt) => Profile::LITERT,
            Some(Target::Gpu) => Profile::GPU,
            Some(Target::Micro) => Profile::MICRO,
            Some(Target::EthosU55) => Profile::ETHOS_U55,
            Some(Target::EthosU85) => Profile::ETHOS_U85,
        }
    }

    /// The integer type that float inputs and outputs take on. An NPU cannot convert floats.
    pub(crate) fn integer_io(&self) -> Option<DType> {
        let own = if self.scheme() == Scheme::Int16x8 { DType::I16 } else { DType::I8 };
        self.io
            .map_or((self.target().floats == Floats::Unaccelerated && !self.keep_qdq).then_some(own), IoType::integer)
    }

    /// Refuses, before any work, a scheme that the target has no kernels for.
    pub(super) fn check_target(&self) -> Result<()> {
        let (target, scheme, four_bits) = (self.newest_target(), self.scheme(), self.has_four_bit_weights());
        let release = self.runtime_version.as_deref().map(str::parse).transpose()?;
        let activations = match scheme {
            Scheme::Int8 => DType::I8,
            Scheme::Int16x8 => DType::I16,
            _ => DType::F32,
        };
        let runtime = target.runtime_name();
        let (message, help) = match scheme {
            _ if release.is_some_and(|release| target.back_to(release).is_none()) => {
                (format!("{runtime} has no runtime versions"), "leave out --runtime-version, or use --target litert")
            }
            _ if target.floats == Floats::Unaccelerated && activations == DType::F32 => (
                format!("an Ethos-U computes only on integers, and --scheme {scheme} on floats"),
                "use --scheme int8 or int16x8, or --target micro",
            ),
            _ if target.is_gpu()
                && (four_bits
                    || self.integer_io() == Some(DType::I16)
                    || matches!(scheme, Scheme::Int16x8 | Scheme::WeightOnly)) =>
            {
                (
                    "the GPU takes no 4-bit weights, no int16, and no weights that a DEQUANTIZE widens from integers"
                        .to_owned(),
                    "use --scheme dynamic, whose 8-bit weights the GPU widens itself, or --scheme float16 or int8",
                )
            }
            _ if four_bits && !target.has_four_bit_weights(activations) => (
                "4-bit weights run on a microcontroller only in TFLite Micro's int8 kernels".to_owned(),
                "leave out --weight-bits, or use --target micro --scheme int8",
            ),
            Scheme::WeightOnly if !self.per_tensor && !target.widens_channel_scales() => (
                format!("{runtime} would widen the weights of --scheme weight-only with only their first scale"),
                "add --per-tensor, or use --scheme int8",
            ),
            Scheme::Dynamic if target.has_hybrid_kernels() => return Ok(()),
            Scheme::Float16 if target.has_float16_weights() => return Ok(()),
            Scheme::Dynamic | Scheme::Float16 => (
                format!("{runtime} has no kernels for --scheme {scheme}"),
                "use --scheme int8 or int16x8 with --data, or --scheme float32",
            ),
            _ => return Ok(()),
        };
        Err(Error::options(message).help(help))
    }
}
