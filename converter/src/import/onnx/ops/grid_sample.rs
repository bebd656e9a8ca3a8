//! GridSample.

use quantize_graph::{PadMode, Result, ValueId};

use super::Table;
use super::Translation::One;
use crate::import::builder::Builder;
use crate::import::compose::{GridSampling, sample_grid};
use crate::import::onnx::call::{Call, unsupported_mode};

pub(super) const OPS: Table = &[("GridSample", One(grid_sample))];

fn grid_sample(b: &mut Builder, call: &Call<'_>) -> Result<ValueId> {
    let border = match call.text("padding_mode", "zeros")? {
        "zeros" => PadMode::Constant(0.0),
        "border" => PadMode::Symmetric,
        other => return Err(unsupported_mode("padding_mode", other)),
    };
    let interpolates = match call.text("mode", "linear")? {
        "nearest" => false,
        "linear" | "bilinear" => true,
        other => return Err(unsupported_mode("mode", other)),
    };
    let sampling = GridSampling { border, interpolates, align_corners: call.flag("align_corners", false)? };
    sample_grid(b, call.input(0)?, call.input(1)?, sampling)
}
