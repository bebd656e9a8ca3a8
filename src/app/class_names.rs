//! The names of classes: from a file, from the source's metadata, or from the samples' subfolders.

use std::io::Read;
use std::path::Path;

use itertools::Itertools;
use quantize_converter::{Module, Role};
use quantize_graph::{Error, Graph, Op, Port, Result};

use crate::error::cannot_read;
use crate::files::open_text;
use crate::samples::SampleSet;
use crate::{Options, Task};

const MAX_BYTES: u64 = 16 << 20;

pub(super) fn assign(model: &mut Module, samples: [Option<&SampleSet>; 2], options: &Options) -> Result<()> {
    let (graph, meanings) = (&model.graph, &mut model.meanings.outputs);
    let given = options
        .class_names
        .as_deref()
        .map(|path| read(path).map_err(|error| error.context(path.display())))
        .transpose()?;
    if given.is_none() && options.task != Some(Task::Classification) {
        return Ok(());
    }
    meanings.resize(graph.visible_outputs().len(), Default::default());
    let counts = graph
        .visible_outputs()
        .iter()
        .zip(&*meanings)
        .map(|(port, meaning)| class_counts(graph, port, meaning.role))
        .collect_vec();
    if let Some(names) = given.as_ref().filter(|names| !counts.concat().contains(&names.len())) {
        let scored = counts.concat().into_iter().unique().join(" or ");
        let scored = if scored.is_empty() {
            "no output has classes".to_owned()
        } else {
            format!("the model has {scored} classes")
        };
        return Err(Error::options(format!("--class-names lists {} names, but {scored}", names.len()))
            .help("give one name a line for each class, in the model's order, with no heading"));
    }
    for ((meaning, counts), port) in meanings.iter_mut().zip(counts).zip(graph.visible_outputs()) {
        let of_subfolders = || samples.iter().flatten().find_map(|samples| samples.class_names(counts[0]));
        let names = given.clone().or_else(|| meaning.class_names.is_empty().then(of_subfolders)?);
        if let Some(names) = names.filter(|names| counts.contains(&names.len())) {
            meaning.role = meaning.role.or(detected_classes(graph, port).map(|_| Role::Classes));
            meaning.class_names = names;
        }
    }
    Ok(())
}

/// How many classes an SSD's post-processing chooses among, if `port` has its choices.
fn detected_classes(graph: &Graph, port: &Port) -> Option<usize> {
    let maker = graph.producer(port.value)?;
    if let Op::Detect(detection) = &maker.op {
        (maker.outputs[1] == port.value).then_some(detection.classes)
    } else {
        None
    }
}

/// How many classes an output may be about.
fn class_counts(graph: &Graph, port: &Port, role: Option<Role>) -> Vec<usize> {
    let (maker, shape) = (graph.producer(port.value), graph.shape(port.value));
    match (maker.map(|maker| &maker.op), role) {
        (Some(Op::Detect(_)), _) => Vec::from_iter(detected_classes(graph, port)),
        (_, Some(Role::Embedding | Role::Boxes | Role::Count)) => Vec::new(),
        (_, Some(_)) => Vec::from_iter(shape.last().copied()),
        (_, None) => shape.last().into_iter().chain(shape.get(1)).copied().collect(),
    }
}

fn read(path: &Path) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    open_text(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| cannot_read(path, error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::options(format!("it has over {} MiB", MAX_BYTES >> 20))
            .help("give a text file with one name a line"));
    }
    let text = String::from_utf8(bytes).map_err(|_| Error::options("it is not UTF-8 text").help("save it as UTF-8"))?;
    Ok(text.trim_end().replace("\r\n", "\n").split(['\n', '\r']).map(|name| name.trim().to_owned()).collect())
}
