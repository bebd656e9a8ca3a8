//! Signs that an input's samples are not what the model was trained on. Nothing may be fitted to such samples.

use std::path::Path;

use itertools::Itertools;
use quantize_graph::{Error, Graph, Port, Result};
use quantize_quantizer::some_of;
use rayon::prelude::*;

use super::column::Column;
use super::image;
use super::rescaling::takes_raw_pixels;
use super::scaling::{Authority, Scaling};

const USUAL_SCALINGS: [&str; 5] = [
    "0..1                    --std 255",
    "-1..1                   --mean 127.5 --std 127.5",
    "torchvision's ImageNet  --mean 123.675,116.28,103.53 --std 58.395,57.12,57.375",
    "Caffe's ImageNet        --bgr --mean 103.939,116.779,123.68",
    "raw pixels              --std 1",
];

/// How many samples show whether arrays hold pixels.
const PROBES: usize = 8;

/// The first doubt about the samples `numbers` of the input `port`. It names no folder, since it may end up in a report.
pub(super) fn about(column: &Column, numbers: &[usize], graph: &Graph, port: &Port) -> Result<Option<Error>> {
    let about_images = column.image_scaling().and_then(|scaling| {
        let images = numbers.iter().filter_map(|&number| column.image(number)).collect_vec();
        about_images(&images, scaling, graph, port)
    });
    let about_arrays = about_scaled_arrays(column, numbers, &port.name)?;
    Ok(about_images.or(about_arrays).or(about_unscaled_arrays(column, numbers, &port.name)?))
}

fn about_images(images: &[&Path], scaling: &Scaling, graph: &Graph, port: &Port) -> Option<Error> {
    let name = &port.name;
    let is_raw = takes_raw_pixels(graph, port.value);
    if scaling.authority == Authority::Nobody && graph.ty(port.value).dtype.is_float() {
        let error = Error::data(format!("nothing says how pixels are scaled for the float input {name}"))
            .help("give the --mean and --std that the model was trained with");
        return Some(USUAL_SCALINGS.into_iter().fold(error, Error::detail));
    }
    if scaling.authority == Authority::Options && scaling.is_for_bytes() && is_raw {
        let message =
            format!("the pixels of input {name} would be scaled twice: by --mean or --std, and by the model itself");
        return Some(Error::data(message).help("leave out --mean and --std"));
    }

    let (deep, shallow): (Vec<&Path>, Vec<&Path>) = images.par_iter().copied().partition(|path| image::is_deep(path));
    let deep = file_name(deep.first()?);
    if let Some(shallow) = shallow.first() {
        let message = format!("{deep} has 16 or more bits a channel, but {} has 8", file_name(shallow));
        return Some(Error::data(message).help("save all the images with the same depth"));
    }
    if scaling.is_for_bytes() || is_raw || scaling.authority == Authority::Model {
        let message = format!("{deep} has 16 or more bits a channel, but the scaling of input {name} suits 0..255");
        return Some(Error::data(message).help(
            "save the images with 8 bits, or give a --mean and --std for their own values, as in --std 65535 for 0..1",
        ));
    }
    None
}

/// Pixels are whole numbers. Any others have probably been scaled already.
fn about_scaled_arrays(column: &Column, numbers: &[usize], name: &str) -> Result<Option<Error>> {
    for number in some_of(numbers, PROBES) {
        let values = column.values_to_scale(number)?.unwrap_or_default();
        if let Some(value) = values.into_iter().find(|&value| !is_pixel(value)) {
            let message =
                format!("--mean, --std and --bgr are for pixels, but the samples of input {name} look scaled already");
            let error = Error::data(message).detail(format!("they hold {value}"));
            return Ok(Some(error.help("leave those options out, and give arrays that hold what the model takes")));
        }
    }
    Ok(None)
}

/// Beside images, arrays that are not of uint8 are taken as scaled already. Whole numbers say otherwise.
fn about_unscaled_arrays(column: &Column, numbers: &[usize], name: &str) -> Result<Option<Error>> {
    let arrays = numbers.iter().copied().filter(|&number| column.image(number).is_none()).collect_vec();
    for number in some_of(&arrays, PROBES) {
        let values = column.values_passed_over(number)?.unwrap_or_default();
        if values.iter().all(|&value| is_pixel(value)) && values.iter().any(|&value| value > 1.0) {
            let message =
                format!("some arrays for input {name} look like pixels, but beside images they are not scaled");
            return Ok(Some(Error::data(message).help("save pixels as uint8, or give arrays that are scaled already")));
        }
    }
    Ok(None)
}

fn is_pixel(value: f32) -> bool {
    value.fract() == 0.0 && value >= 0.0
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}
