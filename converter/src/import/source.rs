//! Where a model's bytes come from.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use quantize_graph::{Error, Result, storage};

/// A model in a file, a folder or memory.
#[derive(Clone, Debug)]
pub struct ModelSource {
    /// Absent for a model in memory.
    pub path: Option<PathBuf>,
    /// Empty for a folder.
    pub bytes: Bytes,
}

impl ModelSource {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = if path.is_dir() { Bytes::new() } else { read_file(path)? };
        Ok(Self { path: Some(path.to_owned()), bytes })
    }

    pub fn from_bytes(bytes: impl Into<Bytes>) -> Self {
        Self { path: None, bytes: bytes.into() }
    }

    /// The folder that holds the model's other files: the model itself, or its parent.
    pub(crate) fn folder(&self) -> Option<&Path> {
        let path = self.path.as_deref()?;
        let folder = if path.is_dir() { path } else { path.parent()? };
        Some(if folder.as_os_str().is_empty() { Path::new(".") } else { folder })
    }

    /// What to call it in a message.
    pub(crate) fn name(&self) -> String {
        self.path.as_ref().map_or_else(|| "the model".to_owned(), |path| path.display().to_string())
    }
}

/// Maps a file into memory, so that weights are not copied.
pub(crate) fn read_file(path: &Path) -> Result<Bytes> {
    let read = || {
        let mut file = File::open(path)?;
        match storage::map(&file) {
            Ok(mapped) if !mapped.is_empty() => Ok(mapped),
            // Pipes cannot be mapped.
            _ => {
                let mut bytes = Vec::new();
                file.read_to_end(&mut bytes).map(|_| bytes.into())
            }
        }
    };
    read().map_err(|error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => Error::io(format!("there is no file {}", path.display())).help("check the path"),
        _ => Error::io(format!("cannot read {}: {error}", path.display())).help("check the path and its permissions"),
    })
}
