//! Weights that are stored in files beside the model.

use std::collections::HashMap;
use std::path::PathBuf;

use bytes::Bytes;
use itertools::Itertools;
use prost::Message;
use quantize_graph::{Error, Result};
use quantize_schemas::onnx::{GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto};

use super::location::{folders, locate};
use crate::import::ModelSource;
use crate::import::source::read_file;

/// Finds and maps each file once.
pub(super) struct ExternalData<'a> {
    source: &'a ModelSource,
    /// By location.
    files: HashMap<String, Bytes>,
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
        if !self.files.contains_key(location) {
            self.files.insert(location.to_owned(), read_file(&locate(self.source, location)?)?);
        }
        let file = &self.files[location];
        match offset.checked_add(size) {
            Some(end) if end <= file.len() => Ok(file.slice(offset..end)),
            _ => Err(Error::model(format!("{location} is truncated: it has no {size} bytes from {offset} on"))
                .help(format!("copy or download {location} again"))),
        }
    }
}

fn entry<'t>(tensor: &'t TensorProto, key: &str) -> Option<&'t str> {
    tensor.external_data.iter().find(|entry| entry.key() == key).map(|entry| entry.value())
}

/// Every file that the model names, whether or not a conversion needs it.
pub(in crate::import) fn data_files(source: &ModelSource) -> Vec<PathBuf> {
    let Ok(model) = ModelProto::decode(source.bytes.clone()) else { return Vec::new() };
    let in_functions = model.functions.iter().flat_map(|function| &function.node).flat_map(tensors_of_node);
    let tensors = model.graph.iter().flat_map(tensors_of_graph).chain(in_functions);
    let locations = tensors.filter_map(|tensor| entry(tensor, "location")).unique();
    locations.cartesian_product(folders(source)).map(|(location, folder)| folder.join(location)).collect()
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
