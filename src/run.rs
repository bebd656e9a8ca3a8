//! Runs a model on samples, and gathers its outputs.

use std::io::Cursor;
use std::path::Path;

use ndarray::ArrayViewD;
use quantize_engine::{Program, inexact_nodes};
use quantize_graph::{self as graph, Graph, Op, Result, Tensor};
use quantize_quantizer::{Progress, Samples};
use rayon::prelude::*;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::error::{counted, suggesting};
use crate::pipeline::{Loaded, Signatures, unmeasured_notices};
use crate::{Array, Job, Kernels, Number, Warning, files};

/// A name in a zip archive has a 16-bit length.
const MAX_KEY_BYTES: usize = u16::MAX as usize - ".npy".len();

/// What a model gave for a set of samples.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outputs {
    /// Each output by name, in the model's order. The first axis counts samples, in place of the batch
    /// axis if there is one. Integers are as the model gave them.
    pub arrays: Vec<(String, Array)>,
    /// What to know about these values.
    pub warnings: Vec<Warning>,
}

impl Outputs {
    /// The output `name`, with no copy. `T` must be its own type.
    pub fn view<T: Number>(&self, name: &str) -> Result<ArrayViewD<'_, T>, crate::Error> {
        let Some((_, array)) = self.arrays.iter().find(|(known, _)| known == name) else {
            let error = graph::Error::options(format!("the model has no output {name}"));
            return Err(crate::Error(suggesting(error, name, self.arrays.iter().map(|(known, _)| known.as_str()))));
        };
        array.view()
    }

    /// Writes an `.npz` file, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), crate::Error> {
        self.to_npz().and_then(|bytes| files::save(&[(path.as_ref(), &bytes[..])], &[])).map_err(crate::Error)
    }

    pub(crate) fn to_npz(&self) -> Result<Vec<u8>> {
        if let Some((name, _)) = self.arrays.iter().find(|(name, _)| name.len() > MAX_KEY_BYTES) {
            let (start, length) = (String::from_iter(name.chars().take(40)), name.len());
            let message = format!("the name of output {start}… has {length} bytes, and an .npz takes {MAX_KEY_BYTES}");
            return Err(graph::Error::unsupported(message).help("give it a shorter one in the source model"));
        }
        let write = || {
            let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
            let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
            for (name, array) in &self.arrays {
                archive.start_file(format!("{name}.npy"), stored)?;
                array.write_npy(&mut archive)?;
            }
            archive.finish().map(Cursor::into_inner)
        };
        write().map_err(|error| {
            graph::Error::io(format!("cannot store the outputs: {error}"))
                .help("choose outputs of distinct names with --output")
        })
    }
}

pub(crate) fn run(job: &Job, kernels: Kernels) -> Result<Outputs> {
    job.watcher.begin("reading the model", 0);
    let Loaded { model, mut samples, mut warnings, .. } = Loaded::new(&mut Signatures::of(job, None)?.open_first()?)?;
    let graph = model.graph;
    check_runnable(&graph)?;
    warnings.extend(unmeasured_notices(&graph));
    warnings.extend(inexact(&graph, kernels));
    warnings.extend(samples.order_notice());

    samples.carry_states(&graph, kernels.inner())?;
    let program = Program::new(&graph, kernels.inner())?;
    job.watcher.begin("running", samples.count());
    let runs = (0..samples.count()).into_par_iter().map_init(
        || program.session(),
        |session, index| {
            let outputs = session.run(&samples.get(index)?)?;
            job.watcher.advance().map(|()| outputs)
        },
    );
    let runs: Vec<Vec<Tensor>> = runs.collect::<Result<_>>()?;

    let stack = |(index, port): (usize, &graph::Port)| {
        let ty = graph.ty(port.value);
        let shape = match ty.shape.split_first() {
            Some((&batch, rest)) if batch == samples.batch() => [&[samples.len()], rest].concat(),
            _ => [&[runs.len()], &ty.shape[..]].concat(),
        };
        let mut bytes = runs.iter().map(|run| &run[index].bytes()[..]).collect::<Vec<_>>().concat();
        // The last batch may have been filled up.
        bytes.truncate(shape.iter().product::<usize>() * ty.dtype.size());
        Ok((port.name.clone(), Array::of(ty.dtype, shape, bytes)?))
    };
    let arrays = graph.visible_outputs().iter().enumerate().map(stack).collect::<Result<_>>()?;
    Ok(Outputs { arrays, warnings: Warning::all(warnings) })
}

fn check_runnable(graph: &Graph) -> Result<()> {
    let fault = graph.nodes().find_map(|node| match &node.op {
        Op::Custom(custom) => Some((node, format!("only the app has a kernel for the custom op {}", custom.name))),
        Op::Count { .. } => {
            Some((node, "the model decides a length as it runs, and the engine has fixed ones".to_owned()))
        }
        _ => None,
    });
    let help = "run the converted model in LiteRT";
    fault.map_or(Ok(()), |(node, message)| Err(graph::Error::unsupported(message).at(&node.trace).help(help)))
}

fn inexact(graph: &Graph, kernels: Kernels) -> Option<graph::Warning> {
    let nodes = inexact_nodes(graph, kernels.inner());
    let message =
        format!("the exact arithmetic of {} is not reproduced for --kernels {kernels}", counted(nodes.len(), "op"));
    let lines = nodes.iter().map(|node| format!("{}  {}", node.op.name(), node.trace.label()));
    (!nodes.is_empty()).then(|| {
        graph::Warning::new(message).listing(lines).help("expect outputs to differ slightly from the runtime's")
    })
}
