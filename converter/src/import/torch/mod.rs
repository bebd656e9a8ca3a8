//! Reads the `.pt2` archives of `torch.export.save`, with no PyTorch and no unpickling.
//!
//! `package` opens the archive, `interface` decides where the model starts and ends, `walk` visits the nodes between, and
//! `ops` translates each of them. An export may write in place, and through views: `memory` turns that into plain values.

mod call;
mod expression;
mod interface;
mod memory;
mod ops;
mod package;
mod schema;
mod sizes;
mod trace;
mod tree;
mod view;
mod walk;
mod weights;

use std::collections::BTreeSet;

use itertools::Itertools;
#[cfg(test)]
pub(crate) use ops::supported_ops;
pub(super) use package::{is_own_archive, needs_export};
use quantize_graph::{Error, Result};

use self::interface::Outcome;
use self::package::Package;
use self::schema::{Argument, Node};
use super::{ImportOptions, ModelSource};
use crate::Module;

pub(super) fn import(source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    if let Some(key) = &options.signature {
        return Err(Error::options(format!("--signature names {key}, but a .pt2 archive has no signatures"))
            .help("leave --signature out"));
    }
    let (package, program) = Package::open(source)?;
    let mut weights = weights::Weights::new(package)?;
    let inputs = sizes::Inputs::choose(&program, options)?;
    // A buffer is a constant, unless the model turns out to write to it.
    let mut states = BTreeSet::new();
    loop {
        match interface::import(&program, &mut weights, &inputs, &states, options)? {
            Outcome::Imported(module) => return Ok(*module),
            Outcome::Writes(buffers) => states.extend(buffers),
        }
    }
}

/// The op and the results of each node. The rest of an archive has addresses, and a random id.
pub fn pytorch_outline(source: &ModelSource) -> Result<String> {
    let (_, program) = Package::open(source)?;
    let line = |node: &Node| format!("{} {}\n", node.target, node.results().filter_map(Argument::name).join(" "));
    Ok(program.graph_module.graph.nodes.iter().map(line).collect())
}
