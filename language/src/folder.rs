//! The files of a Hugging Face folder.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use quantize_converter::ModelSource;
use quantize_graph::{Error, Result};
use serde_json::{Map, Value};

pub(crate) type Object = Map<String, Value>;

/// Several times the largest tokenizer.
const MOST_TEXT_BYTES: usize = 256 << 20;

pub(crate) struct Folder(pub PathBuf);

impl Folder {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn has(&self, name: impl AsRef<Path>) -> bool {
        self.0.join(name).is_file()
    }

    /// The mapped content of a file.
    pub fn bytes(&self, name: &str) -> Result<Bytes> {
        let bytes = ModelSource::open(&self.path(name))?.bytes;
        if bytes.starts_with(b"version https://git-lfs") {
            let message = format!("{} is a Git LFS pointer, not the file itself", self.path(name).display());
            return Err(Error::model(message).help("fetch the files with `git lfs pull` in that folder"));
        }
        Ok(bytes)
    }

    /// Absent if there is no such file.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        if !self.has(name) {
            return Ok(None);
        }
        let bytes = self.bytes(name)?;
        if bytes.len() > MOST_TEXT_BYTES {
            return Err(self.damaged(name, format!("it is over the limit of {} MiB", MOST_TEXT_BYTES >> 20)));
        }
        let mut text = String::new();
        let mut reader = encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(&bytes[..]);
        std::io::Read::read_to_string(&mut reader, &mut text).map_err(|error| self.damaged(name, error))?;
        Ok(Some(text))
    }

    /// Empty if there is no such file.
    pub fn json(&self, name: &str) -> Result<Object> {
        let parse = |text: String| serde_json::from_str(&text).map_err(|error| self.damaged(name, error));
        self.text(name)?.map_or_else(|| Ok(Object::new()), parse)
    }

    pub fn damaged(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error::model(format!("{} cannot be read: {cause}", self.path(name).display())).help("download it again")
    }
}
