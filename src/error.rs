//! Errors and warnings as callers see them.

use std::fmt;
use std::path::Path;

use quantize_graph as graph;
use serde::{Deserialize, Serialize};

/// Why a job failed. It displays as the cause, then source locations, then the remedy.
#[derive(Clone, Debug)]
pub struct Error(pub(crate) graph::Error);

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model is damaged or inconsistent.
    Model,
    /// The model is sound, but needs something that this library, TFLite or the target lacks.
    Unsupported,
    /// The samples are missing, damaged or do not fit the model.
    Data,
    /// The options contradict each other or the model.
    Options,
    /// Quantization ruins the model, or the accuracy asked for is out of reach.
    Accuracy,
    /// A file could not be read or written.
    Io,
    /// [`Progress::is_cancelled`](crate::Progress::is_cancelled) stopped the job.
    Cancelled,
    /// A bug in this library.
    Internal,
}

impl Error {
    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        match self.0.kind {
            graph::ErrorKind::Model => ErrorKind::Model,
            graph::ErrorKind::Unsupported => ErrorKind::Unsupported,
            graph::ErrorKind::Data => ErrorKind::Data,
            graph::ErrorKind::Options => ErrorKind::Options,
            graph::ErrorKind::Accuracy => ErrorKind::Accuracy,
            graph::ErrorKind::Io => ErrorKind::Io,
            graph::ErrorKind::Cancelled => ErrorKind::Cancelled,
            graph::ErrorKind::Internal => ErrorKind::Internal,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}

/// Something to know about a result that is still usable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Warning {
    /// What happened.
    pub message: String,
    /// The layers or files that it concerns.
    pub details: Vec<String>,
    /// The remedy.
    pub help: Option<String>,
}

impl Warning {
    pub(crate) fn all(warnings: impl IntoIterator<Item = graph::Warning>) -> Vec<Self> {
        warnings.into_iter().map(|graph::Warning { message, details, help }| Self { message, details, help }).collect()
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { message, details, help } = self.clone();
        graph::Warning { message, details, help }.fmt(f)
    }
}

pub(crate) fn cannot_read(path: &Path, error: std::io::Error) -> graph::Error {
    match error.kind() {
        std::io::ErrorKind::NotFound => {
            graph::Error::io(format!("there is no file or folder {}", path.display())).help("check the path")
        }
        _ => graph::Error::io(format!("cannot read {}: {error}", path.display()))
            .help("check the path and its permissions"),
    }
}

/// Adds a "did you mean" remedy, if there is any candidate.
pub(crate) fn suggesting<'a>(
    error: graph::Error,
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> graph::Error {
    match graph::nearest_name(name, known) {
        Some(nearest) => error.help(format!("did you mean {nearest}?")),
        None => error,
    }
}

/// `1 sample`, `2 samples`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
