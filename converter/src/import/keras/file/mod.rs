//! Finds the config and the weights in each of Keras's file formats.

mod archive;
mod hdf5;
mod legacy;

pub(super) use hdf5::Dataset;
use quantize_graph::{Error, Result};

use super::network::Network;
use crate::import::ModelSource;

pub(super) fn read(source: &ModelSource) -> Result<Network> {
    if source.bytes.starts_with(b"\x89HDF") { legacy::read(source) } else { archive::read(source) }
}

fn weights_only(source: &ModelSource) -> Error {
    Error::model(format!("{} holds only weights, and no model to put them in", source.name()))
        .help("build the model in Keras, load the weights, and save it whole with model.save(\"model.keras\")")
}
