//! Reads `.keras` and `.h5` files, of Keras 2 and 3, without running any of their code.
//!
//! [`file`] finds a model's config and weights, and [`network`] parses the config into layers. [`plan`]
//! flattens nested models into one list of calls, which [`walk`] hands to [`layers`] and [`ops`].
//! [`version`] holds all that differs between releases.

mod argument;
mod call;
mod file;
mod kind;
mod layers;
mod lora;
mod network;
mod ops;
mod output_order;
mod plan;
mod recorded;
mod results;
mod version;
mod walk;

#[cfg(test)]
pub(crate) use kind::supported_ops;
use quantize_graph::Result;

use super::{ImportOptions, ModelSource};
use crate::Module;

const EXPORT_ADVICE: &str = "export a SavedModel with model.export(\"folder\"), and convert that folder";

pub(super) fn import(source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    let network = file::read(source)?;
    let plan = plan::Plan::of(&network)?;
    walk::import(&network, &plan, options).map(Module::new)
}
