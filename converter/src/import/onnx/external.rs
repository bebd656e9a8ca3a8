//! Weights that are stored in files beside the model.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use quantize_graph::{Error, Result};
use quantize_schemas::onnx::TensorProto;

use crate::import::source::read_file;

/// Maps each file once, and only from the model's own folder: a model must not be able to copy the
/// user's other files into its output.
pub(super) struct ExternalData<'a> {
    folder: Option<&'a Path>,
    files: HashMap<PathBuf, Bytes>,
}

impl<'a> ExternalData<'a> {
    pub fn new(folder: Option<&'a Path>) -> Self {
        Self { folder, files: HashMap::new() }
    }

    /// The bytes of `tensor`, whose type says that there are `size` of them.
    pub fn read(&mut self, tensor: &TensorProto, size: usize) -> Result<Bytes> {
        let entry = |key| tensor.external_data.iter().find(|entry| entry.key() == key).map(|entry| entry.value());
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
        let folder = self.folder.ok_or_else(|| {
            Error::options(format!("its data is in the file {location}, but the model was given as bytes"))
                .help("give the model's path, or save it with its weights inside")
        })?;
        let outside = || {
            Error::model(format!("its data is in {location}, which leads outside the model's folder"))
                .help("keep the model and its data in one folder, as real files rather than links")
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
        if !path.starts_with(real(folder)?) {
            return Err(outside());
        }
        if path.is_file() { Ok(path) } else { Err(missing()) }
    }
}
