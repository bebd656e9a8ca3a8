//! Chooses a SavedModel's graph and signature, and restores its variables.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use quantize_graph::{Error, Result};
use quantize_schemas::tensorflow::{MetaGraphDef, SavedModel, TensorInfo};

use super::checkpoint::Checkpoint;
use super::debug_info::DebugInfo;
use super::frames::functionalized;
use super::interpreter::{End, Interface, Interpreter};
use super::tensor::declared;
use crate::import::source::read_file;
use crate::import::{ImportOptions, ModelSource, SignatureOutline, signatures};
use crate::{DEFAULT_SIGNATURE, Module};

/// The default one comes first.
pub(in crate::import) fn outlines(source: &ModelSource) -> Result<Vec<SignatureOutline>> {
    let saved = read(source)?;
    let meta_graph = serving_graph(&saved)?;
    let outline = |key: &str| SignatureOutline {
        key: key.to_owned(),
        inputs: meta_graph.signature_def[key].inputs.keys().cloned().collect(),
    };
    Ok(signature_keys(meta_graph).into_iter().map(outline).collect())
}

fn signature_keys(meta_graph: &MetaGraphDef) -> Vec<&str> {
    let keys = meta_graph.signature_def.keys().map(String::as_str).filter(|key| !key.starts_with("__saved_model_"));
    keys.sorted_by_key(|&key| key != DEFAULT_SIGNATURE).collect()
}

pub(in crate::import) fn import(source: &ModelSource, options: &ImportOptions<'_>) -> Result<Module> {
    let saved = read(source)?;
    let meta_graph = serving_graph(&saved)?;
    let keys = signature_keys(meta_graph);
    let import = |key: &str| convert(meta_graph, Some(key), source, options);
    let import_other = |key: &str| convert(meta_graph, Some(key), source, &options.afresh());
    let import_among_others = |key: &str| -> Result<Module> {
        let model = import(key)?;
        let others = keys.iter().copied().filter(|other| *other != key);
        Ok(Module { unread_signatures: signatures::differing(&model, others, import_other), ..model })
    };
    let choose = || format!("choose one with --signature: {}", keys.join(", "));
    match (options.signature.as_deref(), &keys[..]) {
        (None, []) if !options.outputs.is_empty() && !options.inputs.is_empty() => {
            convert(meta_graph, None, source, options)
        }
        (_, []) => Err(Error::model("the SavedModel has no signature")
            .help("save it again with tf.saved_model.save(..., signatures=...), or with Keras's model.export")),
        (Some(key), _) if keys.contains(&key) => import(key),
        (Some(key), _) => Err(Error::options(format!("the SavedModel has no signature {key}")).help(choose())),
        (None, [first, ..]) => import_among_others(first),
    }
}

/// `key` is one of the graph's, or `None` for a model with no signature, whose ends the user has named.
fn convert(
    meta_graph: &MetaGraphDef,
    key: Option<&str>,
    source: &ModelSource,
    options: &ImportOptions<'_>,
) -> Result<Module> {
    let graph = meta_graph.graph_def.as_ref().ok_or_else(|| Error::model("the SavedModel has no graph"))?;
    let graph = &*functionalized(graph);
    let interface = match key.map(|key| &meta_graph.signature_def[key]) {
        Some(signature) => {
            Interface { inputs: ends(&signature.inputs)?, outputs: ends(&signature.outputs)?, is_stated: true }
        }
        None => Interface::default(),
    };
    let usual = source.folder().map(|folder| folder.join("debug").join("saved_model_debug_info.pb"));
    let mut assigned = BTreeSet::new();
    loop {
        let mut interpreter = Interpreter::new(graph, DebugInfo::find(graph, usual.clone(), options)?, options);
        let saver = meta_graph.saver_def.as_ref();
        let fillers =
            meta_graph.signature_def.get("__saved_model_init_op").into_iter().flat_map(|it| it.outputs.values());
        let ops =
            saver.map(|saver| &*saver.restore_op_name).into_iter().chain(fillers.map(|op| &*op.name)).collect_vec();
        interpreter.restore(&ops, saver.map(|_| Checkpoint::open(source.folder())))?;
        interpreter.expect_assignments(assigned.clone());
        let found = interpreter.follow(&interface)?;
        if *found == assigned {
            return Ok(Module {
                signature_key: key.map(str::to_owned),
                assigns_variables: !assigned.is_empty(),
                ..interpreter.finish(&interface)?
            });
        }
        assigned = found.clone();
    }
}

fn read(source: &ModelSource) -> Result<SavedModel> {
    let Some(folder) = source.path.as_ref().filter(|path| path.is_dir()) else {
        return super::decode_either(source.bytes.clone(), "SavedModel", &source.name());
    };
    let binary = folder.join("saved_model.pb");
    let path = if binary.is_file() { binary } else { folder.join("saved_model.pbtxt") };
    super::decode_either(read_file(&path)?, "SavedModel", &path.display().to_string())
}

/// The graph tagged `serve`, for no particular device if there is a choice; else the only graph.
fn serving_graph(saved: &SavedModel) -> Result<&MetaGraphDef> {
    fn tags(graph: &MetaGraphDef) -> &[String] {
        graph.meta_info_def.as_ref().map_or(&[], |info| &info.tags)
    }
    let serving = saved.meta_graphs.iter().filter(|graph| tags(graph).iter().any(|tag| tag == "serve"));
    match (serving.min_by_key(|graph| tags(graph).len()), &saved.meta_graphs[..]) {
        (Some(graph), _) | (None, [graph]) => Ok(graph),
        (None, []) => Err(Error::model("the SavedModel has no graph")),
        (None, all) => {
            let known = all.iter().map(|graph| tags(graph).join("+")).join(", ");
            Err(Error::model(format!("none of the SavedModel's graphs is tagged serve; it has {known}"))
                .help("export the model for serving"))
        }
    }
}

fn ends(tensors: &BTreeMap<String, TensorInfo>) -> Result<Vec<End>> {
    let end = |(key, info): (&String, &TensorInfo)| {
        if info.name.is_empty() {
            return Err(Error::unsupported(format!("{key} is a sparse or ragged tensor, which TFLite lacks"))
                .help("export a signature of dense tensors"));
        }
        let shape = info.tensor_shape.as_ref().and_then(declared);
        Ok(End { name: key.clone(), tensor: info.name.clone(), dtype: Some(info.dtype), shape })
    };
    tensors.iter().map(end).collect()
}
