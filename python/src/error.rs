//! The library's errors as Python exceptions.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub type Result<T> = std::result::Result<T, Error>;

pub enum Error {
    Library(quantize::Error),
    /// JSON that the Python half or a pickle got wrong.
    Json(serde_json::Error),
    /// What a function of the user's raised.
    Raised(PyErr),
}

impl From<quantize::Error> for Error {
    fn from(error: quantize::Error) -> Self {
        Self::Library(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Json(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Json(error) => PyValueError::new_err(error.to_string()),
            Error::Raised(error) => error,
            Error::Library(error) => Python::attach(|py| {
                let arguments = (format!("{:?}", error.kind()), error.to_string());
                let exception = py.import("quantize._errors").and_then(|errors| errors.call_method1("of", arguments));
                exception.map_or_else(|failure| failure, PyErr::from_value)
            }),
        }
    }
}
