//! The stage that turns the quantized graph into bytes, and reads those back.

use std::rc::Rc;

use bytes::Bytes;
use itertools::{Itertools, izip};
use quantize_converter::{self as converter, DEFAULT_SIGNATURE, ExportOptions, ImportOptions, Module};
use quantize_graph::{Error, Graph, Result};
use quantize_quantizer::{Progress, Quantized};
use quantize_targets::{avoid_runtime_faults, check_target, narrow_inputs};

use super::Joined;
use super::open_sizes::{WITHHELD, check_written, decided_lengths};
use crate::{Input, Inspection, Job, Model, Options};

pub(super) struct Written {
    pub bytes: Bytes,
    pub inspection: Inspection,
    /// The graph that the bytes were made from, which has its traces even if they do not. It joins the checked signatures.
    pub lowered: Graph,
    /// The graph that they hold, likewise.
    pub read_back: Graph,
}

/// Takes the graph out of `quantized`, and adds what the target has to say to its warnings.
pub(super) fn write(job: &Job, joined: &Joined, quantized: &mut Quantized) -> Result<Written> {
    let Job { options, watcher, .. } = job;
    let settings = joined.settings.with_raised(&quantized.raised);
    let (mut signatures, mut withheld) = (Vec::new(), Vec::new());
    for (signature, lowered) in izip!(&joined.signatures, joined.split(&std::mem::take(&mut quantized.graph))?) {
        let mut sizes = match &signature.open_sizes {
            Some(open_sizes) => {
                open_sizes.at_each_size(&lowered, &signature.simplified, &joined.simplified, &settings)?
            }
            None => vec![lowered],
        };
        quantized.warnings.extend(narrow_inputs(&mut sizes[0], options.target())?);
        sizes.iter_mut().try_for_each(|graph| avoid_runtime_faults(graph, options.target()))?;
        let graph = sizes.remove(0);
        quantized.warnings.extend(check_target(&graph, options.target())?);
        withheld.push(sizes.drain(..WITHHELD.min(sizes.len())).collect_vec());
        signatures.push(Module { graph, at_other_sizes: sizes, ..signature.float.clone() });
    }

    watcher.begin("writing", 0);
    let bytes = Bytes::from(converter::export(&signatures, &ExportOptions { strip_traces: options.strip_traces })?);
    let (file, mut read_back) = (Model::from_bytes(bytes.clone()), Vec::new());
    for (signature, withheld) in izip!(&signatures, &withheld) {
        let model = read(&file, signature, &signature.graph).map_err(unreadable)?;
        // The summary tells them even where the file does not.
        read_back.push(Module { meanings: signature.meanings.clone(), ..model });
        for graph in withheld {
            check_written(graph, read(&file, signature, graph).map(|model| model.graph))?;
        }
    }
    watcher.advance()?;
    Ok(Written {
        bytes,
        inspection: Inspection::of(&file, &read_back.iter().collect_vec())?,
        lowered: joined.join_checked(signatures.iter().map(|signature| &signature.graph))?,
        read_back: joined.join_checked(read_back.iter().map(|signature| &signature.graph))?,
    })
}

/// Reads `signature` from the file, with its open sizes as they are in `sized`.
fn read(file: &Model, signature: &Module, sized: &Graph) -> Result<Module> {
    let ports = sized.visible_inputs().iter().filter(|_| !signature.at_other_sizes.is_empty());
    let input =
        ports.map(|port| Input { name: port.name.clone(), shape: Some(sized.shape(port.value).to_vec()) }).collect();
    let key = signature.signature_key.as_deref().unwrap_or(DEFAULT_SIGNATURE);
    let lengths = decided_lengths(sized);
    let decided_sizes = Rc::new(move |place: usize, usual| lengths.get(place).copied().unwrap_or(usual));
    let base = ImportOptions { decided_sizes: Some(decided_sizes), ..ImportOptions::default() };
    file.import_with(&Options { signature: Some(key.to_owned()), input, ..Options::default() }, base)
}

pub(crate) fn unreadable(error: Error) -> Error {
    Error {
        details: error.details,
        ..Error::internal(format!("the converted model does not read back: {}", error.message))
    }
}
