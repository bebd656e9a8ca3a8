//! The precisions that a layer can be raised to.

use quantize_targets::Floats;

use super::Aim;
use crate::{Precision, Selector, Settings};

/// One way for a layer to compute.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rung {
    pub precision: Precision,
    /// Whether it gives eight bits to weights that the scheme gives four.
    pub widens_weights: bool,
}

impl Rung {
    pub fn selector(self, name: &str) -> Selector {
        Selector::raising(name, self.precision, self.widens_weights)
    }
}

/// Those above the scheme, from the lowest on. Unasked, a model for integer hardware gets no float.
pub(super) fn ladder(settings: &Settings, aim: Aim) -> Vec<Rung> {
    use Precision::{Dynamic, Float16, Float32, Int16};
    let target = settings.target;
    let precisions: &[Precision] = match target.floats {
        floats if aim == Aim::Mended && (settings.io.is_some() || floats != Floats::Fast) => &[Int16],
        Floats::Fast if target.is_gpu() => &[Float16, Float32],
        Floats::Fast if target.has_float16_weights() => &[Int16, Dynamic, Float16, Float32],
        Floats::Fast => &[Float32],
        Floats::Slow => &[Int16, Float32],
        Floats::Unaccelerated => &[Int16],
    };
    above_scheme(settings, precisions)
}

pub(super) fn above_scheme(settings: &Settings, precisions: &[Precision]) -> Vec<Rung> {
    let usual = settings.scheme.precision();
    let higher = precisions.iter().copied().filter(|&precision| precision > usual);
    let rung =
        |precision| Rung { precision, widens_weights: settings.four_bit_weights && precision < Precision::Float16 };
    settings.four_bit_weights.then_some(usual).into_iter().chain(higher).map(rung).collect()
}
