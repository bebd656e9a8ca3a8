//! Fits a model to the app that will call it: what it is fed, what it gives, and the metadata that says so.

mod class_names;
mod inputs;
mod task;

use quantize_converter::Module;
use quantize_graph::{DType, Result, Warning};
use quantize_quantizer::Selector;

use crate::Options;
use crate::samples::SampleSet;

/// Gives a model that has just been imported the ends that the options ask for.
pub(crate) fn adapt(model: &mut Module, options: &Options) -> Result<()> {
    inputs::adapt(model, options)?;
    options.task.map_or(Ok(()), |task| task::adapt_outputs(model, task))
}

/// What tells the statistics of an adapted model from those of the same file as it is.
pub(crate) fn mark(options: &Options) -> String {
    let Options { mean, std, bgr, task, .. } = options;
    if options.takes_raw_input() {
        format!("+raw{mean:?}{std:?}{bgr}{}", task.map(|it| it.to_string()).unwrap_or_default()).replace(' ', "")
    } else {
        String::new()
    }
}

/// Completes the meanings of a simplified model, and stores them if it is to have metadata.
pub(crate) fn describe(model: &mut Module, samples: [Option<&SampleSet>; 2], options: &Options) -> Result<()> {
    options.task.map_or(Ok(()), |task| task::assign_roles(model, task))?;
    class_names::assign(model, samples, options)?;
    if gets_metadata(model, options) {
        model.store_meanings(options.integer_io().is_some());
    }
    Ok(())
}

fn gets_metadata(model: &Module, options: &Options) -> bool {
    model.has_metadata() || options.takes_raw_input() || options.class_names.is_some()
}

/// An app that goes by metadata copies pixels into a uint8 input, whatever its scale. So that scale must be the pixels' own.
pub(crate) fn pin_pixel_ranges(model: &Module, options: &Options, warnings: &mut Vec<Warning>) -> Vec<Selector> {
    let mut selectors = Vec::new();
    let is_meant = options.integer_io() == Some(DType::U8) && gets_metadata(model, options);
    let images = model
        .graph
        .inputs()
        .iter()
        .zip(&model.meanings.inputs)
        .filter(|(port, _)| is_meant && model.graph.ty(port.value).dtype.is_float());
    for (port, pixels) in images.filter_map(|(port, pixels)| Some((port, pixels.as_ref()?))) {
        match inputs::range_of(pixels) {
            range @ Some(_) => selectors.push(Selector { name: Some(port.name.clone()), range, ..Selector::default() }),
            None => warnings.push(
                Warning::new(format!(
                    "no one scale makes the bytes of input {} its pixels, as MediaPipe takes them to be",
                    port.name
                ))
                .help("use --raw-input"),
            ),
        }
    }
    selectors
}
