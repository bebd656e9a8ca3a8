//! Weights that are stored in files beside the model.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;
use quantize_graph::{Error, Result};
use quantize_schemas::onnx::{GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto};

use crate::import::ModelSource;
use crate::import::source::read_file;

/// Maps each file once, and only from beside the model: a model must not be able to copy the user's
/// other files into its output.
pub(super) struct ExternalData<'a> {
    source: &'a ModelSource,
    files: HashMap<PathBuf, Bytes>,
}

impl<'a> ExternalData<'a> {
    pub fn new(source: &'a ModelSource) -> Self {
        Self { source, files: HashMap::new() }
    }

    /// The bytes of `tensor`, whose type says that there are `size` of them.
    pub fn read(&mut self, tensor: &TensorProto, size: usize) -> Result<Bytes> {
        let entry = |key| entry(tensor, key);
        let number = |key| {
            let parse = |text: &str| text.parse().map_err(|_| Error::model(format!("its data has the {key} {text}")));
            entry(key).map(parse).transpose()
        };
        let location = entry("location").ok_or_else(|| Error::model("its data is external, but names no file"))?;
        let offset: usize = number("offset")?.unwrap_or(0);
        if let Some(length) = number("length")?.filter(|&length| length != size && length != 0) {
            return Err(Error::model(format!("it needs {size} bytes, but has {length} in {location}")));
        }
        let path = self.locate(location)?;
        if !self.files.contains_key(&path) {
            self.files.insert(path.clone(), read_file(&path)?);
        }
        let file = &self.files[&path];
        match offset.checked_add(size) {
            Some(end) if end <= file.len() => Ok(file.slice(offset..end)),
            _ => Err(Error::model(format!("{location} is truncated: it has no {size} bytes from {offset} on"))
                .help(format!("copy or download {location} again"))),
        }
    }

    fn locate(&self, location: &str) -> Result<PathBuf> {
        let folder = self.source.folder().ok_or_else(|| {
            Error::options(format!("its data is in the file {location}, but the model was given as bytes"))
                .help("give the model's path, or save it with its weights inside")
        })?;
        let outside = || {
            Error::model(format!("its data is in {location}, which leads outside the model's folder"))
                .help("keep the model and its data in one folder, or link both to files in one folder")
        };
        if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let missing = || {
            Error::io(format!("its data is in {location}, but {} has no such file", folder.display()))
                .help(format!("copy {location} into the model's folder"))
        };
        let real = |path: &Path| path.canonicalize().map_err(|_| missing());
        let path = real(&folder.join(location))?;
        // Download caches keep a model and its data as links into one store.
        let model = self.source.path.as_deref().and_then(|model| model.canonicalize().ok());
        let store = model.as_deref().and_then(Path::parent);
        if !path.starts_with(real(folder)?) && !store.is_some_and(|store| path.starts_with(store)) {
            return Err(outside());
        }
        if path.is_file() { Ok(path) } else { Err(missing()) }
    }
}

fn entry<'t>(tensor: &'t TensorProto, key: &str) -> Option<&'t str> {
    tensor.external_data.iter().find(|entry| entry.key() == key).map(|entry| entry.value())
}

/// Every file that the model names, whether or not a conversion needs it.
pub(in crate::import) fn data_files(source: &ModelSource) -> Vec<PathBuf> {
    let (Some(folder), Ok(model)) = (source.folder(), ModelProto::decode(source.bytes.clone())) else {
        return Vec::new();
    };
    let in_functions = model.functions.iter().flat_map(|function| &function.node).flat_map(tensors_of_node);
    let tensors = model.graph.iter().flat_map(tensors_of_graph).chain(in_functions);
    tensors.filter_map(|tensor| entry(tensor, "location")).unique().map(|location| folder.join(location)).collect()
}

/// The protobuf decoder limits how deeply graphs nest.
fn tensors_of_graph(graph: &GraphProto) -> Vec<&TensorProto> {
    let sparse = graph.sparse_initializer.iter().flat_map(tensors_of_sparse);
    graph.initializer.iter().chain(sparse).chain(graph.node.iter().flat_map(tensors_of_node)).collect()
}

fn tensors_of_node(node: &NodeProto) -> impl Iterator<Item = &TensorProto> {
    node.attribute.iter().flat_map(|attribute| {
        let sparse = attribute.sparse_tensor.iter().flat_map(|sparse| tensors_of_sparse(sparse));
        let nested = attribute.g.as_deref().into_iter().flat_map(tensors_of_graph);
        attribute.t.as_deref().into_iter().chain(sparse).chain(nested)
    })
}

fn tensors_of_sparse(sparse: &SparseTensorProto) -> impl Iterator<Item = &TensorProto> {
    sparse.values.iter().chain(&sparse.indices)
}
