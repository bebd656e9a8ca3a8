//! What a conversion gives.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use quantize_converter::CArray;
use quantize_graph::Result;

use crate::{Report, files};

/// A model that quantization ruins, and that could not be mended or was not to be.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refusal {
    /// Names the layers at fault, and the remedies.
    pub error: crate::Error,
    /// Of the model that is not given.
    pub report: Box<Report>,
}

/// A converted model, and what is known about it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversion {
    /// What the conversion did, and what it cost in accuracy.
    pub report: Report,
    pub(super) model: Bytes,
    pub(super) recipe: String,
    pub(super) inputs: Vec<PathBuf>,
}

impl Conversion {
    /// Puts a conversion together again, as after its parts were sent to another process.
    #[doc(hidden)]
    pub fn from_parts(model: Vec<u8>, report: Report, recipe: String) -> Self {
        Self { report, model: model.into(), recipe, inputs: Vec::new() }
    }

    /// The content of the `.tflite` file.
    pub fn model(&self) -> &[u8] {
        &self.model
    }

    /// The text of a recipe that gives the same model from the same samples, without searching again.
    pub fn recipe(&self) -> &str {
        &self.recipe
    }

    /// Writes the model whole or not at all, and never over a file that the job read.
    ///
    /// A path that ends in `.cc`, `.cpp` or `.c` gets the model as a C array, and a header beside it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), crate::Error> {
        let mut staged = files::Staged::default();
        let mut stage = |(path, bytes): (PathBuf, Cow<'_, [u8]>)| {
            files::check_destination(&path, &self.inputs).and_then(|()| staged.add(&path, &bytes))
        };
        let result = self.files(path.as_ref()).and_then(|files| files.into_iter().try_for_each(&mut stage));
        result.and_then(|()| staged.commit()).map_err(crate::Error)
    }

    /// The files that saving to `path` writes.
    pub(crate) fn files(&self, path: &Path) -> Result<Vec<(PathBuf, Cow<'_, [u8]>)>> {
        let Some(header_path) = header_of(path) else { return Ok(vec![(path.to_owned(), self.model().into())]) };
        let CArray { source, header } =
            CArray::new(&path.file_stem().unwrap_or_default().to_string_lossy(), &self.model)?;
        Ok(vec![(path.to_owned(), source.into_bytes().into()), (header_path, header.into_bytes().into())])
    }
}

/// The header that goes with `path`, if that names C or C++ source.
pub(crate) fn header_of(path: &Path) -> Option<PathBuf> {
    matches!(path.extension()?.to_str()?, "cc" | "cpp" | "c").then(|| path.with_extension("h"))
}
