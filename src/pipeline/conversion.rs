//! What a conversion gives.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::ModelFiles;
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
    pub(crate) model: Bytes,
    /// Of a language model: what comes before the model in a `.litertlm`.
    pub(crate) bundle_opening: Option<Vec<u8>>,
    pub(crate) recipe: String,
    pub(crate) inputs: Vec<PathBuf>,
}

impl Conversion {
    /// Puts a conversion together again, as after its parts were sent to another process.
    #[doc(hidden)]
    pub fn from_parts(model: Vec<u8>, report: Report, recipe: String, bundle_opening: Option<Vec<u8>>) -> Self {
        Self { report, model: model.into(), bundle_opening, recipe, inputs: Vec::new() }
    }

    /// The content of the `.tflite` file.
    pub fn model(&self) -> &[u8] {
        &self.model
    }

    /// What [`Conversion::from_parts`] takes last.
    #[doc(hidden)]
    pub fn bundle_opening(&self) -> Option<&[u8]> {
        self.bundle_opening.as_deref()
    }

    /// The text of a recipe that gives the same model from the same samples, without searching again.
    pub fn recipe(&self) -> &str {
        &self.recipe
    }

    /// Writes the model whole or not at all, and never over a file that the job read.
    ///
    /// A path that ends in `.cc`, `.cpp` or `.c` gets the model as a C array, and a header beside it. One that ends in
    /// `.h` gets the array in the header itself. A header that was not written this way is never replaced. One that ends
    /// in `.litertlm` gets a language model with its tokenizer and chat template, for LiteRT-LM.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), crate::Error> {
        let model_files = ModelFiles::at(path.as_ref()).map_err(crate::Error)?;
        let contents = model_files.contents(self).map_err(crate::Error)?;
        let named: Vec<(&Path, &[u8])> =
            model_files.paths().into_iter().zip(contents.iter().map(AsRef::as_ref)).collect();
        files::save(&named, &self.inputs).map_err(crate::Error)
    }
}
