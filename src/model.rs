//! A model as the caller gives it, and its way into a graph.

use std::fmt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use quantize_converter::{
    self as converter, Dimension, Format, ImportOptions, InputSpec, InputValue, ModelSource, SignatureOutline,
};
use quantize_graph::{Graph, Result};
use quantize_targets::RuntimeVersion;
use walkdir::WalkDir;

use crate::samples::Catalog;
use crate::{Error, Options, app, states};

/// A SavedModel, frozen graph, or PyTorch `.pt2`, `.tflite`, Keras or ONNX model. The format is told from the content.
#[derive(Clone)]
pub struct Model(ModelSource);

impl Model {
    /// Opens a file or a folder. A file is mapped into memory, and must not change while in use.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        ModelSource::open(path.as_ref()).map(Self).map_err(Error)
    }

    /// Takes the content of a model that is one file.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self(ModelSource::from_bytes(Bytes::from_owner(bytes)))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The files and folders that it consists of.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        self.0.path.iter().cloned().chain(converter::companions(&self.0)).collect()
    }

    pub(crate) fn name(&self) -> String {
        self.path().map_or("the model".into(), |path| path.display().to_string())
    }

    pub(crate) fn format(&self) -> Result<Format> {
        Format::of(&self.0)
    }

    /// The oldest LiteRT that runs it, if it is a `.tflite` that holds `graph`. Other converters may state too old a one.
    pub(crate) fn oldest_release(&self, graph: &Graph) -> Result<Option<RuntimeVersion>> {
        let needed = (self.format()? == Format::TfLite).then(|| RuntimeVersion::needed_for(graph));
        Ok(needed.map(|needed| converter::stated_release(&self.0).map_or(needed, |stated| stated.max(needed))))
    }

    /// The content of the file that holds its graph. Of a `.pt2`, the part that is the same in every export.
    pub(crate) fn graph_file(&self) -> Bytes {
        if let Some(Ok(outline)) =
            matches!(self.format(), Ok(Format::PyTorch)).then(|| converter::pytorch_outline(&self.0))
        {
            return outline.into();
        }
        let names = ["saved_model.pb", "saved_model.pbtxt", "config.json"];
        let in_folder =
            self.path().and_then(|folder| names.iter().find_map(|name| std::fs::read(folder.join(name)).ok()));
        in_folder.map_or_else(|| self.0.bytes.clone(), Bytes::from)
    }

    /// Bytes on disk, of all the files that hold its graph and its weights.
    pub(crate) fn size(&self) -> u64 {
        let size_of_rest = match (self.path(), self.format()) {
            (Some(folder), _) if folder.is_dir() => folder_size(folder),
            (Some(file), Ok(Format::SavedModel)) => folder_size(&file.with_file_name("variables")),
            (Some(_), Ok(Format::Onnx)) => converter::companions(&self.0).iter().map(|path| file_size(path)).sum(),
            _ => 0,
        };
        self.0.bytes.len() as u64 + size_of_rest
    }

    /// Reads the model as it is, with unknown input sizes taken from `samples`.
    pub(crate) fn import(&self, options: &Options, samples: &Catalog) -> Result<converter::Module> {
        self.import_with(
            options,
            ImportOptions {
                shape_hint: Some(&|name, declared| samples.shape_hint(name, declared)),
                ..ImportOptions::default()
            },
        )
    }

    /// Likewise, with what `base` says of sizes. Its own overrule those of `options`.
    pub(crate) fn import_with(&self, options: &Options, base: ImportOptions<'_>) -> Result<converter::Module> {
        let size = |size: &crate::Size| (Dimension::from(size.dimension.as_str()), size.values[0]);
        let spec = |input: &crate::Input| InputSpec { name: input.name.clone(), shape: input.shape.clone() };
        let value = |value: &crate::Value| InputValue { name: value.name.clone(), numbers: value.numbers.clone() };
        let import_options = ImportOptions {
            inputs: options.input.iter().map(spec).collect(),
            outputs: options.output.clone(),
            values: options.value.iter().map(value).collect(),
            signature: options.signature.clone(),
            debug_info: options.debug_info.clone(),
            sizes: options.size.iter().map(size).chain(base.sizes.iter().cloned()).collect(),
            ..base
        };
        let mut model = converter::import(&self.0, &import_options)?;
        states::declare(&mut model.graph, options)?;
        app::adapt(&mut model, options).map(|()| model)
    }

    pub(crate) fn signatures(&self) -> Result<Vec<SignatureOutline>> {
        converter::signatures_of(&self.0)
    }

    /// Makes an imported graph fit to describe or measure: a `.tflite` stays op for op, and any other is as it would be
    /// converted.
    pub(crate) fn tidy(&self, graph: &mut Graph) -> Result<()> {
        if self.format()? != Format::TfLite {
            quantize_passes::simplify(graph, &Default::default())?;
        }
        Ok(())
    }
}

fn folder_size(folder: &Path) -> u64 {
    WalkDir::new(folder).into_iter().flatten().map(|entry| file_size(entry.path())).sum()
}

fn file_size(path: &Path) -> u64 {
    path.metadata().ok().filter(|file| file.is_file()).map_or(0, |file| file.len())
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.name()).finish()
    }
}
